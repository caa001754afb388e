"""Any two TP sizes, on real engines."""

import re

import pytest
import torch

from tests.engine.handover import Attempt, gap, request, saved_cache, tokens
from tests.engines import DECODE, DECODE_2, PLAIN, PREFILL, PREFILL_3, Wanted, call
from tests.models import TINY


def pair(name, prefill, decode, turn, *marks):
    return pytest.param((prefill, decode), id=name, marks=[pytest.mark.engine(turn=turn), *marks])


PAIRS = [
    pair("1to1", PREFILL, DECODE, 0),
    pair("1to2", PREFILL, DECODE_2, 1, pytest.mark.slow),
    pair("3to2", PREFILL_3, DECODE_2, 2),
    pair("3to1", PREFILL_3, DECODE, 2, pytest.mark.slow),
    pair(
        "4to1-two-heads",
        Wanted("prefill", 4, "two-heads"),
        Wanted("decode", 1, "two-heads"),
        4,
        pytest.mark.slow,
    ),
    pair(
        "1to4-two-heads",
        Wanted("prefill", 1, "two-heads"),
        Wanted("decode", 4, "two-heads"),
        6,
        pytest.mark.slow,
    ),
    pair("2to1-dense", Wanted("prefill", 2, "dense"), Wanted("decode", 1, "dense"), 7, pytest.mark.slow),
]


@pytest.fixture(params=PAIRS)
def engines(request, pool):
    engines = pool.get(*request.param)
    yield engines
    for engine in engines:
        engine.ranks("mend")


def kv_heads(engine):
    config = TINY[engine.wanted.model][2]
    return config.get("num_key_value_heads", config["num_attention_heads"])


def scatter_free_blocks(engine):
    """vLLM frees a request's blocks last one first, so once all have been used they come out of order."""
    size = engine.private("/kvbaton/descriptor")[1]["block_size"]
    info = re.search(r'num_gpu_blocks="(\d+)"', call(f"{engine.url}/metrics")[1])
    prompts = [tokens(3 * size, seed) for seed in range(int(info[1]) // 3 + 1)]
    assert call(f"{engine.url}/v1/completions", request(prompts, max_tokens=1))[0] == 200


def hand_over_and_read_caches(engines, codec, length, tmp_path):
    for engine in engines:
        engine.ranks("watch")
    engines[1].ranks("poison")
    attempt = Attempt(*engines, request(tokens(length), max_tokens=1), codec)
    attempt.check(sent=length - 1)
    return attempt, [
        saved_cache(engine, tmp_path / engine.wanted.role, kv_heads(engine)) for engine in engines
    ]


@pytest.mark.engine
def test_one_plain_engine_agrees_with_the_reference_that_judges_the_hand_overs(pool):
    # All three at once, since the tests that follow need the others.
    plain, *_ = pool.get(PLAIN, PREFILL, DECODE)
    prompt = tokens(300)
    assert gap(plain, prompt, call(f"{plain.url}/v1/completions", request(prompt))[1]) < 1e-3


def test_without_a_codec_decode_holds_prefills_cache_bit_for_bit(engines, tmp_path):
    for engine in engines:
        scatter_free_blocks(engine)
    attempt, ((source_blocks, source), (blocks, cache)) = hand_over_and_read_caches(
        engines, "none", 420, tmp_path
    )

    assert source_blocks != sorted(source_blocks)
    assert blocks != sorted(blocks)
    sent = source[..., :419, :]
    assert torch.equal(cache[..., :419, :].view(torch.int32), sent.view(torch.int32))
    assert not cache[..., 420:, :].any(), "unfilled rows must be zeroed"
    copies = max(1, engines[1].wanted.tp // kv_heads(engines[1]))
    assert attempt.receipt().wire_bytes == copies * sent.nbytes, (
        "each byte goes once to each rank that needs it"
    )


def test_c8_is_within_half_a_step_and_spares_the_first_tokens(engines, tmp_path):
    attempt, ((_, source), (_, cache)) = hand_over_and_read_caches(engines, "c8", 384, tmp_path)

    assert torch.equal(cache[..., :4, :], source[..., :4, :])
    error = (cache - source)[..., :383, :].abs()
    assert error.max() > 0
    for start, stop in ((4, 128), (128, 256), (256, 384)):
        keys = source[:, 0, :, start:stop]
        half_step = (keys.amax(2, keepdim=True) - keys.amin(2, keepdim=True)) / 254 / 2
        assert (error[:, 0, :, start:stop] <= half_step * 1.001 + 1e-6).all()
    assert (error[:, 1] <= source[:, 1, :, :383].abs().amax(3, keepdim=True) / 127 / 2 * 1.001).all()
    receipt = attempt.receipt()
    assert receipt.wire_bytes < 0.29 * receipt.raw_bytes


def test_prompts_at_block_edges_move_only_computed_positions(engines):
    size = engines[1].private("/kvbaton/descriptor")[1]["block_size"]
    for length in (1, 2, size - 1, size, size + 1, 2 * size):
        for codec in ("none", "c8"):
            Attempt(*engines, request(tokens(length, seed=length)), codec).check(sent=length - 1)
