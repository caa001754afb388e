"""The autoscaler's decisions: a pure function from what the routers report to the replicas of each role.

Each poll yields the replicas that its interval would have taken. A role is given the count that would have
been enough for nearly all the requests of a window that is several start-ups long. So a rise is followed
within a few polls, and what bursts take is kept between them, since no replica starts in time for one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import NamedTuple

from kvbaton.capacity import needs, readings
from kvbaton.capacity.needs import Estimate
from kvbaton.capacity.readings import Interval, Reading
from kvbaton.capacity.sizing import Targets
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.stats import FleetStats

INTERVAL_SECONDS = 5.0  # between polls
# Over a longer one, a burst is lost in the mean.
LONGEST_INTERVAL = 60.0
# A replica that is given up too soon costs a start-up of missed targets, so the window is so many of those.
WINDOW_STARTUPS, SHORTEST_WINDOW, LONGEST_WINDOW = 10, 600.0, 1800.0
USUAL_STARTUP = 60.0  # until one has been seen
# A role asks for at most so many times its ready replicas: clients that retry make a shortage look endless.
GROWTH = 2
# A burst is over before a replica can start for it. So a count must be needed at so many polls of a window.
# If they come in a row, it is met however few of the window's requests they touch.
REPEATS = 6
PAUSE = 30.0  # seconds between two steps down
_LEARNT_FROM = 120  # intervals
_POLLS_FOR_A_BURST = 20  # on the way down, one poll in so many may be passed over


class Bounds(NamedTuple):
    least: int  # 1 or more
    most: int
    devices: int = 1  # of one replica


class Policy(NamedTuple):
    roles: Mapping[Role, Bounds]  # only decode, where nothing is split
    targets: Targets
    budget: int | None = None  # devices, of both roles together. The minimums come first
    window: float | None = None  # seconds, in place of the one that follows from the start-up


class Replicas(NamedTuple):
    wanted: int  # what is asked for now, started or not
    ready: int
    draining: int = 0  # no longer wanted, but still on their devices
    startup: float | None = None  # the seconds that the newest ready one took


class Step(NamedTuple):
    role: Role
    before: int
    after: int
    why: str  # one sentence


class Wish(NamedTuple):
    replicas: int
    why: str
    past: bool = False  # the latest polls needed no more than the role has


class Sample(NamedTuple):
    at: float
    seconds: float
    requests: int  # that met this interval's conditions
    estimate: Estimate


@dataclass(frozen=True)
class Memory:
    """With a new one, a role grows only after `REPEATS` polls, and shrinks only after a whole window."""

    polled: float = -math.inf
    reading: Reading | None = None
    holding: str | None = None
    intervals: tuple[Interval, ...] = ()  # the latest in which anything happened
    samples: Mapping[Role, tuple[Sample, ...]] = field(default_factory=dict)
    targets: Targets | None = None  # that the samples were sized for
    raised: Mapping[Role, float] = field(default_factory=dict)  # when each role last was
    lowered: Mapping[Role, float] = field(default_factory=dict)


class Decision(NamedTuple):
    replicas: dict[Role, int]
    steps: tuple[Step, ...]
    holding: str | None  # why the load is not being followed, in a sentence that has no changing numbers
    memory: Memory  # for the next call


def window(policy: Policy, replicas: Replicas) -> float:
    """The seconds that a role looks back, and for which it does not shrink after it has grown."""
    return policy.window or min(max(WINDOW_STARTUPS * _startup(replicas), SHORTEST_WINDOW), LONGEST_WINDOW)


def decide(
    policy: Policy,
    routers: Sequence[FleetStats | None],
    replicas: Mapping[Role, Replicas],
    memory: Memory,
    now: float,
) -> Decision:
    """`routers` has each router's answer, or None for one that gave none. `now` never goes back."""
    measured = False
    if now - memory.polled >= INTERVAL_SECONDS / 2:  # a shorter interval is mostly noise
        memory = _observed(policy, routers, replicas, memory, now)
        measured = memory.holding is None
    steps = _corrections(policy, replicas)
    if measured and not steps:
        steps = _steps(policy, replicas, memory, now)
    counts = {role: replicas[role].wanted for role in policy.roles} | {s.role: s.after for s in steps}
    memory = replace(
        memory,
        raised={**memory.raised, **{step.role: now for step in steps if step.after > step.before}},
        lowered={**memory.lowered, **{step.role: now for step in steps if step.after < step.before}},
    )
    return Decision(counts, tuple(steps), memory.holding and f"Holding still: {memory.holding}.", memory)


