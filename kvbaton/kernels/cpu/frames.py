"""The compiled walk over a frame: runs, then groups, then heads.

A tile whose lines lie whole in one block is coded in place. Any other passes through the stage, a buffer
small enough to stay in the processor's cache. Everything arrives as an address, because Numba allocates a
header for each array that it is passed.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba import carray, types
from numba.extending import intrinsic, register_jitable

from kvbaton.kernels import bounds
from kvbaton.kernels.cpu.floats import OVERFLOW
from kvbaton.kernels.cpu.moves import convert, gather, scatter
from kvbaton.kernels.cpu.planes import CONTIGUOUS, PAIR_LANES, PAIRED, PLANE, STRIDED
from kvbaton.kernels.cpu.quantize import dequantize, measure, quantize
from kvbaton.kernels.wire import DTYPES, GROUP, Encoding, Lines, Run

RUN = np.dtype([(name, np.int64) for name in Run._fields])
DONE, NOT_FINITE = 0, -1  # any other result is `run index * FAULT_CODES + fault`
FAULT_CODES = len(bounds.FAULTS)

_ITEMSIZES = tuple(dtype.itemsize for dtype in DTYPES)
_RAW, _C8, _ZERO, _CHANNEL = int(Encoding.RAW), int(Encoding.C8), int(Encoding.ZERO), int(Lines.CHANNEL)
_NO_PLANE = bounds.NO_PLANE

_Function = TypeVar("_Function")
_inner: Callable[[_Function], _Function] = register_jitable(error_model="numpy")
_fault = _inner(bounds.fault)


def scratch_bytes(width: int) -> int:
    """Room for the stage, a tile of zeros that is never written, and `measure`'s work."""
    return 2 * GROUP * width * 4 + 12 * max(GROUP, width)


def _as_pointer(context: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), lower


_pointer = intrinsic(_as_pointer)


@_inner
def _locate(plane: Any, blocks: Any, head: int, token: int) -> Any:
    """The address of a token's first channel."""
    row = carray(_pointer(plane.token_offsets), plane.block_size, np.int64)[token % plane.block_size]
    return (
        plane.address
        + blocks[token // plane.block_size] * plane.block_stride
        + head * plane.head_stride
        + row
    )


@_inner
def _move(
    packing: bool, plane: Any, blocks: Any, head: int, start: int, stop: int, plain: int, ahead: int
) -> int:
    """Gather tokens [start, stop) into lines at `plain` and return their peak, or scatter them from there."""
    by_channel = plane.lines == _CHANNEL
    pitch = (stop - start if by_channel else plane.width) * plane.itemsize
    grain = PAIR_LANES if by_channel else 2
    peak, token = 0, start
    while token < stop:
        row = token % plane.block_size
        tokens, order = min(stop - token, plane.block_size - row), plane.order
        if order == PAIRED:
            if row % grain or tokens < grain:
                tokens, order = min(tokens, grain - row % grain), STRIDED
            else:
                tokens -= tokens % grain
        base = (
            plane.address + blocks[token // plane.block_size] * plane.block_stride + head * plane.head_stride
        )
        lines, values = plane.token_offsets + 8 * row, plane.channel_offsets
        count, length, done = tokens, plane.width, (token - start) * pitch
        if by_channel:
            lines, values, count, length, done = (
                values,
                lines,
                length,
                count,
                (token - start) * plane.itemsize,
            )
        if packing:
            found = gather(
                plane.dtype, order, base, lines, values, plain + done, pitch, count, length, ahead + done
            )
            peak = max(peak, found)
        else:
            scatter(plane.dtype, order, base, lines, values, plain + done, pitch, count, length, ahead + done)
        token += tokens
    return peak


def transfer(
    packing: bool,
    plane_table: int,
    plane_count: int,
    run_table: int,
    run_count: int,
    block_table: int,
    block_count: int,
    wire: int,
    wire_bytes: int,
    stage: int,
    widest: int,
) -> int:
    """Check every run, then pack or unpack them. `stage` starts `scratch_bytes(widest)` of scratch."""
    planes = carray(_pointer(plane_table), plane_count, PLANE)
    runs = carray(_pointer(run_table), run_count, RUN)
    blocks = carray(_pointer(block_table), block_count, np.int64)
    zeros = stage + GROUP * widest * 4
    work = zeros + GROUP * widest * 4

    for index in range(run_count):
        run = runs[index]
        code = _NO_PLANE
        if 0 <= run.plane < plane_count:
            code = _fault(run, planes[run.plane], blocks, wire_bytes, packing)
        if code:
            return index * FAULT_CODES + code

    for index in range(run_count):
        run = runs[index]
        if packing and run.encoding == _ZERO:
            continue
        plane = planes[run.plane]
        by_channel = plane.lines == _CHANNEL
        tile, start = wire + run.offset, run.start
        while start < run.stop:
            group = start - start % GROUP
            stop = min(run.stop, group + GROUP)
            first, last = start, stop
            if packing and by_channel and run.encoding == _C8:
                first, last = max(run.extent_start, group), min(run.extent_stop, group + GROUP)
            count, length, extent = stop - start, plane.width, plane.width
            if by_channel:
                count, length, extent = plane.width, stop - start, last - first
            in_place = (
                plane.order == CONTIGUOUS and first // plane.block_size == (last - 1) // plane.block_size
            )

            for head in range(run.head, run.head + run.heads):
                ahead = stage
                if head + 1 < run.head + run.heads:
                    ahead = _locate(plane, blocks, head + 1, start)
                elif stop < run.stop:
                    ahead = _locate(plane, blocks, run.head, stop)
                peak = 0
                if run.encoding == _ZERO:
                    _move(packing, plane, blocks, head, start, stop, zeros, ahead)
                elif run.encoding == _RAW:
                    same = run.dtype == plane.dtype
                    peak = _move(packing, plane, blocks, head, start, stop, tile if same else stage, ahead)
                    if not same:
                        convert(plane.dtype, stage, run.dtype, tile, count * length)
                    tile += count * length * _ITEMSIZES[run.dtype]
                else:
                    floats, pitch = stage, extent * plane.itemsize
                    if in_place:
                        floats, pitch = _locate(plane, blocks, head, first), plane.pitch
                    if packing:
                        if not in_place:
                            _move(packing, plane, blocks, head, first, last, stage, stage)
                        peak = measure(
                            plane.dtype, by_channel, floats, pitch, count, extent, tile, work, ahead
                        )
                        floats += (start - first) * plane.itemsize
                        quantize(plane.dtype, by_channel, floats, pitch, count, length, tile, work, ahead)
                    else:
                        dequantize(plane.dtype, by_channel, floats, pitch, count, length, tile, ahead)
                        if not in_place:
                            _move(packing, plane, blocks, head, start, stop, stage, stage)
                    tile += count * (length + (8 if by_channel else 4))
                if peak >= OVERFLOW[run.dtype]:
                    return NOT_FINITE
            start = stop
    return DONE
