"""The compiled walk over a frame: runs, then groups, then heads.

Everything arrives as an address, because Numba allocates a header for each array that it is passed.
"""

from typing import Any

import numpy as np
from numba import carray

from kvbaton.kernels import bounds
from kvbaton.kernels.cpu.floats import OVERFLOW
from kvbaton.kernels.cpu.moves import convert, publish
from kvbaton.kernels.cpu.planes import PLANE
from kvbaton.kernels.cpu.simd import pointer
from kvbaton.kernels.cpu.static import INVERSE
from kvbaton.kernels.cpu.tiles import Tile, code_c8, compiled_inside, move, pack_static
from kvbaton.kernels.wire import DTYPES, GROUP, Encoding, Lines, Run

RUN = np.dtype([(name, np.int64) for name in Run._fields])
DONE, NOT_FINITE = 0, -1  # any other result is `run index * FAULT_CODES + fault`
FAULT_CODES = len(bounds.FAULTS)

_ITEMSIZES = tuple(dtype.itemsize for dtype in DTYPES)
_RAW, _C8, _ZERO, _STATIC = map(int, Encoding)
_CHANNEL = int(Lines.CHANNEL)
_fault = compiled_inside(bounds.fault)


def scratch_bytes(width: int) -> int:
    """Room for the stage, a tile of zeros that is never written, and `measure`'s work."""
    return 2 * GROUP * width * 4 + 12 * max(GROUP, width)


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
    scratch: int,
    widest: int,
    inverse_table: int,
    counter: int,
) -> int:
    """Check every run, then pack or unpack them. `scratch` starts as `scratch_bytes(widest)` of zeros.

    The int64 at `counter` grows by the number of values that are clipped.
    """
    inverses = carray(pointer(inverse_table), plane_count, INVERSE)
    clipped = carray(pointer(counter), 1, np.int64)
    planes = carray(pointer(plane_table), plane_count, PLANE)
    runs = carray(pointer(run_table), run_count, RUN)
    blocks = carray(pointer(block_table), block_count, np.int64)
    for index in range(run_count):
        run, fault = runs[index], bounds.NO_PLANE
        if 0 <= run.plane < plane_count:
            scaled = inverses[run.plane].address != 0
            fault = _fault(run, planes[run.plane], blocks, wire_bytes, packing, scaled)
        if fault:
            return index * FAULT_CODES + fault

    zeros, work = scratch + GROUP * widest * 4, scratch + 2 * GROUP * widest * 4
    for index in range(run_count):
        run = runs[index]
        plane, at, start = planes[run.plane], wire + run.offset, run.start
        while start < run.stop and not (packing and run.encoding == _ZERO):
            stop = min(run.stop, start - start % GROUP + GROUP)
            values = (stop - start) * plane.width
            for head in range(run.head, run.head + run.heads):
                tile = _tile(
                    run, head, start, stop, packing and run.encoding == _C8 and plane.lines == _CHANNEL
                )
                if run.encoding == _C8:
                    peak = code_c8(packing, plane, blocks, tile, at, scratch, work)
                    at += values + (8 * plane.width if plane.lines == _CHANNEL else 4 * (stop - start))
                elif run.encoding == _ZERO:
                    peak = move(packing, plane, blocks, tile, zeros)
                elif run.encoding == _STATIC and packing:
                    peak = move(packing, plane, blocks, tile, scratch)
                    clipped[0] += pack_static(plane, tile, inverses[run.plane], scratch, at)
                    at += values
                else:
                    peak = move(packing, plane, blocks, tile, at if run.dtype == plane.dtype else scratch)
                    if run.dtype != plane.dtype:
                        convert(plane.dtype, scratch, run.dtype, at, values)
                    at += values * _ITEMSIZES[run.dtype]
                if peak >= OVERFLOW[run.dtype]:
                    return NOT_FINITE
            start = stop
    publish()
    return DONE


@compiled_inside
def _tile(run: Any, head: int, start: int, stop: int, with_extent: bool) -> Tile:
    first, last = start, stop
    if with_extent:
        group = start - start % GROUP
        first, last = max(run.extent_start, group), min(run.extent_stop, group + GROUP)
    if head + 1 < run.head + run.heads:
        return Tile(head, start, stop, first, last, head + 1, start, stop)
    if stop < run.stop:
        return Tile(head, start, stop, first, last, run.head, stop, run.stop)
    return Tile(head, start, stop, first, last, head, start, stop)
