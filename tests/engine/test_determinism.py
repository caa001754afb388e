"""All of reproducible serving but batch invariance, which needs an accelerator: see `tests/device`."""

import json
import sys
from types import SimpleNamespace

import httpx
import pytest

from kvbaton.engine import determinism
from kvbaton.errors import KvbatonError
from kvbaton.router.answering import resume
from tests import engines
from tests.cli.conftest import kvbaton  # noqa: F401
from tests.router.rig import counts


def layer(name, declares):
    members = {"get_name": lambda: name.upper(), "supports_batch_invariance": lambda: declares}
    return SimpleNamespace(get_attn_backend=lambda: type(name, (), members))


def check(layers):
    determinism.check(SimpleNamespace(compilation_config=SimpleNamespace(static_forward_context=layers)))


def test_one_layer_among_many_stops_the_worker():
    layers = {"0.attn": layer("Flash", True), "0.experts": object()}
    mixed = layers | {"1.indexer": layer("Own", False)}
    check(layers)
    with pytest.raises(KvbatonError, match=r"1\.indexer runs on the attention backend OWN \(Own\)"):
        check(mixed)


def test_vllms_own_refusal_gets_the_layers_name():
    def refuse():
        raise RuntimeError("VLLM batch_invariant mode is not supported for GDN_ATTN.")

    with pytest.raises(KvbatonError, match=r"0\.linear_attn .*GDN_ATTN"):
        check({"0.linear_attn": SimpleNamespace(get_attn_backend=refuse)})


def test_ascends_word_is_not_taken_without_its_operators(monkeypatch):
    module = SimpleNamespace(HAS_TRITON=True, HAS_ASCENDC_BATCH_INVARIANT=False)
    monkeypatch.setitem(sys.modules, "vllm_ascend.batch_invariant", module)
    check({"0.attn": layer("Ascend", True)})
    module.HAS_TRITON = False
    with pytest.raises(KvbatonError, match="no batch-invariant operators"):
        check({"0.attn": layer("Ascend", True)})


@pytest.mark.slow
@pytest.mark.engine(turn=100)
@pytest.mark.parametrize(
    ("role", "flags", "backend"),
    [
        ("prefill", ["--tp", 2], "CPUAttentionBackend"),
        ("decode", ["--deterministic", "--decode-kv-scales"], "C8Backend"),
    ],
)
def test_a_real_worker_on_a_cpu_stops_and_names_layer_and_backend(kvbaton, tiny, pool, role, flags, backend):  # noqa: F811
    pool.empty()
    model = tiny("two-heads")
    if role == "decode":
        scales = f"{model}.scales.safetensors"
        assert kvbaton("calibrate", model, "--tokens", 1024, "-o", scales).process.wait(300) == 0
        flags = [*flags, scales]
    # vLLM's variable alone would crash a CPU engine just the same.
    env = {} if "--deterministic" in flags else {"VLLM_BATCH_INVARIANT": "1"}
    line = kvbaton(role, model, "--port", 0, *flags, **env).error(300)
    assert f"model.layers.0.self_attn.attn runs on the attention backend CPU_ATTN ({backend})" in line


def pretending(role, *args):
    """In the mode, but for batch invariance. So it is reproducible only for one request at a time."""
    args = ("--worker-cls", "tests.engine.declaring.Worker", *args)
    env = (("VLLM_BATCH_INVARIANT", "0"),)
    return engines.Wanted(role, args=args, env=env, deployment='{"deterministic": true}')


@pytest.mark.slow
@pytest.mark.engine(turn=100)
def test_neither_history_nor_a_preemption_reaches_an_answer(pool, monkeypatch):
    monkeypatch.setattr(resume, "PAUSE_SECONDS", (0, 0))
    prefill, decode = pool.get(
        pretending("prefill", "--no-enable-prefix-caching"),  # with which a CPU's sums would change order
        pretending("decode", "--enable-prefix-caching", "--scheduler-cls", "tests.schedulers.DecodeOnly"),
    )

    def post(prompt, salt, **more):
        body = {"prompt": prompt, "cache_salt": salt, "max_tokens": 40, "temperature": 0, "logprobs": 3}
        body |= {"ignore_eos": True, "return_token_ids": True, **more}
        return httpx.post(f"{url}/v1/completions", json=body, timeout=120)

    def answer(*args):
        return post(*args).raise_for_status().json()["choices"][0]

    with engines.router([prefill], [decode]) as url:
        _, probe = engines.call(f"{url}/probe", {"prefill": "prefill-0", "decode": "decode-0"})
        assert probe["verdict"] == "pass"
        probed = engines.until(decode.received_tokens, "the probe's tokens to be counted")
        # The first turn's answer fills decode's second block, which a hand-over would fill otherwise.
        first = list(range(100, 330))
        second = [*first, *answer(first, "chat")["token_ids"], *range(500, 560)]
        assert answer(second, "chat") == answer(second, "fresh")
        sent = len(first) - 1 + 2 * (len(second) - 1)
        engines.until(lambda: decode.received_tokens() - probed == sent, "all of each prompt to travel")

        assert "deterministic" in post(first, "a", n=2, temperature=1).json()["error"]["message"]
        assert "one token" in post([5], "b").json()["error"]["message"]

        # This one is preempted at every attempt, so it ends only if it goes on from its tokens.
        preempted = {"vllm_xargs": {"preempt_after": 25}}
        assert post(first, "c", **preempted).status_code == 503
        last = post(first, "d", stream=True, **preempted).text.split("data: ")
        assert any(
            "`deterministic`" in json.loads(each)["error"]["message"] for each in last if '"error"' in each
        )
        assert counts(engines.call(f"{url}/metrics")[1], "preemptions") == {"restarted": 2, "failed": 2}
        unseeded = post(first, "e", temperature=1, logprobs=None, **preempted)
        assert unseeded.json()["usage"]["completion_tokens"] == 40
        engines.wait_idle(prefill, decode)
