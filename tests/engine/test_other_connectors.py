"""The engine's own Mooncake connector in place of ours, and a KV pool beside either, on real engines."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbaton.cli.activity import activity_of
from kvbaton.protocol import routes
from tests import models
from tests.engine.figures import agrees_with_vllm, figures
from tests.engine.handover import TOLERANCE, Attempt, gap, request, tokens
from tests.engines import Wanted, call, metrics, router, until, wait_idle

pytestmark = [pytest.mark.engine(turn=4), pytest.mark.slow]

CHUNKED = ("--max-num-batched-tokens", "200", "--max-num-seqs", "16")
PAIR = {"prefill": "prefill-0", "decode": "decode-0"}


def pooled(role, folder, connector):
    """vLLM's example connector keeps prompts in a folder. It knows only one cache group."""
    pool = {"name": "ExampleConnector", "config": {"shared_storage_path": str(folder)}}
    return Wanted(role, connector=connector, fields=json.dumps({"extraConnectors": [pool]}))


def activity(engine):
    return activity_of(call(f"{engine.url}/metrics")[1])


def answers(url, decode, body, sent):
    before = decode.received_tokens()
    status, answer = call(f"{url}/v1/completions", body)
    assert status == 200, answer
    assert gap(decode, body["prompt"], answer) < TOLERANCE["none"]
    until(
        lambda: decode.received_tokens() - before == sent, "decode to count the tokens that it received", 10
    )
    return answer


class TestUpstream:
    @pytest.fixture
    def pair(self, pool):
        """Two data-parallel ranks on prefill, each of which vLLM gives an engine id of its own."""
        prefill = Wanted("prefill", args=CHUNKED, connector="upstream", fields='{"dataParallel": 2}')
        return pool.get(prefill, Wanted("decode", 2, connector="upstream"))

    @pytest.fixture
    def url(self, pair):
        with router(pair[:1], pair[1:]) as url:
            yield url
            assert not metrics(url)("kvbaton_router_fallbacks_total")

    def test_the_probe_passes_and_says_that_no_codec_ran(self, pair, url):
        result = call(f"{url}/probe", PAIR)[1]
        assert (result["verdict"], result["codec"], result["wire_bytes"]) == ("pass", "none", None), result
        assert result["logprob_gap"] < TOLERANCE["none"]
        wait_idle(*pair)

    def test_every_rank_hands_over_and_the_client_sees_no_trace(self, pair, url):
        for seed in range(2):
            answer = answers(url, pair[1], request(tokens(300, seed)), sent=300)
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
            assert answer["kv_transfer_params"] is None
        assert all(metrics(pair[0].url)("vllm:prompt_tokens_total", engine=rank) for rank in "01")
        wait_idle(*pair)

    def test_its_figures_are_vllms_own_over_all_ranks(self, pair, url):
        before = [figures(engine) for engine in pair]
        for seed in range(2):
            answers(url, pair[1], request(tokens(300, seed)), sent=300)
        wait_idle(*pair)
        for engine, earlier in zip(pair, before, strict=True):
            now = agrees_with_vllm(engine)
            assert 0 < now.busy_seconds - earlier.busy_seconds < (now.uptime - earlier.uptime) * now.ranks
            assert (now.requests > earlier.requests, now.upstream) == (True, True)
        assert (before[0].ranks, before[0].seats) == (2, 32)

    def test_a_first_token_that_ends_the_answer_is_handed_over_too(self, pair, url):
        prompt = tokens(300)
        first = int(models.logprobs(pair[0].folder, prompt, [0])[0].argmax())
        answer = answers(url, pair[1], request(prompt, stop_token_ids=[first], ignore_eos=False), sent=300)
        assert (answer["choices"][0]["stop_reason"], answer["usage"]["completion_tokens"]) == (first, 1)
        wait_idle(*pair)

    def test_a_prompt_returns_to_the_rank_that_the_router_sent_it_to(self, pair, url):
        about = pair[0].private(routes.DESCRIPTOR_PATH)[1]
        assert (about["prefixes"], about["seats"]) == ("guessed", 16)
        assert about["cache_tokens"] >= about["max_model_len"]
        for seed in range(2):
            body = request(tokens(300, seed), max_tokens=1)
            usages = [call(f"{url}/v1/completions", body)[1]["usage"] for _ in range(2)]
            assert [each["prompt_tokens_details"]["cached_tokens"] for each in usages] == [0, 256]
        wait_idle(*pair)

    def test_a_seeded_request_in_chunks_is_served(self, pair, url):
        answers(url, pair[1], request(tokens(500), temperature=1, seed=7), sent=500)

    def test_the_supervisor_sees_a_hand_over_that_waits_on_either_side(self, pair):
        prefill, decode = pair
        source = prefill.private(routes.DESCRIPTOR_PATH)[1]

        def leg(engine, transfer, **params):
            body = request(tokens(300), max_tokens=1, kv_transfer_params={"transfer_id": transfer, **params})
            return call(f"{engine.url}/v1/completions", body, headers={"x-data-parallel-rank": "0"})[0]

        pull = {
            "do_remote_prefill": True,
            "remote_bootstrap_addr": source["endpoints"][0],
            "remote_engine_id": f"{source['boot_id']}_dp0",
        }
        assert leg(prefill, "held", do_remote_decode=True) == 200
        assert (activity(prefill).transfers, activity(prefill).idle) == (1, False)
        with ThreadPoolExecutor() as threads:
            early = threads.submit(leg, decode, "early", **pull)
            until(lambda: activity(decode).transfers == 1, "decode to wait for prefill")
            assert (leg(prefill, "early", do_remote_decode=True), early.result()) == (200, 200)
        assert leg(decode, "held", **pull) == 200
        until(lambda: activity(prefill).idle and activity(decode).idle, "both to be idle", 10)


