"""How a frame is described to the device: what is compiled in, and one table of int64 for the rest."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvbaton.kernels.wire import DTYPES, GROUP, Pages

VECTOR = 16  # bytes in a GPU's widest load
_CHANNELS = 32  # for each program. By GROUP tokens, that is 16 values for each thread of 8 warps.


class Record(NamedTuple):
    """One run. The table holds the status, then the records, each tile's record, and the block table."""

    cache: int  # the address of the run's first head in block 0
    inverse: int  # the address of that head's static scales
    wire: int  # the address of its bytes
    lines: int
    encoding: int
    heads: int
    start: int
    stop: int
    read_start: int  # the tokens that it reads, which for scales can be more than it sends
    read_stop: int
    token_bytes: int  # a tile of n tokens has n * token_bytes + tile_bytes
    tile_bytes: int
    first_tile: int  # among those of its launch


@dataclass(frozen=True)
class Form:
    """All of a plane but its address and its lines. With strides known, the compiler can widen the loads."""

    dtype: int
    largest: float
    alignment: int  # of the address
    block_size: int
    width: int
    tile_tokens: int
    tile_channels: int
    block_stride: int
    head_stride: int
    token_tile_stride: int
    token_stride: int
    channel_tile_stride: int
    channel_stride: int
    # A tile is shared between `parts` programs, each with whole lines: `channels` of them, or `tokens`.
    padded_width: int
    parts: int
    channels: int
    tokens: int


def form_of(pages: Pages) -> Form:
    view, padded = pages.view, 1 << (pages.width - 1).bit_length()
    parts = min(GROUP, max(1, padded // _CHANNELS))
    # An axis of one element may have any stride, and an odd one would hide the others' alignment.
    strides = (stride * (size > 1) for size, stride in zip(view.shape, view.stride(), strict=True))
    block, head, token_tile, token, channel_tile, channel = strides
    return Form(
        dtype=DTYPES.index(view.dtype),
        largest=torch.finfo(view.dtype).max if view.is_floating_point() else 0.0,
        alignment=math.gcd(view.data_ptr(), VECTOR),
        block_size=pages.block_size,
        width=pages.width,
        tile_tokens=view.shape[3],
        tile_channels=view.shape[5],
        block_stride=block,
        head_stride=head,
        token_tile_stride=token_tile,
        token_stride=token,
        channel_tile_stride=channel_tile,
        channel_stride=channel,
        padded_width=padded,
        parts=parts,
        channels=padded // parts,
        tokens=GROUP // parts,
    )
