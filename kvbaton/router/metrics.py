"""The router's Prometheus metrics. Every label value comes from our own source or a worker's descriptor."""

import secrets
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.stats import Histogram, RouterStats
from kvbaton.router.formats.part import Cut
from kvbaton.router.formats.timeline import Attempt, Timeline
from kvbaton.router.policy.split import Forced, Why
from kvbaton.router.workers.admission import Gate
from kvbaton.router.workers.fleet import Fleet

Outcome = Literal["served", "refused", "shed", "failed", "cancelled"]
Stage = Literal["prefill", "transfer", "decode", "whole", "stream", "export"]
Reason = Literal["unsplittable", "no_pair", "failed", "leg_refused"]
Recovery = Literal["resumed", "restarted", "failed"]
Rejection = Literal["unauthorized", "busy", "evicted", "slow", "oversize", "malformed"]

_COUNTERS = {
    "requests": (
        "outcome",
        get_args(Outcome),
        "Requests to the routes that generate, by how they ended. Refused is a 4xx, and shed a 429.",
    ),
    "failures": (
        "stage",
        get_args(Stage),
        "Attempts that failed, whether or not a retry succeeded: stream is after the first token, and export "
        "is of hidden states.",
    ),
    "fallbacks": ("reason", get_args(Reason), "Requests that were to be split, and ran on one engine."),
    "preemptions": (
        "outcome",
        get_args(Recovery),
        "Answers that decode gave back for want of room. A failed one could not go on.",
    ),
    "interruptions": ("outcome", get_args(Recovery), "Answers whose engine failed, stopped or was lost."),
    "rejections": (
        "reason",
        get_args(Rejection),
        "Clients turned away before their request was read: with no valid key, at the limit of open requests "
        "(busy), idle at the limit of connections (evicted), or with headers that were slow, oversize or "
        "malformed.",
    ),
}
_ROUTES = {
    "split": (*get_args(Forced), *get_args(Why)),
    "whole": ("never", *get_args(Reason), *get_args(Why)),
}
_ROUTES_TEXT = "Answers that began, by the route and reason of their headers. A resumed one counts again."

_PHASES = ("queue", "placement", "prefill", "handover_tail")
_PHASES_TEXT = (
    "Time in each phase before the first token: waiting for a seat (queue), tokenizing and choosing workers "
    "(placement), until prefill's reply (prefill), and from then to a stream's first token (handover_tail)."
)
_WHOLES = {
    "time_to_first_token": "From a streamed request's arrival to its first token, with any queue and retry.",
    "request_duration": "From a request's arrival to the end of its answer, for those that were served.",
}
_COARSE = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 120.0, 300.0, 600.0, 1800.0),
)
# Targets are set on first tokens, so the round figures that people choose are bounds.
_FINE = (
    *(0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 7.5, 10.0, 15.0, 20.0, 30.0, 60.0, 120.0, 300.0),
)


class _Times:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.total += seconds

    def show(self, family: HistogramMetricFamily, labels: list[str]) -> None:
        family.add_metric(labels, Histogram(self.bounds, tuple(self.counts)).buckets, self.total)


def _all_times() -> dict[str, _Times]:
    return {
        name: _Times(_FINE if name == "time_to_first_token" else _COARSE) for name in (*_PHASES, *_WHOLES)
    }


def _count_attempts(times: dict[str, _Times], timeline: Timeline) -> None:
    """Each once, when its times are known. One that resumes a stream has delayed no first token."""
    streamed = timeline.first_token
    for attempt in timeline.attempts:
        known = attempt.prefilled and (attempt.answered or attempt.failed or timeline.ended)
        if known and not attempt.counted and not 0 < streamed < attempt.began:
            attempt.counted = True
            times["prefill"].add(attempt.prefilled - attempt.began)
            if streamed and attempt.answered:
                times["handover_tail"].add(max(0.0, attempt.answered - attempt.prefilled))