def share(policy: Policy, wishes: Mapping[Role, int]) -> dict[Role, int]:
    """Within the bounds and the budget. Each replica goes to the role with the least part of its wish."""
    roles = policy.roles
    counts = {role: bounds.least for role, bounds in roles.items()}
    while short := [role for role in roles if counts[role] < min(wishes[role], roles[role].most)]:
        spare = _spare(policy, counts)
        if not (fitting := [role for role in short if roles[role].devices <= spare]):
            break
        counts[min(fitting, key=lambda role: counts[role] / wishes[role])] += 1
    return counts


def _observed(
    policy: Policy,
    routers: Sequence[FleetStats | None],
    replicas: Mapping[Role, Replicas],
    memory: Memory,
    now: float,
) -> Memory:
    before, memory = memory.reading, replace(memory, polled=now)
    try:
        reading = readings.read(routers)
    except readings.Unknown as unknown:
        return replace(memory, holding=str(unknown))
    try:
        if before is None:
            raise readings.Unknown("the load has yet to be measured")
        interval = readings.between(before, reading, policy.roles)
        if interval.seconds > LONGEST_INTERVAL:
            raise readings.Unknown("the last figures are too old to count from")
    except readings.Unknown as unknown:
        kept = before if isinstance(unknown, readings.Stale) else reading
        return replace(memory, reading=kept, holding=str(unknown))

    seen = (*(each for each in memory.intervals if each.roles.keys() == policy.roles.keys()), interval)
    samples, known = {}, memory.samples if memory.targets == policy.targets else {}
    for role, usage in interval.roles.items():
        span = window(policy, replicas[role])
        estimate = needs.estimate(role, seen, policy.targets, _startup(replicas[role]))
        estimate = estimate.besides(min(replicas[role].ready, replicas[role].wanted) - reading.serving(role))
        requests = max(interval.admitted + interval.unplaced, usage.inflight)
        earlier = (sample for sample in known.get(role, ()) if sample.at > now - span)
        samples[role] = (*earlier, Sample(now, interval.seconds, requests, estimate))
    idle = not interval.admitted and not any(usage.steps for usage in interval.roles.values())
    seen = seen[:-1] if idle else seen[-_LEARNT_FROM:]
    return replace(
        memory, reading=reading, holding=None, intervals=seen, samples=samples, targets=policy.targets
    )


def _corrections(policy: Policy, replicas: Mapping[Role, Replicas]) -> list[Step]:
    """Bounds and the budget hold whatever the load, and whether or not it is known."""
    wanted = {role: replicas[role].wanted for role in policy.roles}
    steps = []
    for role, count in share(policy, wanted).items():
        if count > wanted[role]:
            steps.append(_step(role, wanted[role], count, "that is its minimum"))
        elif count < wanted[role]:
            why = "that is its maximum" if count == policy.roles[role].most else _budget(policy)
            steps.append(_step(role, wanted[role], count, why))
    return steps


