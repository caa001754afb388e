"""Pipeline parallelism on either role, on real engines."""

import json

import pytest

from tests.engine.handover import Attempt, request, sent_bytes, tokens
from tests.engines import CHUNKED, Wanted, call, router

SLOW = pytest.mark.slow


def pair(model, prefill, decode, turn, *marks):
    """Each role as (TP, stages)."""
    args = (*CHUNKED, "--dtype", "bfloat16") if model == "delta" else CHUNKED
    both = [
        Wanted(role, tp, model, args, fields=json.dumps({"pipelineParallel": stages}))
        for role, (tp, stages) in (("prefill", prefill), ("decode", decode))
    ]
    name = "{}-{}x{}to{}x{}".format(model, *prefill, *decode)
    return pytest.param(both, id=name, marks=[pytest.mark.engine(turn=turn), *marks])


@pytest.mark.parametrize(
    "both",
    [
        pair("windows", (1, 3), (1, 2), 30),
        pair("six-heads", (2, 2), (1, 1), 31, SLOW),
        pair("six-heads", (3, 1), (1, 3), 32, SLOW),
        pair("delta", (1, 2), (2, 1), 33, SLOW),
    ],
)
def test_each_layer_goes_once_from_the_stage_that_has_it_to_the_stage_that_needs_it(both, pool):
    prefill, decode = pool.get(*both)
    rounding = 0.15 if decode.wanted.model == "delta" else 0.0
    for length, codec in ((2, "none"), (128, "none"), (129, "c8"), (700, "c8"), (700, "none")):
        before = sent_bytes(prefill)
        attempt = Attempt(prefill, decode, request(tokens(length)), codec)
        attempt.check(length - 1, rounding)
        sent = sent_bytes(prefill) - before
        assert (all(sent), sum(sent)) == (True, attempt.receipt().wire_bytes)
    with router([prefill], [decode]) as url:
        assert call(f"{url}/probe", {"prefill": "prefill-0", "decode": "decode-0"})[1]["verdict"] == "pass"
        workers = call(f"{url}/fleet")[1]["workers"]
    assert [worker["tensor_parallel"] for worker in workers] == [one.tp for one in both]
