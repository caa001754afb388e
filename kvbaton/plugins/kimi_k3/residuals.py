"""Attention residuals: a sublayer reads a learned, per-token mixture of the earlier blocks of layers."""

from collections.abc import Sequence

import torch

# Of float32 candidates at a time: enough to hide torch's cost per call, and few enough to stay in cache.
_TILE_BYTES = 4 << 20


def mix(candidates: Sequence[torch.Tensor], weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """The sum of each token's candidates `v`, weighted by the softmax of `(v . weight) / rms(v)`.

    Candidates and the result are [token, channel] in one dtype. `weight` is [channel], and it and the sums
    are float32. The norm is a scalar for each candidate, so it can follow a matrix-vector product, and no
    normalized copy is needed. Scratch memory is one tile, however many tokens there are.
    """
    if len(candidates) == 1:
        return candidates[0]
    count, (tokens, width) = len(candidates), candidates[0].shape
    step = max(1, _TILE_BYTES // (4 * count * width))
    scratch = weight.new_empty(min(step, tokens), count, width)
    mixed = torch.empty_like(candidates[0])
    for start in range(0, tokens, step):
        rows, tile = slice(start, start + step), scratch[: tokens - start]
        for index, candidate in enumerate(candidates):
            tile[:, index] = candidate[rows]
        mean_squares = torch.linalg.vector_norm(tile, dim=-1).square() / width
        scores = torch.mv(tile.view(-1, width), weight).view(-1, count) * torch.rsqrt(mean_squares + epsilon)
        mixed[rows] = torch.bmm(scores.softmax(-1)[:, None], tile)[:, 0]
    return mixed
