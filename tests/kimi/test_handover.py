"""Kimi K3's latent cache and KDA state, handed over between engines of unequal TP."""

import pytest

from tests.engine.handover import TOLERANCE, Attempt
from tests.engines import CHUNKED, Wanted, metrics, wait_idle
from tests.kimi.answers import BLOCK, EXACT, ask, body, cached, gap, generated

pytestmark = [pytest.mark.engine(turn=91), pytest.mark.slow]

# Each side in turn has the larger blocks, or the other layout of the convolution's state.
PAIRS = {
    "4-to-1": (
        Wanted("prefill", 4, "k3", (*CHUNKED, "--block-size", str(2 * BLOCK))),
        Wanted("decode", 1, "k3", CHUNKED),
    ),
    "1-to-2": (
        Wanted("prefill", 1, "k3", CHUNKED),
        Wanted("decode", 2, "k3", CHUNKED, (("VLLM_SSM_CONV_STATE_LAYOUT", "DS"),)),
    ),
}
# In float32: a token of two MLA layers, and three KDA layers' 3 rows of Q, K and V and their matrices.
TOKEN_BYTES = 2 * (64 + 16) * 4
STATE_BYTES = 3 * (3 * 3 * 4 * 32 + 4 * 32 * 32) * 4


@pytest.fixture(scope="module", params=PAIRS)
def pair(request, kimi):
    return kimi.get(*PAIRS[request.param])


def hand_over(pair, asked, codec, sent):
    """The answer, once it has proved right, to come from a real transfer, and to leave nothing held."""
    attempt, decode = Attempt(*pair, asked, codec), pair[1]
    before = decode.received_tokens()
    attempt.offer()
    status, answer = attempt.collect()
    assert status == 200, (answer, attempt.receipt())
    assert gap(decode.folder, asked, answer) < TOLERANCE[codec]
    wait_idle(*pair)
    assert decode.received_tokens() - before == sent
    return answer


@pytest.mark.parametrize("codec", ["none", "c8"])
def test_a_block_and_a_token_give_the_same_tokens_cold_cached_and_handed_over(pair, codec):
    asked, decode = body(BLOCK + 1), pair[1]
    cold, warm = ask(decode.url, asked), ask(decode.url, asked)
    assert (cached(cold), cached(warm)) == (0, BLOCK)
    assert max(gap(decode.folder, asked, answer) for answer in (cold, warm)) < EXACT
    assert generated(cold) == generated(warm) == generated(hand_over(pair, body(BLOCK + 1), codec, BLOCK))


@pytest.mark.parametrize("codec", ["none", "c8"])
@pytest.mark.parametrize("length", [2, BLOCK, BLOCK + 2, 2 * BLOCK, 2 * BLOCK + 1, 600])
def test_prompts_at_block_edges_are_handed_over(pair, length, codec):
    hand_over(pair, body(length), codec, length - 1)


def test_the_state_travels_once_and_the_latent_once_to_each_rank(pair):
    def read():
        return metrics(pair[1].url)("kvbaton_transfer_raw_bytes_total")

    before = read()
    hand_over(pair, body(BLOCK + 1), "none", BLOCK)
    assert read() - before == pair[1].wanted.tp * BLOCK * TOKEN_BYTES + STATE_BYTES


def test_a_longer_prompt_goes_on_from_both_sides_prefix_caches(pair):
    longer = body(4 * BLOCK + 9)
    hand_over(pair, {**longer, "prompt": longer["prompt"][: 2 * BLOCK + 1]}, "none", 2 * BLOCK)
    hand_over(pair, longer, "none", 2 * BLOCK + 8)


@pytest.mark.parametrize("plane", ["latent", "conv K", "state"])
def test_a_misplaced_plane_would_fail_these_tests(pair, plane):
    asked, decode = body(BLOCK + 1), pair[1]
    attempt = Attempt(*pair, asked)
    decode.ranks("misplace", plane)
    try:
        attempt.offer()
        assert gap(decode.folder, asked, attempt.collect()[1]) > TOLERANCE["c8"]
        wait_idle(*pair)
    finally:
        decode.ranks("mend")
