"""Reproducible serving, inside an engine: whether it is on, and whether the model's layers can keep it."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from kvbaton.errors import KvbatonError
from kvbaton.spec.determinism import VARIABLE

_CURE = "serve without deterministic (--deterministic) and VLLM_BATCH_INVARIANT"


def is_on() -> bool:
    return os.environ.get(VARIABLE) == "1"


def check(config: Any) -> None:
    """In a rank that has built its model, and any draft."""
    _check_backends(config.compilation_config.static_forward_context)
    # vllm-ascend's backends declare it whatever is installed, and without its operators it only warns.
    ascend = sys.modules.get("vllm_ascend.batch_invariant")
    if ascend and not (ascend.HAS_TRITON or ascend.HAS_ASCENDC_BATCH_INVARIANT):
        raise KvbatonError(
            "vllm-ascend has no batch-invariant operators here: "
            f"install triton-ascend or batch_invariant_ops, or {_CURE}"
        )


def _check_backends(layers: Mapping[str, Any]) -> None:
    """vLLM asks only the backends that its own selector picks, and on some platforms not even those."""
    for name, layer in layers.items():
        if not hasattr(layer, "get_attn_backend"):
            continue  # experts are listed here too
        try:
            backend = layer.get_attn_backend()
        except RuntimeError as error:  # vLLM's own refusal of a recurrent backend, which names no layer
            raise KvbatonError(f"{name} cannot be served reproducibly ({error}): {_CURE}") from None
        if not backend.supports_batch_invariance():
            raise KvbatonError(
                f"{name} runs on the attention backend {backend.get_name()} ({backend.__name__}), which does "
                "not declare batch invariance, so its numbers may depend on other requests: on an "
                f"accelerator, choose one that does with --attention-backend, or else {_CURE}"
            )
