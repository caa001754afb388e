"""One request's order to decode's ranks, and the rows of its blocks that no frame fills."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvbaton.kernels.wire import Run
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.groups import Tables
from kvbaton.kv_transfer.planes import Shard
from kvbaton.protocol.messages import Grant
from kvbaton.protocol.transfer import DecodeParams


@dataclass(frozen=True)
class Load:
    """The scheduler's order to every rank: take `tables`, which have tokens up to `start`, on to `stop`."""

    request_id: str
    params: DecodeParams
    decode_boot: str
    grant: Grant
    tables: Tables
    start: int
    stop: int
    prompt_tokens: int  # those that prefill computes
    with_draft: bool = False  # prefill has the same drafter


def unfilled(shard: Shard, block_sizes: Sequence[int], load: Load, failed: bool) -> list[Run]:
    """Runs that clear them. Attention multiplies the rows that it masks by zero, so a NaN would spoil it.

    A failed load may have unpacked a revoked slot's bytes, so it leaves no row for the block's next owner.
    """
    runs = []
    for index, size in zip(shard.held, block_sizes, strict=True):
        plane = shard.planes[index]
        filled = plane.span(load.start, load.stop)
        first, last = (0, plane.rows) if plane.rows else (load.start, -(-load.stop // size) * size)
        if plane.window:  # vLLM's block 0 stands in for those behind the window
            first = max(first, int(np.argmax(load.tables[plane.group] != 0)) * size)
        empty = failed or (plane.draft and not load.with_draft)
        gaps = [(first, last)] if empty else [(first, filled.start), (filled.stop, last)]
        runs += [codec.zero_run(shard, index, start, stop) for start, stop in gaps if start < stop]
    return runs
