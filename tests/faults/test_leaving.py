"""A client leaves, at each stage of its request."""

import statistics
import time

import pytest

from tests.faults.client import Request
from tests.faults.fleet import until

pytestmark = pytest.mark.faults
LIMIT_SECONDS = 2
STEP_SECONDS = 0.1  # an abort waits for the step that is running


def total(workers, figure):
    return sum(worker.state()[figure] for worker in workers)


def freed(request, workers, others=0):
    """Leave. Returns the seconds until these workers hold nothing, or only so many other requests."""
    assert total(workers, "requests") > others
    assert not request.ending, request
    start = time.monotonic()
    request.leave()
    until(lambda: total(workers, "requests") == others and (others or not total(workers, "blocks")), "blocks")
    seconds = time.monotonic() - start
    request.check("left")
    return seconds


def queued(fleet, baseline, stream):
    fleet.pace(STEP_SECONDS, fleet.prefills)
    ahead = [Request(worker.url, baseline(3900), max_tokens=1) for worker in fleet.prefills for _ in range(2)]
    until(lambda: total(fleet.prefills, "requests") == len(ahead), "the requests ahead")
    request = Request(fleet.router.url, baseline(900), stream)
    until(lambda: total(fleet.workers, "requests") == len(ahead) + 2, "both legs")
    assert total(fleet.decodes, "blocks") == 0
    seconds = freed(request, fleet.workers, others=len(ahead))
    for other in ahead:
        other.leave()
        other.check("left")
    return seconds


def in_prefill(fleet, baseline, stream):
    fleet.pace(STEP_SECONDS, fleet.prefills)
    request = Request(fleet.router.url, baseline(3900), stream)
    until(lambda: total(fleet.prefills, "running") and total(fleet.decodes, "blocks"), "blocks on both sides")
    return freed(request, fleet.workers)


def between_the_legs(fleet, baseline, stream):
    """Prefill has finished, and decode has yet to read its request. Only the router can free prefill."""
    prompt = baseline(900)
    for worker in fleet.decodes:
        worker.freeze()
    request = Request(fleet.router.url, prompt, stream)
    until(lambda: total(fleet.prefills, "blocks") == 8 and not total(fleet.prefills, "running"), "prefill")
    return freed(request, fleet.prefills)


def in_transfer(fleet, baseline, stream):
    fleet.slow_links()
    with fleet.transfers_begun(among=fleet.pairs):
        request = Request(fleet.router.url, baseline(900), stream)
    until(lambda: not total(fleet.prefills, "running"), "prefill to finish")
    assert total(fleet.prefills, "blocks") == total(fleet.decodes, "blocks") == 8
    return freed(request, fleet.workers)


def decoding(fleet, baseline, stream):
    fleet.pace(STEP_SECONDS, fleet.decodes)
    request = Request(fleet.router.url, baseline(900), stream)
    until(lambda: total(fleet.decodes, "running"), "decode")
    return freed(request, fleet.workers)


@pytest.mark.parametrize("stage", [queued, in_prefill, between_the_legs, in_transfer, decoding])
@pytest.mark.parametrize("trials", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_both_sides_are_free_soon_after_a_client_leaves(fleet, baseline, say, stage, trials):
    prompt = baseline(900)
    baseline(3900)
    fleet.ready()
    times = []
    for trial in range(trials):
        times.append(stage(fleet, baseline, stream=trial % 2 == 0))
        fleet.heal()
        fleet.pace(0, fleet.workers)
        fleet.wait_idle()
    say(f"{stage.__name__}: median {statistics.median(times):.2f} s, worst of {trials} {max(times):.2f} s")
    assert max(times) < LIMIT_SECONDS

    received = fleet.received()
    for request in [Request(fleet.router.url, prompt, max_tokens=8) for _ in range(2)]:
        request.check()
    fleet.wait_idle()
    assert received() == 2 * (prompt.prompt_tokens - 1)
