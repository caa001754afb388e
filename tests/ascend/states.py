"""A recurrent layer's state over all ranks, and the part of it that vLLM's projections give each."""

import torch


def random(config, generator):
    """The convolution's Q, K and V as [input, global head, channel], and [global head, value, key]."""
    if kda := getattr(config, "linear_attn_config", None):
        size, keys = kda["short_conv_kernel_size"], (kda["num_heads"], kda["head_dim"])
        values = keys
    else:
        size, keys = config.linear_conv_kernel_dim, (config.linear_num_key_heads, config.linear_key_head_dim)
        values = (config.linear_num_value_heads, config.linear_value_head_dim)
    shapes = [(size - 1, *keys), (size - 1, *keys), (size - 1, *values), (*values, keys[1])]
    return [torch.randn(shape, generator=generator) for shape in shapes]


def store(rank, name, parts, state, blocks, tokens):
    """The state after so many tokens, which differs from that after any other number."""
    (conv, matrices), ranks = parts, rank.vllm_config.parallel_config.tensor_parallel_size
    block = blocks[(tokens - 1) // rank.specs[name].block_size]
    *segments, whole = (part.roll(tokens) for part in state)
    inputs = torch.cat([part.chunk(ranks, dim=1)[rank.rank].flatten(1) for part in segments], dim=1)
    conv[block, : len(inputs)] = inputs.to(conv.dtype)
    matrices[block] = whole.chunk(ranks)[rank.rank].to(matrices.dtype)
