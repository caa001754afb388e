"""Kimi K3's text model in plain torch, for vLLM's CPU build, which has no version of its own.

It lets a hand-over of MLA and KDA be tried with no accelerator. It is exact, and makes no attempt at speed.
"""

ARCHITECTURES = ("KimiK3ForConditionalGeneration", "KimiLinearForCausalLM")


def register() -> None:
    """vLLM calls this in each process, whatever its model, so the model's own modules load only on demand."""
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from kvbaton.engine.patches import keep_cached_context
    from kvbaton.plugins.kimi_k3.limits import Limits

    for architecture in ARCHITECTURES:
        ModelRegistry.register_model(architecture, f"{__name__}.model:KimiForCausalLM")
        MODELS_CONFIG_MAP[architecture] = Limits
    keep_cached_context(ARCHITECTURES)
