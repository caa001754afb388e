"""Small paged caches for the kernel tests."""

from dataclasses import dataclass

import numpy as np
import torch

from kvbaton.kernels.wire import DTYPES, Encoding, Lines, Pages, Run, run_bytes
from kvbaton.kv_transfer.layout import CPU_LAYOUTS, Layout

KEYS, VALUES = 0, 1
# "swapped" and "odd" belong to no engine: they stand for whatever layout comes next.
LAYOUTS = {
    **CPU_LAYOUTS,
    "swapped": CPU_LAYOUTS["vec"][::-1],
    "odd": (Layout(("channel_tile", "token", "token_tile", "channel"), 8, 4),) * 2,
}
FILL = 0xA5


@dataclass
class Cache:
    """One layer in vLLM's shape, with spare blocks and a scattered block table. NaN where never written."""

    storage: torch.Tensor
    planes: list[Pages]
    blocks: np.ndarray

    @classmethod
    def empty(cls, tokens, heads, width, *, layout="vec", dtype=torch.float32, block_size=128, seed=0):
        count = -(-tokens // block_size)
        poison = float("nan") if dtype.is_floating_point else 99
        storage = torch.full((count + 2, heads, 2, block_size * width), poison, dtype=dtype)
        planes = [Pages(LAYOUTS[layout][at].view(storage[:, :, at], block_size), at) for at in Lines]
        return cls(storage, planes, np.random.default_rng(seed).permutation(count + 2)[:count])

    @classmethod
    def holding(cls, rows, **options):
        """`rows` is [plane, token, head, channel]."""
        cache = cls.empty(*rows.shape[1:], dtype=rows.dtype, **options)
        for plane, values in enumerate(rows):
            cache.write(plane, 0, values)
        return cache

    def write(self, plane, start, values):
        view, size = self.planes[plane].view, self.planes[plane].block_size
        tokens = torch.arange(start, start + len(values))
        block, row = torch.from_numpy(self.blocks)[tokens // size], tokens % size
        view[block, :, row // view.shape[3], row % view.shape[3]] = values.unflatten(2, view.shape[4:])


def run(plane, start, stop, encoding=Encoding.C8, *, heads=(0, 1), extent=None, dtype=torch.float32):
    extent = extent or (start, stop)
    return Run(plane, heads[0], heads[1] - heads[0], start, stop, encoding, *extent, DTYPES.index(dtype), 0)


def frame(cache, runs):
    """The runs laid end to end, and a wire with room to show an overrun."""
    placed, offset = [], 64
    for one in runs:
        placed.append(one._replace(offset=offset))
        pages = cache.planes[one.plane]
        offset += -(-run_bytes(one, pages.lines, pages.width) // 64) * 64
    return placed, torch.full((offset + 64,), FILL, dtype=torch.uint8)


def same_bits(left, right):
    return torch.equal(left.contiguous().view(torch.uint8), right.contiguous().view(torch.uint8))