class TestPool:
    @pytest.fixture(scope="class")
    @classmethod
    def folders(cls, tmp_path_factory):
        return {role: tmp_path_factory.mktemp(role) for role in ("prefill", "decode", "upstream")}

    @pytest.fixture
    def engines(self, pool, folders):
        return pool.get(
            *(pooled(role, folders[role], "kvbaton") for role in ("prefill", "decode")),
            pooled("prefill", folders["upstream"], "upstream"),
            Wanted("decode", connector="upstream"),
        )

    def test_prefill_hands_over_what_it_took_from_the_pool(self, engines, folders):
        prefill, decode = engines[:2]
        Attempt(prefill, decode, request(tokens(300))).check(sent=299)
        assert any(folders["prefill"].iterdir())
        before = prefill.received_tokens()
        Attempt(prefill, decode, request(tokens(300))).check(sent=299)
        assert prefill.received_tokens() - before == 256

    def test_prefill_keeps_its_blocks_until_decode_has_them(self, engines):
        attempt = Attempt(*engines[:2], request(tokens(300, seed=1)))
        attempt.offer()
        assert metrics(engines[0].url)("vllm:kv_cache_usage_perc") > 0
        assert attempt.collect()[0] == 200
        wait_idle(*engines[:2])

    def test_decode_prefers_the_hand_over_and_uses_the_pool_without_one(self, engines, folders):
        prefill, decode = engines[:2]
        prompt = tokens(300, seed=2)
        Attempt(prefill, decode, request(prompt)).offer(kv_transfer_params=None)
        shutil.copytree(folders["prefill"], folders["decode"], dirs_exist_ok=True)
        Attempt(prefill, decode, request(prompt)).check(sent=299)
        answers(decode.url, decode, request(prompt), sent=256)

    def test_a_failed_hand_over_still_fails(self, engines):
        attempt = Attempt(*engines[:2], request(tokens(300, seed=3)))
        attempt.offer()
        attempt.check_failure("tokens differs", prompt=tokens(300, seed=4))

    def test_upstream_works_beside_a_pool_and_never_pairs_with_ours(self, engines, folders):
        with router(engines[::2], engines[1::2]) as url:
            results = {
                (p, d): call(f"{url}/probe", {"prefill": f"prefill-{p}", "decode": f"decode-{d}"})[1]
                for p, d in ((1, 1), (0, 1), (1, 0), (0, 0))
            }
            before = [decode.received_tokens() for decode in engines[1::2]]
            for seed in range(10, 14):
                assert call(f"{url}/v1/completions", request(tokens(300, seed)))[0] == 200
            assert not metrics(url)("kvbaton_router_fallbacks_total")
        assert [results[same, same]["verdict"] for same in (0, 1)] == ["pass", "pass"], results
        assert results[0, 1]["reason"] == "protocol differs: prefill has 1 and decode has 'MooncakeConnector'"
        assert results[1, 0]["reason"].startswith("protocol differs")
        assert all(
            decode.received_tokens() > then for decode, then in zip(engines[1::2], before, strict=True)
        )
        assert any(folders["upstream"].iterdir())
        wait_idle(*engines)
