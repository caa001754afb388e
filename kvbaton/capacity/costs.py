"""How long an engine takes: a price in seconds for each unit of work, and their fit to timed runs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvbaton.errors import KvbatonError

_SWEEPS = 20_000


class Work(NamedTuple):
    """What one timed run did. As `Costs`, the seconds that one of each takes."""

    request: float = 0  # outside the steps: HTTP, and the way to the scheduler and back
    step: float = 0
    token: float = 0  # a prompt token that is computed
    pair: float = 0  # such a token, and one before it that it attends to
    sequence: float = 0  # an answer's token
    context: float = 0  # such a token, and one before it that it attends to
    handover: float = 0  # the router, and the messages of a hand-over
    travel: float = 0  # a token's KV on the link


Costs = Work


def seconds(costs: Costs, work: Work) -> float:
    return sum(price * count for price, count in zip(costs, work, strict=True))


def pairs(before: int, tokens: int) -> float:
    """Of so many tokens, after so many others."""
    return tokens * (before + tokens / 2)


def first_token(prompt_tokens: int, chunk: int, cached: int = 0) -> Work:
    """A prompt alone on one engine, which computes `chunk` tokens a step."""
    new = prompt_tokens - cached
    return Work(request=1, step=math.ceil(new / chunk), token=new, pair=pairs(cached, new))


def token_gap(sequences: int, context: float) -> Work:
    """A step of so many answers, each after `context` tokens."""
    return Work(step=1, sequence=sequences, context=sequences * context)


def fit(runs: Sequence[tuple[Work, float]], weights: Sequence[float] = ()) -> Costs:
    """The prices, none below 0, with the least squared relative error. Work that no run did is free.

    `weights` multiply each run's error.
    """
    if not runs or not all(0 < took < math.inf for _, took in runs):
        raise KvbatonError("Costs are fitted to runs that each took some time, and at least one is needed.")
    # Coordinate descent on the normal equations. The control plane has no numpy, and there are 8 unknowns.
    weights = weights or [1] * len(runs)
    rows = (
        [weight * count / took for count in work] for (work, took), weight in zip(runs, weights, strict=True)
    )
    columns = list(zip(*rows, strict=True))
    gram = [[sum(a * b for a, b in zip(one, other, strict=True)) for other in columns] for one in columns]
    totals = [sum(a * b for a, b in zip(column, weights, strict=True)) for column in columns]
    prices = [0.0] * len(columns)
    for _ in range(_SWEEPS):
        moved = 0.0
        for i, row in enumerate(gram):
            if row[i]:
                slope = totals[i] - sum(a * price for a, price in zip(row, prices, strict=True))
                change = max(-prices[i], slope / row[i])
                prices[i] += change
                moved += change * change * row[i]
        if moved < 1e-18:
            break
    return Costs(*prices)
