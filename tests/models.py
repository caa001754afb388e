"""Tiny seeded models with a real tokenizer, and their answers according to `transformers`."""

import functools
import json
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Weights this large make the logprobs depend strongly on the cache; the default's barely do.
_SMALL = {
    "vocab_size": 49152,
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "max_position_embeddings": 8192,
    "initializer_range": 0.15,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SIX = {**_SMALL, "num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 32}
_EXPERTS = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2}
_FOUR = {**_SMALL, "hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
# The widths are the only ones that vLLM's CPU kernel takes.
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
_DEEPSEEK = {
    **{name: value for name, value in _FOUR.items() if name != "head_dim"},
    **_LATENT,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "first_k_dense_replace": 2,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
WINDOW = 200  # no multiple of a block or a codec group
_WINDOWS = {**_FOUR, "num_hidden_layers": 4, "sliding_window": WINDOW}
_WINDOWS["layer_types"] = ["sliding_attention", "full_attention"] * 2
_SHARED = {"num_kv_shared_layers": 2, "global_head_dim": 64, "hidden_size_per_layer_input": 0}
_DELTA = {
    **_FOUR,
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "num_experts": 2,
    "num_experts_per_tok": 2,
}

# Name: (seed, model type, config).
TINY = {
    "six-heads": (0, "llama", _SIX),
    "six-heads-retrained": (1, "llama", _SIX),
    "two-heads": (2, "llama", {**_SMALL, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}),
    "dense": (3, "gpt2", {**_SMALL, "hidden_size": 128, "num_attention_heads": 4}),
    "experts": (5, "qwen3_moe", {**_SIX, **_EXPERTS}),
    "sliding": (4, "mistral", {**_SIX, "sliding_window": 256}),
    "mla": (6, "deepseek_v3", _DEEPSEEK),
    "windows": (7, "gemma3_text", {**_WINDOWS, "query_pre_attn_scalar": 32}),
    "shared": (8, "gemma4_text", {**_WINDOWS, **_SHARED}),
    "delta": (9, "qwen3_next", _DELTA),  # vLLM's CPU build runs it only in bf16
}


def make(name, folder):
    if not folder.exists():
        import torch
        import transformers

        seed, kind, config = TINY[name]
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **config)
        )
        for label, weight in model.named_parameters():
            if label.endswith("A_log"):  # or the state would forget all but its last few tokens
                weight.data.uniform_(-6, -3)
        model.save_pretrained(folder)
        if kind == "qwen3_next":
            _add_mtp(folder)
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return str(folder)


def eagle(target, folder, seed=0):
    """An EAGLE drafter for the Llama in `target`: one of its layers, behind a random projection."""
    import safetensors.torch
    import torch

    config = json.loads(Path(target, "config.json").read_text()) | {"num_hidden_layers": 1}
    weights, width = _layer(target, 1, "layers.0."), config["hidden_size"]
    del weights["layers.0.input_layernorm.weight"]
    weights["fc.weight"] = torch.randn(width, 2 * width, generator=torch.Generator().manual_seed(seed)) / 10
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return str(folder)


def _add_mtp(folder):
    """Real checkpoints have these weights, which `transformers` neither makes nor reads."""
    import safetensors.torch
    import torch

    file, width = folder / "model.safetensors", _DELTA["hidden_size"]
    norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    weights = {f"mtp.{name}.weight": torch.zeros(width) for name in norms} | _layer(
        folder, 1, "mtp.layers.0."
    )
    weights["mtp.fc.weight"] = torch.randn(width, 2 * width) / 10
    safetensors.torch.save_file(safetensors.torch.load(file.read_bytes()) | weights, file, {"format": "pt"})


def _layer(folder, number, name):
    import safetensors.torch

    weights, prefix = (
        safetensors.torch.load(Path(folder, "model.safetensors").read_bytes()),
        f"model.layers.{number}.",
    )
    return {
        label.replace(prefix, name): value for label, value in weights.items() if label.startswith(prefix)
    }


@functools.cache
def _load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()


def logprobs(folder, prompt, continuation):
    """[step, vocabulary]: the distribution from which each token of `continuation` is drawn."""
    import torch

    with torch.no_grad():
        tokens = torch.tensor([[*prompt, *continuation[:-1]]])
        return _load(folder)(tokens, logits_to_keep=len(continuation)).logits[0].log_softmax(-1)
