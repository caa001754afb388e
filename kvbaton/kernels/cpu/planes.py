"""Planes as compiled code sees them: one record of integers each."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from kvbaton.kernels.bounds import Geometry, geometry
from kvbaton.kernels.wire import Lines, Pages

# How the values of a line lie in a block.
STRIDED = 0  # anyhow: they move one at a time
CONTIGUOUS = 1  # side by side, with lines a fixed pitch apart
PAIRED = 2  # 16-bit, with PAIR_LANES of an even line interleaved with the next line's: AMX's K and V alike
PAIR_LANES = 16

# Strides and offsets are in bytes. `token_offsets` and `channel_offsets` are addresses of int64 tables.
_PLACEMENT = ("address", "block_stride", "head_stride", "token_offsets", "channel_offsets")
PLANE = np.dtype(
    [(name, np.int64) for name in (*Geometry._fields, *_PLACEMENT, "itemsize", "order", "pitch", "stride")]
)

Offsets = npt.NDArray[np.int64]


class PlaneTable:
    """Owns the records and everything that their addresses point to."""

    def __init__(self, planes: Sequence[Pages]) -> None:
        self._planes = tuple(planes)
        self._offsets: dict[tuple[int, ...], Offsets] = {}
        self.records = np.array([self._describe(pages) for pages in planes], PLANE)

    def _describe(self, pages: Pages) -> tuple[int, ...]:
        shape, view = geometry(pages), pages.view
        if not view.is_cpu:
            raise ValueError(f"the CPU kernels cannot reach a cache on {view.device}")
        size = view.element_size()
        strides = [stride * size for stride in view.stride()]
        tokens = self._axis(*view.shape[2:4], *strides[2:4])
        channels = self._axis(*view.shape[4:6], *strides[4:6])
        lines, values = (channels, tokens) if pages.lines == Lines.CHANNEL else (tokens, channels)
        placement = (view.data_ptr(), *strides[:2], tokens.ctypes.data, channels.ctypes.data)
        return (*shape, *placement, size, *_arrangement(lines, values, size))

    def _axis(self, *tiling: int) -> Offsets:
        """Layers share their tables, which then stay in the processor's cache."""
        tiles, per_tile, tile_stride, stride = tiling
        offsets = np.add.outer(np.arange(tiles) * tile_stride, np.arange(per_tile) * stride)
        return self._offsets.setdefault(tiling, offsets.ravel())


def _arrangement(lines: Offsets, values: Offsets, itemsize: int) -> tuple[int, int, int]:
    """The order, the mean distance between lines, and that between a paired line's stretches."""
    line, value = np.arange(len(lines)), np.arange(len(values))
    pitch = _step(lines, 1)
    if np.array_equal(values, value * itemsize) and np.array_equal(lines, line * pitch):
        return CONTIGUOUS, pitch, 0
    pitch, stride = _step(lines, 2) // 2, _step(values, PAIR_LANES)
    if (
        (itemsize, len(lines) % 2, len(values) % PAIR_LANES) == (2, 0, 0)
        and np.array_equal(lines, line // 2 * 2 * pitch + line % 2 * 2)
        and np.array_equal(values, value // PAIR_LANES * stride + value % PAIR_LANES * 4)
    ):
        return PAIRED, pitch, stride
    return STRIDED, 0, 0


def _step(offsets: Offsets, index: int) -> int:
    """The offset at `index`. Where the axis is too short to have one, any positive step is right."""
    return int(offsets[index]) if index < len(offsets) else 2
