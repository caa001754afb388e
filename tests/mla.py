"""MLA decode in plain torch, over caches that lie in memory as Ascend's attention operator reads them.

It judges what a hand-over delivers, so it knows nothing of kvbaton's layouts. The contract is read from
vllm-ascend's `attention/mla_v1.py` for A2 and A3. T is the step's tokens, N the query heads, L the latent's
width and R the rope's.
"""

import torch

NZ_BYTES = 32  # a row of an NZ tile: 16 channels of bf16, or 32 of int8


def quantize_query(nope, *, speculative):
    """[T, N, L] as int8, and its scale per token and head: [T, N] with speculation, else [T, 1, N]."""
    scale = nope.float().abs().amax(-1).clamp(min=torch.finfo(torch.float32).tiny) / 127
    return (nope / scale[..., None]).round().to(torch.int8), scale if speculative else scale[:, None]


def rows(cache, blocks, length, *, nz=True):
    """A sequence's [token, channel], from a cache shaped [block, token, 1, channel] whatever its layout."""
    _, size, _, width = cache.shape
    tile = NZ_BYTES // cache.element_size() if nz else width
    pages = cache[torch.as_tensor(blocks).long()].reshape(-1, width // tile, size, tile)
    return pages.transpose(1, 2).reshape(-1, width)[:length]


def decode(
    query,
    caches,
    block_table,
    lengths,
    softmax_scale,
    *,
    query_scale=None,
    latent_scale=None,
    query_lengths=None,
    nz=True,
):
    """Attention's output in the latent's space, as float64 [T, N, L].

    `query` is (nope [T, N, L], rope [T, N, R]) and `caches` is (latent, rope). Under `fa_quant` nope and
    the latent are int8 and both scales are given; a float cache takes the same path with neither.
    `lengths` include the step's own tokens. `query_lengths` counts those for each sequence, and is given
    with speculation only.
    """
    nope, rope = query
    tokens, heads, _ = nope.shape
    speculative = query_lengths is not None
    for name, values, scale in (("query", nope, query_scale), ("latent", caches[0], latent_scale)):
        if (values.dtype == torch.int8) != (scale is not None):
            raise ValueError(f"the {name} is {values.dtype}, but has a scale if and only if it is int8")
    nope = nope.double()
    if query_scale is not None:
        shape = (tokens, heads) if speculative else (tokens, 1, heads)
        if query_scale.shape != shape:
            raise ValueError(
                f"the query's scale is {list(query_scale.shape)}, but "
                f"{'with' if speculative else 'without'} speculation it is {list(shape)}"
            )
        nope = nope * query_scale.reshape(tokens, heads, 1)
    queries = torch.cat([nope, rope.double()], -1).split(list(query_lengths) if speculative else 1)

    outputs = []
    for own, blocks, length in zip(queries, block_table, lengths, strict=True):
        latent, positions = (rows(cache, blocks, length, nz=nz).double() for cache in caches)
        if latent_scale is not None:
            latent = latent * float(latent_scale)
        scores = own @ torch.cat([latent, positions], -1).T * softmax_scale
        later = torch.arange(length) > torch.arange(length - len(own), length)[:, None, None]
        outputs.append(scores.masked_fill(later, -torch.inf).softmax(-1) @ latent)
    return torch.cat(outputs)
