"""The entry point of the platform that lets vLLM's CPU build run its ranks on Ray."""

import os

from kvbaton.spec.group import CPU_RAY_VARIABLE


def platform() -> str | None:
    """vLLM calls this in each process, also of servers that are not ours, so the launch must ask for it."""
    if os.environ.get(CPU_RAY_VARIABLE) == "1":
        return "kvbaton.plugins.cpu_ray_platform.CpuRayPlatform"
    return None
