"""Tiny seeded Kimi checkpoints of 5 layers and 16 experts, with the real config fields and weight names.

`python -m tests.kimi.checkpoints FOLDER` writes one for `kvbaton serve`.
"""

import json
import sys
from pathlib import Path

from tests.models import TOKENIZER

_KDA = {
    "kda_layers": [1, 2, 4],  # counted from 1
    "full_attn_layers": [3, 5],
    "num_heads": 4,
    "head_dim": 32,
    "short_conv_kernel_size": 4,
}
# All of this one is in `transformers`.
LINEAR = {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "dtype": "float32",
    "vocab_size": 49152,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "num_hidden_layers": 5,
    "hidden_size": 96,
    "intermediate_size": 192,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "linear_attn_config": _KDA,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "mla_use_nope": True,
    "first_k_dense_replace": 1,
    "num_experts": 16,
    "num_experts_per_token": 4,
    "num_shared_experts": 1,
    "num_expert_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 32,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 2.446,
}
K3 = {
    **LINEAR,
    "linear_attn_config": {**_KDA, "use_full_rank_gate": True, "gate_lower_bound": -5.0},
    "q_lora_rank": 48,
    "mla_use_output_gate": True,
    "attn_res_block_size": 2,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "routed_expert_hidden_size": 64,
    "latent_moe_use_norm": True,
    "routed_scaling_factor": 1.0,
    "num_shared_experts": 2,
}
# Accelerators' kernels are built for the real widths, so this one has fewer of everything but channels.
WIDE = {
    **K3,
    "dtype": "bfloat16",
    "hidden_size": 7168,
    "intermediate_size": 2048,
    "linear_attn_config": {**K3["linear_attn_config"], "num_heads": 16, "head_dim": 128},
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "routed_expert_hidden_size": 3584,
    "moe_intermediate_size": 512,
}
# For weights in floats, vLLM checks that every parameter was loaded, and vllm-ascend derives one of KDA's.
ASCEND_FLAGS = ("--model-loader-extra-config", '{"enable_weights_track": false}')
CONFIGS = {
    "k3": K3,
    "k3-wide": WIDE,
    "linear": LINEAR,
    # As K3 is published: the text model inside one that also takes images.
    "k3-nested": {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "text_config": {**K3, "num_nextn_predict_layers": 1},
    },
}


def make(name, folder):
    if not folder.exists():
        import safetensors.torch
        import transformers

        config = CONFIGS[name]
        stored = tensors(config.get("text_config", config))
        if "text_config" in config:
            stored = {f"language_model.{key}": tensor for key, tensor in stored.items()}
            for unused in ("vision_tower.encoder.final_layernorm", "language_model.model.layers.5.enorm"):
                stored[f"{unused}.weight"] = stored["language_model.model.norm.weight"].clone()
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def tensors(config):
    import torch

    generator = torch.Generator().manual_seed(0)

    def draw(name, shape):
        values = torch.randn(shape, generator=generator)
        if name.endswith("norm.weight"):
            return 1 + 0.2 * values
        if name.endswith("dt_bias"):
            return 2 * values - 5  # channels forget over a few tokens, or over thousands
        if len(shape) == 1:
            return 0.2 * values
        # Weights this large make the logprobs depend strongly on the cache. The routed experts' share is
        # smaller, since rounding can send a token to another of them.
        gain = 0.05 if "routed_expert_up_proj" in name else 1 if "experts" in name else 1.5
        return values * gain / shape[-1] ** 0.5

    dtype = getattr(torch, config["dtype"])
    return {name: draw(name, shape).to(dtype) for name, shape in _shapes(config).items()}


def _shapes(config):
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    shapes = {
        "model.embed_tokens.weight": (vocabulary, hidden),
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocabulary, hidden),
        **_under("model", _scorer(config, "output_attn_res")),
    }
    for index in range(config["num_hidden_layers"]):
        is_kda = index + 1 in config["linear_attn_config"]["kda_layers"]
        layer = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            **_scorer(config, "self_attention_res"),
            **_scorer(config, "mlp_res"),
            **_under("self_attn", _kda(config) if is_kda else _mla(config)),
        }
        if index < config["first_k_dense_replace"]:
            layer |= _under("mlp", _mlp(hidden, config["intermediate_size"]))
        else:
            layer |= _under("block_sparse_moe", _experts(config))
        shapes |= _under(f"model.layers.{index}", layer)
    return shapes


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _scorer(config, name):
    if "attn_res_block_size" not in config:
        return {}
    return {
        f"{name}_norm.weight": (config["hidden_size"],),
        f"{name}_proj.weight": (1, config["hidden_size"]),
    }


def _kda(config):
    kda, hidden = config["linear_attn_config"], config["hidden_size"]
    heads, width = kda["num_heads"], kda["head_dim"]
    inner = heads * width
    shapes = {"dt_bias": (inner,)}
    for part in "qkv":
        shapes[f"{part}_proj.weight"] = (inner, hidden)
        shapes[f"{part}_conv1d.weight"] = (inner, 1, kda["short_conv_kernel_size"])
    shapes |= _weights(f_a_proj=(width, hidden), f_b_proj=(inner, width), b_proj=(heads, hidden))
    shapes |= _weights(o_norm=(width,), o_proj=(hidden, inner))
    if kda.get("use_full_rank_gate"):
        return shapes | {"A_log": (heads,)} | _weights(g_proj=(inner, hidden))
    return shapes | {"A_log": (1, 1, heads, 1)} | _weights(g_a_proj=(width, hidden), g_b_proj=(inner, width))


def _mla(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    own, shared, value = (config[f"{name}_head_dim"] for name in ("qk_nope", "qk_rope", "v"))
    latent, rank, queries = config["kv_lora_rank"], config["q_lora_rank"], heads * (own + shared)
    shapes = _weights(
        kv_a_proj_with_mqa=(latent + shared, hidden),
        kv_a_layernorm=(latent,),
        kv_b_proj=(heads * (own + value), latent),
        o_proj=(hidden, heads * value),
    )
    if config.get("mla_use_output_gate"):
        shapes |= _weights(g_proj=(heads * value, hidden))
    if rank is None:
        return shapes | _weights(q_proj=(queries, hidden))
    return shapes | _weights(q_a_proj=(rank, hidden), q_a_layernorm=(rank,), q_b_proj=(queries, rank))


def _mlp(width, inner):
    return _weights(gate_proj=(inner, width), up_proj=(inner, width), down_proj=(width, inner))


def _experts(config):
    hidden, inner, count = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
    narrow = config.get("routed_expert_hidden_size", hidden)
    shapes = {"gate.weight": (count, hidden), "gate.e_score_correction_bias": (count,)}
    shapes |= _under("shared_experts", _mlp(hidden, inner * config["num_shared_experts"]))
    for expert in range(count):
        shapes |= _under(
            f"experts.{expert}", _weights(w1=(inner, narrow), w3=(inner, narrow), w2=(narrow, inner))
        )
    if "routed_expert_hidden_size" in config:
        shapes |= _weights(
            routed_expert_down_proj=(narrow, hidden),
            routed_expert_norm=(narrow,),
            routed_expert_up_proj=(hidden, narrow),
        )
    return shapes


if __name__ == "__main__":
    print(make("k3", Path(sys.argv[1])))
