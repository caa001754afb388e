"""What a model's config.json already rules out. The engine judges the rest, once it has loaded."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.flags import has_flag

_RECURRENT = "recurrent state"
_SLIDING = "sliding-window attention"
_MLA = "multi-head latent attention (MLA)"
_LAYER_KINDS = {
    "conv": _RECURRENT,
    "linear_attention": _RECURRENT,
    "mamba": _RECURRENT,
    "sliding_attention": _SLIDING,
}
_EXPERT_COUNTS = ("moe_num_experts", "n_routed_experts", "num_experts", "num_local_experts")


def check_fit(spec: Spec, role: Role, config: Mapping[str, Any]) -> None:
    args = spec.args_of(role)
    if has_flag(args, "--hf-overrides"):
        return  # the engine will run another config than this one
    # Families name their experts in many ways and at any depth, so any mention of them counts.
    has_experts = bool(re.search("expert|moe", json.dumps(config), re.IGNORECASE))
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]

    kinds = _unsupported_caches(config)
    if has_flag(args, "--disable-sliding-window"):
        kinds.discard(_SLIDING)
    if spec.accelerator in ("ascend", "cuda"):
        kinds.discard(_MLA)
    if kinds and spec.has_connector and not spec.kv_transfer.is_upstream:
        raise KvbatonError(
            f"{spec.model} uses {' and '.join(sorted(kinds))}, which kvbaton cannot hand over yet: "
            "choose a model with dense or grouped-query attention, or set kvTransfer.connector to upstream"
        )

    if spec.accelerator in (None, "cpu") and any(_count(config, key) for key in _EXPERT_COUNTS):
        _check_experts_on_cpu(spec, role)

    heads = _count(config, "num_attention_heads") or _count(config, "n_head")
    if heads is None:
        return
    if not has_experts:
        _check_dense(spec, role)
    kv_heads = _count(config, "num_key_value_heads") or heads
    size = spec.workers(role).tensor_parallel
    if size not in (sizes := _tensor_parallel_sizes(heads, kv_heads)):
        raise KvbatonError(
            f"{role} TP {size} does not fit the {heads} attention heads and {kv_heads} KV heads of "
            f"{spec.model}: use one of {', '.join(map(str, sizes))}"
        )


def _check_experts_on_cpu(spec: Spec, role: Role) -> None:
    """That build has no collective for them, and its kernel takes another rank's experts for its own."""
    workers = spec.workers(role)
    if workers.data_parallel > 1 or (workers.expert_parallel and workers.ranks > 1):
        raise KvbatonError(
            f"vLLM's CPU build cannot share out the experts of {spec.model}: remove {role}'s dataParallel "
            "and expertParallel, and use tensorParallel or replicas"
        )


def _check_dense(spec: Spec, role: Role) -> None:
    workers = spec.workers(role)
    if workers.expert_parallel:
        raise KvbatonError(f"{role}.expertParallel is set, but {spec.model} has no experts: remove it")
    # vLLM makes a dense model's copies independent, but only on each copy's first node.
    if workers.executor == "native" and workers.nodes > workers.data_parallel > 1:
        raise KvbatonError(
            f"vLLM cannot spread each of {role}'s {workers.data_parallel} data-parallel ranks over several "
            f"nodes, as {spec.model} has no experts: use replicas in place of dataParallel"
        )


def _tensor_parallel_sizes(heads: int, kv_heads: int) -> list[int]:
    """Ranks share out the attention heads evenly, and either share out or replicate the KV heads evenly."""
    divisors = (size for size in range(1, heads + 1) if heads % size == 0)
    return [size for size in divisors if kv_heads % size == 0 or size % kv_heads == 0]


def _unsupported_caches(config: Mapping[str, Any]) -> set[str]:
    layers = config.get("layer_types")
    kinds = {kind for name, kind in _LAYER_KINDS.items() if isinstance(layers, list) and name in layers}
    if config.get("kv_lora_rank"):
        kinds.add(_MLA)
    return kinds


def _count(config: Mapping[str, Any], key: str) -> int | None:
    value = config.get(key)
    return value if isinstance(value, int) and value > 0 else None
