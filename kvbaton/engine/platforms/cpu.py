"""vLLM's CPU build."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kvbaton.engine.platforms import content
from kvbaton.engine.platforms.base import Found, Layer, Platform, cannot_carry
from kvbaton.engine.versions import FULL, MLA, kind_of
from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import Kernels, Lines, Pages
from kvbaton.kv_transfer.layout import CHANNEL_MAJOR, CPU_LAYOUTS, TOKEN_MAJOR
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.cache import SCALES_VARIABLE

# Makes a decode worker keep Ascend's rule, so that real engines can try it where there is no NPU.
_DECODE_ONLY = "KVBATON_DECODE_ONLY"


class Cpu(Platform):
    def __init__(self, config: Any, role: Role) -> None:
        super().__init__(config, role)
        self._c8: list[Any] = []  # the `C8Attention` of each layer that has an int8 cache

    @property
    def runs_whole(self) -> bool:
        return self.role == "prefill" or os.environ.get(_DECODE_ONLY) != "1"

    @property
    def clipped(self) -> int:
        return sum(attention.clipped for attention in self._c8)

    def check(self, specs: Mapping[str, Any]) -> None:
        super().check(specs)
        speculation = self.config.speculative_config
        # A step with no draft reads the state from before the drafts that the last step accepted.
        if speculation and speculation.method in ("ngram", "suffix") and self.config.model_config.is_hybrid:
            raise KvbatonError(
                f"vLLM's CPU build gives wrong tokens under {speculation.method} speculation on a model with "
                "recurrent state: use the method mtp, or remove --speculative-config"
            )

    def unsupported_kind(self, spec: Any) -> str | None:
        if not os.environ.get(SCALES_VARIABLE):
            return super().unsupported_kind(spec)
        if self.role == "prefill":
            raise KvbatonError(f"{SCALES_VARIABLE} is set, but prefill must keep a float cache: unset it")
        if (kind := kind_of(spec)) != FULL:
            return f"{kind} in int8"
        if spec.dtype != torch.int8:
            raise KvbatonError(
                f"{SCALES_VARIABLE} is set, but the cache is {spec.dtype}: vLLM did not load the plugin "
                "kvbaton-c8; add it to VLLM_PLUGINS, or install kvbaton again"
            )
        return None  # the backend that made this cache has refused all that it cannot compute

    def planes(self, layer: Layer) -> list[Found]:
        if kind_of(layer.spec) == MLA:
            return content.latent_planes(layer)
        cache, spec, isa = layer.cache, layer.spec, getattr(layer.module, "isa", None)
        layouts, inverses = CPU_LAYOUTS.get(str(isa)), [None, None]
        if spec.dtype == torch.int8:
            self._c8.append(layer.module.impl.c8)
            layouts, inverses = (CHANNEL_MAJOR, TOKEN_MAJOR), list(self._c8[-1].inverses)
        if layouts is None:
            raise KvbatonError(
                f"{layer.name} has the cache layout {isa!r}, but kvbaton knows only {list(CPU_LAYOUTS)}"
            )
        shape = (spec.num_kv_heads, spec.block_size, 2 * spec.head_size)
        if tuple(cache.shape[1:]) != shape or cache.dtype != spec.dtype:
            found = f"{cache.dtype} blocks of {tuple(cache.shape[1:])}"
            raise cannot_carry(layer.name, f"{found} in place of {spec.dtype} {shape}")
        halves = cache.view(*cache.shape[:2], 2, -1).unbind(2)
        planes = [
            Found(name, layer.heads, Pages(layout.view(half, spec.block_size), lines), inverse=inverse)
            for name, lines, half, layout, inverse in zip("KV", Lines, halves, layouts, inverses, strict=True)
        ]
        return content.as_bytes(layer, planes)

    def write(self, layer: Layer, rows: Sequence[torch.Tensor], slots: torch.Tensor) -> bool:
        if kind_of(layer.spec) == MLA:
            content.write_latent(layer, rows, slots)
        else:
            values = content.as_values(layer, "KV", rows, self.config.model_config.dtype)
            layer.module.impl.do_kv_cache_update(layer.module, *values, layer.cache, slots)
        return True

    def kernels(self, pages: Sequence[Pages]) -> Kernels:
        # Imported here, so that only the ranks pay for loading Numba.
        from kvbaton.kernels.cpu import CpuKernels

        return CpuKernels(pages)
