"""`kvbaton serve` on this machine's accelerator: two real engines of a tiny model, and the probe."""

import os

import httpx
import pytest

from kvbaton.cli.devices import VISIBLE, devices
from tests import models
from tests.device import machine
from tests.engines import metrics, until

pytestmark = pytest.mark.device


def test_a_pair_of_engines_passes_the_probe_and_answers_as_the_model_does(kvbaton, tiny):
    model, accelerator = tiny("two-heads"), machine.chosen()
    flags, env = ["--max-model-len", 2048, "--dtype", "bfloat16"], {}
    if accelerator != "cpu":
        flags += ["--gpu-memory-utilization", 0.3]
        env[VISIBLE[accelerator]] = ",".join((devices(accelerator, os.environ) * 2)[:2])  # one will do
    serve = kvbaton("serve", model, "--port", 0, "--", *flags, **env)
    url = serve.expect(r" at (http://\S+)/v1 ", seconds=1200)[1]
    print(serve.expect(r"Hand-over prefill-0 -> decode-0 passed.*")[0])
    (decode,) = (
        each["url"] for each in httpx.get(f"{url}/fleet").json()["workers"] if each["role"] == "decode"
    )

    def received():
        return metrics(decode)("kvbaton_transfer_raw_bytes_total")

    probed, prompt = received(), [(7 * at * at + 11) % 49000 + 10 for at in range(700)]
    request = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 0, "return_token_ids": True}
    answer = httpx.post(f"{url}/v1/completions", json={"model": model, **request}, timeout=300)
    (choice,) = answer.raise_for_status().json()["choices"]
    expected = models.logprobs(model, prompt, choice["token_ids"])
    for step, token in enumerate(choice["token_ids"]):
        # Room for bfloat16 and the codec.
        assert choice["logprobs"]["token_logprobs"][step] == pytest.approx(
            float(expected[step, token]), abs=0.5
        )
    # Three layers' K and V, each of two heads of 64 channels, for all tokens but the last.
    assert until(lambda: received() - probed, "the bytes to be counted") == 3 * 2 * 2 * 64 * 2 * 699
