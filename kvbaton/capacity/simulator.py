"""Replays a trace on modelled engines, behind the router's own placement, loads and prefix index."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvbaton.capacity.engine import Clock, Engine, Job, Profile
from kvbaton.capacity.trace import Arrival, Trace
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import PROTOCOL_VERSION, Compatibility, Descriptor, Role
from kvbaton.protocol.prefixes import Prompt
from kvbaton.router.policy.index import PrefixIndex
from kvbaton.router.policy.load import Claim, Load
from kvbaton.router.policy.placement import Pair, Worker, place_pair, place_whole, seen

# From a change in a cache to the router's knowing of it.
REPORT_SECONDS = 0.1

# Given every rank, it returns a pair, or one rank to run the request whole.
Policy = Callable[[list[Worker]], Pair | Worker | None]


def routers_policy(workers: list[Worker]) -> Pair | Worker | None:
    return place_pair(workers) or place_whole(workers)


@dataclass(slots=True)
class Served:
    """What became of one request. Times are in seconds after its arrival."""

    arrival: Arrival
    prefill: str  # the id of the rank that computed its prompt
    decode: str
    cached: int = 0  # prompt tokens that were not computed
    travelled: int = 0
    first_token: float = math.nan
    last_token: float = math.nan
    longest_gap: float = 0
    held_up: float = 0  # for a seat or room on decode, with its prompt computed

    @property
    def token_gap(self) -> float:
        """The mean over its answer."""
        return (self.last_token - self.first_token) / max(1, self.arrival.answer_tokens - 1)


@dataclass(frozen=True)
class Outcome:
    served: Sequence[Served]  # in the trace's order
    busy: dict[str, float]  # each rank's seconds in steps, by id: prefill-0, ..., decode-0, ...

    @property
    def hit_rate(self) -> float:
        return sum(s.cached for s in self.served) / sum(s.arrival.prompt_tokens for s in self.served)


def simulate(
    trace: Trace,
    prefills: Sequence[Profile],
    decodes: Sequence[Profile],
    policy: Policy = routers_policy,
    until: Callable[[Served], bool] = lambda _: False,
) -> Outcome:
    """With no `prefills`, every request runs whole. The same arguments always give the same outcome.

    `until` sees each request that ends, and may stop the replay there.
    """
    if not decodes or not trace.arrivals:
        raise KvbatonError("A simulation needs at least one decode rank and one request.")
    longest = max(arrival.prompt_tokens + arrival.answer_tokens for arrival in trace.arrivals)
    smallest = min(profile.cache_tokens for profile in (*prefills, *decodes))
    if longest > smallest - smallest % trace.block_tokens:
        raise KvbatonError(
            f"The trace has a request of {longest} tokens, and a cache has {smallest}: "
            f"give each cache room for it, in whole blocks of {trace.block_tokens}."
        )
    router = Router(trace.block_tokens, prefills, decodes, policy)
    router.until = until
    for arrival in trace.arrivals:
        router.clock.at(arrival.at, router.arrive, arrival)
    router.clock.run()
    return Outcome(router.served, {name: member.engine.busy for name, member in router.members.items()})


class Member:
    """An engine, and what the router knows of it."""

    def __init__(self, router: "Router", name: str, role: Role, profile: Profile) -> None:
        self.name, self.costs, self.load = name, profile.costs, Load()
        self.engine = Engine(router.clock, profile, router.block_tokens, self._changed)
        self.ready = True  # it is given requests
        self.link_free = 0.0  # when it will have sent all that it has begun to
        self.about = Descriptor(
            *(
                role,
                name,
                Compatibility(PROTOCOL_VERSION, "", "", "", ""),
                (name,),
                True,
                name,
                1,
                "",
                "",
                "",
            ),
            *(router.block_tokens, profile.cache_tokens, 0),
            seats=profile.seats,
            cache_tokens=profile.cache_tokens,
        )
        self._router, self._reporting = router, False
        self._report()

    def _changed(self) -> None:
        if not self._reporting:
            self._reporting = True
            self._router.clock.at(self._router.clock.now + REPORT_SECONDS, self._report)

    def _report(self) -> None:
        self._reporting = False
        cache, index, rank = self.engine.cache, self._router.index, (self.name, 0)
        changes, cache.changes = cache.changes, {}
        index.removed(rank, [block for block, there in changes.items() if not there])
        index.stored(rank, [block for block, there in changes.items() if there])
        self.load.reported(self.engine.room)


class Router:
    """The router's policy code on simulated time. Members may be added while it runs."""

    def __init__(
        self, block_tokens: int, prefills: Sequence[Profile], decodes: Sequence[Profile], policy: Policy
    ) -> None:
        self.clock, self.index, self.block_tokens = Clock(), PrefixIndex(), block_tokens
        self.served: list[Served] = []
        self.until: Callable[[Served], bool] = lambda _: False
        roles: dict[Role, Sequence[Profile]] = {"prefill": prefills, "decode": decodes}
        self.members = {
            f"{role}-{number}": Member(self, f"{role}-{number}", role, profile)
            for role, profiles in roles.items()
            for number, profile in enumerate(profiles)
        }
        self._policy, self._turns = policy, itertools.count(1)

    def arrive(self, arrival: Arrival) -> None:
        prompt = Prompt(arrival.prompt_tokens, arrival.blocks, self.block_tokens)
        held = self.index.held(prompt)
        chosen = self._policy(
            [
                seen(name, "", member.about, 0, member.load, prompt, held.get((name, 0), 0), False)
                for name, member in self.members.items()
                if member.ready
            ]
        )
        assert chosen, "every rank here can run a request whole"
        source, target = (chosen.prefill, chosen.decode) if isinstance(chosen, Pair) else (chosen, chosen)
        served = Served(arrival, source.id, target.id)
        self.served.append(served)
        if source is target:
            job = self._answer(served, target, computes=True)
        else:
            job = self._prefill(served, source, self._answer(served, target, computes=False))
        member = self.members[source.id]
        self.clock.at(self.clock.now + member.costs.request, member.engine.submit, job)

    def _claim(self, worker: Worker, computes: bool) -> tuple[Claim, Callable[[], None]]:
        claim = Claim(self.members[worker.id].load, next(self._turns), worker.uncached, computes=computes)
        ended = self.index.expect((worker.id, 0), worker.prompt)

        def close() -> None:
            claim.close()
            ended(True)

        return claim, close

    def _answer(self, served: Served, worker: Worker, computes: bool) -> Job:
        arrival, (claim, close) = served.arrival, self._claim(worker, computes)

        def first() -> None:
            claim.result()
            served.first_token = self.clock.now - arrival.at
            if computes:
                served.cached = job.cached

        def last() -> None:
            close()
            served.last_token = self.clock.now - arrival.at
            served.longest_gap = job.longest_gap
            self.members[worker.id].engine.release(job)
            if self.until(served):
                self.clock.stop()

        answer = max(1, arrival.answer_tokens)
        job = Job(arrival.prompt_tokens, answer, arrival.blocks, not computes, on_first=first, on_last=last)
        return job

    def _prefill(self, served: Served, worker: Worker, load: Job) -> Job:
        """Decode makes room once prefill has scheduled the prompt, and KV travels beside the computing."""
        clock, source, target = self.clock, self.members[worker.id], self.members[served.decode]
        claim, close = self._claim(worker, computes=True)
        moments: dict[str, float] = {}

        def reached(moment: str) -> None:
            moments[moment] = clock.now
            if len(moments) == 2:
                served.held_up = clock.now - moments["computed"]
                served.travelled = load.tokens - 1 - load.cached
                began = max(moments["room"] + source.costs.step, source.link_free)
                sent = began + source.costs.travel * served.travelled
                source.link_free = max(sent, clock.now)
                clock.at(source.link_free + source.costs.handover, commit)

        def computed() -> None:
            claim.result()
            close()
            served.cached = job.cached
            reached("computed")

        def commit() -> None:
            source.engine.release(job)
            target.engine.received(load)

        load.on_admitted = lambda: reached("room")
        job = Job(
            load.tokens, 1, load.blocks, on_admitted=lambda: target.engine.submit(load), on_last=computed
        )
        return job
