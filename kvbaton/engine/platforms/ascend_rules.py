"""What an Ascend engine's config shows before it has caches: what we cannot carry, or it would get wrong."""

from collections.abc import Mapping
from typing import Any

import torch

from kvbaton.engine.platforms.base import cannot_carry
from kvbaton.engine.versions import MLA, kind_of
from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import DTYPES
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.devices import recompute_setting

NZ_BYTES = 32  # of one token in a tile. A tile has as many tokens as channels.
# In a larger step, MLA leaves its fused operator for a path that neither quantizes nor tiles.
FUSED_MLA_TOKENS = 1024

# Marks on a spec, each of which makes rows mean something else or lie elsewhere.
_OTHER_KINDS = {
    "store_on_host": "a cache in host memory",
    "model_version": "a model's own format",
    "cache_sparse_sfa_turboquant": "TurboQuant",
}


def is_indexer(spec: Any) -> bool:
    return type(spec).__name__ == "AscendSFAIndexerCacheSpec"


def is_packed(spec: Any) -> bool:
    """Sparse MLA's C8: a token's latent, rope and scales in one row of bytes."""
    return bool(getattr(spec, "cache_sparse_sfa_c8", False))


def decode_can_prefill(config: Any) -> bool:
    """Only where the user has turned the recompute scheduler off, and nothing else stands in the way.

    With it on, experts exchange tokens as if every step were a decode's. Prefill writes neither C8 nor NZ
    on a consumer, and MLA frees the weights that it needs.
    """
    extra = config.additional_config or {}
    if recompute_setting(extra) is not False or extra.get("enable_kv_nz"):
        return False
    if config.cache_config.cache_dtype == "int8" or getattr(config.quant_config, "enable_c8_quant", False):
        return False
    return not config.model_config.use_mla or bool(extra.get("mlapo_keep_prefill_weights"))


def check(config: Any, role: Role, specs: Mapping[str, Any]) -> None:
    extra = config.additional_config or {}
    for name, spec in specs.items():
        if kind := _other_kind(config, spec):
            raise cannot_carry(name, kind)
        static = spec.dtype == torch.int8 and not is_packed(spec) and not is_indexer(spec)
        if static and role == "prefill":
            raise KvbatonError(
                f"{name} is int8, but prefill must keep a float cache: give --kv-cache-dtype to decode alone"
            )
        tile = NZ_BYTES // spec.dtype.itemsize
        if (static or extra.get("enable_kv_nz")) and spec.block_size % tile:
            raise KvbatonError(
                f"{name} has blocks of {spec.block_size} tokens, which NZ cannot cut into tiles of {tile}: "
                "remove --block-size"
            )
        if static:
            _check_consumer(config, name)
            _check_steps(config, name, spec)


def _other_kind(config: Any, spec: Any) -> str | None:
    if spec.dtype not in DTYPES:
        return f"fp8 or another of A5's formats ({str(spec.dtype).removeprefix('torch.')})"
    if getattr(spec, "indexer_cp_size", 1) != 1:
        return "an indexer whose tokens are spread over the ranks"
    if (config.additional_config or {}).get("enable_kvpp"):
        return "layers spread over the ranks (enable_kvpp)"
    return next((kind for mark, kind in _OTHER_KINDS.items() if getattr(spec, mark, None)), None)


def _check_consumer(config: Any, name: str) -> None:
    """By the layer's own config, since under a MultiConnector ours is a copy that names us alone."""
    layer = config.compilation_config.static_forward_context.get(name)  # only ranks have layers
    if layer is not None and layer.impl.vllm_config.kv_transfer_config.is_kv_producer:
        raise KvbatonError(
            f"{name} is int8, but vllm-ascend would take it for floats, since this engine is also a "
            "producer: remove kvRole from decode's extraConnectors"
        )


def _check_steps(config: Any, name: str, spec: Any) -> None:
    """The steps of an int8 decode that vllm-ascend takes without complaint, and computes wrongly."""
    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    if kind_of(spec) != MLA:
        if drafts:
            raise KvbatonError(
                f"{name} has a C8 cache, for which vllm-ascend skips attention in a speculative step: "
                "remove --speculative-config, or serve a float cache"
            )
        return
    scheduler = config.scheduler_config
    tokens = min(scheduler.max_num_seqs * (1 + drafts), scheduler.max_num_batched_tokens)
    if tokens > FUSED_MLA_TOKENS:
        raise KvbatonError(
            f"{name} has an int8 latent, which vllm-ascend quantizes only in steps of up to "
            f"{FUSED_MLA_TOKENS} tokens, and these may have {tokens}: give decode "
            f"--max-num-seqs {FUSED_MLA_TOKENS // (1 + drafts)} or fewer"
        )
