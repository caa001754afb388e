"""`kvbaton serve --decode-kv-cache c8` as a user runs it: calibration, then a real model on real engines."""

import signal
from pathlib import Path

import httpx
import openai
import pytest

from kvbaton.router.answering.probe import PASS_MARK
from tests.engines import call, metrics, until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIR = {"prefill": "prefill-0", "decode": "decode-0"}

pytestmark = [pytest.mark.slow, pytest.mark.engine(turn=100)]


def test_serve_answers_from_an_int8_cache_and_its_probe_tells_swapped_heads(kvbaton, pool, tmp_path):
    pool.empty()
    serve = kvbaton(
        *("serve", MODEL, "--port", 0, "--decode-kv-cache", "c8"),
        *("--", "--worker-extension-cls", "tests.inspector.Inspector"),
        HF_ASSETS_CACHE=str(tmp_path),
        PYTHONPATH=str(Path(__file__).parents[2]),
        VLLM_SERVER_DEV_MODE="1",
    )
    url = serve.expect(r"^curl (http://\S+)/v1/chat/completions ", seconds=1200)[1]
    workers = {worker["role"]: worker["url"] for worker in httpx.get(f"{url}/fleet").json()["workers"]}

    def received():
        decode = metrics(workers["decode"])
        tokens = decode("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
        return tokens, decode("kvbaton_transfer_bytes_total")

    before = received()
    # The answer lies blocks before the question, so it must come out of the cache that was handed over.
    note = "The door code is 4817. " + "The garden has roses, tulips and an old oak tree. " * 25
    question = [{"role": "user", "content": f"{note}What is the door code?"}]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        answer = client.chat.completions.create(model=MODEL, messages=question, max_tokens=24, temperature=0)
    sent = answer.usage.prompt_tokens - 1
    until(lambda: received()[0] > before[0], "the tokens to be counted")
    # One byte a value, and no scales: 30 layers of K and V, with 3 heads of 64.
    assert received() == (before[0] + sent, before[1] + sent * 30 * 2 * 3 * 64)

    sound = call(f"{url}/probe", PAIR)[1]
    assert call(f"{workers['prefill']}/collective_rpc", {"method": "swap_heads"})[0] == 200
    swapped = call(f"{url}/probe", PAIR)[1]
    assert "4817" in answer.choices[0].message.content
    assert sound["logprob_gap"] < PASS_MARK / 2
    assert swapped["logprob_gap"] > PASS_MARK * 2
    assert (sound["verdict"], swapped["verdict"]) == ("pass", "fail")

    serve.process.send_signal(signal.SIGINT)
    assert serve.process.wait(60) == 0
    assert not serve.processes()
