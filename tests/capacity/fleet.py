"""A fleet whose figures a test dictates, polled by the autoscaler's own `decide`."""

from collections import Counter
from dataclasses import dataclass

from kvbaton.capacity.scaling import INTERVAL_SECONDS, Bounds, Memory, Policy, Replicas, decide
from kvbaton.capacity.sizing import Targets
from kvbaton.protocol.stats import EngineStats, FleetStats, Histogram, RouterStats, WorkerRow

TARGETS = Targets(first_token=2, token_gap=0.05)
PREFILL_SPEED = 10_000  # tokens a second
CACHE = 1_000_000  # tokens


@dataclass(frozen=True)
class Load:
    rate: float = 1  # requests a second
    prompt: int = 500  # tokens, as are the next three
    answer: int = 100
    backlog: int = 0  # that wait on prefill
    context: int = 600  # of cache, for a running answer
    step: float = 0.02  # seconds, whatever the batch
    sequence: float = 0  # and for each answer in it
    pause: float = 0  # between two steps
    queued: int = 0  # requests, in the router
    whole: bool = False  # decode computes the prompts


class Fleet:
    def __init__(
        self, prefill=1, decode=1, *, startup=60, least=1, most=64, devices=(1, 1), ranks=1, **policy
    ):
        self.ready_at = {"prefill": [0] * prefill, "decode": [0] * decode}  # of each replica
        roles = {role: Bounds(least, most, each) for role, each in zip(self.ready_at, devices, strict=True)}
        self.policy, self.memory, self.startup = Policy(roles, TARGETS, **policy), Memory(), startup
        self.now, self.steps, self.holding, self.draining = 0, [], None, Counter()
        self._done, self._served, self._ranks = {}, 0, ranks

    @property
    def counts(self):
        return tuple(map(len, self.ready_at.values()))

    def ready(self, role):
        return sum(at <= self.now for at in self.ready_at[role])

    def run(self, load, seconds, answers=lambda stats: [stats]):
        """`answers` makes what the routers say out of the true figures."""
        for _ in range(round(seconds / INTERVAL_SECONDS)):
            self.now += INTERVAL_SECONDS
            replicas = {
                role: Replicas(len(each), self.ready(role), self.draining[role], self.startup)
                for role, each in self.ready_at.items()
            }
            decision = decide(self.policy, answers(self._serve(load)), replicas, self.memory, self.now)
            self.memory, self.holding = decision.memory, decision.holding
            self.steps += [(self.now, step) for step in decision.steps]
            for role, count in decision.replicas.items():
                self.ready_at[role] = (self.ready_at[role] + [self.now + self.startup] * count)[:count]
        return self

    def _serve(self, load):
        """However few the replicas, each request is served by the next poll. So figures show the demand."""
        self._served += load.rate * INTERVAL_SECONDS
        rows = [self._row(role, n, load) for role in self.ready_at for n in range(self.ready(role))]
        ended = {"served": round(self._served)}
        return FleetStats(rows, RouterStats("router", self.now, "a/b", load.queued, ended, Histogram()))

    def _row(self, role, number, load):
        name, rate = f"{role}-{number}-{self.ready_at[role][number]}", load.rate / self.ready(role)
        done, running, backlog = self._done.setdefault(name, Counter()), 0, 0
        requests, seconds = rate * INTERVAL_SECONDS, INTERVAL_SECONDS * self._ranks
        prompts = requests * load.prompt if load.whole == (role == "decode") else 0
        if role == "prefill":
            backlog = load.backlog // self.ready(role)
            done.update(computed=prompts, steps=bool(prompts), busy=prompts / PREFILL_SPEED)
        elif tokens := requests * load.answer:
            left = max(1 - (tokens * load.sequence + prompts / PREFILL_SPEED) / seconds, 0.05)
            gap = (load.step + load.pause) / left
            running, handovers = max(1, round(rate * load.answer * gap)), 0 if load.whole else requests
            steps = min(seconds / gap, tokens)
            done.update(generated=tokens, steps=steps, busy=steps * (gap - load.pause))
            done.update(computed=prompts + handovers, handovers=handovers, waited=tokens * gap)
        stats = EngineStats(
            boot_id=name,
            ranks=self._ranks,
            seats=256,
            cache_tokens=CACHE,
            running=running,
            waiting=0,
            cache_used=running * load.context / CACHE,
            computed_tokens=round(done["computed"]),
            cached_tokens=0,
            received_tokens=0,
            generated_tokens=round(done["generated"]),
            busy_seconds=done["busy"],
            steps=round(done["steps"]),
            handovers=round(done["handovers"]),
            failed_handovers=0,
            wire_bytes=0,
            token_gaps=Histogram((), (round(done["generated"]),), done["waited"]),
        )
        return WorkerRow(name, role, "", None, 1, None, "ready", 0, backlog, stats)
