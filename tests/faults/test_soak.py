"""Random requests and cancels, while one worker after another is lost. The figures are printed."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.baselines import ANSWER_TOKENS
from tests.faults.client import UNRESUMABLE, Request
from tests.faults.fleet import AFTER_A_CUT_SECONDS, until

pytestmark = pytest.mark.faults
SEED = 1
CLIENTS = 16
WORDS = (1, 30, 127, 128, 129, 200, 300, 900)  # around a block's end, and over several chunks
STEP_SECONDS = 0.03  # a tiny model's answers would otherwise be over before a fault could find them
# Role, fault, and whether it lasts until the deadlines have passed. Else it is undone within 3 s.
BRIEF = tuple(itertools.product(("prefill", "decode"), ("killed", "frozen", "cut off"), [False]))
LASTING = tuple(itertools.product(("prefill", "decode"), ("frozen", "cut off"), [True]))
WARM_UP_REQUESTS = 100
# For each program. One thread or socket lost per fault, or 16 KiB per request of the full soak, is more.
GROWTH = {"MiB": 24, "threads": 2, "sockets": 6}
# From a decode rank to each prefill rank. Mooncake never closes those to one that has died.
POOLED_CONNECTIONS = 4


class Load:
    """Clients that each send one request after another, until there are `count` and they `may_end`."""

    def __init__(self, url, prompts, count, seed):
        self.requests = []
        self._url, self._prompts, self._count = url, prompts, count
        self._random, self._lock, self.may_end = random.Random(seed), threading.Lock(), False

    def __enter__(self):
        self._threads = ThreadPoolExecutor(CLIENTS)
        self._clients = [self._threads.submit(self._client) for _ in range(CLIENTS)]
        return self

    def __exit__(self, kind, *_):
        self.may_end, self._count = True, 0 if kind else self._count
        self._threads.shutdown()
        for client in self._clients:
            client.result()

    def left(self):
        return self._count - len(self.requests)

    def open(self):
        return [one for one in self.requests if not one.ending]

    def _client(self):
        while True:
            with self._lock:
                if self.may_end and self.left() <= 0:
                    return
                request, patience = self._draw()
                self.requests.append(request)
            if not request.wait(patience).ending:
                request.leave()
            request.wait()

    def _draw(self):
        """A request, and the seconds after which its client leaves."""
        draw = self._random
        prompt, fields = draw.choice(self._prompts), {"max_tokens": draw.randint(1, ANSWER_TOKENS)}
        fields["stream"] = draw.random() < 0.75
        if draw.random() < 0.1:
            fields |= UNRESUMABLE
        if draw.random() < 0.25:
            fields["cache_salt"] = "shared"  # so that blocks which a fault had spoilt would be used again
        if draw.random() < 0.1:
            fields["leave_after"] = draw.randint(1, fields["max_tokens"])
        return Request(self._url, prompt, **fields), draw.uniform(0, 0.5) if draw.random() < 0.1 else None


def lose_and_regain(fleet, load, victim, fault, seconds):
    """The fault lasts so long, or with None until the requests that it caught have ended regardless."""
    until(lambda: victim.state()["running"] or not load.open(), f"{victim} to be at work", 60)
    fleet.strike(victim, fault)
    caught = load.open()
    if seconds is not None:
        time.sleep(seconds)
        fleet.heal()
    for request in caught:
        request.wait()
    fleet.heal()
    fleet.ready()
    fleet.pace(STEP_SECONDS, fleet.decodes)


def footprints(programs):
    time.sleep(3)  # the router keeps an idle connection for 2 s
    return {program.name: program.footprint() for program in programs}


def verdicts(requests):
    return Counter(
        wrong=sum(not one.is_right() for one in requests),
        hung=sum(one.ending == "hung" for one in requests),
        failed=sum(one.ending == "broken" or (one.ending == "failed" and one.resumable) for one in requests),
    )


@pytest.fixture
def prompts(baseline):
    with ThreadPoolExecutor(CLIENTS) as threads:
        return list(threads.map(lambda kind: baseline(*kind), itertools.product(WORDS, (False, True))))


def test_the_soak_would_notice_two_swapped_heads(fleet, prompts):
    fleet.ready()
    try:
        for worker in fleet.prefills:
            worker.ranks("swap_heads")
        # Of a prompt of one token, no KV is sent.
        requests = [Request(fleet.router.url, prompt) for prompt in prompts if prompt.prompt_tokens > 1]
        assert {one.wait().ending for one in requests} == {"served"}
    finally:
        for worker in fleet.prefills:
            worker.ranks("mend")
    assert verdicts(requests)["wrong"] == len(requests)
    fleet.wait_idle()


@pytest.mark.parametrize(
    ("count", "kinds"),
    [
        pytest.param(200, BRIEF, id="short"),
        pytest.param(2000, BRIEF + LASTING, id="full", marks=pytest.mark.slow),
    ],
)
def test_soak(fleet, prompts, say, count, kinds):
    """It goes on until there have been `count` requests, and a fault of each kind."""
    fleet.ready()
    fleet.pace(STEP_SECONDS, fleet.decodes)
    router, draw = fleet.router, random.Random(SEED)
    # These are never killed, since a restart would hide what they leak.
    watched = (router, fleet.prefills[0], fleet.decodes[0])
    with Load(router.url, prompts, WARM_UP_REQUESTS, SEED - 1) as warm_up:
        pass
    fleet.wait_idle()
    before, received, began = footprints(watched), fleet.received(), time.monotonic()
    counts = {name: router.count(name) for name in ("failures", "interruptions", "fallbacks")}

    struck, memory = Counter(), []
    with Load(router.url, prompts, count, SEED) as load:
        faults = (fault for _ in itertools.count() for fault in draw.sample(kinds, len(kinds)))
        while not load.may_end or load.left() > 4 * CLIENTS:
            role, fault, lasts = next(faults)
            workers = fleet.prefills if role == "prefill" else fleet.decodes
            victim = workers[1] if fault == "killed" else draw.choice(workers)
            received()  # a worker's count dies with it
            lose_and_regain(fleet, load, victim, fault, None if lasts else draw.uniform(0.5, 3))
            struck[f"{role} {fault}{' past the deadlines' * lasts}"] += 1
            memory.append({program.name: program.footprint()["MiB"] for program in watched})
            load.may_end = struck.total() >= len(kinds)
    seconds, requests = time.monotonic() - began, load.requests
    counts = {name: int(router.count(name) - start) for name, start in counts.items()}
    found = verdicts([*warm_up.requests, *requests])
    say(f"{len(requests)} requests in {seconds:.0f} s: {dict(Counter(one.ending for one in requests))}")
    say(f"{struck.total()} faults: {dict(sorted(struck.items()))}\nthe router counted {counts}")
    say(f"wrong texts {found['wrong']}, hangs {found['hung']}, failures of resumable ones {found['failed']}")
    assert not found.total(), [one for one in requests if verdicts([one]).total()]
    assert all("presence_penalty" in one.error for one in requests if one.ending == "failed")

    fleet.wait_idle(AFTER_A_CUT_SECONDS)
    after = footprints(watched)
    fresh = (one for one in requests if one.ending == "served" and one.body["cache_salt"] != "shared")
    due, got = sum(one.baseline.prompt_tokens - 1 for one in fresh), received()
    say(f"tokens handed over {got:.0f}, where the answers with no prefix hit needed {due}; nothing is held")
    for name, figures in after.items():
        changes = (f"{before[name][what]} -> {figure} {what}" for what, figure in figures.items())
        say(f"{name}: {', '.join(changes)}; MiB after each fault: {[each[name] for each in memory]}")
    assert got >= due
    assert counts["failures"] + counts["interruptions"] > 0, "no fault caught a request"
    assert counts["fallbacks"] <= len(requests) // 100
    for name in after:
        kills = struck["prefill killed"] if name.startswith("decode") else 0
        for what, limit in (GROWTH | {"dead sockets": POOLED_CONNECTIONS * kills}).items():
            assert after[name][what] - before[name][what] <= limit, (name, what)
