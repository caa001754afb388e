"""vLLM on NVIDIA's GPUs.

Every backend registers a layer as [block, head, token, content], with NHD or HND told only by the strides.
The content is K and then V, or MLA's latent and then its rope.
"""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from kvbaton.engine.platforms.base import Found, Layer, Platform, cannot_carry, partial_attention
from kvbaton.kernels.wire import FLOATS, Kernels, Lines, Pages


class Cuda(Platform):
    def unsupported_kind(self, spec: Any) -> str | None:
        if type(spec) is not MLAAttentionSpec:
            return super().unsupported_kind(spec)
        if spec.dtype not in FLOATS or spec.kv_quant_mode:
            return f"a quantized cache ({self.config.cache_config.cache_dtype})"
        return partial_attention(spec)

    def planes(self, layer: Layer) -> list[Found]:
        if type(layer.spec) is not MLAAttentionSpec:
            heads = self.config.model_config.get_total_num_kv_heads()
            keys, values = _split(layer, layer.spec.head_size, layer.spec.head_size_v)
            return [
                Found("K", heads, Pages(keys, Lines.CHANNEL)),
                Found("V", heads, Pages(values, Lines.TOKEN)),
            ]
        if not hasattr(layer.module, "kv_lora_rank"):
            raise cannot_carry(layer.name, "the keys of a sparse-attention indexer")
        latent, rope = _split(layer, layer.module.kv_lora_rank, layer.module.qk_rope_head_dim)
        return [
            Found("latent", 1, Pages(latent, Lines.CHANNEL)),
            Found("rope", 1, Pages(rope, Lines.TOKEN), exact=True),
        ]

    def write(self, layer: Layer, rows: Sequence[torch.Tensor], slots: torch.Tensor) -> bool:
        module = layer.module
        if type(layer.spec) is MLAAttentionSpec:
            latent, rope = rows
            module.impl.do_kv_cache_update(
                latent.squeeze(1), rope, layer.cache.squeeze(1), slots, module.kv_cache_dtype, module._k_scale
            )
        elif module.attn_backend.forward_includes_kv_cache_update:
            return False
        else:
            module.impl.do_kv_cache_update(module, *rows, layer.cache, slots)
        return True

    def kernels(self, pages: Sequence[Pages]) -> Kernels:
        from kvbaton.kernels.triton import TritonKernels

        return TritonKernels(pages)


def _split(layer: Layer, *widths: int) -> list[torch.Tensor]:
    """Each part of the content as a `Pages.view`. A backend may cut each block into smaller ones."""
    cache, spec = layer.cache, layer.spec
    blocks, heads, tokens, content = cache.shape
    cuts, rest = divmod(spec.block_size, tokens)
    if rest or blocks % cuts or (heads, content) != (spec.num_kv_heads, sum(widths)) or not all(widths):
        expected = (spec.num_kv_heads, spec.block_size, "+".join(map(str, widths)))
        raise cannot_carry(layer.name, f"blocks of {(heads, tokens, content)} in place of {expected}")
    whole = cache.unflatten(0, (-1, cuts)).transpose(1, 2).unsqueeze(4)
    return list(whole.split(widths, dim=5))
