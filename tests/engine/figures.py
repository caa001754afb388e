"""A real worker's `EngineStats`, and the check of them against vLLM's own metrics."""

import msgspec

from kvbaton.protocol.routes import STATS_PATH
from kvbaton.protocol.stats import EngineStats
from tests.engines import metrics

COUNTS = ("computed_tokens", "cached_tokens", "received_tokens", "generated_tokens")


def figures(engine):
    status, body = engine.private(STATS_PATH)
    assert status == 200, body
    return msgspec.convert(body, EngineStats)


def ours(stats):
    return [*(getattr(stats, name) for name in COUNTS), stats.token_gaps.count]


def vllms(engine):
    """In the order of `ours`."""
    total = metrics(engine.url)
    sources = ("local_compute", "local_cache_hit", "external_kv_transfer")
    return [
        *(total("vllm:prompt_tokens_by_source_total", source=source) for source in sources),
        total("vllm:generation_tokens_total"),
        total("vllm:inter_token_latency_seconds_count"),
    ]


def agrees_with_vllm(engine):
    """For an idle engine."""
    stats = figures(engine)
    assert ours(stats) == vllms(engine)
    assert (stats.running, stats.waiting, stats.cache_used, stats.step_seconds) == (0, 0, 0, 0)
    return stats
