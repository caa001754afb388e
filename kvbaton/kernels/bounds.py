"""What kernels refuse. The tuned ones work on raw addresses, so only these checks guard the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvbaton.kernels.wire import DTYPES, GROUP, Blocks, Encoding, Lines, Pages, Run

_ITEMSIZES = tuple(dtype.itemsize for dtype in DTYPES)
_RAW, _C8, _ZERO, _CHANNEL = int(Encoding.RAW), int(Encoding.C8), int(Encoding.ZERO), int(Lines.CHANNEL)

FAULTS = (
    "",
    "its plane does not exist",
    "its encoding or dtype is unknown",
    "its heads lie outside the plane",
    "its tokens lie outside its scales' extent",
    "its tokens lie outside the block table",
    "a block of its tokens lies outside the cache",
    "its bytes lie outside the wire",
    "its raw values are not in this cache's dtype",
)
NO_PLANE = 1


class Geometry(NamedTuple):
    blocks: int
    heads: int
    block_size: int
    width: int
    lines: int
    dtype: int  # index into DTYPES


def geometry(pages: Pages) -> Geometry:
    view = pages.view
    if view.dim() != 6 or view.dtype not in DTYPES or pages.width % 4 or 0 in view.shape:
        raise ValueError(
            f"cannot pack a {view.dtype} plane shaped {tuple(view.shape)}: "
            "it needs six axes, a float dtype of 16 or 32 bits, and a width that is a multiple of 4"
        )
    blocks, heads = view.shape[:2]
    return Geometry(blocks, heads, pages.block_size, pages.width, int(pages.lines), DTYPES.index(view.dtype))


def fault(run: Run, plane: Geometry, blocks: Blocks, wire_bytes: int, packing: bool) -> int:
    """An index into FAULTS, 0 for a sound run. Numba compiles this too, hence plain integers."""
    if not (_RAW <= run.encoding <= _ZERO and 0 <= run.dtype < len(_ITEMSIZES)):
        return 2
    if run.head < 0 or not 0 <= run.heads <= plane.heads - run.head:
        return 3
    if run.stop <= run.start or (packing and run.encoding == _ZERO):
        return 0
    first, last = run.start, run.stop
    if packing and run.encoding == _C8 and plane.lines == _CHANNEL:
        if run.extent_start > first or run.extent_stop < last:
            return 4
        first -= min(first % GROUP, first - max(run.extent_start, 0))
        last += min(-last % GROUP, run.extent_stop - last)
    if run.start < 0 or last > len(blocks) * plane.block_size:
        return 5
    for index in range(first // plane.block_size, (last - 1) // plane.block_size + 1):
        if not 0 <= blocks[index] < plane.blocks:
            return 6
    if run.encoding == _ZERO:
        return 0
    tokens = run.stop - run.start
    if run.encoding == _RAW:
        size = tokens * plane.width * _ITEMSIZES[run.dtype]
    elif plane.lines == _CHANNEL:
        size = (tokens + 8 * ((run.stop - 1) // GROUP - run.start // GROUP + 1)) * plane.width
    else:
        size = tokens * (plane.width + 4)
    if not 0 <= run.offset <= wire_bytes - run.heads * size:
        return 7
    if run.encoding == _RAW and not packing and run.dtype != plane.dtype:
        return 8
    return 0


def refusal(run: Run, code: int) -> ValueError:
    return ValueError(f"refused {run}: {FAULTS[code]}")


def check_wire(wire: torch.Tensor) -> None:
    if wire.dtype != torch.uint8 or wire.dim() != 1 or not wire.is_contiguous():
        raise ValueError(f"the wire must be flat, contiguous uint8, not {wire.dtype} {tuple(wire.shape)}")


def check_runs(
    planes: Sequence[Geometry], runs: Sequence[Run], blocks: Blocks, wire: torch.Tensor, *, packing: bool
) -> None:
    check_wire(wire)
    for run in runs:
        known = 0 <= run.plane < len(planes)
        if code := fault(run, planes[run.plane], blocks, wire.numel(), packing) if known else NO_PLANE:
            raise refusal(run, code)
