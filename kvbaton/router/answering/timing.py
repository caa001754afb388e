"""Times a pair's link, and the rate at which its prefill makes KV.

The probe's own hand-over cannot: it may include connecting, and its few bytes leave layer by layer as they
are made, so a fast link's time is mostly latency. Here decode asks only when a long prompt is all there.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kvbaton.protocol.descriptor import Descriptor
from kvbaton.protocol.probe import ProbeResult, Timing
from kvbaton.protocol.transfer import Receipt
from kvbaton.router.policy.split import Transfer, choose_codec

# Enough to keep an accelerator busy. Each token displaces one of a client's from both prefix caches.
MOST_TOKENS = 4096
_CACHE_SHARE = 4  # and no prompt takes more than a quarter of a cache
_SAMPLES = 3
_SAMPLE_SECONDS = 1.5  # what a prompt is sized to take, in prefill and on the wire together
_ENOUGH_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Sample:
    tokens: int
    prefill_seconds: float
    receipt: Receipt


def most_tokens(*workers: Descriptor) -> int:
    caches = (each.cache_tokens // _CACHE_SHARE for each in workers if each.cache_tokens)
    return min(MOST_TOKENS, *(each.max_model_len - 1 for each in workers), *caches)


async def take_samples(take: Callable[[int], Awaitable[Sample]], tokens: int, most: int) -> list[Sample]:
    """From `tokens` upward, as far as the pair's speed allows."""
    samples: list[Sample] = []
    spent = 0.0
    while len(samples) < _SAMPLES and spent < _ENOUGH_SECONDS:
        samples.append(last := await take(tokens))
        spent += (seconds := last.prefill_seconds + last.receipt.wire_seconds)
        tokens = max(tokens, min(most, int(tokens * _SAMPLE_SECONDS / seconds)))
    return samples


def with_timing(result: ProbeResult, samples: Sequence[Sample], decode: Descriptor) -> ProbeResult:
    """Noise only adds time, so the best counts. Not a short prompt's, which a shaper lets by in one burst."""
    assert result.wire_bytes
    assert result.raw_bytes
    last, shrink = samples[-1], result.wire_bytes / result.raw_bytes
    long = [each for each in samples if 2 * each.tokens > last.tokens]
    link = max(each.receipt.wire_bytes / each.receipt.wire_seconds for each in long)
    # Raw bytes are counted in decode's dtype, as they are in `shrink`.
    made = max(each.receipt.raw_bytes / each.prefill_seconds for each in long)
    raw = last.receipt.raw_bytes
    left = shrink if result.codec == "c8" else 0.0  # `none` says nothing of what `c8` would save
    _, why = choose_codec(Transfer(raw=raw / link, shrink=left, feed=raw / made), decode)
    timing = Timing(last.tokens, last.receipt.wire_bytes / link, made * shrink, why)
    return replace(result, bytes_per_second=link, timing=timing)
