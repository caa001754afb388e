"""Tiny checkpoints, as ModelSlim would describe them. No test runs their weights, so those are zeros."""

import json
from pathlib import Path

import safetensors.torch
import torch

from kvbaton.calibration import scales
from kvbaton.spec.cache import DESCRIPTION

LAYERS = 2
_SMALL = {
    "vocab_size": 384,
    "hidden_size": 96,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 48,  # which every TP size of the tests divides
    "max_position_embeddings": 2048,
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
}
_GROUPED = {**_SMALL, "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 64}
_LATENT = {
    **_SMALL,
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_key_value_heads": 48,
    "first_k_dense_replace": LAYERS,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
_INDEXER = {"index_topk": 256, "index_n_heads": 4, "index_head_dim": 128}

CONFIGS = {
    "grouped": {**_GROUPED, "num_key_value_heads": 8},
    "latent": _LATENT,
    "sparse": {
        **_LATENT,
        **_INDEXER,
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
    },
}


def module(layer):
    return f"model.layers.{layer}.self_attn"


def random_scales(config):
    """Different for every layer, plane, head and channel, and none a power of two."""
    geometry, generator = scales.Geometry.of(config), torch.Generator().manual_seed(1)
    return {
        layer: scales.Layer(
            module(layer),
            {
                name: 0.02 + 0.04 * torch.rand(shape, generator=generator)
                for name, shape in geometry.shapes.items()
            },
        )
        for layer in range(geometry.layers)
    }


def make(folder: Path, attention, *, c8=False, quantized=False, edit=None, **overrides):
    """With `c8`, it has scales of its own. `edit` may spoil its tensors and description, in place."""
    config = CONFIGS[attention] | overrides
    tensors = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in _weights(config).items()}
    description = dict.fromkeys(tensors, "FLOAT")
    if attention != "grouped" and (c8 or quantized):
        for name in [name for name in tensors if name.endswith(_FUSED)]:
            stem, rows = name.removesuffix("weight"), len(tensors[name])
            parts = {name: tensors[name].to(torch.int8)}
            parts |= {
                f"{stem}weight_scale": torch.ones(rows, 1),
                f"{stem}weight_offset": torch.zeros(rows, 1),
            }
            tensors |= parts
            description |= dict.fromkeys(parts, "W8A8_DYNAMIC")
    if c8:
        switch, kind = ("kv_cache_type", "C8") if attention == "grouped" else ("fa_quant_type", "FAKQuant")
        added = scales.named_tensors(random_scales(config), scales.Geometry.of(config))
        tensors |= added
        description |= dict.fromkeys(added, kind) | {switch: kind}
    if edit:
        edit(tensors, description)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if c8 or quantized:
        (folder / DESCRIPTION).write_text(json.dumps(description))
    return folder


def without(*words, described=True):
    """An `edit` that drops the second layer's tensors whose names have one of the words."""

    def edit(tensors, description):
        for found in (tensors,) if described else (tensors, description):
            for key in [
                key for key in found if key.startswith(module(1)) and any(word in key for word in words)
            ]:
                del found[key]

    return edit


# MLA's fused operator takes these as int8 only.
_FUSED = ("q_a_proj.weight", "q_b_proj.weight", "kv_a_proj_with_mqa.weight")


def _weights(config):
    hidden, heads, vocabulary = config["hidden_size"], config["num_attention_heads"], config["vocab_size"]
    if latent := config.get("kv_lora_rank"):
        query, rope = config["q_lora_rank"], config["qk_rope_head_dim"]
        nope, value = config["qk_nope_head_dim"], config["v_head_dim"]
        attention = {
            "q_a_proj": (query, hidden),
            "q_a_layernorm": (query,),
            "q_b_proj": (heads * (nope + rope), query),
            "kv_a_proj_with_mqa": (latent + rope, hidden),
            "kv_a_layernorm": (latent,),
            "kv_b_proj": (heads * (nope + value), latent),
            "o_proj": (hidden, heads * value),
        }
    else:
        width, keys = config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
        attention = {"q_proj": (heads * width, hidden), "o_proj": (hidden, heads * width)}
        attention |= {
            "k_proj": (keys, hidden),
            "v_proj": (keys, hidden),
            "q_norm": (width,),
            "k_norm": (width,),
        }
    if width := config.get("index_head_dim"):
        count = config["index_n_heads"]
        attention |= {"indexer.wq_b": (count * width, config["q_lora_rank"]), "indexer.k_norm": (width,)}
        attention |= {"indexer.wk": (width, hidden), "indexer.weights_proj": (count, hidden)}
    inner = config["intermediate_size"]
    layer = {f"self_attn.{name}": shape for name, shape in attention.items()}
    layer |= {
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {
        "model.embed_tokens": (vocabulary, hidden),
        "lm_head": (vocabulary, hidden),
        "model.norm": (hidden,),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weights | {
        f"{name}.bias": shape for name, shape in shapes.items() if name.endswith("indexer.k_norm")
    }
