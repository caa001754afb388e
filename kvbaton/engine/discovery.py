"""From the caches that vLLM registers to proved planes, and the refusal of what we cannot carry."""

from collections.abc import Mapping
from typing import Any

from kvbaton.engine.platforms.base import Found, Layer, Platform, cannot_carry
from kvbaton.engine.proof import prove_layout
from kvbaton.engine.versions import FULL, MLA, cache_layers
from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import DTYPES, Scales
from kvbaton.kv_transfer.planes import Plane, Shard, heads_of_rank
from kvbaton.kv_transfer.rank import Cache


def check_supported(platform: Platform, cache_config: Any) -> None:
    parallel = platform.config.parallel_config
    for name in ("pipeline", "decode_context", "prefill_context"):
        if (size := getattr(parallel, f"{name}_parallel_size")) > 1:
            raise KvbatonError(
                f"{name}_parallel_size is {size}, but kvbaton supports only tensor and data parallelism"
            )
    layers = cache_layers(cache_config)
    for name, layer in layers.items():
        if layer.kind not in (FULL, MLA):
            raise cannot_carry(name, layer.kind)
    platform.check({name: layer.spec for name, layer in layers.items()})
    if (groups := len(cache_config.kv_cache_groups)) != 1:
        raise KvbatonError(f"the model has {groups} cache groups, but kvbaton can carry only one")


def discover(platform: Platform, cache_config: Any, caches: Mapping[str, Any], rank: int) -> Cache:
    """Planes come in the model's own order of layers."""
    config, stated = platform.config, cache_layers(cache_config)
    ranks = config.parallel_config.tensor_parallel_size
    layers: dict[str, Layer] = {}
    planes: list[Plane] = []
    found: list[Found] = []
    for name, module in config.compilation_config.static_forward_context.items():
        if name not in caches:
            continue
        if getattr(module, "kv_sharing_target_layer_name", None):
            raise cannot_carry(name, "KV shared between layers")
        layers[name] = Layer(name, module, stated[name].spec, caches[name])
        for one in platform.planes(layers[name]):
            planes.append(_plane(platform, layers[name], one, len(heads_of_rank(one.heads, rank, ranks))))
            found.append(one)
    pages, inverses = [one.pages for one in found], tuple(one.inverse for one in found)
    scales = Scales(inverses) if any(plane.is_static for plane in planes) else None
    cache = Cache(Shard(tuple(planes), rank, ranks), pages, platform.kernels(pages), scales)
    prove_layout(
        cache, lambda name, rows, slots: platform.write(layers[name], rows, slots), config.model_config.dtype
    )
    return cache


def _plane(platform: Platform, layer: Layer, found: Found, heads: int) -> Plane:
    pages, what = found.pages, f"{found.name} in {layer.name}"
    shape, expected = (pages.view.shape[1], pages.block_size), (heads, layer.spec.block_size)
    if pages.view.dtype not in DTYPES or shape != expected or (pages.width % 4 and not found.exact):
        held = f"{shape[0]} heads of {pages.width} {pages.view.dtype} channels, in blocks of {shape[1]}"
        raise cannot_carry(layer.name, f"{found.name} with {held}")
    dtype, float_bytes = DTYPES.index(pages.view.dtype), platform.config.model_config.dtype.itemsize
    plane = Plane(
        layer.name, found.name, found.heads, pages.width, pages.lines, dtype, found.exact, float_bytes
    )
    if plane.is_static and platform.role == "prefill":
        raise KvbatonError(
            f"{what} is int8, but prefill must keep a float cache: remove --kv-cache-dtype from its flags"
        )
    if plane.is_static and found.inverse is None:
        raise KvbatonError(f"{what} is int8, but has no static scales: write them with kvbaton calibrate")
    return plane
