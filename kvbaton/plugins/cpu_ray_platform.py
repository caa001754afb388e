"""vLLM's CPU platform, which refuses Ray only because it names no resource for Ray to place ranks by."""

from vllm.platforms.cpu import CpuPlatform


class CpuRayPlatform(CpuPlatform):  # type: ignore[misc]
    ray_device_key = "GPU"  # Ray's nodes are told that they have one for each rank
