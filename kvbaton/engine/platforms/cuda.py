"""vLLM on NVIDIA's GPUs, where every backend registers its layers in the common shape of `content.py`."""

from collections.abc import Sequence

import torch

from kvbaton.engine.platforms import content
from kvbaton.engine.platforms.base import Found, Layer, Platform, cannot_carry
from kvbaton.engine.versions import MLA, kind_of
from kvbaton.kernels.wire import Kernels, Lines, Pages


class Cuda(Platform):
    def planes(self, layer: Layer) -> list[Found]:
        if kind_of(layer.spec) != MLA:
            keys, values = content.split(layer, layer.spec.head_size, layer.spec.head_size_v)
            both = {"K": Pages(keys, Lines.CHANNEL), "V": Pages(values, Lines.TOKEN)}
            return content.as_bytes(layer, [Found(name, layer.heads, pages) for name, pages in both.items()])
        if not hasattr(layer.module, "kv_lora_rank"):
            raise cannot_carry(layer.name, "the keys of a sparse-attention indexer")
        return content.as_bytes(layer, content.latent_planes(layer))

    def write(self, layer: Layer, rows: Sequence[torch.Tensor], slots: torch.Tensor) -> bool:
        module, dtype = layer.module, self.config.model_config.dtype
        if kind_of(layer.spec) == MLA:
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
