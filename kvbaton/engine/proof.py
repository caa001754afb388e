"""Proof of a rank's layout: markers go in through the forward pass's own write and come out through ours.

For an int8 cache, that also proves that the scales we state, and our rounding, are the engine's own.
"""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import torch

from kvbaton.errors import KvbatonError
from kvbaton.kernels.reference import as_lines, quantize
from kvbaton.kernels.wire import DTYPES, GROUP, Blocks, Encoding, Run
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.rank import Cache

# `Platform.write`, by the layer's name.
Write = Callable[[str, Sequence[torch.Tensor], torch.Tensor], bool]


def prove_layout(cache: Cache, write: Write, model_dtype: torch.dtype) -> None:
    """For start-up only, as it overwrites two blocks and leaves them zero."""
    planes, block_size, device = cache.shard.planes, cache.pages[0].block_size, cache.pages[0].view.device
    # Apart and out of order, so that a wrong block stride shows too.
    blocks = np.unique([1, len(cache.pages[0].view) - 1])[::-1].copy()
    tokens = len(blocks) * block_size
    slots = torch.from_numpy(blocks[:, None] * block_size + np.arange(block_size)).flatten().to(device)
    generator = torch.Generator().manual_seed(0)
    for layer, indices in groupby(range(len(planes)), lambda index: planes[index].layer):
        markers = {index: _markers(cache, index, tokens, model_dtype, generator) for index in indices}
        if not write(layer, [written.to(device) for written, _ in markers.values()], slots):
            continue
        for index, (_, stored) in markers.items():
            if not _holds(cache, index, blocks, stored):
                raise KvbatonError(
                    f"the layout of {planes[index].name} in {layer} is not the one that kvbaton "
                    "expects: what vLLM wrote did not read back; use the vLLM version that kvbaton pins"
                )
    nothing = torch.empty(0, dtype=torch.uint8, device=device)
    cache.kernels.fence().synchronize()
    cache.kernels.unpack(codec.zero_runs(cache.shard, 0, tokens), blocks, nothing)


def _markers(
    cache: Cache, index: int, tokens: int, model_dtype: torch.dtype, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows to write, as [token, head, channel], and what the cache should then hold."""
    plane, inverse = cache.shard.planes[index], cache.scales.inverses[index] if cache.scales else None
    shape = (tokens, len(cache.shard.heads(index)), plane.width)
    # They span nearly all of int8, and none is clipped.
    steps = torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(-120, 120, generator=generator)
    if inverse is None:
        rows = steps.to(DTYPES[plane.dtype])
        return rows, rows
    rows = (steps / inverse).to(model_dtype)
    return rows, quantize(rows, inverse)


def _holds(cache: Cache, index: int, blocks: Blocks, rows: torch.Tensor) -> bool:
    plane, (tokens, heads, _) = cache.shard.planes[index], rows.shape
    wire = torch.zeros(rows.nbytes, dtype=torch.uint8, device=cache.pages[index].view.device)
    cache.kernels.fence().synchronize()
    cache.kernels.pack([Run(index, 0, heads, 0, tokens, Encoding.RAW, 0, 0, plane.dtype, 0)], blocks, wire)
    expected = torch.cat([as_lines(group, plane.lines).flatten() for group in torch.split(rows, GROUP)])
    return torch.equal(wire.cpu().view(rows.dtype), expected)
