"""From the caches that vLLM registers to planes, and the refusal of every kind that we cannot carry."""

from collections.abc import Mapping
from typing import Any

import torch

from kvbaton.engine.versions import FULL, CacheLayer, cache_layers
from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import DTYPES, Lines, Pages
from kvbaton.kv_transfer.layout import CPU_LAYOUTS
from kvbaton.kv_transfer.planes import Plane, Shard


def check_supported(config: Any, cache_config: Any) -> None:
    parallel = config.parallel_config
    for name in ("pipeline", "decode_context", "prefill_context"):
        if (size := getattr(parallel, f"{name}_parallel_size")) > 1:
            raise KvbatonError(
                f"{name}_parallel_size is {size}, but kvbaton supports only tensor and data parallelism"
            )
    if (device := config.device_config.device_type) != "cpu":
        raise KvbatonError(f"kvbaton has no kernels for {device} yet; run it on vLLM's CPU build")
    for layer, found in cache_layers(cache_config).items():
        if kind := _unsupported_kind(found, config.cache_config.cache_dtype):
            raise KvbatonError(
                f"{layer} has a cache kind that kvbaton cannot carry yet: {kind}; "
                "use a model with dense or grouped-query attention and a float cache"
            )
    if (groups := len(cache_config.kv_cache_groups)) != 1:
        raise KvbatonError(f"the model has {groups} cache groups, but kvbaton can carry only one")


def discover(
    config: Any, cache_config: Any, caches: Mapping[str, torch.Tensor], rank: int
) -> tuple[Shard, list[Pages]]:
    """Planes come in the model's own order of layers, K before V."""
    layers, ranks = cache_layers(cache_config), config.parallel_config.tensor_parallel_size
    heads = config.model_config.get_total_num_kv_heads()
    planes, pages = [], []
    for name, layer in config.compilation_config.static_forward_context.items():
        if name not in caches:
            continue
        if getattr(layer, "kv_sharing_target_layer_name", None):
            raise KvbatonError(
                f"{name} has a cache kind that kvbaton cannot carry yet: KV shared between layers"
            )
        cache, spec, isa = caches[name], layers[name].spec, getattr(layer, "isa", None)
        if isa not in CPU_LAYOUTS:
            raise KvbatonError(
                f"{name} has the cache layout {isa!r}, but kvbaton knows only {list(CPU_LAYOUTS)}"
            )
        shape = (max(1, heads // ranks), spec.block_size, 2 * spec.head_size)
        if tuple(cache.shape[1:]) != shape or cache.dtype != spec.dtype:
            raise KvbatonError(
                f"{name} has {cache.dtype} blocks of {tuple(cache.shape[1:])} where kvbaton expects "
                f"{spec.dtype} {shape}: a cache kind that it cannot carry yet"
            )
        halves = cache.view(*cache.shape[:2], 2, -1).unbind(2)
        for plane, lines, half, layout in zip("KV", Lines, halves, CPU_LAYOUTS[isa], strict=True):
            planes.append(Plane(name, plane, heads, spec.head_size, lines, DTYPES.index(cache.dtype)))
            pages.append(Pages(layout.view(half, spec.block_size), lines))
    return Shard(tuple(planes), rank, ranks), pages


def _unsupported_kind(layer: CacheLayer, cache_dtype: str) -> str | None:
    if layer.kind != FULL:
        return layer.kind
    if layer.spec.dtype not in DTYPES or layer.spec.kv_quant_mode:
        return f"a quantized cache ({cache_dtype})"
    return None
