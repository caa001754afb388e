"""Tiny seeded models with a real tokenizer, and their answers according to `transformers`."""

import functools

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

# Name: (seed, model type, config).
TINY = {
    "six-heads": (0, "llama", _SIX),
    "six-heads-retrained": (1, "llama", _SIX),
    "two-heads": (2, "llama", {**_SMALL, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}),
    "dense": (3, "gpt2", {**_SMALL, "hidden_size": 128, "num_attention_heads": 4}),
    "experts": (5, "qwen3_moe", {**_SIX, **_EXPERTS}),
    "sliding": (4, "mistral", {**_SIX, "sliding_window": 256}),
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
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return str(folder)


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
