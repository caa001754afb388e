"""`kvbaton serve --deterministic` on this machine's accelerator: the same bits, whatever else is served."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kvbaton.cli.devices import VISIBLE, devices
from tests.device import machine
from tests.engines import metrics, until

pytestmark = pytest.mark.device

SAMPLINGS = [{"temperature": 0}, {"temperature": 1, "seed": 7}]


def tokens(seed, count):
    return random.Random(seed).choices(range(10, 49000), k=count)


@pytest.mark.parametrize("codec", ["c8", "none"])
def test_an_answer_is_the_same_alone_in_a_crowd_and_after_any_history(kvbaton, tiny, codec):
    model, accelerator = tiny("two-heads"), machine.chosen()
    command = ["serve", model, "--port", 0, "--deterministic", "--codec", codec, "--", "--dtype", "bfloat16"]
    if accelerator == "cpu":
        assert "does not declare batch invariance" in kvbaton(*command).error(600)
        return
    # With so small a step, the crowd moves the ends of a prompt's chunks.
    command += ["--max-model-len", 2048, "--max-num-batched-tokens", 300, "--max-num-seqs", 32]
    visible = ",".join((devices(accelerator, os.environ) * 2)[:2])  # one will do
    serve = kvbaton(*command, "--gpu-memory-utilization", 0.3, **{VISIBLE[accelerator]: visible})
    url = serve.expect(r" at (http://\S+)/v1 ", seconds=1200)[1]
    workers = {each["role"]: each["url"] for each in httpx.get(f"{url}/fleet").json()["workers"]}
    sent = []

    def received():
        return metrics(workers["decode"])("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    def ask(prompt, salt, sampling=SAMPLINGS[0]):
        request = {"model": model, "prompt": prompt, "cache_salt": salt, "max_tokens": 48, **sampling}
        request |= {"ignore_eos": True, "logprobs": 5, "return_tokens_as_token_ids": True}
        answer = httpx.post(f"{url}/v1/completions", json=request | {"return_token_ids": True}, timeout=300)
        (choice,) = answer.raise_for_status().json()["choices"]
        sent.append(len(prompt) - 1)
        return choice["token_ids"], choice["logprobs"]["top_logprobs"]

    probed = until(received, "the probe's tokens to be counted")
    # A second turn, so that the first leaves part of it, and its own answer, in any prefix cache.
    first = tokens(0, 500)
    prompt = [*first, *ask(first, "history")[0], *tokens(1, 150)]
    for number, sampling in enumerate(SAMPLINGS):
        alone = ask(prompt, f"alone {number}", sampling)
        assert ask(prompt, "history", sampling) == alone
        assert ask(prompt, f"alone {number}", sampling) == alone
        with ThreadPoolExecutor(24) as threads:
            crowd, again = [], []
            for index in range(24):
                crowd.append(threads.submit(ask, tokens(index + 2, 20 + 41 * index), f"crowd {number}"))
                if index % 4 == 3:
                    again.append(threads.submit(ask, prompt, f"crowd {number} {index}", sampling))
        assert all(each.result() for each in crowd)
        assert [each.result() for each in again] == [alone] * len(again)

    until(lambda: received() - probed == sum(sent), "every prompt to have been handed over in full")
    refused = httpx.post(f"{url}/v1/completions", json={"model": model, "prompt": prompt, "n": 2})
    assert (refused.status_code, "deterministic" in refused.text) == (400, True)
