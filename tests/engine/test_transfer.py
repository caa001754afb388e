"""What may and may not travel, and how each fault ends, on real engines."""

import http.client
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from kvbaton.protocol import routes
from tests.engine.handover import TOLERANCE, Attempt, gap, request, tokens
from tests.engines import DECODE, DECODE_2, PREFILL, Wanted, call, metrics, router, until, wait_idle

pytestmark = pytest.mark.engine(turn=1)
PAIR = {"prefill": "prefill-0", "decode": "decode-0"}


@pytest.fixture
def engines(pool):
    engines = pool.get(PREFILL, DECODE, DECODE_2)
    yield engines
    for engine in engines:
        engine.ranks("mend")


@pytest.fixture
def pair(engines):
    return engines[:2]


def failures(engine):
    return metrics(engine.url)("kvbaton_handovers_total", outcome="failed")


def post_and_stay(url, body):
    client = http.client.HTTPConnection(url.removeprefix("http://"))
    client.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
    return client


def test_only_the_tokens_that_decode_lacks_are_sent(pair):
    body = request(tokens(300))
    Attempt(*pair, body).check(sent=299)

    longer = Attempt(*pair, {**body, "prompt": body["prompt"] + tokens(200, seed=1)})
    longer.check(sent=499 - 256)
    assert longer.receipt().raw_bytes == (499 - 256) * 3 * 2 * 6 * 32 * 4


def test_a_prompt_that_decode_has_whole_releases_prefill_and_moves_nothing(pair):
    body = request(tokens(257))
    Attempt(*pair, body).check(sent=256)
    Attempt(*pair, body).check(sent=0)


def test_blocks_shared_with_an_earlier_request_are_not_written_again(pair):
    body = request(tokens(300))
    Attempt(*pair, body, "none").check(sent=299)
    Attempt(*pair, {**body, "prompt": body["prompt"] + tokens(200, seed=1)}, "c8").check(sent=499 - 256)
    # Had C8 rows replaced the shared ones, this would miss the lossless tolerance.
    Attempt(*pair, {**body, "prompt": body["prompt"][:257]}, "none").check(sent=0)


def test_the_same_tokens_under_another_salt_share_nothing(pair):
    Attempt(*pair, request(tokens(300))).check(sent=299)
    Attempt(*pair, request(tokens(300))).check(sent=299)


def test_decode_may_ask_before_prefill_has_begun_and_gets_the_same_values(pair):
    prefill, decode = pair
    late = Attempt(*pair, request(tokens(1500)), "c8").check(sent=1499)
    early = Attempt(*pair, request(tokens(1500)), "c8")
    before = decode.received_tokens()
    with ThreadPoolExecutor() as threads:
        collected = threads.submit(early.collect)
        until(lambda: metrics(decode.url)("kvbaton_transfers_open"), "decode's claim")
        assert metrics(decode.url)("vllm:kv_cache_usage_perc") == 0, "no blocks may wait on prefill's queue"
        early.offer()
        assert collected.result()[1]["choices"] == late["choices"]
    wait_idle(prefill, decode)
    assert decode.received_tokens() - before == 1499


def test_many_hand_overs_at_once_each_get_their_own_cache(engines):
    prefill, *decoders = engines
    attempts = [Attempt(prefill, decoders[n % 2], request(tokens(40 + 37 * n, seed=n))) for n in range(16)]
    before = sum(decode.received_tokens() for decode in decoders)

    def run(attempt):
        attempt.offer()
        return attempt.collect()[1]

    with ThreadPoolExecutor(len(attempts)) as threads:
        for attempt, answer in zip(attempts, threads.map(run, attempts), strict=True):
            assert gap(prefill, attempt.body["prompt"], answer) < TOLERANCE["none"]
    wait_idle(*engines)
    sent = sum(len(attempt.body["prompt"]) - 1 for attempt in attempts)
    assert sum(decode.received_tokens() for decode in decoders) - before == sent


def test_a_seed_gives_the_same_text_through_a_hand_over_as_from_a_chunked_prefill(pair):
    sampled = {"seed": 7, "temperature": 1, "max_tokens": 8, "logprobs": None}
    attempt = Attempt(*pair, request(tokens(500), **sampled))
    attempt.offer()
    whole = call(f"{pair[1].url}/v1/completions", request(tokens(500), **sampled))[1]
    assert attempt.collect()[1]["choices"] == whole["choices"]
    assert attempt.receipt().raw_bytes > 0
    wait_idle(*pair)


def test_prefills_one_token_may_be_a_stop_token(pair):
    attempt = Attempt(*pair, request(tokens(200)))
    first = Attempt(*pair, request(tokens(200))).check(sent=199)["choices"][0]["logprobs"]["tokens"][0]
    stopping = {"stop_token_ids": [int(first.removeprefix("token_id:"))]}
    assert attempt.offer(**stopping)["choices"][0]["finish_reason"] == "stop"
    assert attempt.collect(**stopping)[1]["choices"][0]["finish_reason"] == "stop"
    assert attempt.receipt().raw_bytes > 0
    wait_idle(*pair)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"prompt": tokens(200, seed=1)}, "tokens differs"), ({"cache_salt": "another"}, "salt differs")],
)
def test_another_request_is_refused_by_name_before_any_copy(pair, change, cause):
    attempt, before = Attempt(*pair, request(tokens(200))), failures(pair[1])
    attempt.offer()
    attempt.check_failure(cause, **change)
    assert attempt.receipt().wire_bytes == 0
    assert failures(pair[1]) == before + 1