def _steps(policy: Policy, replicas: Mapping[Role, Replicas], memory: Memory, now: float) -> list[Step]:
    wishes = {role: _wish(policy, memory.samples[role], replicas[role]) for role in policy.roles}
    wished = {role: wish.replicas for role, wish in wishes.items()}
    shares = share(policy, wished)
    held = {role: replicas[role].wanted + replicas[role].draining for role in policy.roles}
    steps = []
    for role, bounds in policy.roles.items():
        wanted, ready, _, _ = state = replicas[role]
        if shares[role] > wanted:
            # The window remembers a peak in order to keep its replicas, and not to go on adding to them.
            if wishes[role].past:
                continue
            room = wanted + _spare(policy, held) / bounds.devices
            if (count := int(min(shares[role], room, max(GROWTH * ready, ready + 2)))) > wanted:
                held[role] += count - wanted
                why = wishes[role].why
                if count < wished[role]:
                    why += f"; it could use {wished[role]}, but " + (
                        f"{count} is its maximum"
                        if count == bounds.most
                        else _budget(policy)
                        if count + 1 > min(shares[role], room)
                        else f"only {ready} are ready so far"
                    )
                steps.append(_step(role, wanted, count, why))
        elif _may_shrink(policy, role, state, memory, now):
            samples = memory.samples[role]
            # In a short window, as many polls as it takes to grow would be no burst but most of the load.
            repeats = min(REPEATS, 1 + len(samples) // _POLLS_FOR_A_BURST)
            roomy = _enough(samples, [each.estimate.roomy for each in samples], policy.targets, repeats)
            roomy = max(roomy, samples[-1].estimate.roomy, wished[role])
            # Speeds are known only near the present load, so it goes down by a third at most.
            count = max(share(policy, wished | {role: roomy})[role], wanted - math.ceil(wanted / 3))
            if count < wanted:
                why = (
                    f"{roomy} would have been enough, with room to spare, for the last "
                    f"{window(policy, state):.0f} s"
                    if roomy <= count
                    else f"both roles want more, and {_budget(policy)}"
                )
                steps.append(_step(role, wanted, count, why))
    return steps


def _wish(policy: Policy, samples: Sequence[Sample], replicas: Replicas) -> Wish:
    """The replicas that a role should have, and why."""
    counts = [sample.estimate.need.replicas for sample in samples]
    repeats = min(REPEATS, math.ceil(window(policy, replicas) / INTERVAL_SECONDS / 2))
    enough = _enough(samples, counts, policy.targets, repeats)
    if len(counts) >= repeats:
        enough = max(enough, min(counts[-repeats:]))
    # A replica that is asked for now serves the load of one start-up from now. Medians pass over bursts.
    now, startup = samples[-1].at, _startup(replicas)
    span = max(min(startup, window(policy, replicas) / 3), 6 * INTERVAL_SECONDS)
    thirds = [
        [count for count, sample in zip(counts, samples, strict=True) if (now - sample.at) // span == ago]
        for ago in (2, 1, 0)
    ]
    if all(thirds):
        first, second, last = map(median_low, thirds)
        rise = min(second - first, last - second) / span
        if (coming := last + int(rise * (span / 2 + startup))) > max(enough, last):
            return Wish(
                coming,
                f"its need has risen from {first} to {last} in {2 * span:.0f} s, "
                f"and a replica takes {startup:.0f} s to start",
            )
    # The figures that are told are those of the latest poll that needed this count, and not of a worse one.
    told = min(reversed(samples), key=lambda each: abs(each.estimate.need.replicas - enough))
    need, _, evidence = told.estimate
    if told.at < now:
        evidence = f"as of {now - told.at:.0f} s ago, {evidence}"
    hopeless = "" if need.reachable else ", though even an idle replica misses that target"
    past = max(counts[-repeats:]) <= replicas.wanted
    return Wish(enough, f"{evidence}, and the limit is the {need.limit}{hopeless}", past)


def _enough(samples: Sequence[Sample], counts: Sequence[int], targets: Targets, repeats: int) -> int:
    """The fewest that reach `counts`, one for each sample, for the targets' share of the requests.

    A count that fewer than `repeats` samples need is passed over.
    """
    spared = (1 - targets.share) * sum(sample.requests for sample in samples)
    highest = sorted(zip(counts, (sample.requests for sample in samples), strict=True), reverse=True)
    for seen, (count, requests) in enumerate(highest, 1):
        if (spared := spared - requests) < 0 and seen >= repeats:
            return count
    return 1


def _may_shrink(policy: Policy, role: Role, replicas: Replicas, memory: Memory, now: float) -> bool:
    span = window(policy, replicas)
    return (
        sum(sample.seconds for sample in memory.samples[role]) >= 0.9 * span
        and now - memory.raised.get(role, -math.inf) >= span
        and now - memory.lowered.get(role, -math.inf) >= min(span, PAUSE)
    )


def _spare(policy: Policy, counts: Mapping[Role, int]) -> float:
    """Devices."""
    if policy.budget is None:
        return math.inf
    return policy.budget - sum(counts[role] * bounds.devices for role, bounds in policy.roles.items())


def _startup(replicas: Replicas) -> float:
    return USUAL_STARTUP if replicas.startup is None else max(replicas.startup, INTERVAL_SECONDS)


def _budget(policy: Policy) -> str:
    return f"the budget of {policy.budget} devices leaves it no more"


def _step(role: Role, before: int, after: int, why: str) -> Step:
    return Step(role, before, after, f"Scaling {role} from {before} to {after}: {why}.")
