"""Caches in vLLM's common shape, [block, head, token, content], with their order told by the strides.

The content is K and then V, or MLA's latent and then its rope.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from vllm.distributed import get_tp_group

from kvbaton.engine.platforms.base import FP8, Found, Layer, cannot_carry
from kvbaton.kernels.wire import Lines, Pages


def split(layer: Layer, *widths: int) -> list[torch.Tensor]:
    """Each part of the content as a `Pages.view`."""
    cache, spec = layer.cache, layer.spec
    if (cache.shape[1], cache.shape[3]) != (spec.num_kv_heads, sum(widths)):
        expected = (spec.num_kv_heads, spec.block_size, "+".join(map(str, widths)))
        raise cannot_carry(layer.name, f"blocks of {tuple(cache.shape[1:])} in place of {expected}")
    return list(torch.split(joined(layer, cache), list(widths), dim=5))


def joined(layer: Layer, part: torch.Tensor) -> torch.Tensor:
    """A tensor in the common shape as a `Pages.view`. A backend may have cut each block into smaller ones."""
    cuts, rest = divmod(layer.spec.block_size, part.shape[2])
    if rest or len(part) % cuts:
        raise cannot_carry(
            layer.name, f"blocks of {part.shape[2]} tokens in place of {layer.spec.block_size}"
        )
    return torch.unflatten(part, 0, (-1, cuts)).transpose(1, 2).unsqueeze(4)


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
    """An fp8 layer's planes, named for their format and scale so that only their like pairs with them.

    Every rank must call this together.
    """
    if not (dtype := _fp8(layer)):
        return planes
    kind = str(dtype).removeprefix("torch.")
    return [
        replace(
            plane,
            name=f"{plane.name} ({kind} x {_scale_name(layer, plane)})",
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
    # A little more, since the CPU's write rounds towards zero, and `dtype` may round the product down.
    scales = (_scales(layer, name)[:, None] * (1 + 1 / 64) for name in names)
    return [(part.view(fp8).float() * scale).to(dtype) for part, scale in zip(rows, scales, strict=False)]


def _fp8(layer: Layer) -> torch.dtype | None:
    return FP8.get(layer.module.kv_cache_dtype) if layer.spec.dtype.itemsize == 1 else None


def _scales(layer: Layer, plane: str) -> torch.Tensor:
    """One, or one for each of this rank's heads."""
    scales: torch.Tensor = layer.module._v_scale if plane == "V" else layer.module._k_scale
    return scales.flatten()


def _scale_name(layer: Layer, plane: Found) -> str:
    """The same on every rank at every TP size. A rank's one scale may be its head's own, so all are asked."""
    group, own = get_tp_group(), _scales(layer, plane.name).expand(plane.pages.view.shape[1]).tolist()
    ranks = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(ranks, own, group=group.cpu_group)
    copies = max(1, group.world_size // plane.heads)
    scales = [scale for some in ranks[::copies] for scale in some]
    if len(set(scales)) == 1:
        return f"{scales[0]:g}"
    return f"per-head scales {hashlib.sha256(repr(scales).encode()).hexdigest()[:8]}"
