"""From the caches that vLLM registers to proved planes, and the refusal of what we cannot carry."""

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import torch
from vllm.distributed import get_pp_group

from kvbaton.engine.platforms.base import Found, Layer, Platform, cannot_carry
from kvbaton.engine.platforms.states import other_state, state_planes
from kvbaton.engine.proof import prove_layout
from kvbaton.engine.versions import (
    FULL,
    MLA,
    RECURRENT,
    SLIDING,
    CacheLayer,
    cache_groups,
    cache_layers,
    kv_heads_of_layer,
)
from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import DTYPES, Scales
from kvbaton.kv_transfer.groups import Group
from kvbaton.kv_transfer.planes import Plane, Shard, heads_of_rank
from kvbaton.kv_transfer.rank import Cache

# vLLM's name for the layer that `extract_hidden_states` fills. What it holds is no KV, and never travels.
_HIDDEN_STATES = "cache_only_layers"
_WITHOUT_KV = ("extract_hidden_states", "medusa", "ngram", "ngram_gpu", "suffix")  # methods of speculation


def check_supported(platform: Platform, cache_config: Any) -> None:
    parallel = platform.config.parallel_config
    for name in ("decode_context", "prefill_context"):
        if (size := getattr(parallel, f"{name}_parallel_size")) > 1:
            raise KvbatonError(
                f"{name}_parallel_size is {size}, but kvbaton's connector cannot follow context parallelism: "
                "remove it, or set kvTransfer.connector to upstream"
            )
    attention = {}
    for name, layer in _carried(cache_config).items():
        if layer.kind in (FULL, MLA, SLIDING):
            attention[name] = layer.spec
        elif kind := other_state(layer.spec) if layer.kind == RECURRENT else layer.kind:
            raise cannot_carry(name, kind)
    platform.check(attention)


def discover(platform: Platform, cache_config: Any, caches: Mapping[str, Any], rank: int) -> Cache:
    """Planes come in the model's own order of layers. Every stage of a pipeline must call this together."""
    config, stated, groups = platform.config, _carried(cache_config), cache_groups(cache_config)
    ranks = config.parallel_config.tensor_parallel_size
    layers: dict[str, Layer] = {}
    planes: list[Plane] = []
    found: list[Found] = []
    for layer in _layers(config, stated, caches):
        layers[layer.name], group = layer, stated[layer.name].group
        is_state = stated[layer.name].kind == RECURRENT
        for one in state_planes(layer, ranks, config.model_config) if is_state else platform.planes(layer):
            heads = len(heads_of_rank(one.heads, rank, ranks))
            planes.append(_plane(platform, layer, one, heads, group, groups[group]))
            found.append(one)
    shard = _join_stages(config, planes, rank)
    pages, inverses = [one.pages for one in found], tuple(one.inverse for one in found)
    scales = Scales(inverses) if any(plane.is_static for plane in planes) else None
    cache = Cache(shard, pages, platform.kernels(pages), scales)
    prove_layout(
        cache, lambda name, rows, slots: platform.write(layers[name], rows, slots), config.model_config.dtype
    )
    return cache


def _carried(cache_config: Any) -> dict[str, CacheLayer]:
    return {name: layer for name, layer in cache_layers(cache_config).items() if _HIDDEN_STATES not in name}


def _layers(config: Any, stated: Mapping[str, CacheLayer], caches: Mapping[str, Any]) -> Iterator[Layer]:
    """Those with a cache of their own. One that shares another's KV gets it with that one."""
    speculation, model, latest, draft = config.speculative_config, config.model_config, 0, False
    modules = config.compilation_config.static_forward_context
    marked = {name for name, module in modules.items() if getattr(module, "is_draft_layer", False)}
    drafted: set[int] = set()
    for name, module in modules.items():
        if name not in caches or name not in stated or getattr(module, "kv_sharing_target_layer_name", None):
            continue
        number = int(match[1]) if (match := re.search(r"\.(\d+)(\.|$)", name)) else latest
        if marked:
            draft = name in marked
        elif speculation and speculation.method not in _WITHOUT_KV and not draft:
            # The first runner marks none. They are made last, and numbered on from the model's or afresh.
            afresh = number < latest or re.search(r"(^|\.)(draft_model|mtp)\.", name)
            draft = bool(afresh or number >= model.get_total_num_hidden_layers())
        latest = number
        if draft and not marked:
            drafted.add(number)
            # A looped model's own numbers fall back too, and its layers must never be left as zeros.
            if len(drafted) > model.get_total_num_hidden_layers():
                raise KvbatonError(
                    "this model numbers its layers out of order, so kvbaton cannot tell its drafter's layers "
                    "from its own: use n-gram speculation, or none"
                )
        heads = _kv_heads(config, stated[name].spec, None if draft else number)
        yield Layer(name, module, stated[name].spec, caches[name], heads, draft, stated[name].group)


def _kv_heads(config: Any, spec: Any, number: int | None) -> int:
    """Over all ranks. A rank's single head may be a copy, which only the config of the layer tells."""
    if (own := getattr(spec, "num_kv_heads", 1)) > 1:
        return int(own * config.parallel_config.tensor_parallel_size)
    if number is None:
        return int(config.speculative_config.draft_model_config.get_total_num_kv_heads())
    return kv_heads_of_layer(config.model_config, number)


def _join_stages(config: Any, planes: list[Plane], rank: int) -> Shard:
    """So that a plane has one number on both roles, wherever each cuts its pipeline."""
    parallel, stage = config.parallel_config, 0
    stages = [planes] * parallel.pipeline_parallel_size
    if len(stages) > 1:
        stage = get_pp_group().rank_in_group
        torch.distributed.all_gather_object(stages, planes, group=get_pp_group().cpu_group)
    if not all(stages):
        raise KvbatonError("a pipeline stage has no layer with a cache of its own: use fewer stages")
    whole = tuple(plane for some in stages for plane in some)
    return Shard(whole, rank, parallel.tensor_parallel_size, stage, tuple(accumulate(map(len, stages))))


def _plane(platform: Platform, layer: Layer, found: Found, heads: int, index: int, group: Group) -> Plane:
    pages, what = found.pages, f"{found.name} in {layer.name}"
    rows = pages.block_size if group.states else 0
    shape, expected = (pages.view.shape[1], pages.block_size), (heads, rows or layer.spec.block_size)
    if pages.view.dtype not in DTYPES or shape != expected or (pages.width % 4 and not found.exact):
        held = f"{shape[0]} heads of {pages.width} {pages.view.dtype} channels, in blocks of {shape[1]}"
        raise cannot_carry(layer.name, f"{found.name} with {held}")
    plane = Plane(
        layer.name,
        found.name,
        found.heads,
        pages.width,
        pages.lines,
        DTYPES.index(pages.view.dtype),
        found.exact,
        platform.config.model_config.dtype.itemsize,
        window=group.window,
        rows=rows,
        draft=layer.draft,
        group=index,
    )
    if plane.is_static and platform.role == "prefill":
        raise KvbatonError(
            f"{what} is int8, but prefill must keep a float cache: remove --kv-cache-dtype from its flags"
        )
    if plane.is_static and found.inverse is None:
        raise KvbatonError(f"{what} is int8, but has no static scales: write them with kvbaton calibrate")
    return plane
