"""vLLM on NVIDIA's GPUs, where every backend registers its layers in the common shape of `content.py`."""

from collections.abc import Sequence
from typing import Any

import torch

from kvbaton.engine.platforms import content, indexer
from kvbaton.engine.platforms.base import FP8, Found, Layer, Platform, cannot_carry
from kvbaton.engine.versions import MLA, kind_of
from kvbaton.kernels.wire import FLOATS, Kernels, Lines, Pages

# FlashMLA's own fp8: a token's latent, its scales and its rope, in one row of bytes.
_PACKED, _PACKED_BYTES = "fp8_ds_mla", 656


class Cuda(Platform):
    def unsupported_kind(self, spec: Any) -> str | None:
        """Only a layer knows what its bytes are: an indexer and a drafter each have a format of their own."""
        return None

    def planes(self, layer: Layer) -> list[Found]:
        if indexer.is_indexer(layer):
            return indexer.planes(layer)
        module, is_latent = layer.module, kind_of(layer.spec) == MLA
        if not hasattr(module, "kv_lora_rank" if is_latent else "impl"):
            raise cannot_carry(layer.name, f"the cache of a {type(module).__name__}")
        if module.kv_cache_dtype == _PACKED:
            (rows,) = content.split(layer, _PACKED_BYTES)
            return [Found(f"latent ({_PACKED})", 1, Pages(rows.view(torch.int8), Lines.TOKEN), exact=True)]
        if layer.spec.dtype not in FLOATS and module.kv_cache_dtype not in FP8:
            raise cannot_carry(layer.name, f"a quantized cache ({module.kv_cache_dtype})")
        if is_latent:
            return content.as_bytes(layer, content.latent_planes(layer))
        keys, values = content.split(layer, layer.spec.head_size, layer.spec.head_size_v)
        both = {"K": Pages(keys, Lines.CHANNEL), "V": Pages(values, Lines.TOKEN)}
        return content.as_bytes(layer, [Found(name, layer.heads, pages) for name, pages in both.items()])

    def write(self, layer: Layer, rows: Sequence[torch.Tensor], slots: torch.Tensor) -> bool:
        module, dtype = layer.module, self.config.model_config.dtype
        if indexer.is_indexer(layer):
            indexer.write(layer, rows, slots, dtype)
        elif module.kv_cache_dtype == _PACKED:
            return False  # it makes each row's scales itself
        elif kind_of(layer.spec) == MLA:
            content.write_latent(layer, content.as_values(layer, "KK", rows, dtype), slots)
        elif module.attn_backend.forward_includes_kv_cache_update:
            return False
        else:
            module.impl.do_kv_cache_update(
                module, *content.as_values(layer, "KV", rows, dtype), layer.cache, slots
            )
        return True

    def kernels(self, pages: Sequence[Pages]) -> Kernels:
        from kvbaton.kernels.triton import TritonKernels

        return TritonKernels(pages)
