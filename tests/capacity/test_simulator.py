import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import policies, rivals
from kvbaton.capacity.cache import Cache
from kvbaton.capacity.costs import Costs, first_token, seconds, token_gap
from kvbaton.capacity.engine import Profile
from kvbaton.capacity.simulator import routers_policy, simulate
from kvbaton.capacity.trace import Arrival, Trace
from kvbaton.errors import KvbatonError
from kvbaton.router.policy.placement import Pair

COSTS = Costs(0.004, 0.02, 1e-4, 3e-9, 5e-4, 2e-7, 0.01, 2e-5)
BLOCK = 100


def request(at, tokens, answer=1, family=0):
    return Arrival(at, tokens, answer, [family * 1000 + block for block in range(tokens // BLOCK)])


def served(arrivals, prefills=0, decodes=1, costs=COSTS, cache=100_000, policy=routers_policy, **options):
    profile = Profile(costs, cache, **options)
    return simulate(Trace(arrivals, BLOCK), [profile] * prefills, [profile] * decodes, policy).served


def test_a_lone_request_takes_what_its_costs_were_fitted_to():
    cold, warm = served([request(0, 5050, answer=11), request(9, 7000)], chunk=2048)
    assert cold.first_token == pytest.approx(seconds(COSTS, first_token(5050, 2048)))
    assert cold.last_token - cold.first_token == pytest.approx(10 * seconds(COSTS, token_gap(1, 5055.5)))
    assert warm.cached == 5000
    assert warm.first_token == pytest.approx(seconds(COSTS, first_token(7000, 2048, 5000)))


def test_only_what_decode_lacks_travels_and_the_link_runs_beside_prefill():
    decodes = iter([1, 2, 2])
    arrivals = [request(at, 8010) for at in (0, 10, 20)]
    cold, warm, held = served(arrivals, 1, 2, policy=lambda ranks: Pair(ranks[0], ranks[next(decodes)]))
    assert [each.travelled for each in (cold, warm, held)] == [8009, 8009, 9]
    rest = first_token(8010, 1, 8009)._replace(request=0, handover=1)  # decode computes the last token
    assert cold.first_token == pytest.approx(seconds(COSTS, first_token(8010, 8192)) + seconds(COSTS, rest))
    assert warm.first_token == pytest.approx(seconds(COSTS, rest._replace(request=1, step=2, travel=8009)))
    assert held.first_token < warm.first_token / 3


def test_hand_overs_from_one_rank_share_its_link():
    both = served([request(0, 1001, family=n) for n in (1, 2)], 1, 2, Costs(travel=1e-3))
    assert [each.first_token for each in both] == pytest.approx([1, 2])


def test_a_prompt_joins_at_the_next_step_and_stalls_the_answers_beside_it():
    stream, late = served(
        [request(0, 1, 101), request(10.5, 300)], costs=Costs(step=1, token=0.01), chunk=101
    )
    assert late.first_token == pytest.approx(0.51 + 3 * 2)
    assert stream.last_token == pytest.approx(101.01 + 3)


@pytest.mark.parametrize("limit", [{"seats": 1}, {"cache": 1500}])
def test_decode_makes_a_request_wait_for_a_seat_and_for_room(limit):
    arrivals = [request(0, 600, 300, family) for family in (1, 2)]
    one, two = served(arrivals, 1, **limit)
    assert two.first_token > one.last_token
    one, two = served(arrivals, 1)
    assert two.first_token < one.last_token


def test_the_least_recently_used_prompt_is_evicted_from_its_end():
    arrivals = [request(at, 410, family=family) for at, family in enumerate([1, 2, 1, 3, 1, 2])]
    assert [each.cached for each in served(arrivals, cache=1100)] == [0, 0, 400, 0, 400, 200]


def test_the_cache_finds_the_hits_that_vllms_own_finds():
    import torch
    from vllm.sampling_params import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
    from vllm.v1.request import Request

    spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float32)
    config = KVCacheConfig(31, [], [KVCacheGroupSpec(["layer"], spec)])  # one of them is its null block
    real = KVCacheManager(config, max_model_len=2000, scheduler_block_size=BLOCK, hash_block_size=BLOCK)
    kv_cache_utils.init_none_hash(sha256)
    hasher, source = kv_cache_utils.get_request_block_hasher(BLOCK, sha256), random.Random(0)
    shapes = [(source.randrange(12) * BLOCK + 50, source.randrange(6)) for _ in range(200)]
    found = []
    for number, (tokens, family) in enumerate(shapes):
        one = Request(str(number), [family] * tokens, SamplingParams(), None, block_hasher=hasher)
        blocks, cached, *_ = real.get_computed_blocks(one)
        real.allocate_slots(one, tokens - cached, cached, blocks)
        real.free(one)
        found.append(cached)
    arrivals = [request(at, tokens, family=family) for at, (tokens, family) in enumerate(shapes)]
    assert [each.cached for each in served(arrivals, cache=3000)] == found
    assert policies.pooled_hit_rate(Trace(arrivals, BLOCK), 3000) == sum(found) / sum(n for n, _ in shapes)


def test_a_block_that_two_requests_fill_at_once_is_kept_once():
    cache = Cache(4)
    assert [cache.take([], 2), cache.take([], 2), cache.take([], 1)] == [True, True, False]
    cache.name([1, 2])
    cache.name([1, 2])
    cache.release([1, 2])
    assert (cache.free, cache.hits([1, 2, 3])) == (2, 2)


requests = st.builds(request, st.floats(0, 2), st.integers(1, 900), st.integers(0, 99), st.integers(0, 2))


@settings(max_examples=60)
@given(st.lists(requests, min_size=1, max_size=25), st.integers(0, 3), st.integers(1, 3), st.integers(1, 4))
def test_a_tight_fleet_answers_every_request_and_ends_idle(arrivals, prefills, decodes, seats):
    last = []

    def watched(ranks):
        last[:] = ranks
        return routers_policy(ranks)

    arrivals = [*sorted(arrivals, key=lambda each: each.at), request(1000, 1)]
    for each in served(arrivals, prefills, decodes, cache=1000, policy=watched, seats=seats, chunk=256):
        assert 0 < each.first_token <= each.last_token
        assert each.cached < each.arrival.prompt_tokens
    assert {(rank.inflight, rank.backlog, rank.free) for rank in last} == {(0, 0, 1000)}


def test_a_request_that_no_cache_can_hold_is_refused():
    with pytest.raises(KvbatonError, match="a request of 1001 tokens, and a cache has 1000"):
        served([request(0, 1000)], cache=1000)


def test_the_routers_policy_finds_a_pooled_caches_hits_and_answers_sooner_than_least_load():
    trial = policies.Trial(policies.conversations(400, 1200), workers=4, cache=500_000, busy=0.8)
    ours = trial.run(routers_policy)
    assert ours.hit_rate > 0.9 * trial.pooled
    assert policies.mean(ours) < 0.8 * policies.mean(trial.run(rivals.LEAST_LOAD["tokens"]))
