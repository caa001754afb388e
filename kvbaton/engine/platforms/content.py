"""Caches in vLLM's common shape, [block, head, token, content], with their order told by the strides.

The content is K and then V, or MLA's latent and then its rope.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kvbaton.engine.platforms.base import FP8, Found, Layer, cannot_carry
from kvbaton.kernels.wire import Lines, Pages


def split(layer: Layer, *widths: int) -> list[torch.Tensor]:
    """Each part of the content as a `Pages.view`. A backend may cut each block into smaller ones."""
    cache, spec = layer.cache, layer.spec
    blocks, heads, tokens, content = cache.shape
    cuts, rest = divmod(spec.block_size, tokens)
    if rest or blocks % cuts or (heads, content) != (spec.num_kv_heads, sum(widths)):
        expected = (spec.num_kv_heads, spec.block_size, "+".join(map(str, widths)))
        raise cannot_carry(layer.name, f"blocks of {(heads, tokens, content)} in place of {expected}")
    whole = cache.unflatten(0, (-1, cuts)).transpose(1, 2).unsqueeze(4)
    return list(whole.split(widths, dim=5))


def latent_planes(layer: Layer) -> list[Found]:
    latent, rope = split(layer, layer.module.kv_lora_rank, layer.module.qk_rope_head_dim)
    planes = [Found("latent", 1, Pages(latent, Lines.CHANNEL))]
    return [*planes, Found("rope", 1, Pages(rope, Lines.TOKEN), exact=True)] if rope.numel() else planes


def write_latent(layer: Layer, rows: Sequence[torch.Tensor], slots: torch.Tensor) -> None:
    module, latent = layer.module, rows[0]
    rope = rows[1] if len(rows) > 1 else latent[..., :0]
    module.impl.do_kv_cache_update(
        latent.squeeze(1), rope, layer.cache.squeeze(1), slots, module.kv_cache_dtype, module._k_scale
    )


def as_bytes(layer: Layer, planes: list[Found]) -> list[Found]:
    """An fp8 layer's planes, named for their format and scale so that only their like pairs with them."""
    if not (dtype := _fp8(layer)):
        return planes
    kind = str(dtype).removeprefix("torch.")
    return [
        replace(
            plane,
            name=f"{plane.name} ({kind} x {_scale(layer, plane.name):g})",
            pages=Pages(plane.pages.view.view(torch.int8), plane.pages.lines),
            exact=True,
        )
        for plane in planes
    ]


def as_values(
    layer: Layer, names: str, rows: Sequence[torch.Tensor], dtype: torch.dtype
) -> list[torch.Tensor]:
    """The values in `dtype` that an fp8 layer stores as these bytes. `names` has a letter for each plane."""
    if not (fp8 := _fp8(layer)):
        return list(rows)
    scales = (_scale(layer, name) for name in names)
    return [(part.view(fp8).float() * scale).to(dtype) for part, scale in zip(rows, scales, strict=False)]


def _fp8(layer: Layer) -> torch.dtype | None:
    return FP8.get(layer.module.kv_cache_dtype) if layer.spec.dtype.itemsize == 1 else None


def _scale(layer: Layer, plane: str) -> float:
    return float(layer.module._v_scale_float if plane == "V" else layer.module._k_scale_float)
