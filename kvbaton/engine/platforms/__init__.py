"""What differs between vLLM's platforms: cache layouts, kernels, and what an engine can run."""

import importlib
from typing import Any

from kvbaton.engine.platforms.base import Platform
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role

# By torch's device type. Each is imported only where it is used, since each needs its own packages.
_PLATFORMS = {"cpu": ("cpu", "Cpu"), "cuda": ("cuda", "Cuda"), "npu": ("ascend", "Ascend")}


def platform_of(config: Any, role: Role) -> Platform:
    device = config.device_config.device_type
    if device not in _PLATFORMS:
        raise KvbatonError(f"kvbaton has no kernels for {device}; run it on Ascend, CUDA or a CPU")
    module, name = _PLATFORMS[device]
    platform: Platform = getattr(importlib.import_module(f"{__name__}.{module}"), name)(config, role)
    return platform
