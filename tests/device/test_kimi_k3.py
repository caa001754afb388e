"""Kimi K3 through `kvbaton serve`, with the engine's own model on CUDA and Ascend.

There, the checkpoint takes 3.4 GB on disk, and its reference 10 GB of the host's memory.
"""

import os
import re
import statistics

import httpx
import pytest

from kvbaton.cli.devices import VISIBLE, devices
from tests.device import machine
from tests.engine.handover import tokens
from tests.engines import metrics, until
from tests.kimi import checkpoints, reference

pytestmark = pytest.mark.device

STEPS = 8
# For the median gap, with room for bfloat16 and the codec. Another prompt's cache is off by more than 3.
TOLERANCE = 0.3


def test_a_block_and_a_token_are_answered_alike_cold_from_the_prefix_cache_and_after_a_hand_over(
    kvbaton, tmp_path
):
    accelerator, env, prefill_ranks = machine.chosen(), {}, 2
    flags = ["--max-model-len", 4096, "--dtype", "bfloat16", "--enable-prefix-caching", "--max-num-seqs", 8]
    if accelerator == "cpu":
        model = checkpoints.make("k3", tmp_path / "k3")
    else:
        model, visible = checkpoints.make("k3-wide", tmp_path / "k3"), devices(accelerator, os.environ)
        prefill_ranks = min(2, len(visible))  # one engine's ranks cannot share a device, but two engines can
        env[VISIBLE[accelerator]] = ",".join((visible * 2)[: prefill_ranks + 1])
        flags += ["--gpu-memory-utilization", 0.3]
    if accelerator == "ascend":
        flags += checkpoints.ASCEND_FLAGS
    serve = kvbaton("serve", model, "--port", 0, "--prefill-tp", prefill_ranks, "--", *flags, **env)
    url = serve.expect(r" at (http://\S+)/v1 ", seconds=1800)[1]
    print(serve.expect(r"Hand-over prefill-0 -> decode-0 passed.*")[0])
    workers = {each["role"]: each["url"] for each in httpx.get(f"{url}/fleet").json()["workers"]}
    decode = workers["decode"]
    # The engine sizes its blocks to hold a KDA layer's state.
    block = int(re.search(r'[{,]block_size="(\d+)"', httpx.get(f"{decode}/metrics").text)[1])
    prompt = tokens(block + 1)

    def ask(where, salt):
        """How many of the prompt's tokens were cached."""
        request = {"model": model, "prompt": prompt, "max_tokens": STEPS, "temperature": 0, "logprobs": 5}
        request |= {"ignore_eos": True, "cache_salt": salt}
        request |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        answer = httpx.post(f"{where}/v1/completions", json=request, timeout=300).raise_for_status().json()
        (choice,) = answer["choices"]
        assert len(choice["token_ids"]) == STEPS
        expected = reference.logprobs(model, prompt, choice["token_ids"])
        gaps = [
            abs(logprob - float(expected[step, int(token.removeprefix("token_id:"))]))
            for step, top in enumerate(choice["logprobs"]["top_logprobs"])
            for token, logprob in top.items()
        ]
        print(f"{salt}: tokens {choice['token_ids']}, median gap {statistics.median(gaps):.3f}")
        assert all(gap < 100 for gap in gaps)  # which no NaN is, nor vLLM's stand-in for minus infinity
        assert statistics.median(gaps) < TOLERANCE
        return (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    def received():
        return metrics(decode)("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    assert ask(workers["prefill"], "whole") == 0
    assert ask(workers["prefill"], "whole") == block
    probed = received()
    ask(url, "split")
    assert until(lambda: received() - probed, "the tokens to be counted") == block
