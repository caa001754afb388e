"""The variables and flags that an accelerator's runtime needs, whatever the address that its engine gets."""

import json
from collections.abc import Mapping
from typing import Any

from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.flags import flag_value, has_flag

_ADDITIONAL, _SECTION, _RECOMPUTE = "--additional-config", "scheduler_config", "recompute_scheduler_enable"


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


def device_flags(spec: Spec, role: Role) -> tuple[str, ...]:
    """To follow the user's own flags.

    Ascend's decode cannot prefill, so it gets the scheduler that ends a preempted request as `recomputed`.
    vLLM keeps only the last `--additional-config`, so ours repeats the user's.
    """
    theirs = spec.args_of(role)
    if spec.accelerator != "ascend" or role != "decode" or has_flag(theirs, "--scheduler-cls"):
        return ()
    keys = [name for arg in theirs if has_flag([arg], _ADDITIONAL) and "." in (name := arg.partition("=")[0])]
    if keys:  # vLLM gathers these into a flag of their own, which it puts last
        chosen = any(key.endswith((_SECTION, _RECOMPUTE)) for key in keys)
        return () if chosen else (f"{keys[-1].partition('.')[0]}.{_SECTION}.{_RECOMPUTE}", "true")
    try:
        extra = json.loads(flag_value(theirs, _ADDITIONAL) or "{}")
        if recompute_setting(extra) is not None:
            return ()
        extra[_SECTION] = {**(extra.get(_SECTION) or {}), _RECOMPUTE: True}
    except (ValueError, TypeError, AttributeError):
        return ()  # vLLM will say what is wrong with theirs
    return _ADDITIONAL, json.dumps(extra)


def recompute_setting(additional_config: Mapping[str, Any]) -> Any:
    """None if it is not set. vllm-ascend reads it in two places."""
    return (additional_config.get(_SECTION) or {}).get(_RECOMPUTE, additional_config.get(_RECOMPUTE))
