"""What `kvbaton bench` says: its JSON, the rows of its table, and what a reader must be warned of."""

from collections.abc import Callable, Iterator, Mapping
from typing import Self

from msgspec import Struct

from kvbaton.bench.summary import Summary
from kvbaton.capacity.trace import Trace

_LATENCIES = {
    "ttft": "First token",
    "itl": "Gap between tokens",
    "tpot": "Time per token",
    "e2el": "Whole request",
}
# A timer is a little late on any machine. That matters only beside a first token that is nearly as quick.
_LATE_MS, _LATE_SHARE = 10, 0.05
_OTHER_LENGTH_SHARE = 0.05
_LONGEST_NAME = 60  # of a model. Its end is kept, where paths differ


class Offered(Struct):
    """To each server."""

    requests: int
    span_s: float  # from the first arrival to the last
    input_tokens: int
    output_tokens: int
    cut: int  # requests that were shortened to fit the model

    @classmethod
    def of(cls, load: Trace, whole: Trace | None = None) -> Self:
        arrivals = load.arrivals
        return cls(
            len(arrivals),
            arrivals[-1].at,
            sum(each.prompt_tokens for each in arrivals),
            sum(each.answer_tokens for each in arrivals),
            sum(now != was for now, was in zip(arrivals, (whole or load).arrivals, strict=True)),
        )

    @property
    def pace(self) -> str:
        span = f"in {self.span_s:,.1f} s" if self.span_s else "at once"
        return f"{self.requests:,} request{'s' * (self.requests > 1)} {span}"


class Result(Struct):
    url: str
    model: str
    endpoint: str
    ignore_eos: bool  # whether it took that field
    results: Summary


class Report(Struct):
    load: Offered
    limits_ms: Mapping[str, float]
    interrupted: bool
    servers: list[Result]

    def headlines(self) -> Iterator[str]:
        """Each is short enough for a terminal of 80 columns, as a rule."""
        load = self.load
        limits = " and ".join(f"{name} within {ms:g} ms" for name, ms in self.limits_ms.items())
        read, written = (tokens / load.requests for tokens in (load.input_tokens, load.output_tokens))
        yield f"{load.pace}, with a mean of {read:,.0f} tokens in and {written:,.0f} out."
        yield f"A good one has {limits}."
        if self.interrupted:
            yield "The run was stopped early."
        if self.alike:
            yield f"{self.servers[0].model[-_LONGEST_NAME:]} at {self.servers[0].endpoint}"

    @property
    def alike(self) -> bool:
        return len({(each.model, each.endpoint) for each in self.servers}) == 1


def rows(report: Report) -> Iterator[list[str]]:
    """A figure in each row, and a server in each column."""
    summaries = [each.results for each in report.servers]

    def row(title: str, cell: Callable[[Summary], str]) -> list[str]:
        return [title, *map(cell, summaries)]

    if not report.alike:
        yield ["Model", *(each.model[-_LONGEST_NAME:] for each in report.servers)]
        yield ["Endpoint", *(each.endpoint for each in report.servers)]
    yield row("Sent", lambda of: f"{of.sent:,}")
    yield row("Completed", lambda of: f"{of.completed:,}")
    yield row("Refused (429)", lambda of: f"{of.refused:,}")
    yield row("Failed", lambda of: f"{of.failed:,}")
    if report.interrupted:
        yield row("Unfinished", lambda of: f"{of.unfinished:,}")
    yield row("Good", lambda of: f"{of.good:,} ({of.good * 1000 // of.sent / 10:.1f}%)")  # 100% only if all
    yield row("Duration, s", lambda of: f"{of.duration_s:,.1f}")
    yield row("Goodput, requests/s", lambda of: f"{of.request_goodput:,.3f}")
    yield row("Throughput, requests/s", lambda of: f"{of.request_throughput:,.3f}")
    yield row("Output tokens/s", lambda of: f"{of.output_throughput:,.1f}")
    yield row("All tokens/s", lambda of: f"{of.total_token_throughput:,.1f}")
    if any(each.cached_input_tokens is not None for each in summaries):
        yield row("Prompt tokens cached", _cached)
    for name, title in _LATENCIES.items():
        spreads = [getattr(each, f"{name}_ms") for each in summaries]
        yield row(f"{title} ({name}), ms", lambda _: "")
        for figure in ("mean", "p50", "p90", "p99"):
            cells = (f"{getattr(spread, figure):,.1f}" if spread else "-" for spread in spreads)
            yield [f"  {figure}", *cells]


def _cached(of: Summary) -> str:
    return "-" if of.cached_input_tokens is None else f"{of.cached_input_tokens / of.total_input_tokens:.1%}"


def warnings(report: Report) -> Iterator[str]:
    if report.interrupted:
        yield "stopped early: latencies are of the requests that had ended, and the others count as not good"
    for server in report.servers:
        for warning in _warnings(server, report.load):
            yield f"{server.url}: {warning}"


def _warnings(server: Result, load: Offered) -> Iterator[str]:
    found = server.results
    for cause, count in found.errors.items():
        yield f"{count:,} {'refused' if cause.startswith('HTTP 429') else 'failed'}: {cause}"
    if others := found.failed + found.refused - sum(found.errors.values()):
        yield f"{others:,} failed or were refused in other ways"
    if found.estimated:
        yield f"it did not count the tokens of {found.estimated:,} answers: tpot and tokens/s are estimates"
    if found.short:
        why = "though they asked for ignore_eos" if server.ignore_eos else "since it does not take ignore_eos"
        yield f"{found.short:,} answers ended early, {why}, so its load was lighter"
    read = found.total_input_tokens / load.input_tokens
    if found.completed == load.requests and abs(read - 1) > _OTHER_LENGTH_SHARE:
        yield f"it counted {read:.2f} times the prompt tokens that were meant"
    lag, first = found.send_lag_ms, found.ttft_ms
    if lag and lag.p99 > max(_LATE_MS, _LATE_SHARE * first.p50 if first else 0):
        yield (
            f"the generator fell behind, by {lag.p99:,.0f} ms at p99 and {lag.max:,.0f} at most, and the "
            "latencies include that: give it a core of its own, or offer less"
        )
