"""Files of hidden states, and what `transformers` says that they should hold."""

import torch


def take(path, prompt):
    """By vLLM's own reader, at once."""
    from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as upstream

    tensors = upstream.load_hidden_states(path)
    upstream.cleanup_hidden_states(path)
    assert tensors["token_ids"].tolist() == prompt
    return tensors["hidden_states"]


def expected(folder, prompt, layers, dtype="float32"):
    """[token, layer, channel]. `transformers` puts the last layer's through the final norm; vLLM does not."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
    model.model.norm = torch.nn.Identity()
    with torch.no_grad():
        states = model(torch.tensor([prompt]), output_hidden_states=True, logits_to_keep=1).hidden_states
    return torch.stack([states[layer][0] for layer in sorted(layers)], dim=1)


def error(found, wanted):
    """The largest of any token and layer, relative to that vector's length."""
    assert found.shape == wanted.shape
    return float(((found.float() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())
