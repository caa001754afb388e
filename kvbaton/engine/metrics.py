"""A worker's `kvbaton_*` metrics, served beside vLLM's own."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvbaton.protocol.descriptor import Descriptor, Role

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
        "transfer_raw_bytes": "Size of the same rows, not quantized.",
        "clipped_values": "Own values beyond the range of the static scales, counted on a CPU only.",
    },
}
_GAUGES = {
    "transfers_open": "Hand-overs that have begun and not ended.",
    "buffer_bytes": "Size of the unified buffers of all ranks.",
    "buffer_slots_in_use": "Slots of the unified buffers that hold a frame.",
}


class WorkerMetrics(Collector):
    """Shows `latest`, which is set just before each scrape, or nothing when the engine did not answer."""

    latest: tuple[Descriptor, Counter[str]] | None = None

    def collect(self) -> Iterator[Metric]:
        if self.latest is None:
            return
        descriptor, figures = self.latest
        names, labels = ["model_name", "role"], [descriptor.compatibility.model, descriptor.role]
        handovers = CounterMetricFamily("kvbaton_handovers", "Hand-overs ended.", labels=[*names, "outcome"])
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
