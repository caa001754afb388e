"""The judge of delivered MLA caches, judged by plain float attention over keys and values of every head."""

import pytest
import torch

from tests import mla

HEADS, LATENT, ROPE, WIDTH, BLOCK = 4, 128, 32, 24, 32
TABLE, LENGTHS = [[5, 0, 3], [2, 4, 1]], [70, 33]
SOFTMAX_SCALE, LATENT_SCALE = (WIDTH + ROPE) ** -0.5, 4 / 127


def paged(sequences, tile):
    """Value by value, from NZ's definition. A tile as wide as the rows is the plain layout."""
    width = sequences[0].shape[1]
    cache = torch.full((6, BLOCK * width), 99, dtype=sequences[0].dtype)
    for rows, blocks in zip(sequences, TABLE, strict=True):
        token, channel = torch.arange(len(rows))[:, None], torch.arange(width)
        offset = channel // tile * BLOCK * tile + token % BLOCK * tile + channel % tile
        cache[torch.tensor(blocks)[token // BLOCK], offset] = rows
    return cache.view(6, BLOCK, 1, width)


class Step:
    def __init__(self, query_lengths):
        torch.manual_seed(0)
        self.query_lengths, counts = query_lengths, query_lengths or [1, 1]
        self.latents = [torch.randn(length, LATENT).bfloat16() for length in LENGTHS]
        self.ropes = [torch.randn(length, ROPE).bfloat16() for length in LENGTHS]
        up_keys, self.up_values = torch.randn(2, HEADS, LATENT, WIDTH) * LATENT**-0.5
        # Sizes that differ by token and head, so that a scale in the wrong place shows.
        query = torch.randn(sum(counts), HEADS, WIDTH + ROPE) * (0.5 + 2 * torch.rand(sum(counts), HEADS, 1))
        self.nope, self.rope = torch.einsum("tnw,nlw->tnl", query[..., :WIDTH], up_keys), query[..., WIDTH:]
        outputs = []
        for own, latent, rope in zip(query.split(counts), self.latents, self.ropes, strict=True):
            keys = torch.cat([latent.float() @ up_keys, rope.float().expand(HEADS, -1, -1)], -1)
            seen = torch.ones(len(own), len(latent), dtype=torch.bool).tril(len(latent) - len(own))
            output = torch.nn.functional.scaled_dot_product_attention(
                own.transpose(0, 1), keys, latent.float() @ self.up_values, seen
            )
            outputs.append(output.transpose(0, 1))
        self.expected = torch.cat(outputs)

    def error(self, nope, caches, **options):
        output = mla.decode(
            (nope, self.rope), caches, TABLE, LENGTHS, SOFTMAX_SCALE,
            query_lengths=self.query_lengths, **options,
        )  # fmt: skip
        values = torch.einsum("tnl,nlw->tnw", output.float(), self.up_values)
        return float((values - self.expected).norm() / self.expected.norm())

    def quantized_error(self, tiles=(32, 16), change=lambda scale: scale):
        nope, scale = mla.quantize_query(self.nope, speculative=self.query_lengths is not None)
        latents = [(rows.float() / LATENT_SCALE).round().clamp(-128, 127).char() for rows in self.latents]
        caches = paged(latents, tiles[0]), paged(self.ropes, tiles[1])
        return self.error(nope, caches, query_scale=change(scale), latent_scale=LATENT_SCALE)


@pytest.fixture(params=[None, [3, 2], [1, 1]], ids=["one token", "speculation", "no draft"])
def step(request):
    return Step(request.param)


def test_a_float_cache_gives_plain_attention_in_either_layout(step):
    assert step.error(step.nope, (paged(step.latents, 16), paged(step.ropes, 16))) < 1e-5
    assert step.error(step.nope, (paged(step.latents, LATENT), paged(step.ropes, ROPE)), nz=False) < 1e-5


def test_an_int8_latent_gives_plain_attention_within_its_rounding(step):
    assert step.quantized_error() < 0.03


@pytest.mark.parametrize("tiles", [(16, 16), (32, 32), (LATENT, 16)])
def test_a_cache_tiled_for_another_dtype_or_not_at_all_is_far_off(step, tiles):
    assert step.quantized_error(tiles) > 0.3


def test_the_query_has_a_scale_for_each_token_and_head(step):
    assert step.quantized_error(change=lambda scale: scale.flip(0)) > 0.1
    assert step.quantized_error(change=lambda scale: scale.flip(-1)) > 0.1


def test_the_query_scale_has_a_sequence_axis_only_without_speculation():
    nope = torch.ones(5, HEADS, LATENT)
    assert mla.quantize_query(nope, speculative=True)[1].shape == (5, HEADS)
    assert mla.quantize_query(nope, speculative=False)[1].shape == (5, 1, HEADS)
    with pytest.raises(ValueError, match=r"is \[5, 1, 4\], but with speculation it is \[5, 4\]"):
        Step([3, 2]).quantized_error(change=lambda scale: scale[:, None])
    with pytest.raises(ValueError, match=r"is \[2, 4\], but without speculation it is \[2, 1, 4\]"):
        Step(None).quantized_error(change=lambda scale: scale[:, 0])
