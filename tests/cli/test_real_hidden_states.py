"""`kvbaton serve` with hidden states, on a real model and with no tokenizer."""

import json
import shlex

import httpx
import pytest

from tests.engine.states import error, expected, take

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = [0, 2, 15, 30]
TEXT = "The runner passes the baton, and the next one carries it on to the line."

pytestmark = [pytest.mark.slow, pytest.mark.engine(turn=100)]


@pytest.mark.parametrize(("dtype", "prefill_tp"), [("bfloat16", 1), ("float32", 3)])
def test_a_real_models_states_are_those_of_transformers(kvbaton, pool, tmp_path, dtype, prefill_tp):
    import transformers

    pool.empty()
    states = ("--hidden-states-layers", ",".join(map(str, LAYERS)), "--hidden-states-folder", tmp_path)
    flags = ("--dtype", dtype, "--skip-tokenizer-init", "--max-model-len", 1024)
    serve = kvbaton("serve", MODEL, "--port", 0, "--prefill-tp", prefill_tp, *states, "--", *flags)
    _, url, *_, suggested = shlex.split(serve.expect("^curl .*\n", seconds=800)[0])
    assert not list(tmp_path.glob("*.safetensors")), "the probe wrote a file"

    prompt = transformers.AutoTokenizer.from_pretrained(MODEL).encode(TEXT)
    answer = httpx.post(
        url, json=json.loads(suggested) | {"prompt": prompt, "max_tokens": 2}, timeout=120
    ).json()
    assert len(answer["choices"][0]["token_ids"]) == 2
    found, exact = (
        take(answer["kv_transfer_params"]["hidden_states_path"], prompt),
        expected(MODEL, prompt, LAYERS),
    )
    assert str(found.dtype) == f"torch.{dtype}"
    ours, rounding = error(found, exact), error(expected(MODEL, prompt, LAYERS, "bfloat16"), exact)
    print(f"From transformers in float32: {ours:.2g}. Its own bfloat16: {rounding:.2g}.")
    assert ours < (2 * rounding if dtype == "bfloat16" else 1e-3)
    assert error(found, expected(MODEL, prompt, [1, 3, 16, 29])) > 4 * rounding, "other layers must differ"