def test_a_restarted_prefill_is_noticed(pair):
    attempt = Attempt(*pair, request(tokens(200)))
    attempt.offer()
    attempt.params = msgspec.structs.replace(attempt.params, boot_id="an earlier one")
    attempt.check_failure("prefill has restarted")


def test_a_released_transfer_is_an_explicit_miss(pair):
    attempt = Attempt(*pair, request(tokens(200)))
    attempt.offer()
    assert not pair[0].is_idle()
    assert pair[0].private(routes.TRANSFERS_PATH + attempt.id, "DELETE")[0] == 204
    attempt.check_failure("released")


def test_no_hand_over_is_consumed_twice(engines):
    prefill, first, second = engines
    attempt = Attempt(prefill, first, request(tokens(100)))
    attempt.check(sent=99)
    assert attempt.collect()[0] == 500
    attempt.decode = second
    attempt.check_failure("already been collected")


def test_a_request_that_decode_rejects_frees_prefill_at_once(pair):
    attempt = Attempt(*pair, request(tokens(200)))
    attempt.offer()
    assert attempt.collect(max_tokens=-1)[0] == 400
    wait_idle(*pair)


@pytest.mark.parametrize("bad", [{"endpoint": "ipc://x"}, {"codec": 8}, {"transfer_id": "a\nb"}])
def test_malformed_transfer_parameters_fail_one_request_and_not_the_engine(pair, bad):
    attempt = Attempt(*pair, request(tokens(50)))
    params = attempt.decode_body()["kv_transfer_params"] | bad
    assert attempt.collect(kv_transfer_params=params)[0] == 500
    Attempt(*pair, request(tokens(50))).check(sent=49)


def test_the_private_routes_need_the_secret(pair):
    assert call(pair[0].url + routes.DESCRIPTOR_PATH)[0] == 403
    assert call(pair[0].url + routes.TRANSFERS_PATH + "x", method="DELETE")[0] == 403


def test_when_one_ranks_copy_fails_no_block_reaches_the_prefix_cache(engines):
    prefill, _, decode = engines
    body = request(tokens(300))
    decode.ranks("fail_reads", 1, 1)
    attempt = Attempt(prefill, decode, body)
    attempt.offer()
    attempt.check_failure("Mooncake could not read")
    Attempt(prefill, decode, body).check(sent=299)


def test_values_that_are_not_finite_fail_the_hand_over(pair):
    pair[0].ranks("spoil")
    attempt = Attempt(*pair, request(tokens(200)), "c8")
    attempt.offer()
    attempt.check_failure("not finite")


