"""The bytes of a frame, and the interface of the kernels that write and read them.

A frame holds *runs*. A run is a sequence of *tiles*: for each group of `GROUP` absolute token positions
that it touches, one tile per head. A tile is a sequence of *lines*, and a line is the values that share a
scale: one channel's n tokens (`Lines.CHANNEL`, for keys) or one token's d channels (`Lines.TOKEN`).

    RAW           the lines, in the run's dtype
    C8, CHANNEL   float32 scale[d], float32 offset[d], int8 [d, n]     value = q * scale + offset
    C8, TOKEN     float32 scale[n], int8 [n, d]                        value = q * scale
    STATIC        the lines as int8, under the receiver's own scales   value = q / inverse

Numbers are little-endian, and nothing pads the tiles of a run. In C8, q lies in [-127, 127].

A CHANNEL line's offset is the midpoint of its least and greatest value; a TOKEN line has none. The scale is
1/127 of the furthest value's distance from the offset, and at least `MIN_SCALE`. Ties round to even. So a
value comes back within half its line's scale, plus the rounding of float32 and of the receiver's dtype.

STATIC rounds as the receiver's engine does (`reference.quantize`), and clips to [-128, 127].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch

GROUP = 128
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DTYPES = (*FLOATS, torch.int8)
INT8 = DTYPES.index(torch.int8)
STEP = float(np.float32(1 / 127))
MIN_SCALE = 2.0**-126  # the least normal float32, whose reciprocal is finite

Blocks = npt.NDArray[np.int64]  # a request's block table: token t lies in block `blocks[t // block_size]`


class Lines(IntEnum):
    CHANNEL = 0
    TOKEN = 1


class Encoding(IntEnum):
    RAW = 0
    C8 = 1
    ZERO = 2  # no bytes: unpacking clears the rows
    STATIC = 3  # packed from a float cache, and stored in an int8 one as it is


@dataclass(frozen=True)
class Pages:
    """One plane of one rank's paged cache.

    `view` aliases the engine's memory as [block, head, token // a, token % a, channel // b, channel % b],
    with whatever tile sizes a and b and whatever strides make that true. It is the whole layout.
    """

    view: torch.Tensor
    lines: Lines

    @property
    def block_size(self) -> int:
        return self.view.shape[2] * self.view.shape[3]

    @property
    def width(self) -> int:
        """Channels per head. C8 needs a multiple of 4, which keeps every tile's scales aligned."""
        return self.view.shape[4] * self.view.shape[5]


@dataclass(frozen=True, eq=False)
class Scales:
    """The static scales of an int8 cache. They never change, so kernels may keep a copy by identity.

    Per plane: None, or the scales' reciprocals as a CPU tensor [this rank's head, channel], in the float
    dtype in which the receiver's engine multiplies by them.
    """

    inverses: tuple[torch.Tensor | None, ...]


class Run(NamedTuple):
    """Tokens [start, stop) of some heads of one plane, and where their bytes lie in the frame."""

    plane: int  # index into the kernels' planes
    head: int  # the first, counted on this rank
    heads: int
    start: int
    stop: int
    encoding: Encoding
    # A channel's scale covers its group's tokens within [extent_start, extent_stop), sent or not.
    extent_start: int
    extent_stop: int
    dtype: int  # index into DTYPES: the receiver's, to which the sender rounds RAW values
    offset: int  # in bytes, a multiple of 64


def run_bytes(run: Run, lines: Lines, width: int) -> int:
    tokens = run.stop - run.start
    if run.encoding == Encoding.ZERO or tokens <= 0:
        return 0
    if run.encoding != Encoding.C8:
        return run.heads * tokens * width * DTYPES[run.dtype].itemsize
    groups = (run.stop - 1) // GROUP - run.start // GROUP + 1
    scales = 8 * width * groups if lines == Lines.CHANNEL else 4 * tokens
    return run.heads * (tokens * width + scales)


class Fence(Protocol):
    """A point in a device's queue of work: one of torch's events."""

    def query(self) -> bool:
        """Whether the device has passed it."""

    def synchronize(self) -> None:
        """Wait until it has."""


class Kernels(Protocol):
    """Built once over a rank's planes, as `Kernels(planes)`. One thread at a time may call an instance.

    `wire` is a flat uint8 tensor. A run that reaches outside the planes, `blocks` or `wire` raises
    ValueError before anything is written. `pack` and `unpack` return when the device has finished.
    """

    name: str

    @property
    def clipped(self) -> int:
        """How many values STATIC runs have clamped so far."""

    def fence(self) -> Fence:
        """The end of all that the calling thread has queued on the device. Any thread may call this.

        Packs and unpacks run beside the engine's steps, so they may touch a step's rows only once its fence
        is passed. If they waited for the latest step themselves, a busy engine would send a frame a step.
        """

    def pack(
        self, runs: Sequence[Run], blocks: Blocks, wire: torch.Tensor, scales: Scales | None = None
    ) -> bool:
        """Gather, quantize and write each run into `wire`. STATIC runs need `scales`.

        False if a value that is sent or scaled over is not finite in the run's dtype, or for STATIC in its
        own. The runs' bytes then mean nothing.
        """

    def unpack(self, runs: Sequence[Run], blocks: Blocks, wire: torch.Tensor) -> None:
        """Dequantize each run and scatter it into the cache. No other row is written.

        A RAW or STATIC run must be in the cache's own dtype.
        """