class Metrics(Collector):
    """Plain counts, turned into series at a scrape: all are there from zero, and counting takes no lock."""

    def __init__(self, fleet: Fleet, gate: Gate) -> None:
        self._gate = gate
        self._fleet = fleet
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._times = defaultdict[str, dict[str, _Times]](_all_times)  # by model
        self._boot_id, self._started = secrets.token_hex(16), time.monotonic()

    def began(self, timeline: Timeline) -> None:
        """At a stream's first token, since its end may be minutes away. For any other request, at its end."""
        times, admitted = self._times[self._fleet.model_name], timeline.admitted
        if timeline.first_token:
            times["time_to_first_token"].add(timeline.first_token - timeline.arrived)
        if admitted:
            times["queue"].add(admitted - timeline.queued)
        elif timeline.queued and timeline.outcome == "cancelled":  # those who give up have waited longest
            times["queue"].add(timeline.ended - timeline.queued)
        if timeline.attempts:
            times["placement"].add(timeline.attempts[0].began - admitted)
        _count_attempts(times, timeline)

    def ended(self, timeline: Timeline) -> None:
        model, streamed = self._fleet.model_name, timeline.first_token
        times = self._times[model]
        self._counts["requests", model, timeline.outcome] += 1
        if streamed:
            _count_attempts(times, timeline)  # prefill's reply can come after the first token
        else:
            self.began(timeline)
        if timeline.outcome == "served":
            times["request_duration"].add(timeline.ended - timeline.arrived)

    def routed(self, attempt: Attempt) -> None:
        # What follows a comma is the codec's reason.
        self._counts[attempt.route, self._fleet.model_name, attempt.reason.partition(",")[0]] += 1

    def rejection(self, reason: Rejection) -> None:
        self._counts["rejections", self._fleet.model_name, reason] += 1

    def failure(self, stage: Stage) -> None:
        self._counts["failures", self._fleet.model_name, stage] += 1

    def fallback(self, reason: Reason) -> None:
        self._counts["fallbacks", self._fleet.model_name, reason] += 1

    def recovery(self, cut: Cut, outcome: Recovery) -> None:
        self._counts[f"{cut}s", self._fleet.model_name, outcome] += 1

    def stats(self) -> RouterStats:
        """Over every model that it has served, so that no count falls when the name changes."""
        models = self._models()
        firsts = [self._times[model]["time_to_first_token"] for model in models]
        counts = tuple(map(sum, zip(*(each.counts for each in firsts), strict=True)))
        return RouterStats(
            boot_id=self._boot_id,
            uptime=time.monotonic() - self._started,
            model=self._fleet.model_name,
            queued=self._gate.waiting,
            requests={
                outcome: sum(self._counts["requests", model, outcome] for model in models)
                for outcome in get_args(Outcome)
            },
            first_tokens=Histogram(_FINE, counts, sum(each.total for each in firsts)),
            abandoned=self._gate.abandoned,
        )

    def collect(self) -> Iterator[Metric]:
        models = self._models()
        yield from self._counters(models)
        yield from self._histograms(models)
        yield from self._gauges(self._fleet.model_name)

    def _models(self) -> list[str]:
        counted = {model for _, model, _ in self._counts}
        return sorted({self._fleet.model_name, *counted})

    def _counters(self, models: list[str]) -> Iterator[Metric]:
        for name, (label, values, text) in _COUNTERS.items():
            counter = CounterMetricFamily(f"kvbaton_router_{name}", text, labels=["model_name", label])
            for model in models:
                for value in values:
                    counter.add_metric([model, value], self._counts[name, model, value])
            yield counter
        labels = ["model_name", "route", "reason"]
        routes = CounterMetricFamily("kvbaton_router_routes", _ROUTES_TEXT, labels=labels)
        for model in models:
            for route, reasons in _ROUTES.items():
                for reason in reasons:
                    routes.add_metric([model, route, reason], self._counts[route, model, reason])
        yield routes

    def _histograms(self, models: list[str]) -> Iterator[Metric]:
        for name, text in _WHOLES.items():
            whole = HistogramMetricFamily(f"kvbaton_router_{name}_seconds", text, labels=["model_name"])
            for model in models:
                self._times[model][name].show(whole, [model])
            yield whole
        labels = ["model_name", "phase"]
        phases = HistogramMetricFamily("kvbaton_router_phase_seconds", _PHASES_TEXT, labels=labels)
        for model in models:
            for phase in _PHASES:
                self._times[model][phase].show(phases, [model, phase])
        yield phases

    def _gauges(self, model: str) -> Iterator[Metric]:
        labels = ["model_name", "role"]
        ready = GaugeMetricFamily("kvbaton_router_ready_workers", "Workers that take traffic.", labels=labels)
        inflight = GaugeMetricFamily("kvbaton_router_inflight", "Requests placed on workers.", labels=labels)
        for role in get_args(Role):
            members = [member for member in self._fleet.members.values() if member.role == role]
            ready.add_metric([model, role], sum(member.state == "ready" for member in members))
            inflight.add_metric([model, role], sum(member.inflight for member in members))
        yield ready
        yield inflight
        queued = GaugeMetricFamily("kvbaton_router_queued", "Requests that wait for room.", labels=labels[:1])
        queued.add_metric([model], self._gate.waiting)
        yield queued
