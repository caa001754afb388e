"""What kernels refuse. The tuned ones work on raw addresses, so only these checks guard the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvbaton.kernels.wire import DTYPES, FLOATS, GROUP, INT8, Blocks, Encoding, Lines, Pages, Run, Scales

_ITEMSIZES = tuple(dtype.itemsize for dtype in DTYPES)
_RAW, _C8, _ZERO, _STATIC = map(int, Encoding)
_CHANNEL = int(Lines.CHANNEL)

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
    "its encoding cannot turn this cache's dtype into its own",
    "it is C8, and the plane's width is not a multiple of 4",
    "its plane has no static scales",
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
    if view.dim() != 6 or view.dtype not in DTYPES or 0 in view.shape:
        raise ValueError(
            f"cannot pack a {view.dtype} plane shaped {tuple(view.shape)}: "
            "it needs six axes, and int8 or a float dtype of 16 or 32 bits"
        )
    blocks, heads = view.shape[:2]
    return Geometry(blocks, heads, pages.block_size, pages.width, int(pages.lines), DTYPES.index(view.dtype))


def fault(run: Run, plane: Geometry, blocks: Blocks, wire_bytes: int, packing: bool, scaled: bool) -> int:
    """An index into FAULTS, 0 for a sound run. Numba compiles this too, hence plain integers."""
    if not (_RAW <= run.encoding <= _STATIC and 0 <= run.dtype < len(_ITEMSIZES)):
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
    if run.encoding != _C8:
        size = tokens * plane.width * _ITEMSIZES[run.dtype]
    elif plane.lines == _CHANNEL:
        size = (tokens + 8 * ((run.stop - 1) // GROUP - run.start // GROUP + 1)) * plane.width
    else:
        size = tokens * (plane.width + 4)
    if not 0 <= run.offset <= wire_bytes - run.heads * size:
        return 7
    if run.encoding != _C8 and not packing and run.dtype != plane.dtype:
        return 8
    from_int8, to_int8 = plane.dtype == INT8, run.dtype == INT8
    if run.encoding == _RAW:
        return 9 if from_int8 != to_int8 else 0
    if run.encoding == _C8:
        return 9 if from_int8 or to_int8 else 10 if plane.width % 4 else 0
    if not to_int8 or (packing and from_int8):
        return 9
    return 11 if packing and not scaled else 0


def refusal(run: Run, code: int) -> ValueError:
    return ValueError(f"refused {run}: {FAULTS[code]}")


def check_wire(wire: torch.Tensor) -> None:
    if wire.dtype != torch.uint8 or wire.dim() != 1 or not wire.is_contiguous():
        raise ValueError(f"the wire must be flat, contiguous uint8, not {wire.dtype} {tuple(wire.shape)}")


def check_scales(planes: Sequence[Geometry], scales: Scales) -> None:
    if len(scales.inverses) != len(planes):
        raise ValueError(f"refused scales for {len(scales.inverses)} planes: the cache has {len(planes)}")
    for index, (plane, inverse) in enumerate(zip(planes, scales.inverses, strict=True)):
        shape = (plane.heads, plane.width)
        if inverse is not None and (inverse.shape != shape or inverse.dtype not in FLOATS):
            found = f"{inverse.dtype} {tuple(inverse.shape)}"
            raise ValueError(f"refused scales of {found} for plane {index}: it needs floats shaped {shape}")


def check_runs(
    planes: Sequence[Geometry],
    runs: Sequence[Run],
    blocks: Blocks,
    wire: torch.Tensor,
    *,
    packing: bool,
    scales: Scales | None = None,
) -> None:
    check_wire(wire)
    if scales:
        check_scales(planes, scales)
    for run in runs:
        if not 0 <= run.plane < len(planes):
            raise refusal(run, NO_PLANE)
        scaled = scales is not None and scales.inverses[run.plane] is not None
        if code := fault(run, planes[run.plane], blocks, wire.numel(), packing, scaled):
            raise refusal(run, code)
