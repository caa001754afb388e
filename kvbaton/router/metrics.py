"""The router's Prometheus metrics. Every label value comes from this file or from a worker's descriptor."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvbaton.protocol.descriptor import Role
from kvbaton.router.formats.part import Cut
from kvbaton.router.workers.admission import Gate
from kvbaton.router.workers.fleet import Fleet

Outcome = Literal["served", "refused", "shed", "failed", "cancelled"]
Stage = Literal["prefill", "transfer", "decode", "whole", "stream", "export"]
Reason = Literal["unsplittable", "no_pair", "failed", "leg_refused"]
Recovery = Literal["resumed", "restarted", "failed"]

_COUNTERS = {
    "requests": ("outcome", get_args(Outcome), "Completion requests, by how they ended."),
    "failures": ("stage", get_args(Stage), "Attempts that failed, whether or not a retry succeeded."),
    "fallbacks": ("reason", get_args(Reason), "Requests that were to be split, and ran on one engine."),
    "preemptions": ("outcome", get_args(Recovery), "Answers that decode gave back for want of room."),
    "interruptions": ("outcome", get_args(Recovery), "Answers whose engine failed, stopped or was lost."),
}


class Metrics(Collector):
    """Plain counts, turned into series at a scrape: all are there from zero, and counting takes no lock."""

    def __init__(self, fleet: Fleet, gate: Gate) -> None:
        self._gate = gate
        self._fleet = fleet
        self._counts: Counter[tuple[str, str, str]] = Counter()

    def request(self, outcome: Outcome) -> None:
        self._counts["requests", self._fleet.model_name, outcome] += 1

    def failure(self, stage: Stage) -> None:
        self._counts["failures", self._fleet.model_name, stage] += 1

    def fallback(self, reason: Reason) -> None:
        self._counts["fallbacks", self._fleet.model_name, reason] += 1

    def recovery(self, cut: Cut, outcome: Recovery) -> None:
        self._counts[f"{cut}s", self._fleet.model_name, outcome] += 1

    def collect(self) -> Iterator[Metric]:
        current = self._fleet.model_name
        models = sorted({current, *(model for _, model, _ in self._counts)})
        for name, (label, values, text) in _COUNTERS.items():
            counter = CounterMetricFamily(f"kvbaton_router_{name}", text, labels=["model_name", label])
            for model in models:
                for value in values:
                    counter.add_metric([model, value], self._counts[name, model, value])
            yield counter

        labels = ["model_name", "role"]
        ready = GaugeMetricFamily("kvbaton_router_ready_workers", "Workers that take traffic.", labels=labels)
        inflight = GaugeMetricFamily("kvbaton_router_inflight", "Requests placed on workers.", labels=labels)
        for role in get_args(Role):
            members = [member for member in self._fleet.members.values() if member.role == role]
            ready.add_metric([current, role], sum(member.state == "ready" for member in members))
            inflight.add_metric([current, role], sum(member.inflight for member in members))
        yield ready
        yield inflight
        queued = GaugeMetricFamily("kvbaton_router_queued", "Requests that wait for room.", labels=labels[:1])
        queued.add_metric([current], self._gate.waiting)
        yield queued
