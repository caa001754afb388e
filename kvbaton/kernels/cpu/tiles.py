"""Compiled code for one tile: where it lies in the cache, and which vector loops carry it.

A tile whose lines lie whole in one block is coded in place. Any other passes through the stage, a buffer
small enough to stay in the processor's cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numba import carray
from numba.extending import register_jitable

from kvbaton.kernels.cpu.moves import gather, scatter
from kvbaton.kernels.cpu.planes import CONTIGUOUS, PAIR_LANES, PAIRED, STRIDED
from kvbaton.kernels.cpu.quantize import dequantize, measure, quantize
from kvbaton.kernels.cpu.simd import pointer
from kvbaton.kernels.cpu.static import quantize_static
from kvbaton.kernels.wire import DTYPES, Lines

_CHANNEL = int(Lines.CHANNEL)
_BFLOAT16 = DTYPES.index(torch.bfloat16)

_Function = TypeVar("_Function")
compiled_inside: Callable[[_Function], _Function] = register_jitable(error_model="numpy")


class Tile(NamedTuple):
    """One head's tokens [start, stop), within a group. Its scales cover [first, last)."""

    head: int
    start: int
    stop: int
    first: int
    last: int
    # The tile to prefetch. After a run's last, that is the tile itself.
    next_head: int
    next_start: int
    next_stop: int


@compiled_inside
def move(packing: bool, plane: Any, blocks: Any, tile: Tile, plain: int) -> int:
    """Gather tokens [first, last) into lines at `plain` and return their peak, or scatter them from there."""
    by_channel = plane.lines == _CHANNEL
    pitch = (tile.last - tile.first if by_channel else plane.width) * plane.itemsize
    grain = PAIR_LANES if by_channel else 2
    peak, token = 0, tile.first
    while token < tile.last:
        row = token % plane.block_size
        tokens, order = min(tile.last - token, plane.block_size - row), plane.order
        if order == PAIRED:
            if row % grain or tokens < grain:
                tokens, order = min(tokens, grain - row % grain), STRIDED
            else:
                tokens -= tokens % grain
        head = _head(plane, blocks, tile.head, token)
        lines, values = plane.token_offsets + 8 * row, plane.channel_offsets
        count, length, at = tokens, plane.width, plain + (token - tile.first) * pitch
        if by_channel:
            lines, values, count, length = values, lines, length, count
            at = plain + (token - tile.first) * plane.itemsize
        if packing:
            later = min(tile.next_start + token - tile.first, tile.next_stop - 1)
            ahead = _locate(plane, blocks, tile.next_head, later)
            peak = max(peak, gather(plane.dtype, order, head, lines, values, at, pitch, count, length, ahead))
        else:
            scatter(plane.dtype, order, head, lines, values, at, pitch, count, length)
        token += tokens
    return peak


@compiled_inside
def code_c8(packing: bool, plane: Any, blocks: Any, tile: Tile, wire: int, stage: int, work: int) -> int:
    """Quantize a tile into `wire` and return its peak, or dequantize it from there."""
    by_channel = plane.lines == _CHANNEL
    count, length, extent = tile.stop - tile.start, plane.width, plane.width
    if by_channel:
        count, length, extent = plane.width, tile.stop - tile.start, tile.last - tile.first

    in_place = tile.first // plane.block_size == (tile.last - 1) // plane.block_size
    if plane.order == PAIRED:
        grain = PAIR_LANES if by_channel else 2
        in_place &= (
            plane.dtype == _BFLOAT16 and (tile.first | tile.start | tile.stop | tile.last) % grain == 0
        )
    else:
        in_place &= plane.order == CONTIGUOUS
    if in_place:
        scaled = _locate(plane, blocks, tile.head, tile.first)
        sent = _locate(plane, blocks, tile.head, tile.start)
        ahead = _locate(plane, blocks, tile.next_head, tile.next_start)
        pitch, stride = plane.pitch, plane.stride
    else:
        scaled, sent, ahead = stage, stage + (tile.start - tile.first) * plane.itemsize, stage
        pitch, stride = extent * plane.itemsize, 0

    if not packing:
        dequantize(plane.dtype, sent, pitch, stride, by_channel, count, length, wire, ahead)
    if not in_place:
        move(packing, plane, blocks, tile, stage)
    if not packing:
        return 0
    peak = measure(plane.dtype, scaled, pitch, stride, by_channel, count, extent, wire, work, ahead)
    quantize(plane.dtype, sent, pitch, stride, by_channel, count, length, wire, work, ahead)
    return peak


@compiled_inside
def pack_static(plane: Any, tile: Tile, inverse: Any, stage: int, wire: int) -> int:
    """Quantize a tile from the stage into `wire`, and return how many values were clipped."""
    by_channel = plane.lines == _CHANNEL
    count, length = tile.stop - tile.start, plane.width
    if by_channel:
        count, length = length, count
    inverses = inverse.address + tile.head * plane.width * 4
    return quantize_static(plane.dtype, stage, inverse.dtype, inverses, by_channel, count, length, wire)


@compiled_inside
def _head(plane: Any, blocks: Any, head: int, token: int) -> Any:
    return plane.address + blocks[token // plane.block_size] * plane.block_stride + head * plane.head_stride


@compiled_inside
def _locate(plane: Any, blocks: Any, head: int, token: int) -> Any:
    """The address of a token's first channel."""
    offsets = carray(pointer(plane.token_offsets), plane.block_size, np.int64)
    return _head(plane, blocks, head, token) + offsets[token % plane.block_size]
