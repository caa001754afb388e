"""The replicas that the latest interval would have taken: `sizing`, at speeds learnt from the workers."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from kvbaton.capacity import costs, sizing
from kvbaton.capacity.readings import Interval, Usage
from kvbaton.capacity.sizing import Need, Targets
from kvbaton.protocol.descriptor import Role

# A replica is given up only if the rest could take this much more, so that a level load has one answer.
MARGIN = 1.15
# The intervals that give the lengths of prompts and answers, which change sooner than speeds do.
_RECENT = 12
# Those that show how uneven the load is. With more, one burst would raise the need at many polls.
_UNEVEN = 3
_BURSTS = 10  # the variation from which an Event speaks of them


class Estimate(NamedTuple):
    need: Need
    roomy: int  # the replicas for `MARGIN` times the demand
    evidence: str  # the figures behind it, as a clause

    def besides(self, unused: int) -> "Estimate":
        """With replicas that take no requests. At most twice the need: the next may fail as they did."""
        if (extra := min(unused, self.need.replicas)) <= 0:
            return self
        need = self.need._replace(replicas=self.need.replicas + extra)
        return Estimate(need, self.roomy + extra, f"routers hold {unused} out of rotation, {self.evidence}")


def estimate(role: Role, seen: Sequence[Interval], targets: Targets, clearing: float) -> Estimate:
    """Of the last of `seen`. A backlog is to be gone in `clearing` seconds."""
    if role == "prefill":
        recent = [each.roles[role] for each in seen[-_RECENT:]]
        token = _ratio(sum(usage.busy for usage in recent), sum(usage.computed for usage in recent))
        return _prompts(role, seen, token, targets, clearing)
    if not (token := _prompt_price(seen)):
        return _answers(seen, 0, targets, clearing)
    both = _answers(seen, token, targets, clearing), _prompts(role, seen, token, targets, clearing)
    return max(both, key=lambda each: each.need.replicas)._replace(roomy=max(each.roomy for each in both))


def _prompts(
    role: Role, seen: Sequence[Interval], token: float, targets: Targets, clearing: float
) -> Estimate:
    last, usage = seen[-1], seen[-1].roles[role]
    arriving, length = _arriving(role, seen)
    backlog = usage.backlog + last.queued * length
    speed, variation = sizing.PrefillSpeed(token, usage.engine.ranks), _variation(role, seen, length)
    # The model reads one prompt in an interval as a stream of them. With a rank each, none waits.
    prompts = max(1, last.admitted + max(last.unplaced, last.queued), usage.inflight)
    most = math.ceil(prompts / max(1, speed.ranks))

    def need(scale: float) -> Need:
        tokens = scale * (arriving + backlog / clearing)
        found = sizing.prefill(
            sizing.PrefillDemand(_ratio(tokens, length), tokens, variation), speed, targets
        )
        return found._replace(replicas=min(found.replicas, most))

    evidence = (
        f"{arriving:,.0f} prompt tokens arrive a second{', in bursts,' if variation >= _BURSTS else ''} "
        f"and {backlog:,.0f} wait, "
        f"where a replica computes {_ratio(speed.ranks, token):,.0f} a second"
    )
    return Estimate(need(1), need(MARGIN).replicas, evidence)


def _answers(seen: Sequence[Interval], token: float, targets: Targets, clearing: float) -> Estimate:
    """`token` is the seconds of a prompt token, where decode runs requests whole."""
    last, usage = seen[-1], seen[-1].roles["decode"]
    usages = [each.roles["decode"] for each in seen if each.roles["decode"].generated]
    if not usages:
        return Estimate(Need(1, "seats"), 1, "no answer is running")
    length = _ratio(*_totals([(each.roles["decode"].generated, each.admitted) for each in seen[-_RECENT:]]))
    # A full fleet's output says only that it is full. The demand includes what it has not begun.
    tokens = max(0, usage.generated + last.unanswered * length) / last.seconds
    tokens += last.queued * length / clearing
    # Prompts between the steps are taken out of each, and charged to the answers' tokens at the present mix.
    step, sequence = sizing.step_line(
        [(u.generated / u.steps, max(_step(u) - token * u.computed / u.steps, _step(u) / 10)) for u in usages]
    )
    sequence += token * _ratio(_arriving("decode", seen)[0], tokens)
    engine, ranks = usage.engine, max(1, usage.engine.ranks)
    speed = sizing.DecodeSpeed(step, sequence, engine.seats // ranks, engine.cache_tokens // ranks, ranks)
    # Cache is also held for requests that do not run yet, which weighs least when many do.
    context = _ratio(
        *_totals([(u.context * u.generated, u.generated) for u in usages[-_RECENT:] if u.context])
    )

    def need(scale: float) -> Need:
        return sizing.decode(sizing.DecodeDemand(scale * tokens, context), speed, targets)

    evidence = (
        f"answers ask for {tokens:,.0f} tokens a second, "
        f"at a token gap of {1000 * _step(usages[-1]):,.0f} ms and {context:,.0f} tokens of cache each"
    )
    return Estimate(need(1), need(MARGIN).replicas, evidence)


def _arriving(role: Role, seen: Sequence[Interval]) -> tuple[float, float]:
    """The prompt tokens a second that are the role's to compute, let in or not; and those of one request."""
    length = _ratio(*_totals([(each.roles[role].placed, each.admitted) for each in seen[-_RECENT:]]))
    last = seen[-1]
    return _ratio(last.roles[role].placed + last.unplaced * length, last.seconds), length


def _variation(role: Role, seen: Sequence[Interval], length: float) -> float:
    """`PrefillDemand.variation`, and never less than chance alone gives.

    A load that jumps between polls also jumps within one, where no figure shows it. The variance of an
    interval's tokens is twice the variation, times those tokens, times a prompt's. It is taken from the
    changes between neighbours, so that a trend does not count.
    """
    rates = [each.roles[role].placed / each.seconds for each in seen[-_UNEVEN:]]
    each_pair = [
        _ratio((after - before) ** 2 * seen[-1].seconds, 2 * length * (before + after))
        for before, after in itertools.pairwise(rates)
    ]
    return max(1, fmean(each_pair or [1]))


def _prompt_price(seen: Sequence[Interval]) -> float:
    """The seconds of a prompt token on decode, or 0 if it has lately had none to speak of."""
    usages = [each.roles["decode"] for each in seen]
    if sum(usage.computed for usage in usages[-_RECENT:]) <= sum(each.admitted for each in seen[-_RECENT:]):
        return 0
    runs = [
        (costs.Work(step=u.steps, token=u.computed, sequence=u.generated), u.busy) for u in usages if u.busy
    ]
    return costs.fit(runs).token


def _step(usage: Usage) -> float:
    """An answer also waits for what the engine does between its steps."""
    return max(usage.busy / usage.steps, usage.gap)


def _totals(pairs: Sequence[tuple[float, float]]) -> tuple[float, float]:
    return sum(first for first, _ in pairs), sum(second for _, second in pairs)


def _ratio(total: float, count: float) -> float:
    return total / count if total > 0 and count > 0 else 0