def test_an_unfinished_load_is_not_shared_and_a_client_that_leaves_frees_both_sides(pair):
    prefill, decode = pair
    body = request(tokens(300))
    attempt = Attempt(*pair, body)
    attempt.offer()
    decode.ranks("stall_reads")
    client = post_and_stay(decode.url, attempt.decode_body())
    until(lambda: metrics(decode.url)("kvbaton_buffer_slots_in_use"), "a read to begin")

    twin = call(f"{decode.url}/v1/completions", body)[1]
    assert twin["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert gap(decode, body["prompt"], twin) < TOLERANCE["none"]

    client.close()
    wait_idle(prefill)
    until(lambda: not metrics(decode.url)("vllm:kv_cache_usage_perc"), "decode's blocks")
    assert metrics(decode.url)("kvbaton_buffer_slots_in_use"), "a slot is kept while bytes can land in it"
    decode.ranks("mend")
    wait_idle(decode)


def test_a_prefill_that_is_preempted_while_frames_flow_is_never_committed(pair):
    prefill, decode = pair
    attempt = Attempt(*pair, request(tokens(2000)))
    before = metrics(decode.url)("kvbaton_transfer_bytes_total")
    prefill.ranks("slow_steps")
    with ThreadPoolExecutor() as threads:
        offered, collected = threads.submit(attempt.offer), threads.submit(attempt.collect)
        until(lambda: metrics(decode.url)("kvbaton_transfer_bytes_total") > before, "the first frame")
        assert call(f"{prefill.url}/reset_prefix_cache?reset_running_requests=true", method="POST")[0] == 200
        prefill.ranks("mend")
        assert collected.result()[0] == 500
        offered.result()
    assert "preempted" in attempt.receipt().failure
    wait_idle(*pair)
    Attempt(*pair, attempt.body).check(sent=1999)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("during", ["prefill", "decode"])
def test_a_client_that_leaves_the_router_cancels_both_legs(pair, during, stream):
    busy = pair[during == "decode"]
    body = request(tokens(3900 if during == "prefill" else 100), max_tokens=190, stream=stream)
    busy.ranks("slow_steps")
    finished = metrics(busy.url)("vllm:request_success_total", finished_reason="length")
    with router(pair[:1], pair[1:]) as url:
        client = post_and_stay(url, body)
        until(lambda: metrics(busy.url)("vllm:num_requests_running"), f"the {during} leg")
        client.close()
        wait_idle(*pair)
        assert [worker["inflight"] for worker in call(f"{url}/fleet")[1]["workers"]] == [0, 0]
    assert metrics(busy.url)("vllm:request_success_total", finished_reason="length") == finished


def test_the_router_retries_a_failed_hand_over(pair):
    prefill, decode = pair
    body, failed, received = request(tokens(300)), failures(decode), decode.received_tokens()
    decode.ranks("fail_reads", 0, 1)
    with router([prefill], [decode], codec="none") as url:
        status, answer = call(f"{url}/v1/completions", body)
    assert status == 200
    assert gap(decode, body["prompt"], answer) < TOLERANCE["none"]
    wait_idle(*pair)
    assert (failures(decode) - failed, decode.received_tokens() - received) == (1, 299)


def test_two_swapped_heads_fail_the_probe_and_these_tests(pair):
    with router(pair[:1], pair[1:]) as url:
        sound = call(f"{url}/probe", PAIR)[1]
        pair[0].ranks("swap_heads")
        swapped = call(f"{url}/probe", PAIR)[1]
    assert (sound["verdict"], swapped["verdict"]) == ("pass", "fail"), (sound, swapped)
    assert swapped["reason"].endswith("the cache did not arrive as it was made")
    assert sound["wire_bytes"] < 0.3 * sound["raw_bytes"]
    assert 0.001 < sound["codec_error"] < 0.01
    attempt = Attempt(*pair, request(tokens(300)))
    attempt.offer()
    assert gap(pair[1], attempt.body["prompt"], attempt.collect()[1]) > 2 * TOLERANCE["c8"]
    wait_idle(*pair)


@pytest.mark.slow
def test_a_lease_frees_an_idle_prefill_that_nobody_asks(pair):
    attempt = Attempt(*pair, request(tokens(200)))
    attempt.offer()
    wait_idle(pair[0], seconds=30)
    attempt.check_failure("lease expired")


@pytest.mark.slow
@pytest.mark.engine(turn=3)
def test_other_weights_are_refused_by_name(pool):
    attempt = Attempt(*pool.get(PREFILL, Wanted("decode", 1, "six-heads-retrained")), request(tokens(200)))
    attempt.offer()
    attempt.check_failure("weights differs")
    with router([attempt.prefill], [attempt.decode]) as url:
        argv = [sys.executable, "-m", "kvbaton", "verify", url]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert "decode-0: it pairs with no prefill worker: against prefill-0, weights differs" in done.stdout


@pytest.mark.slow
@pytest.mark.engine(turn=3)
def test_prefill_encodes_to_the_dtype_that_decode_wants(pool):
    attempt = Attempt(
        *pool.get(PREFILL, Wanted("decode", args=("--dtype", "bfloat16"))), request(tokens(200))
    )
    attempt.offer()
    assert gap(attempt.prefill, attempt.body["prompt"], attempt.collect()[1]) < 0.5
    assert attempt.receipt().wire_bytes == 199 * 3 * 2 * 6 * 32 * 2
    wait_idle(attempt.prefill, attempt.decode)


@pytest.mark.slow
@pytest.mark.engine(turn=3)
def test_spare_blocks_for_speculation_do_not_shift_the_pairing(pool):
    ngram = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3})
    pair = pool.get(*(Wanted(role, args=("--speculative-config", ngram)) for role in ("prefill", "decode")))
    for length in (1, 127, 128, 129, 256):
        Attempt(*pair, request(tokens(length), max_tokens=8)).check(sent=length - 1)


@pytest.mark.slow
@pytest.mark.engine(turn=3)
def test_a_request_preempted_after_receiving_is_recomputed(pool):
    # Room for both prompts and their headroom, but not for both answers.
    small = Wanted("decode", args=("--num-gpu-blocks-override", "13", "--max-model-len", "1024"))
    prefill, decode = pool.get(PREFILL, small)
    attempts = [Attempt(prefill, decode, request(tokens(250, seed), max_tokens=770)) for seed in (1, 2)]
    received = decode.received_tokens()
    for attempt in attempts:
        attempt.offer()
    with ThreadPoolExecutor() as threads:
        for attempt, (_, answer) in zip(attempts, threads.map(Attempt.collect, attempts), strict=True):
            assert gap(decode, attempt.body["prompt"], answer) < TOLERANCE["none"]
    wait_idle(prefill, decode)
    assert metrics(decode.url)("vllm:num_preemptions_total") > 0
    assert decode.received_tokens() - received == 2 * 249


@pytest.mark.slow
@pytest.mark.engine(turn=3)
def test_a_cache_kind_that_is_not_supported_stops_the_worker_by_name(pool):
    with pytest.raises(AssertionError, match="has exited") as caught:
        pool.get(Wanted("prefill", args=("--kv-cache-dtype", "int8_per_token_head")))
    assert "cannot carry yet: a quantized cache (int8_per_token_head)" in str(caught.value)
