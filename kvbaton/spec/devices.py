"""The variables and flags that an accelerator's runtime needs, whatever the address that its engine gets."""

import json
from collections.abc import Mapping
from typing import Any

from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.flags import has_flag
from kvbaton.spec.merge import merge_json_flags

_SECTION, _RECOMPUTE = "scheduler_config", "recompute_scheduler_enable"


def device_env(spec: Spec) -> dict[str, str]:
    """Defaults. They stand in a pod's own spec, so that they also reach whatever is run in it by hand."""
    if spec.accelerator != "ascend":
        return {}
    env = {
        "HCCL_BUFFSIZE": "256" if spec.ascend.generation == "A2" else "512",
        "HCCL_OP_EXPANSION_MODE": "AIV",
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    }
    if spec.ascend.fabric == "roce":
        env |= {"HCCL_INTRA_ROCE_ENABLE": "1", "HCCL_INTRA_PCIE_ENABLE": "0"}
    return env


def with_device_flags(spec: Spec, role: Role) -> tuple[str, ...]:
    """The user's flags, over those defaults that share a flag with them.

    Ascend's decode cannot prefill, so it gets the scheduler that ends a preempted request as `recomputed`.
    """
    theirs = spec.args_of(role)
    if spec.accelerator != "ascend" or role != "decode" or not spec.has_connector:
        return theirs
    if has_flag(theirs, "--scheduler-cls") or any(_RECOMPUTE in arg for arg in theirs):
        return theirs
    return merge_json_flags(("--additional-config", json.dumps({_SECTION: {_RECOMPUTE: True}}), *theirs))


def recompute_setting(additional_config: Mapping[str, Any]) -> Any:
    """None if it is not set. vllm-ascend reads it in two places."""
    return (additional_config.get(_SECTION) or {}).get(_RECOMPUTE, additional_config.get(_RECOMPUTE))
