"""From what can be timed through a router to each role's costs."""

from collections.abc import Sequence
from typing import NamedTuple

from kvbaton.capacity import costs
from kvbaton.capacity.costs import Costs, Work, first_token, seconds, token_gap

# A lone prompt that takes this many times its computing has been waiting for the link.
_LINK_BOUND = 1.5
# At 0 every prompt's error counts in proportion to its time, and at 1 it counts in seconds.
_LENGTH_BIAS = 0.75


class Lone(NamedTuple):
    """A prompt on an idle fleet."""

    tokens: int
    first_token: float  # seconds, at the client
    computing: float = 0  # if it was handed over: prefill's seconds in steps


class Batch(NamedTuple):
    """Answers that run together on each decode rank."""

    answers: int
    context: float  # the mean tokens before each
    gap: float  # seconds for each token


class Fitted(NamedTuple):
    costs: Costs
    error: float  # relative and weighted, on the run that they suit least


def decode(whole: Sequence[Lone], batches: Sequence[Batch], chunk: int) -> Fitted:
    runs = [(first_token(each.tokens, chunk), each.first_token) for each in whole]
    return _fitted(runs, [(token_gap(each.answers, each.context), each.gap) for each in batches])


def prefill(split: Sequence[Lone], chunk: int, decodes: Costs, probed: float) -> Fitted:
    """`split` is in order of length. `probed` is a token's seconds on the link by the probe, or 0.

    A link that keeps up is hidden behind the computing, so only the probe can time it.
    """
    runs = [(first_token(each.tokens, chunk)._replace(request=0), each.computing) for each in split]
    own, error = _fitted(runs)

    def before_decode(lone: Lone) -> float:
        return lone.first_token - seconds(decodes, first_token(lone.tokens, 1, lone.tokens - 1))

    shortest, longest = split[0], split[-1]
    handover = max(0, before_decode(shortest) - shortest.computing)
    took = before_decode(longest) - handover
    slowest = max(0, took - own.step) / longest.tokens
    travel = slowest if took > _LINK_BOUND * longest.computing else min(probed, slowest)
    handover = max(0, handover - max(0, own.step + travel * shortest.tokens - shortest.computing))
    return Fitted(own._replace(request=decodes.request, handover=handover, travel=travel), error)


def _fitted(prompts: Sequence[tuple[Work, float]], steps: Sequence[tuple[Work, float]] = ()) -> Fitted:
    """Long prompts count for more, since they make the queues.

    An engine takes the longer of reading its weights and computing, and prices add up. So short prompts all
    take about one step, and at equal weights they would pull a token's price too low.
    """
    longest = max((took for _, took in prompts), default=0)
    runs = [*prompts, *steps]
    weights = [(took / longest) ** _LENGTH_BIAS for _, took in prompts] + [1] * len(steps)
    prices = costs.fit(runs, weights)
    errors = (abs(seconds(prices, work) / took - 1) for work, took in runs)
    return Fitted(prices, max(weight * error for weight, error in zip(weights, errors, strict=True)))
