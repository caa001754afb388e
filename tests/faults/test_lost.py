"""A worker, a link or the router is lost under requests. In this order, restarts hide behind other waits."""

import time

import pytest

from kvbaton.router.workers.links import AVOID_SECONDS
from tests.engine.handover import Attempt, request
from tests.engines import metrics
from tests.faults.client import UNRESUMABLE, Request
from tests.faults.fleet import AFTER_A_CUT_SECONDS, until
from tests.faults.model import tokens

pytestmark = pytest.mark.faults
# The product's longest deadline here is 20 s. The rest is for the second attempt on a busy machine.
DEADLINE_SECONDS = 35


def one_each(fleet, prompt, **fields):
    """Two requests. The router gives the second to the less loaded workers, so to the other of each role."""
    requests = []
    for _ in range(2):
        before = sum(worker.state()["requests"] for worker in fleet.up() if worker.role == "decode")
        requests.append(Request(fleet.router.url, prompt, **fields))
        until(
            lambda n=before: sum(w.state()["requests"] for w in fleet.up() if w.role == "decode") > n,
            "decode",
        )
    return requests


def a_stream_each(fleet, prompt, **fields):
    """It waits for their tokens. The router gives a restarted worker only two more than it has answered."""
    return [stream.under_way() for stream in one_each(fleet, prompt, **fields)]


def links_of(fleet, worker):
    return [pair for pair in fleet.pairs if worker in pair]


def sent(requests):
    return sum(one.baseline.prompt_tokens - 1 for one in requests)


def lose_decode(fleet, baseline, fault):
    """It has two streams that can go on elsewhere, one that cannot, a whole answer, and a transfer."""
    short, chat, long = baseline(200), baseline(200, chat=True), baseline(900)
    fleet.ready(prefills=1)
    survivor, victim = fleet.decodes
    fallbacks, before = fleet.router.count("fallbacks"), survivor.received_tokens()
    fleet.pace(0.4, fleet.decodes)
    streams = [*a_stream_each(fleet, short), *a_stream_each(fleet, chat)]
    unresumable = a_stream_each(fleet, short, **UNRESUMABLE)
    whole = one_each(fleet, chat, stream=False)
    until(lambda: victim.state()["running"] == survivor.state()["running"] == 4, "four answers on each")
    fleet.slow_links()
    with fleet.transfers_begun(among=links_of(fleet, victim)):
        waiting = one_each(fleet, long)
    assert not any(one.ending for one in (*streams, *unresumable, *whole))
    assert not any(one.text for one in waiting)

    start = time.monotonic()
    fleet.strike(victim, fault)
    fleet.network.speed_up()
    fleet.pace(0, [survivor])
    for one in (*streams, *whole, *waiting):
        one.check()
    failed, served = sorted(unresumable, key=lambda one: one.wait().ending)
    served.check()
    failed.check("failed")
    assert "presence_penalty" in failed.error
    assert time.monotonic() - start < DEADLINE_SECONDS
    # The two resumed streams brought at least two tokens each besides their prompts.
    assert survivor.received_tokens() - before >= sent([*streams, *whole, *waiting, served]) + 4
    assert fleet.router.count("fallbacks") == fallbacks
    fleet.wait_idle(workers=[worker for worker in fleet.up() if worker is not victim])


def lose_prefill(fleet, baseline, fault):
    """It has handed one request over, is sending the next, and is computing a third."""
    short, long, longest = baseline(200), baseline(900, chat=True), baseline(1500)
    decodes = [worker for worker in fleet.ready(decodes=1) if worker.role == "decode"]
    survivor, victim = fleet.prefills
    fallbacks, failures = fleet.router.count("fallbacks"), fleet.router.count("failures")
    received = fleet.received()
    fleet.pace(0.4, decodes)
    streams = a_stream_each(fleet, short, **UNRESUMABLE)
    fleet.slow_links()
    with fleet.transfers_begun(among=links_of(fleet, victim)):
        waiting = one_each(fleet, long)
    until(lambda: not any(worker.state()["running"] for worker in fleet.prefills), "prefill to finish")
    fleet.pace(0.5, fleet.prefills)
    waiting += one_each(fleet, longest, stream=False)
    until(lambda: victim.state()["requests"] == 2, "the third request")
    assert not any(one.text for one in waiting)

    start = time.monotonic()
    fleet.strike(victim, fault)
    fleet.network.speed_up()
    fleet.pace(0, [survivor, *decodes])
    for one in (*streams, *waiting):
        one.check()
    assert time.monotonic() - start < DEADLINE_SECONDS
    assert received() == sent([*streams, *waiting])
    assert fleet.router.count("failures") - failures >= 2
    assert fleet.router.count("fallbacks") == fallbacks


