"""Driving both legs by hand, with no router to hide a failed hand-over behind a retry."""

import random
import uuid

import msgspec
import torch

from kvbaton.protocol import routes
from kvbaton.protocol.transfer import DecodeParams, PrefillParams, Receipt
from tests import models
from tests.engines import MODEL, call, wait_idle

# Between vLLM and `transformers` in fp32, and with C8 on top. Two swapped heads move a logprob by over 1.
TOLERANCE = {"none": 2e-3, "c8": 0.25}


def tokens(count, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(20, 49000) for _ in range(count)]


def request(prompt, **fields):
    """Greedy, with logprobs by token id, and a salt that no earlier request had."""
    return {
        "model": MODEL,
        "prompt": prompt,
        "max_tokens": 3,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 5,
        "return_tokens_as_token_ids": True,
        "cache_salt": uuid.uuid4().hex,
        **fields,
    }


class Attempt:
    def __init__(self, prefill, decode, body, codec="none", ranks=(0, 0)):
        """`ranks` are the data-parallel ranks of prefill and of decode."""
        self.prefill, self.decode, self.body = prefill, decode, body
        self.id = uuid.uuid4().hex
        descriptor = prefill.private(routes.DESCRIPTOR_PATH)[1]
        self.params = DecodeParams(self.id, descriptor["endpoints"][ranks[0]], descriptor["boot_id"], codec)
        self._headers = [{"x-data-parallel-rank": str(rank)} for rank in ranks]

    def offer(self, **fields):
        params = msgspec.to_builtins(PrefillParams(self.id))
        body = {**self.body, "max_tokens": 1, "kv_transfer_params": params, **fields}
        status, answer = call(f"{self.prefill.url}/v1/completions", body, headers=self._headers[0])
        assert status == 200, answer
        return answer

    def decode_body(self, **fields):
        return {**self.body, "kv_transfer_params": msgspec.to_builtins(self.params), **fields}

    def collect(self, **fields):
        return call(f"{self.decode.url}/v1/completions", self.decode_body(**fields), headers=self._headers[1])

    def receipt(self):
        status, body = self.decode.private(routes.TRANSFERS_PATH + self.id)
        return msgspec.convert(body, Receipt) if status == 200 else None

    def check(self, sent, rounding=0.0):
        """Run both legs, and make the three checks: the right answer, a real transfer, and nothing held.

        `rounding` is what an engine in bf16 may add to the gap.
        """
        before = self.decode.received_tokens()
        self.offer()
        status, answer = self.collect()
        assert status == 200, (answer, self.receipt())
        assert gap(self.decode, self.body["prompt"], answer) < TOLERANCE[self.params.codec] + rounding
        wait_idle(self.prefill, self.decode)
        assert self.decode.received_tokens() - before == sent
        return answer

    def check_failure(self, cause, **fields):
        status, answer = self.collect(**fields)
        assert status == 500, answer
        assert cause in self.receipt().failure
        wait_idle(self.prefill, self.decode)


def gap(engine, prompt, answer):
    """The largest difference between the answer's top logprobs and the unsplit model's."""
    steps = answer["choices"][0]["logprobs"]
    expected = models.logprobs(engine.folder, prompt, [_id(token) for token in steps["tokens"]])
    gaps = [
        logprob - expected[step, _id(token)]
        for step, top in enumerate(steps["top_logprobs"])
        for token, logprob in top.items()
    ]
    return float(torch.tensor(gaps).abs().max())


def sent_bytes(prefill):
    """So far, by rank."""
    return torch.tensor([int(count) for count in prefill.ranks("sent_bytes")])


def saved_cache(engine, folder, heads):
    """(the watched request's blocks, its cache as [layer, K or V, global head, token, channel])."""
    folder.mkdir()
    tables = engine.ranks("save", folder)
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(engine.wanted.tp)]
    copies = max(1, len(ranks) // heads)
    for rank, cache in enumerate(ranks):
        torch.testing.assert_close(cache, ranks[rank - rank % copies], rtol=0, atol=0, equal_nan=True)
    return tables[0], torch.cat(ranks[::copies], dim=2)


def _id(token):
    return int(token.removeprefix("token_id:"))
