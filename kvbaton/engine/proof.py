"""Proof of a rank's layout: markers go in through the forward pass's own write and come out through ours."""

from collections.abc import Callable

import numpy as np
import torch

from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import DTYPES, GROUP, Lines
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.rank import Cache
from kvbaton.protocol.messages import Format, Piece

# (layer name, K, V, slots), with K and V as [token, head, channel] and a slot being block * size + row.
Write = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor], None]


def prove_layout(cache: Cache, write: Write) -> None:
    """For start-up only, as it overwrites two blocks and leaves them zero."""
    shard, block_size = cache.shard, cache.pages[0].block_size
    # Apart and out of order, so that a wrong block stride shows too.
    blocks = np.unique([1, len(cache.pages[0].view) - 1])[::-1].copy()
    tokens = len(blocks) * block_size
    slots = (torch.from_numpy(blocks)[:, None] * block_size + torch.arange(block_size)).flatten()
    wanted = Format("none", tuple(plane.dtype for plane in shard.planes), tokens)
    generator = torch.Generator().manual_seed(0)
    for first in range(0, len(shard.planes), 2):
        plane, heads = shard.planes[first], shard.heads(first)
        markers = torch.randn(2, tokens, len(heads), plane.width, generator=generator).to(DTYPES[plane.dtype])
        write(plane.layer, markers[0], markers[1], slots)
        for index, written in enumerate(markers, first):
            runs, size = codec.runs(shard, [Piece(index, heads.start, len(heads), 0, tokens)], wanted)
            wire = torch.zeros(size, dtype=torch.uint8)
            cache.kernels.pack(runs, blocks, wire)
            expected = _as_wire(written, shard.planes[index].lines)
            if not torch.equal(wire.view(written.dtype)[: len(expected)], expected):
                raise KvbatonError(
                    f"the layout of {shard.planes[index].name} in {plane.layer} is not the one that kvbaton "
                    "expects: what vLLM wrote did not read back; use the vLLM version that kvbaton pins"
                )
    cache.kernels.unpack(codec.zero_runs(shard, 0, tokens), blocks, torch.empty(0, dtype=torch.uint8))


def _as_wire(rows: torch.Tensor, lines: Lines) -> torch.Tensor:
    order = (1, 2, 0) if lines == Lines.CHANNEL else (1, 0, 2)
    return torch.cat([group.permute(order).flatten() for group in torch.split(rows, GROUP)])
