"""A run's figures. They are defined and named as by `vllm bench serve`, and are the command's JSON."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from kvbaton.bench.outcome import Outcome
from kvbaton.capacity.trace import Arrival

# What each limit bounds in one request, in seconds.
MEASURES: Mapping[str, Callable[[Outcome], float]] = {
    "ttft": lambda one: one.first,
    "itl": lambda one: max(one.gaps, default=0),
    "tpot": lambda one: one.per_token or 0,
    "e2el": lambda one: one.whole,
}
_MOST_ERRORS = 5


class Spread(Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Summary(Struct):
    """Latencies and tokens are those of the completed requests."""

    duration_s: float  # from when the first was due to the last one's end
    sent: int
    completed: int
    refused: int  # with a 429
    failed: int
    unfinished: int  # when the run was stopped
    short: int  # completed with fewer tokens than were asked for
    estimated: int  # completed with no count from the server, and not as one event for each token asked for
    good: int  # completed within the limits
    good_share: float  # of all that were sent
    request_goodput: float
    request_throughput: float
    output_throughput: float
    total_token_throughput: float
    total_input_tokens: int
    total_output_tokens: int
    cached_input_tokens: int | None
    ttft_ms: Spread | None
    itl_ms: Spread | None
    tpot_ms: Spread | None
    e2el_ms: Spread | None
    send_lag_ms: Spread | None  # how late the generator was, which the latencies include
    errors: dict[str, int]  # the commonest causes of failure and refusal


def percentile(values: Sequence[float], rank: float) -> float:
    return _percentile(sorted(values), rank)


def _percentile(ordered: Sequence[float], rank: float) -> float:
    """Interpolated, as numpy's is."""
    at = (len(ordered) - 1) * rank / 100
    low, high = ordered[math.floor(at)], ordered[math.ceil(at)]
    return low + (high - low) * (at % 1)


def latencies(outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
    """Every sample of each measure, in seconds."""
    done = [one for one in outcomes if one.state == "completed"]
    return {
        "ttft": [one.first for one in done],
        "itl": [gap for one in done for gap in one.gaps],
        "tpot": [one.per_token for one in done if one.per_token is not None],
        "e2el": [one.whole for one in done],
    }


def is_good(one: Outcome, limits_ms: Mapping[str, float]) -> bool:
    return one.state == "completed" and all(MEASURES[name](one) * 1e3 <= ms for name, ms in limits_ms.items())


def summarize(
    outcomes: Sequence[Outcome], arrivals: Sequence[Arrival], limits_ms: Mapping[str, float]
) -> Summary:
    """There is at least one outcome. They are of the first `arrivals`, in the same order."""
    done = [(one, asked) for one, asked in zip(outcomes, arrivals, strict=False) if one.state == "completed"]
    states = Counter(one.state for one in outcomes)
    seconds = max(max(one.ended, one.sent) for one in outcomes) - outcomes[0].due
    good = sum(is_good(one, limits_ms) for one in outcomes)
    read = sum(one.prompt_tokens or asked.prompt_tokens for one, asked in done)
    written = sum(one.answer_tokens for one, _ in done)
    cached = [one.cached_tokens for one, _ in done if one.cached_tokens is not None]
    return Summary(
        duration_s=seconds,
        sent=len(outcomes),
        completed=len(done),
        refused=states["refused"],
        failed=states["failed"],
        unfinished=states["unfinished"],
        short=sum(one.answer_tokens < asked.answer_tokens for one, asked in done),
        estimated=sum(
            not one.completion_tokens and len(one.tokens) != asked.answer_tokens for one, asked in done
        ),
        good=good,
        good_share=good / len(outcomes),
        request_goodput=good / seconds,
        request_throughput=len(done) / seconds,
        output_throughput=written / seconds,
        total_token_throughput=(read + written) / seconds,
        total_input_tokens=read,
        total_output_tokens=written,
        cached_input_tokens=sum(cached) if cached else None,
        **{f"{name}_ms": _spread(samples) for name, samples in latencies(outcomes).items()},
        send_lag_ms=_spread([one.sent - one.due for one in outcomes]),
        errors=dict(Counter(one.error for one in outcomes if one.error).most_common(_MOST_ERRORS)),
    )


def _spread(seconds: Sequence[float]) -> Spread | None:
    if not (ordered := sorted(seconds)):
        return None
    figures = (statistics.fmean(ordered), *(_percentile(ordered, rank) for rank in (50, 90, 99, 100)))
    return Spread(*(round(figure * 1e3, 3) for figure in figures))
