"""What the real model has and this one lacks, refused while vLLM checks its config."""

from typing import Any, NoReturn

from kvbaton.errors import KvbatonError


class Limits:
    """Has the two hooks of vLLM's `VerifyAndUpdateConfig`."""

    @staticmethod
    def verify_and_update_model_config(model: Any) -> None:
        text = model.hf_text_config
        if model.quantization or model.model_arch_config.quantization_config:
            _refuse("quantized weights", "use a checkpoint in floats")
        if not text.mla_use_nope:
            _refuse("MLA with rotary positions", "use a checkpoint with mla_use_nope")
        if text.hidden_act not in ("silu", "situ"):
            _refuse(f"the activation {text.hidden_act!r}", "use a checkpoint with silu or situ")

    @staticmethod
    def verify_and_update_config(config: Any) -> None:
        parallel, cache = config.parallel_config, config.cache_config
        if speculation := config.speculative_config:
            # KDA here keeps no state for each drafted token, so it could not go back on a rejected one.
            _refuse(f"the speculative method {speculation.method}", "remove --speculative-config")
        if config.lora_config:
            _refuse("LoRA adapters", "remove --enable-lora")
        if cache.cache_dtype != "auto":
            _refuse(f"a cache in {cache.cache_dtype}", "remove --kv-cache-dtype")
        if not config.model_config.use_mla:
            _refuse("attention without the latent cache", "unset VLLM_MLA_DISABLE")
        if parallel.enable_expert_parallel:
            _refuse("expert parallelism", "use tensor parallelism")
        for kind in ("pipeline", "data", "decode_context", "prefill_context"):
            if getattr(parallel, f"{kind}_parallel_size") > 1:
                _refuse(f"{kind.replace('_', ' ')} parallelism", "use tensor parallelism")


def _refuse(what: str, cure: str) -> NoReturn:
    raise KvbatonError(f"Kimi on a CPU does not support {what}: {cure}, or serve it on cuda or ascend")
