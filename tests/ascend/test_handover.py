"""Our connectors between two Ascend engines, over the real Mooncake. vllm-ascend's own code is the judge."""

import functools
import gc
from dataclasses import dataclass, field

import pytest
import torch

from tests import mla
from tests.ascend import checkpoints

BF16, INT8 = torch.bfloat16, torch.int8
HND = {"VLLM_KV_CACHE_LAYOUT": "HND"}
KV_NZ = ("--additional-config", '{"enable_kv_nz": true}')
PACKED = ("--kv-cache-dtype=int8", "--attention-config", '{"indexer_kv_dtype": "int8"}')
LARGE_BLOCKS = ("--block-size=256", "--no-enable-prefix-caching", "--no-enable-chunked-prefill")
LARGE_BLOCKS += ("--max-num-batched-tokens=1024",)
FIRST_ONLY = checkpoints.without("kv_cache", ".fa_", described=False)


@dataclass(frozen=True)
class Case:
    attention: str
    dtypes: set  # of the tensors of decode's layers
    c8: bool = False
    prefill: dict = field(default_factory=dict)
    decode: dict = field(default_factory=dict)
    edit: object = None  # of the checkpoint


CASES = {
    "ND to HND": Case("grouped", {(BF16, BF16)}, decode={"env": HND}),
    "HND to ND": Case("grouped", {(BF16, BF16)}, prefill={"env": HND}),
    "ND to C8": Case("grouped", {(INT8, INT8)}, c8=True),
    "MLA": Case("latent", {(BF16, BF16)}),
    "MLA to NZ": Case("latent", {(BF16, BF16)}, decode={"flags": KV_NZ}),
    # Upstream once gave the second tensor the dtype of the first.
    "MLA to fa_quant": Case("latent", {(INT8, BF16)}, c8=True),
    "sparse": Case("sparse", {(BF16, BF16), (BF16,)}),
    "packed sparse": Case(
        "sparse", {(INT8,), (INT8, torch.float16)}, prefill={"flags": PACKED}, decode={"flags": PACKED}
    ),
}
OTHERS = {
    "HND to C8 under HND": Case(
        "grouped", {(INT8, INT8)}, c8=True, prefill={"env": HND}, decode={"env": HND}
    ),
    "large blocks to C8": Case("grouped", {(INT8, INT8)}, c8=True, prefill={"flags": LARGE_BLOCKS}),
    "ND to large blocks of C8": Case("grouped", {(INT8, INT8)}, c8=True, decode={"flags": LARGE_BLOCKS}),
    "a layer of C8 in floats": Case("grouped", {(INT8, INT8), (BF16, BF16)}, c8=True, edit=FIRST_ONLY),
    "a layer of fa_quant in floats": Case("latent", {(INT8, BF16), (BF16, BF16)}, c8=True, edit=FIRST_ONLY),
}


@pytest.fixture(scope="module")
def pair(request, handover, tmp_path_factory):
    """`pair(P, D)` is a case's engines of those TP sizes. They are kept for the case's other tests."""
    case, started = (CASES | OTHERS)[request.param], []

    @functools.cache
    def model(**overrides):
        folder = tmp_path_factory.mktemp("model") / "tiny"
        return checkpoints.make(folder, case.attention, c8=case.c8, edit=case.edit, **overrides)

    @functools.cache
    def engine(model, role, ranks):
        started.append(handover.start(model, role, ranks, **getattr(case, role)))
        return started[-1]

    def pair(sending, receiving):
        folder = model(num_key_value_heads=6) if case.attention == "grouped" and sending == 3 else model()
        return engine(folder, "prefill", sending), engine(folder, "decode", receiving)

    pair.case = case
    yield pair
    engine.cache_clear()
    while started:
        started.pop().discard()
    gc.collect()


def check(handover, pair, sending, receiving):
    prefill, decode = pair(sending, receiving)
    caches = decode.ranks[-1].caches.values()
    assert {tuple(part.dtype for part in parts) for parts in caches} == pair.case.dtypes
    rows = handover.random_rows(prefill)
    for codec in ("c8",) if pair.case.c8 else ("none", "c8"):
        blocks = handover.hand_over(prefill, decode, rows, codec)
        assert handover.mismatches(decode, rows, blocks, codec) == []


