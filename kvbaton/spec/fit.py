"""What a model's config.json already rules out. The engine judges the rest, once it has loaded."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.flags import has_flag

_MAMBA_STATES = ("mamba_d_state", "ssm_state_size", "state_size")
_LINEAR_HEADS = ("linear_num_heads", "linear_num_key_heads", "linear_num_value_heads")
_EXPERT_COUNTS = ("moe_num_experts", "n_routed_experts", "num_experts", "num_local_experts")


def check_fit(spec: Spec, role: Role, config: Mapping[str, Any]) -> None:
    args = spec.args_of(role)
    if has_flag(args, "--hf-overrides"):
        return  # the engine will run another config than this one
    # Families name their experts in many ways and at any depth, so any mention of them counts.
    has_experts = bool(re.search("expert|moe", json.dumps(config), re.IGNORECASE))
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]

    kind = _unsupported_cache(config)
    if kind and spec.has_connector and not spec.kv_transfer.is_upstream:
        raise KvbatonError(
            f"{spec.model} has {kind}, which kvbaton's connector cannot hand over: "
            "set kvTransfer.connector to upstream (--connector upstream)"
        )

    if layers := _count(config, "num_hidden_layers") or _count(config, "n_layer"):
        _check_layers(spec, role, layers)

    if spec.accelerator in (None, "cpu") and any(_count(config, key) for key in _EXPERT_COUNTS):
        _check_experts_on_cpu(spec, role)

    heads = _count(config, "num_attention_heads") or _count(config, "n_head")
    if heads is None:
        return
    if not has_experts:
        _check_dense(spec, role)
    _check_heads(spec, role, config, heads)


def _check_layers(spec: Spec, role: Role, layers: int) -> None:
    if (stages := spec.workers(role).pipeline_parallel) > layers:
        raise KvbatonError(
            f"{role}.pipelineParallel is {stages}, but {spec.model} has {layers} layers: give it at most that"
        )
    if role == "prefill" and spec.hidden_states and (last := max(spec.hidden_states.layers)) > layers:
        raise KvbatonError(
            f"hiddenStates.layers has {last}, but {spec.model} has {layers} layers: "
            f"use ids from 0 (the embeddings) to {layers} (the last layer's output)"
        )


def _check_heads(spec: Spec, role: Role, config: Mapping[str, Any], heads: int) -> None:
    """Ranks share out every kind of head evenly. Only KV heads may be replicated evenly instead."""
    counts = [f"{heads} attention heads"]
    sizes = [size for size in range(1, heads + 1) if heads % size == 0]
    if not config.get("kv_lora_rank"):  # each rank holds all of MLA's latent, whatever the config counts
        kv_heads = _count(config, "num_key_value_heads") or heads
        counts.append(f"{kv_heads} KV heads")
        sizes = [size for size in sizes if kv_heads % size == 0 or size % kv_heads == 0]
    if linear := _linear_heads(config):
        counts.append(f"{' and '.join(map(str, linear))} linear-attention heads")
        sizes = [size for size in sizes if all(count % size == 0 for count in linear)]
    if (size := spec.workers(role).tensor_parallel) not in sizes:
        raise KvbatonError(
            f"{role} TP {size} does not fit the {' and '.join(counts)} of {spec.model}: "
            f"use one of {', '.join(map(str, sizes))}"
        )


def _check_experts_on_cpu(spec: Spec, role: Role) -> None:
    """That build has no collective for them, and its kernel takes another rank's experts for its own."""
    workers = spec.workers(role)
    if workers.data_parallel > 1 or (workers.expert_parallel and workers.tensor_parallel > 1):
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


def _linear_heads(config: Mapping[str, Any]) -> list[int]:
    """Gated delta net counts its key and value heads apart, and KDA's may stand in a section of their own."""
    counts = [_count(config, key) for key in _LINEAR_HEADS]
    if isinstance(kda := config.get("linear_attn_config"), dict):
        counts.append(_count(kda, "num_heads"))
    return sorted({count for count in counts if count})


def _unsupported_cache(config: Mapping[str, Any]) -> str | None:
    layers = config.get("layer_types")
    kinds = set(map(str, layers)) if isinstance(layers, list) else set()
    if config.get("compress_ratios") or config.get("compress_rates"):
        return "DeepSeek V4's compressed cache"
    if kinds and kinds <= {"attention", "full_attention"}:
        return None  # a hybrid family's config has the state's sizes even so
    # transformers calls these layers linear_attention too, so only the size of their state tells them apart.
    if "mamba" in kinds or any(_count(config, key) for key in _MAMBA_STATES):
        return "Mamba layers"
    if "conv" in kinds or _count(config, "conv_L_cache") or config.get("use_sconv"):
        return "short-convolution layers"
    return None


def _count(config: Mapping[str, Any], key: str) -> int | None:
    value = config.get(key)
    return value if isinstance(value, int) and value > 0 else None
