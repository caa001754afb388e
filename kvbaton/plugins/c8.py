"""The entry point that gives vLLM's CPU build an int8 cache under static scales."""

import os

from kvbaton.spec.cache import SCALES_VARIABLE


def register() -> None:
    """vLLM calls this in each process, also of servers that are not ours, so the launch must ask for it."""
    if not os.environ.get(SCALES_VARIABLE):
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # The CPU platform ignores a chosen backend, so ours takes the place of each that it can pick.
    register_backend(AttentionBackendEnum.CPU_ATTN, "kvbaton.plugins.c8_backend.C8Backend")
    for latent in (AttentionBackendEnum.CPU_MLA, AttentionBackendEnum.AMX_MLA):
        register_backend(latent, "kvbaton.plugins.c8_backend.NoLatentBackend")
