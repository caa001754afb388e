"""Tiny configs of the families whose caches are more than plain attention's. They load with dummy weights."""

import json

import safetensors.torch

from kvbaton.calibration import scales
from kvbaton.spec.cache import DESCRIPTION
from tests.ascend.checkpoints import CONFIGS as PLAIN
from tests.ascend.checkpoints import random_scales
from tests.kimi.checkpoints import K3

_SMALL = {
    "vocab_size": 384,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "max_position_embeddings": 2048,
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
}
_GROUPED = {**_SMALL, "num_key_value_heads": 2, "head_dim": 64}
_DELTA = {
    **_GROUPED,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_LATENT = {
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
_KIMI = {
    **K3,
    **_SMALL,
    **_LATENT,
    "num_hidden_layers": 5,
    "num_key_value_heads": 8,
    "linear_attn_config": {**K3["linear_attn_config"], "num_heads": 4, "head_dim": 128},
    "first_k_dense_replace": 5,
    "num_nextn_predict_layers": 1,
}
_WINDOWS = {**_GROUPED, "sliding_window": 150, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}


def _named(architecture, model_type):
    return {"architectures": [architecture], "model_type": model_type}


_DSPARK = _GROUPED | _named("Qwen3DSparkModel", "qwen3")
_DSPARK |= {"num_hidden_layers": 2, "markov_rank": 16, "mask_token_id": 383, "target_layer_ids": [0, 1]}

CONFIGS = {
    "Qwen3": _GROUPED | _named("Qwen3ForCausalLM", "qwen3"),
    "Qwen3-Next": _DELTA
    | _EXPERTS
    | _named("Qwen3NextForCausalLM", "qwen3_next")
    | {"num_experts": 4, "shared_expert_intermediate_size": 32, "num_nextn_predict_layers": 1},
    "Qwen3.5": _DELTA | _named("Qwen3_5ForCausalLM", "qwen3_5_text") | {"mamba_ssm_dtype": "float32"},
    "Kimi K3": _named("KimiK3ForConditionalGeneration", "kimi_k3")
    | {"text_config": _KIMI, "dtype": "bfloat16"},
    "Gemma 3": _WINDOWS | _named("Gemma3ForCausalLM", "gemma3_text"),
    "Gemma 4": _WINDOWS
    | _named("Gemma4ForCausalLM", "gemma4_text")
    | {"num_kv_shared_layers": 2, "global_head_dim": 128, "hidden_size_per_layer_input": 0},
    "DeepSeek V3": PLAIN["latent"] | _EXPERTS | {"n_routed_experts": 8, "num_nextn_predict_layers": 1},
    "GLM 5": PLAIN["sparse"]
    | _EXPERTS
    | _named("GlmMoeDsaForCausalLM", "glm_moe_dsa")
    | {"n_routed_experts": 8, "num_nextn_predict_layers": 1},
    "DeepSeek V4": _SMALL
    | _EXPERTS
    | _named("DeepseekV4ForCausalLM", "deepseek_v4")
    | {"num_hidden_layers": 2, "compress_ratios": [4, 128], "n_routed_experts": 8, "q_lora_rank": 32}
    | {"o_groups": 2, "o_lora_rank": 32, "index_n_heads": 4, "num_hash_layers": 0},
    "Qwen3 DSpark": _DSPARK,
    "windowed DSpark": _DSPARK
    | {"layer_types": ["sliding_attention"] * 2, "sliding_window": 150, "use_sliding_window": True},
    "EAGLE 3": _GROUPED
    | _named("LlamaForCausalLMEagle3", "llama")
    | {"num_hidden_layers": 1, "num_key_value_heads": 1, "draft_vocab_size": 384},
    "K3 DSpark": _SMALL
    | _LATENT
    | _named("K3DSparkModel", "k3_dspark")
    | {"num_hidden_layers": 2, "num_key_value_heads": 8, "markov_rank": 16, "mask_token_id": 383}
    | {"target_layer_ids": [1, 3], "num_target_layers": 2, "target_hidden_size": 128},
}


def make(folder, family, **overrides):
    folder = folder / family.replace(" ", "-")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | overrides))
    return folder


def make_c8(folder, family):
    """With scales for its attention, as ModelSlim would describe them. It has no other weights."""
    folder, config = make(folder, family), CONFIGS[family]
    kinds = config["layer_types"]
    layers = {at: layer for at, layer in random_scales(config).items() if kinds[at] != "linear_attention"}
    tensors = scales.named_tensors(layers, scales.Geometry.of(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    modules = [f"self_attn.{name}_proj" for name in "qkvo"] + [
        f"mlp.{name}_proj" for name in ("gate", "up", "down")
    ]
    modules += [f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")]
    weights = [f"model.layers.{at}.{module}.weight" for at in range(len(kinds)) for module in modules]
    description = dict.fromkeys(weights, "FLOAT") | dict.fromkeys([*tensors, "kv_cache_type"], "C8")
    (folder / DESCRIPTION).write_text(json.dumps(description))
    return folder
