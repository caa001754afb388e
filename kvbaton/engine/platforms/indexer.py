"""The cache of sparse attention's indexer on CUDA, as DeepSeek V3.2 and GLM 5 have it.

Its shape says that each token has a row of 132 bytes. In truth a block holds all of its tokens' fp8 keys, and
after them each token's float32 scale. The probe cannot prove that, since a prompt as short as its own attends
to every token, whatever the indexer says.
"""

from collections.abc import Sequence

import torch

from kvbaton.engine.platforms import content
from kvbaton.engine.platforms.base import Found, Layer, cannot_carry
from kvbaton.kernels.wire import Lines, Pages

_WIDTH, _SCALE_BYTES = 128, 4
_FP8 = torch.float8_e4m3fn


def is_indexer(layer: Layer) -> bool:
    """By the exact class, since its subclasses pool or shuffle their keys."""
    return type(layer.module).__name__ == "DeepseekV32IndexerCache"


def planes(layer: Layer) -> list[Found]:
    cache, tokens = layer.cache, layer.cache.shape[2]
    if cache.dtype != torch.uint8 or cache.shape[3] != _WIDTH + _SCALE_BYTES or not cache[0].is_contiguous():
        raise cannot_carry(layer.name, f"an indexer's {cache.dtype} blocks of {tuple(cache.shape[1:])}")
    keys, scales = cache.flatten(2).split([tokens * _WIDTH, tokens * _SCALE_BYTES], dim=2)
    parts = {"indexer (float8_e4m3fn)": keys.view(torch.int8), "indexer scale": scales.view(torch.float32)}
    views = {name: content.joined(layer, part.unflatten(2, (tokens, -1))) for name, part in parts.items()}
    return [Found(name, 1, Pages(view, Lines.TOKEN), exact=True) for name, view in views.items()]


def write(layer: Layer, rows: Sequence[torch.Tensor], slots: torch.Tensor, dtype: torch.dtype) -> None:
    from vllm import _custom_ops

    # The operator chooses each scale: the least power of two under which the token's keys fit into 448.
    keys, scales = rows
    keys[..., 0] = torch.tensor(416.0).to(_FP8).view(torch.int8).item()
    scales.copy_(torch.tensor([2.0**power for power in range(-4, 5)]).to(scales)[scales.long() % 9])
    values = (keys.view(_FP8).float() * scales).to(dtype)
    _custom_ops.indexer_k_quant_and_cache(values.squeeze(1), layer.cache.squeeze(1), slots, _WIDTH, "ue8m0")
