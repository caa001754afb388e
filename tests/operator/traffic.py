"""A `World` with requests in it, whose routers' figures reach the operator's real `Autoscaler`.

`tests/cluster/test_autoscaling.py` does the same with real engines.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from kvbaton.operator.autoscaler import Autoscaler
from kvbaton.protocol.stats import EngineStats, FleetStats, Histogram, RouterStats, WorkerRow
from tests.operator.world import TICK, World

PROMPT, ANSWER = 200, 100  # tokens
TOKEN, STEP, SEATS = 0.001, 0.02, 10  # so an engine of either role is full at 5 requests a second


class Traffic(World):
    idle_tick = TICK

    def __init__(self, **spec):
        super().__init__(**spec)
        self.rate, self.silent = 0, False
        self._done, self._requests = defaultdict(Counter), Counter()
        self.restart_operator()

    def restart_operator(self):
        self.autoscaler = Autoscaler()
        return self

    def at(self, rate):
        """Requests a second."""
        self.rate = rate
        return self

    @property
    def engines(self):
        return tuple(len(self.serving(role)) for role in ("prefill", "decode"))

    def told(self, *reasons):
        return [event.message for event in self.events if event.reason in reasons]

    def operate(self):
        answer = None if self.silent else self._serve()
        self.autoscaler.hear([answer], self.now, f"no answer at {self.now}" if self.silent else "")
        self.observed = replace(self.observed, advice=self.autoscaler.advice)
        self.autoscaler.ask(super().operate().question)

    def _serve(self):
        engines = {role: self.serving(role) for role in ("prefill", "decode")}
        rate = min(self.rate, *(5 * len(pods) for role, pods in engines.items() if pods or role == "decode"))
        self._requests += Counter(served=round(rate * TICK), shed=round((self.rate - rate) * TICK))
        rows = [self._row(role, pod, rate / len(pods)) for role, pods in engines.items() for pod in pods]
        return FleetStats(rows, RouterStats("boot", self.now, "a/b", 0, dict(self._requests), Histogram()))

    def _row(self, role, pod, rate):
        done, requests, running = self._done[pod["metadata"]["uid"]], rate * TICK, 0
        if role == "prefill":
            done += Counter(computed=requests * PROMPT, steps=requests, busy=requests * PROMPT * TOKEN)
        elif rate:
            done += Counter(generated=requests * ANSWER, steps=TICK / STEP, busy=TICK)
            running = round(rate * ANSWER * STEP)
        stats = EngineStats(
            boot_id=pod["metadata"]["uid"],
            ranks=1,
            seats=SEATS,
            cache_tokens=0,
            running=running,
            waiting=0,
            cache_used=0,
            computed_tokens=round(done["computed"]),
            cached_tokens=0,
            received_tokens=0,
            generated_tokens=round(done["generated"]),
            busy_seconds=done["busy"],
            steps=round(done["steps"]),
            handovers=0,
            failed_handovers=0,
            wire_bytes=0,
            token_gaps=Histogram(),
        )
        return WorkerRow(pod["metadata"]["name"], role, "", None, 1, None, "ready", running, 0, stats)
