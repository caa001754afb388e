"""Proof of a rank's layout: markers go in through the forward pass's own write and come out through ours.

For an int8 cache, that also proves that the scales we state, and our rounding, are the engine's own.
"""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import torch

from kvbaton.errors import KvbatonError
from kvbaton.kernels.reference import as_lines, quantize
from kvbaton.kernels.wire import DTYPES, GROUP, INT8, Blocks, Encoding, Run
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.rank import Cache

# `Platform.write`, by the layer's name.
Write = Callable[[str, Sequence[torch.Tensor], torch.Tensor], bool]


def prove_layout(cache: Cache, write: Write, model_dtype: torch.dtype) -> None:
    """For start-up only, as it overwrites two blocks and leaves them zero."""
    shard, device = cache.shard, cache.pages[0].view.device
    # Apart and out of order, so that a wrong block stride shows too.
    blocks = np.unique([1, len(cache.pages[0].view) - 1])[::-1].copy()
    generator = torch.Generator().manual_seed(0)
    nothing = torch.empty(0, dtype=torch.uint8, device=device)
    for layer, group in groupby(shard.held, lambda index: shard.planes[index].layer):
        indices = list(group)
        if shard.planes[indices[0]].rows:  # a state is written only by the whole layer
            _rehearse(cache, indices, blocks)
            continue
        size = cache.pages[indices[0] - shard.held.start].block_size
        slots = torch.from_numpy(blocks[:, None] * size + np.arange(size)).flatten().to(device)
        markers = {index: _markers(cache, index, len(slots), model_dtype, generator) for index in indices}
        if not write(layer, [written for written, _ in markers.values()], slots):
            _rehearse(cache, indices, blocks)
            continue
        for index, (_, stored) in markers.items():
            if not _holds(cache, index, blocks, stored):
                raise KvbatonError(
                    f"the layout of {shard.planes[index].name} in {layer} is not the one that kvbaton "
                    "expects: what vLLM wrote did not read back; use the vLLM version that kvbaton pins"
                )
        cache.kernels.unpack([codec.zero_run(shard, i, 0, len(slots)) for i in indices], blocks, nothing)


def _rehearse(cache: Cache, indices: Sequence[int], blocks: Blocks) -> None:
    """Kernels may be compiled at their first use, for which no hand-over should have to wait."""
    wire = torch.empty(0, dtype=torch.uint8, device=cache.pages[0].view.device)
    cache.kernels.fence().synchronize()
    cache.kernels.unpack([codec.zero_run(cache.shard, index, 0, 1) for index in indices], blocks, wire)
    for index in indices:
        plane = cache.shard.planes[index]
        _holds(cache, index, blocks, torch.zeros(1, 1, plane.width, dtype=DTYPES[plane.dtype], device="cpu"))


def _markers(
    cache: Cache, index: int, tokens: int, model_dtype: torch.dtype, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows to write, as [token, head, channel], and what the cache should then hold."""
    plane, device = cache.shard.planes[index], cache.pages[0].view.device
    inverse = cache.scales.inverses[index - cache.shard.held.start] if cache.scales else None
    shape = (tokens, len(cache.shard.heads(index)), plane.width)
    # They span nearly all of int8, and none is clipped. Bytes that may be fp8 keep to its ordinary values.
    span = (16, 110) if plane.exact and plane.dtype == INT8 else (-120, 120)
    steps = torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(*span, generator=generator)
    if inverse is None:
        rows = steps.to(DTYPES[plane.dtype]).to(device)
        return rows, rows  # one tensor, as a write may change it
    rows = (steps / inverse).to(model_dtype)
    return rows.to(device), quantize(rows, inverse)


def _holds(cache: Cache, index: int, blocks: Blocks, rows: torch.Tensor) -> bool:
    plane, (tokens, heads, _) = cache.shard.planes[index], rows.shape
    wire = torch.zeros(rows.nbytes, dtype=torch.uint8, device=cache.pages[0].view.device)
    cache.kernels.fence().synchronize()
    run = Run(index - cache.shard.held.start, 0, heads, 0, tokens, Encoding.RAW, 0, 0, plane.dtype, 0)
    cache.kernels.pack([run], blocks, wire)
    expected = torch.cat([as_lines(group, plane.lines).flatten() for group in torch.split(rows.cpu(), GROUP)])
    return torch.equal(wire.cpu().view(rows.dtype), expected)