@pytest.mark.parametrize("sizes", [(8, 4), (4, 8), (8, 1), (2, 16), (3, 2)], ids="{0[0]} to {0[1]}".format)
@pytest.mark.parametrize("pair", CASES, indirect=True)
def test_decode_holds_the_bytes_that_vllm_ascend_would_write(handover, pair, sizes):
    check(handover, pair, *sizes)


@pytest.mark.parametrize("pair", OTHERS, indirect=True)
def test_a_c8_cache_arrives_under_any_layout_block_size_and_mix_of_layers(handover, pair):
    check(handover, pair, 2, 1)


@pytest.mark.parametrize("pair", ["ND to C8"], indirect=True)
def test_the_judge_finds_two_swapped_heads(handover, pair):
    prefill, decode = pair(2, 2)
    rows = handover.random_rows(prefill)
    blocks = handover.hand_over(prefill, decode, rows)
    name, (keys, _) = next(iter(rows.items()))
    keys[:, [5, 6]] = keys[:, [6, 5]]
    assert handover.mismatches(decode, rows, blocks) == [(1, name, 0)]


@pytest.mark.parametrize("pair", ["ND to C8"], indirect=True)
def test_attention_reads_each_head_back_within_a_step_of_its_own_scale(handover, pair):
    prefill, decode = pair(2, 2)
    rows = handover.random_rows(prefill)
    blocks = handover.hand_over(prefill, decode, rows)
    stated = checkpoints.random_scales(checkpoints.CONFIGS["grouped"])
    for rank in decode.ranks:
        for number, (name, parts) in enumerate(rank.caches.items()):
            layer, length = rank.layers[name], [handover.TOKENS - 1]
            read = layer.impl._dequant_paged_kv_to_dense(
                *parts, blocks[name][None], length, torch.float32, layer
            )
            for plane, got, sent in zip("KV", read, rows[name], strict=True):
                step = handover.share(rank, stated[number].scales[plane][None])
                sent = handover.share(rank, sent)[:-1].float().clamp(-128 * step, 127 * step)
                # Half a step, and bfloat16's rounding of the scale, its reciprocal and the product.
                assert ((got - sent).abs() <= 1.5 * step).all()


@pytest.mark.parametrize("pair", ["MLA to fa_quant"], indirect=True)
def test_raw_bytes_count_an_int8_latent_in_the_models_dtype(pair):
    (rank,) = pair(2, 1)[1].ranks
    latent, rope, *_ = rank.connector._rank.cache.shard.planes
    assert latent.row_bytes + rope.row_bytes == 1152


@pytest.mark.parametrize("speculative", [False, True])
@pytest.mark.parametrize("pair", ["MLA to fa_quant"], indirect=True)
def test_mla_decode_over_the_delivered_latent_agrees_with_prefills_floats(handover, pair, speculative):
    prefill, decode = pair(2, 1)
    rows = {name: [some / 2 for some in parts] for name, parts in handover.random_rows(prefill).items()}
    blocks = handover.hand_over(prefill, decode, rows)
    generator, tokens = torch.Generator().manual_seed(3), 2 if speculative else 1
    nope, rope = (torch.randn(tokens, 4, width, generator=generator) for width in (512, 64))
    step = {
        "lengths": [handover.TOKENS - 1],
        "softmax_scale": 0.1,
        "query_lengths": [2] if speculative else None,
    }
    (rank,) = decode.ranks
    for name, caches in rank.caches.items():
        exact = mla.decode((nope, rope), [some[None] for some in rows[name]], [[0]], nz=False, **step)
        quantized, scale = mla.quantize_query(nope, speculative=speculative)
        scales = {"query_scale": scale, "latent_scale": rank.layers[name].fak_descale_float}

        def error(caches, **layout):
            got = mla.decode((quantized, rope), caches, [blocks[name]], **step, **scales, **layout)  # noqa: B023
            return float((got - exact).norm() / exact.norm())  # noqa: B023

        assert error(caches) < 0.1
        assert error(caches, nz=False) > 0.5
