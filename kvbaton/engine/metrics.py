"""A worker's `kvbaton_*` metrics, served beside vLLM's own."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvbaton.protocol.descriptor import Descriptor, Role
from kvbaton.protocol.stats import Histogram

_OUTCOMES: dict[Role, tuple[str, ...]] = {
    "prefill": ("done", "dropped"),
    "decode": ("done", "failed", "dropped"),
}
_COUNTERS: dict[Role, dict[str, str]] = {
    "prefill": {
        "transfer_bytes": "Bytes packed into frames.",
        "leases_expired": "Leases that ran out before decode collected the KV.",
        "clipped_values": "Values beyond the range of decode's static scales.",
    },
    "decode": {
        "transfer_bytes": "Bytes read and unpacked.",
        "transfer_raw_bytes": "What the rows that were read would have taken, not quantized.",
        "clipped_values": "Own values beyond the range of the static scales, counted on a CPU only.",
    },
}
_GAUGES = {
    "transfers_open": "Hand-overs under way, with those that an idle prefill holds.",
    "buffer_bytes": "Size of the unified buffers of all ranks.",
    "buffer_slots_in_use": "Slots of the unified buffers that hold a frame.",
}

_WHOLE = "whole"
_WHOLE_TEXT = "From a request's arrival at decode's scheduler until its KV can be used, if that ends well."
PHASES = ("prefill_wait", "room_wait", "frames", "commit", "pack", "wire", "unpack")
_PHASES_TEXT = (
    "Time in each phase of a hand-over that ended well. Four add up to the whole: until prefill schedules it "
    "(prefill_wait), until decode has blocks for it (room_wait), until the last frame is unpacked, while "
    "prefill computes (frames), and until prefill has vouched for them and decode's scheduler has heard "
    "(commit). Pack, wire and unpack overlap within frames, and each is its busiest rank's."
)
_BOUNDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 120.0, 300.0),
)


def of_handover(seconds: float, phases: Mapping[str, float]) -> dict[str, int]:
    """What one adds to a scheduler's figures. As whole numbers, histograms add up like the other counts."""
    figures = {}
    for name, value in ((_WHOLE, seconds), *phases.items()):
        figures[f"{name}/{bisect_left(_BOUNDS, value)}"] = 1
        figures[f"{name}/ns"] = round(value * 1e9)
    return figures


def _show(family: HistogramMetricFamily, labels: list[str], name: str, figures: Counter[str]) -> None:
    counts = tuple(figures[f"{name}/{bucket}"] for bucket in range(len(_BOUNDS) + 1))
    family.add_metric(labels, Histogram(_BOUNDS, counts).buckets, figures[f"{name}/ns"] / 1e9)


class WorkerMetrics(Collector):
    """Shows `latest`, which is set just before each scrape, or nothing when the engine did not answer."""

    latest: tuple[Descriptor, Counter[str]] | None = None

    def collect(self) -> Iterator[Metric]:
        if self.latest is None:
            return
        descriptor, figures = self.latest
        names, labels = ["model_name", "role"], [descriptor.compatibility.model, descriptor.role]
        text = "Hand-overs ended. A dropped one was not collected from prefill, or not needed by decode."
        handovers = CounterMetricFamily("kvbaton_handovers", text, labels=[*names, "outcome"])
        for outcome in _OUTCOMES[descriptor.role]:
            handovers.add_metric([*labels, outcome], figures[f"handovers_{outcome}"])
        yield handovers
        for family, helps in (
            (CounterMetricFamily, _COUNTERS[descriptor.role]),
            (GaugeMetricFamily, _GAUGES),
        ):
            for name, text in helps.items():
                metric = family(f"kvbaton_{name}", text, labels=names)
                metric.add_metric(labels, figures[name])
                yield metric
        if descriptor.role == "decode":
            whole = HistogramMetricFamily("kvbaton_handover_duration_seconds", _WHOLE_TEXT, labels=names)
            _show(whole, labels, _WHOLE, figures)
            yield whole
            phases = HistogramMetricFamily(
                "kvbaton_handover_phase_seconds", _PHASES_TEXT, labels=[*names, "phase"]
            )
            for phase in PHASES:
                _show(phases, [*labels, phase], phase, figures)
            yield phases
