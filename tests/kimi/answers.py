"""Asking an engine of a Kimi checkpoint, and judging its answer."""

import math

from tests.engine.handover import request, tokens
from tests.engines import call
from tests.kimi import reference

BLOCK = 128
STEPS = 6
EXACT = 2e-3  # between two ways to the same logprob in fp32


def body(length, **fields):
    return request(tokens(length, seed=length), max_tokens=STEPS, return_token_ids=True, **fields)


def ask(url, asked):
    status, answer = call(f"{url}/v1/completions", asked)
    assert status == 200, answer
    return answer


def generated(answer):
    return answer["choices"][0]["token_ids"]


def cached(answer):
    return (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def gap(folder, asked, answer):
    """The largest difference of a top logprob from the reference's, in an answer that must be complete."""
    steps = answer["choices"][0]["logprobs"]["top_logprobs"]
    assert (len(steps), len(generated(answer)), answer["choices"][0]["finish_reason"]) == (
        STEPS,
        STEPS,
        "length",
    )
    expected = reference.logprobs(folder, asked["prompt"], generated(answer))
    gaps = [
        abs(logprob - float(expected[step, int(token.removeprefix("token_id:"))]))
        for step, top in enumerate(steps)
        for token, logprob in top.items()
    ]
    assert all(map(math.isfinite, gaps))
    return max(gaps)
