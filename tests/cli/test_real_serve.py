"""`kvbaton serve` as a user runs it: a real model on real engines."""

import signal

import httpx
import openai
import pytest

from tests.engines import metrics, until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Last, since they empty the pool of engines that the other tests share.
pytestmark = pytest.mark.engine(turn=100)


@pytest.mark.parametrize("prefill_tp", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_serve_answers_a_chat_from_a_cache_that_was_handed_over(kvbaton, pool, prefill_tp):
    pool.empty()
    serve = kvbaton(
        "serve", MODEL, "--port", 0, "--prefill-tp", prefill_tp, CXX="absent"
    )  # it needs no compiler
    url = serve.expect(r"^curl (http://\S+)/v1/chat/completions ", seconds=800)[1]
    workers = {worker["role"]: worker for worker in httpx.get(f"{url}/fleet").json()["workers"]}
    assert workers["prefill"]["tensor_parallel"] == prefill_tp
    assert "decode-0: fetching and loading weights" in serve.out or "decode-0: preparing" in serve.out

    def received():
        total = metrics(workers["decode"]["url"])
        return total("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    probed = received()
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = client.chat.completions.create(model=MODEL, messages=question, max_tokens=16, temperature=0)
    assert "Paris" in answer.choices[0].message.content
    # Decode computes the prompt's last token itself.
    assert until(lambda: received() - probed, "the tokens to be counted") == answer.usage.prompt_tokens - 1

    serve.process.send_signal(signal.SIGINT)
    assert serve.process.wait(60) == 0
    assert not serve.processes()
    assert not serve.err
