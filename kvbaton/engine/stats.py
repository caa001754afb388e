"""A worker's `EngineStats`: from our schedulers and ranks, or under the engine's own connector, vLLM's."""

import math
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry

from kvbaton.engine.steps import GAP_BOUNDS, MILLION
from kvbaton.protocol.descriptor import Descriptor
from kvbaton.protocol.stats import EngineStats, Histogram

_RUNNING, _WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
_USAGE, _GENERATED = "vllm:kv_cache_usage_perc", "vllm:generation_tokens_total"
_PROMPTS = "vllm:prompt_tokens_by_source_total"
_STEPS, _REQUESTS = "vllm:iteration_tokens_total_count", "vllm:time_to_first_token_seconds_count"
_GAPS, _GAPS_TOTAL = "vllm:inter_token_latency_seconds_bucket", "vllm:inter_token_latency_seconds_sum"
_SERIES = (_RUNNING, _WAITING, _USAGE, _GENERATED, _PROMPTS, _STEPS, _REQUESTS, _GAPS, _GAPS_TOTAL)


def completed(figures: EngineStats, config: Any, uptime: float) -> EngineStats:
    """With what the HTTP server knows by itself, under either connector."""
    device = config.device_config.device_type
    return msgspec.structs.replace(
        figures,
        uptime=uptime,
        pipeline_parallel=config.parallel_config.pipeline_parallel_size,
        step_tokens=config.scheduler_config.max_num_batched_tokens,
        accelerator="ascend" if device == "npu" else device,
    )


def of_reports(own: Descriptor, figures: Counter[str]) -> EngineStats:
    """`figures` are the sums over every scheduler, feed and rank."""
    ranks = len(own.endpoints)
    gaps = tuple(figures[f"gaps_{bucket}"] for bucket in range(len(GAP_BOUNDS) + 1))
    return EngineStats(
        boot_id=own.boot_id,
        ranks=ranks,
        seats=own.seats * ranks,
        cache_tokens=own.cache_tokens * ranks,
        running=figures["running"],
        waiting=figures["waiting"],
        cache_used=figures["cache_used"] / ranks / MILLION,
        computed_tokens=figures["computed_tokens"],
        cached_tokens=figures["cached_tokens"],
        received_tokens=figures["received_tokens"],
        generated_tokens=figures["generated_tokens"],
        busy_seconds=figures["busy"] / MILLION,
        steps=figures["steps"],
        handovers=figures["handovers_done"],
        failed_handovers=figures["handovers_failed"],
        wire_bytes=figures["transfer_bytes"],
        token_gaps=Histogram(GAP_BOUNDS, gaps, figures["gaps"] / MILLION),
        requests=figures["requests"],
        step_seconds=figures["stepping"] / MILLION,
    )


def of_registry(own: Descriptor, registry: CollectorRegistry, busy_seconds: float) -> EngineStats | None:
    """None if vLLM keeps no statistics."""
    totals, below = defaultdict[str, float](float), defaultdict[float, float](float)
    for family in registry.restricted_registry(_SERIES).collect():
        for sample in family.samples:
            if sample.name == _GAPS:
                below[float(sample.labels["le"])] += sample.value
            else:
                totals[sample.labels["source"] if sample.name == _PROMPTS else sample.name] += sample.value
    if _RUNNING not in totals:
        return None
    ranks, bounds = len(own.endpoints), sorted(below.keys() - {math.inf})
    gaps = tuple(int(high - low) for low, high in pairwise([0, *(below[top] for top in (*bounds, math.inf))]))
    return EngineStats(
        boot_id=own.boot_id,
        ranks=ranks,
        seats=own.seats * ranks,
        cache_tokens=own.cache_tokens * ranks,
        running=int(totals[_RUNNING]),
        waiting=int(totals[_WAITING]),
        cache_used=totals[_USAGE] / ranks,
        computed_tokens=int(totals["local_compute"]),
        cached_tokens=int(totals["local_cache_hit"]),
        received_tokens=int(totals["external_kv_transfer"]),
        generated_tokens=int(totals[_GENERATED]),
        busy_seconds=busy_seconds,
        steps=int(totals[_STEPS]),
        handovers=0,
        failed_handovers=0,
        wire_bytes=0,
        token_gaps=Histogram(tuple(bounds), gaps, totals[_GAPS_TOTAL]),
        requests=int(totals[_REQUESTS]),
        upstream=True,
    )
