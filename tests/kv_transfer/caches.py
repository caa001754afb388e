"""Caches with no engine behind them."""

import numpy as np
import torch

from kvbaton.kernels.cpu import CpuKernels
from kvbaton.kernels.wire import DTYPES, Lines, Pages
from kvbaton.kv_transfer.layout import CPU_LAYOUTS
from kvbaton.kv_transfer.planes import Plane, Shard
from kvbaton.kv_transfer.rank import Cache

WIDTH = 32


def planes(heads, layers=2, dtype=torch.float32):
    return tuple(
        Plane(f"layer{layer}", name, heads, WIDTH, lines, DTYPES.index(dtype))
        for layer in range(layers)
        for name, lines in zip("KV", Lines, strict=True)
    )


def rows(planes, tokens, seed=0):
    """[plane, token, head, channel], with a few huge channels as real keys have."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(len(planes), tokens, planes[0].heads, WIDTH, generator=generator)
    values[..., 3] *= 50
    return values.to(DTYPES[planes[0].dtype])


class Paged:
    """One rank's cache, full of NaN, with one request's scattered block table."""

    def __init__(self, shard: Shard, tokens, block_size=32, isa="vec"):
        used = -(-tokens // block_size)
        self.blocks = np.random.default_rng(shard.rank).permutation(2 * used)[:used]
        pages = []
        for index, plane in enumerate(shard.planes):
            shape = (2 * used, len(shard.heads(index)), block_size * WIDTH)
            memory = torch.full(shape, float("nan"), dtype=DTYPES[plane.dtype])
            pages.append(Pages(CPU_LAYOUTS[isa][index % 2].view(memory, block_size), plane.lines))
        self.cache = Cache(shard, pages, CpuKernels(pages))

    def fill(self, rows):
        """Write this rank's heads of `rows`."""
        for index, pages in enumerate(self.cache.pages):
            heads = self.cache.shard.heads(index)
            padded = torch.zeros(len(self.blocks) * pages.block_size, len(heads), WIDTH, dtype=rows.dtype)
            padded[: rows.shape[1]] = rows[index, :, heads.start : heads.stop]
            by_block = padded.view(len(self.blocks), pages.block_size, len(heads), WIDTH).transpose(1, 2)
            pages.view[self.blocks] = by_block.reshape(len(self.blocks), *pages.view.shape[1:])
        return self

    def read(self):
        """[plane, token, this rank's head, channel], to the end of the last block."""
        views = torch.stack([pages.view[self.blocks] for pages in self.cache.pages])
        return views.flatten(5, 6).flatten(3, 4).transpose(2, 3).flatten(1, 2)
