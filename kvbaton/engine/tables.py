"""A request's blocks in vLLM's scheduler, group by group."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from kvbaton.kv_transfer.groups import Group, Tables, window_start


def tables_of(groups: Sequence[Group], block_ids: Sequence[Sequence[int]], stop: int) -> Tables:
    """For a recurrent state, just the block that holds it after `stop` tokens: the rest are old or spare."""
    return tuple(
        np.array(ids[group.needed(stop).start :][:1] if group.states else ids, dtype=np.int64)
        for group, ids in zip(groups, block_ids, strict=True)
    )


def held(groups: Sequence[Group], blocks: Any) -> int:
    """How many of vLLM's `KVCacheBlocks` take memory. A long request's many null blocks all come first."""
    return sum(
        len(list(takewhile(lambda block: not block.is_null, reversed(some))))
        if group.window or group.states
        else len(some)
        for group, some in zip(groups, blocks.blocks, strict=True)
    )


def passing(groups: Sequence[Group], blocks: Any, stop: int) -> list[Any]:
    """Those of a request's blocks that token `stop` reads, and that vLLM gives back as it goes on."""
    return [
        some[place]
        for group, some in zip(groups, blocks.blocks, strict=True)
        if group.window or group.states
        for place in group.needed(stop)
    ]


def keep_from_prefix_cache(
    manager: Any, groups: Sequence[Group], request_id: str, start: int, stop: int
) -> None:
    """A load fills only its window. A shorter prompt that hit its first block would read zeros."""
    for group, own in zip(groups, manager.coordinator.single_type_managers, strict=True):
        if (first := window_start(group.window, stop)) > start:
            own.num_cached_block[request_id] = -(-first // group.block_size)
