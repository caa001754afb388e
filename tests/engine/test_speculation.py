"""Speculation on decode alone or on both roles, on real engines."""

import json

import pytest
import torch

from tests import models
from tests.engine.handover import Attempt, gap, request, saved_cache, tokens
from tests.engines import CHUNKED, Wanted, call, metrics

SLOW = pytest.mark.slow
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
MTP = {"method": "mtp"}


@pytest.fixture(scope="session")
def eagle(tiny, tmp_path_factory):
    """`eagle(seed)` is the speculative config of a drafter for the model with six heads."""
    folder = tmp_path_factory.mktemp("drafters")
    return lambda seed=0: {
        "method": "eagle",
        "model": models.eagle(tiny("six-heads"), folder / str(seed), seed),
    }


def wanted(role, tp, model, speculation):
    args = (*CHUNKED, "--dtype", "bfloat16") if model == "delta" else CHUNKED
    if speculation:
        args += ("--speculative-config", json.dumps({**speculation, "num_speculative_tokens": 3}))
    return Wanted(role, tp, model, args)


def check_block_edges(prefill, decode):
    """Every answer is checked token by token, so a draft that was wrongly kept would show."""
    size = decode.private("/kvbaton/descriptor")[1]["block_size"]
    rounding = 0.15 if decode.wanted.model == "delta" else 0.0
    for length in (1, 2, size - 2, size - 1, size, size + 1, 2 * size):
        codec = "c8" if length % 2 else "none"
        # Three tokens in all, so that n-grams recur.
        prompt = [20 + token % 3 for token in tokens(length, seed=length)]
        body = request(prompt, max_tokens=8, allowed_token_ids=[20, 21, 22])
        Attempt(prefill, decode, body, codec).check(length - 1, rounding)
    assert metrics(decode.url)("vllm:spec_decode_num_draft_tokens_total") > 0


def caches(prefill, decode, folder):
    """Of one hand-over of 299 tokens to a poisoned cache, with the drafter's layer last."""
    for engine in (prefill, decode):
        engine.ranks("watch")
    decode.ranks("poison")
    attempt = Attempt(prefill, decode, request(tokens(300), max_tokens=1))
    attempt.check(299)
    both = [
        saved_cache(engine, folder / engine.wanted.role, 6)[1][..., :299, :] for engine in (prefill, decode)
    ]
    for engine in (prefill, decode):
        engine.ranks("mend")
    return attempt.receipt().wire_bytes, *both


@SLOW
@pytest.mark.engine(turn=40)
def test_a_drafters_kv_travels_when_both_roles_have_it(pool, eagle, tmp_path):
    both = pool.get(wanted("prefill", 2, "six-heads", eagle()), wanted("decode", 1, "six-heads", eagle()))
    sent, source, target = caches(*both, tmp_path)
    assert (len(target), sent, bool(target[-1].all())) == (4, target.nbytes, True)
    assert torch.equal(source, target)
    check_block_edges(*both)


@SLOW
@pytest.mark.engine(turn=41)
@pytest.mark.parametrize("other", [False, True], ids=["none", "another"])
def test_a_drafter_that_prefill_lacks_starts_from_a_clear_cache(pool, eagle, other, tmp_path):
    prefill = wanted("prefill", 1, "six-heads", other and eagle(seed=1))
    both = pool.get(prefill, wanted("decode", 2, "six-heads", eagle()))
    sent, source, target = caches(*both, tmp_path)
    assert (sent, bool(target[-1].any())) == (target[:3].nbytes, False)
    assert torch.equal(source[:3], target[:3])
    check_block_edges(*both)


@SLOW
@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        pytest.param(*case, id=name, marks=pytest.mark.engine(turn=turn))
        for turn, (name, *case) in enumerate(
            [
                ("ngram-decode", "six-heads", (2, None), (1, NGRAM)),
                ("ngram-both-windows", "windows", (1, NGRAM), (2, NGRAM)),
                ("mtp-decode-delta", "delta", (1, None), (2, MTP)),
                ("mtp-both-delta", "delta", (2, MTP), (1, MTP)),
            ],
            start=42,
        )
    ],
)
def test_spare_blocks_and_states_never_shift_the_pairing(pool, model, prefill, decode):
    sides = (("prefill", prefill), ("decode", decode))
    check_block_edges(*pool.get(*(wanted(role, tp, model, method) for role, (tp, method) in sides)))


@SLOW
@pytest.mark.engine(turn=49)
def test_n_grams_on_recurrent_state_are_refused_as_long_as_vllm_alone_gets_them_wrong(pool):
    (plain,) = pool.get(wanted("plain", 1, "delta", NGRAM))
    body = request([20 + tokens(1, seed=1)[0] % 3], max_tokens=8, allowed_token_ids=[20, 21, 22])
    assert gap(plain, body["prompt"], call(f"{plain.url}/v1/completions", body)[1]) > 1
    with pytest.raises(AssertionError, match="wrong tokens under ngram speculation"):
        pool.get(wanted("decode", 1, "delta", NGRAM))
