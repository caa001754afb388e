"""The simulator with a fleet that changes: replicas take time to start, and drain before they go.

It adds the router's queue, which sheds, and its figures. The autoscaler sees those and nothing else.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvbaton.capacity import scaling
from kvbaton.capacity.engine import Job, Profile
from kvbaton.capacity.scaling import Memory, Policy, Replicas, Step
from kvbaton.capacity.simulator import Member, Router, Served, routers_policy
from kvbaton.capacity.trace import Arrival, Trace
from kvbaton.protocol.cluster import MAX_QUEUE, SETTLE_SECONDS
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.stats import EngineStats, FleetStats, Histogram, RouterStats, WorkerRow
from kvbaton.router.policy.placement import Worker
from kvbaton.router.workers.admission import CALM_SECONDS, OVERLOAD_CUT


@dataclass
class Run:
    served: list[Served]  # every request but those that were shed
    steps: list[tuple[float, Step]] = field(default_factory=list)
    replica_seconds: float = 0  # from being asked for to having left

    @property
    def turns(self) -> int:
        """Steps that go the other way than the role's last did."""
        roles = {step.role for _, step in self.steps}
        ways = [[s.after > s.before for _, s in self.steps if s.role == role] for role in roles]
        return sum(one != other for each in ways for one, other in itertools.pairwise(each))


@dataclass
class _Replica:
    role: Role
    asked: float
    member: Member | None = None  # once it has started
    leaves: float = math.inf  # the soonest, once it drains
    handovers: int = 0


def replay(trace: Trace, profile: Profile, counts: Mapping[Role, int], policy: Policy, startup: float) -> Run:
    """`counts` are ready at the start. Time is counted to the last arrival."""
    fleet = _Fleet(trace, profile, startup)
    for role, count in counts.items():
        for _ in range(count):
            fleet.start(fleet.ask(role))
    for arrival in trace.arrivals:
        fleet.clock.at(arrival.at, fleet.knock, arrival)
    for tick in range(math.ceil(fleet.end / scaling.INTERVAL_SECONDS)):
        fleet.clock.at(tick * scaling.INTERVAL_SECONDS, fleet.poll, policy)
    fleet.clock.run()
    for name in list(fleet.replicas):
        fleet.remove(name)
    return fleet.run


class _Fleet(Router):
    def __init__(self, trace: Trace, profile: Profile, startup: float) -> None:
        super().__init__(trace.block_tokens, (), (), routers_policy)
        self.run, self.end = Run(self.served), trace.arrivals[-1].at
        self.replicas: dict[str, _Replica] = {}
        self._profile, self._startup = profile, startup
        self._names, self._memory = itertools.count(), Memory()
        self._queue: deque[Arrival] = deque()
        self._ended: Counter[str] = Counter()
        self._refusals, self._calm_at = 0, 0.0

    def knock(self, arrival: Arrival) -> None:
        """As `admission.Gate` does."""
        if self.clock.now >= self._calm_at:
            self._refusals = 0
        limit = MAX_QUEUE if self._refusals < MAX_QUEUE else math.ceil(MAX_QUEUE / OVERLOAD_CUT)
        if len(self._queue) >= limit:
            self._ended["shed"] += 1
            self._refusals, self._calm_at = self._refusals + 1, self.clock.now + CALM_SECONDS
        else:
            self._queue.append(arrival)
            self._admit()

    def _admit(self) -> None:
        while self._queue:
            loads = [m.load for m in self.members.values() if m.ready and m.about.role == "decode"]
            if sum(load.inflight for load in loads) >= len(loads) * self._profile.seats or not any(
                load.free is None or load.free > 0 or not load.inflight for load in loads
            ):
                return
            self.arrive(self._queue.popleft())

    def _answer(self, served: Served, worker: Worker, computes: bool) -> Job:
        job = super()._answer(served, worker, computes)
        on_first, on_last = job.on_first, job.on_last

        def first() -> None:
            on_first()
            self.replicas[worker.id].handovers += not computes

        def last() -> None:
            on_last()
            self._ended["served"] += 1
            if self._queue:  # once the room that it leaves has been reported
                self.clock.at(self.clock.now + 0.11, self._admit)

        job.on_first, job.on_last = first, last
        return job

    def ask(self, role: Role) -> str:
        name = f"{role}-{next(self._names)}"
        self.replicas[name] = _Replica(role, self.clock.now)
        return name

    def start(self, name: str) -> None:
        if replica := self.replicas.get(name):
            self.members[name] = replica.member = Member(self, name, replica.role, self._profile)
            self._admit()

    def remove(self, name: str) -> None:
        replica = self.replicas.pop(name)
        self.members.pop(name, None)
        self.run.replica_seconds += min(self.clock.now, self.end) - replica.asked

    def poll(self, policy: Policy) -> None:
        now = self.clock.now
        for name, replica in list(self.replicas.items()):
            if (member := replica.member) and now >= replica.leaves and not member.load.inflight:
                self.remove(name)
        staying: dict[Role, list[str]] = {}
        states = {}
        for role in policy.roles:
            own = {name: each for name, each in self.replicas.items() if each.role == role}
            staying[role] = names = [name for name, each in own.items() if each.leaves == math.inf]
            ready = sum(name in self.members for name in names)
            states[role] = Replicas(len(names), ready, len(own) - len(names), self._startup)
        decision = scaling.decide(policy, [self._stats()], states, self._memory, now)
        self._memory = decision.memory
        for step in decision.steps:
            self.run.steps.append((now, step))
            for _ in range(step.after - step.before):
                self.clock.at(now + self._startup, self.start, self.ask(step.role))
            for name in staying[step.role][step.after :]:  # the newest
                if member := self.members.get(name):
                    member.ready, self.replicas[name].leaves = False, now + SETTLE_SECONDS
                else:
                    self.remove(name)

    def _stats(self) -> FleetStats:
        rows = []
        for name, member in self.members.items():
            engine, load, replica = member.engine, member.load, self.replicas[name]
            stats = EngineStats(
                boot_id=name,
                ranks=1,
                seats=self._profile.seats,
                cache_tokens=self._profile.cache_tokens,
                running=engine.running,
                waiting=engine.waiting,
                cache_used=1 - engine.cache.free * self.block_tokens / self._profile.cache_tokens,
                computed_tokens=engine.computed,
                cached_tokens=engine.cached,
                received_tokens=engine.received_tokens,
                generated_tokens=engine.generated,
                busy_seconds=engine.busy,
                steps=engine.steps,
                handovers=replica.handovers,
                failed_handovers=0,
                wire_bytes=0,
                token_gaps=Histogram(),  # here a gap is a step, which the two counts above give
            )
            state = "ready" if member.ready else "draining"
            rows.append(
                WorkerRow(name, replica.role, "", None, 1, None, state, load.inflight, load.backlog, stats)
            )
        router = RouterStats("router", self.clock.now, "", len(self._queue), dict(self._ended), Histogram())
        return FleetStats(rows, router)