@pytest.mark.parametrize(
    ("lose", "fault"),
    [
        (lose_decode, "killed"),
        (lose_prefill, "killed"),
        (lose_decode, "frozen"),
        (lose_decode, "terminated"),
        pytest.param(lose_prefill, "frozen", marks=pytest.mark.slow),
        pytest.param(lose_decode, "core killed", marks=pytest.mark.slow),
        pytest.param(lose_prefill, "cut off", marks=pytest.mark.slow),
        pytest.param(lose_prefill, "core killed", marks=pytest.mark.slow),
        pytest.param(lose_decode, "cut off", marks=pytest.mark.slow),
        pytest.param(lose_prefill, "cut from peers", marks=pytest.mark.slow),
    ],
)
def test_requests_outlive_a_worker(fleet, baseline, lose, fault):
    lose(fleet, baseline, fault)
    fleet.heal()
    if lose is lose_prefill and "killed" in fault:
        fleet.wait_idle_after_a_kill()
    else:
        fleet.wait_idle(AFTER_A_CUT_SECONDS if "cut" in fault else 10)
    if fault == "cut from peers":
        time.sleep(AVOID_SECONDS)  # or the router would keep the next test's requests off those links


def test_when_the_router_dies_its_legs_end_and_a_lease_frees_an_idle_prefill(fleet, baseline):
    prompt = baseline(900)
    ready = fleet.ready(decodes=1)
    fleet.slow_links()
    with fleet.transfers_begun(among=fleet.pairs):
        copying = Request(fleet.router.url, prompt)
    (source,) = (worker for worker in fleet.prefills if worker.state()["requests"])
    (holder,) = (worker for worker in fleet.prefills if worker is not source)
    expired = metrics(holder.url)("kvbaton_leases_expired_total")
    # Decode never hears of this one, so nobody will claim it or release it.
    for worker in fleet.decodes:
        fleet.network.cut("router", worker.name)
    orphan = Request(fleet.router.url, prompt)
    until(lambda: holder.state() == {"blocks": 8, "requests": 1, "running": 0}, "prefill to finish")
    assert not copying.text

    fleet.router.kill()
    fleet.router.start()
    for one in (copying, orphan):
        one.check("broken")
    fleet.wait_idle(workers=[worker for worker in ready if worker is not holder])
    until(lambda: not holder.state()["blocks"], "the lease", 25, pause=0.5)
    assert metrics(holder.url)("kvbaton_leases_expired_total") == expired + 1

    fleet.heal()
    fleet.ready(decodes=1)
    received = fleet.received()
    Request(fleet.router.url, prompt).check()
    fleet.wait_idle()
    assert received() == prompt.prompt_tokens - 1


def check_every_pair(fleet, untouched):
    """Each pair's first try must work, whatever either remembers of the other's last life."""
    fleet.ready()
    for pair in fleet.pairs:
        Attempt(*pair, request(tokens(300))).check(sent=299)
    assert [process.poll() for process in untouched] == [None] * len(untouched)


def test_with_no_prefill_left_decode_serves_alone_until_they_restart(fleet, baseline):
    prompt = baseline(900)
    fleet.ready()
    untouched = [program.process for program in (fleet.router, *fleet.decodes)]
    check_every_pair(fleet, untouched)
    stale = Attempt(*fleet.pairs[0], request(tokens(200)))
    stale.offer()
    received, fallbacks = fleet.received(), fleet.router.count("fallbacks")
    fleet.slow_links()
    with fleet.transfers_begun(among=fleet.pairs):
        requests = one_each(fleet, prompt)
    for worker in fleet.prefills:
        worker.kill()
    fleet.heal()
    requests.append(Request(fleet.router.url, prompt, stream=False))
    for one in requests:
        one.check()
    assert (received(), fleet.router.count("fallbacks") - fallbacks) == (0, 3)
    fleet.wait_idle_after_a_kill()

    assert stale.collect()[0] == 500
    check_every_pair(fleet, untouched)
    received = fleet.received()
    for one in one_each(fleet, prompt):
        one.check()
    fleet.wait_idle()
    assert received() == 2 * (prompt.prompt_tokens - 1)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_that_restarts_unseen_behind_a_cut_link_is_known_to_be_new(fleet, baseline, role):
    """As when a node reboots: no connection to its last life was ever closed."""
    prompt = baseline(900)
    fleet.ready()
    victim = next(worker for worker in reversed(fleet.workers) if worker.role == role)
    untouched = [program.process for program in (fleet.router, *fleet.workers) if program is not victim]
    check_every_pair(fleet, untouched)
    fleet.slow_links()
    with fleet.transfers_begun(among=links_of(fleet, victim)):
        requests = one_each(fleet, prompt)
    fleet.strike(victim, "cut off")
    victim.kill()
    victim.start()
    fleet.network.speed_up()
    for one in requests:
        one.check()
    until(victim.is_up, "the restart", 400, pause=0.5)
    fleet.heal()
    fleet.wait_idle(AFTER_A_CUT_SECONDS)
    check_every_pair(fleet, untouched)
