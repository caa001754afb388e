"""The hand-over beside prefill and beside other requests, on real engines."""

import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from kvbaton.protocol import routes
from kvbaton.protocol.transfer import PrefillParams
from tests.engine.handover import TOLERANCE, Attempt, gap, request, tokens
from tests.engines import DECODE, PREFILL, Wanted, metrics, until, wait_idle

pytestmark = pytest.mark.engine(turn=1)
LAYERS, LAYER_BYTES = 3, 2 * 6 * 32 * 4  # for each token


@pytest.fixture
def pair(pool):
    engines = pool.get(PREFILL, DECODE)
    yield engines
    for engine in engines:
        engine.ranks("mend")


def test_layers_arrive_while_later_ones_are_still_to_be_computed(pair, tmp_path):
    prefill, decode = pair
    attempt = Attempt(*pair, request(tokens(150)))
    before = metrics(decode.url)("kvbaton_transfer_bytes_total")
    prefill.ranks("pause_before_last_layer", tmp_path / "go")

    def arrived():
        return metrics(decode.url)("kvbaton_transfer_bytes_total") - before

    with ThreadPoolExecutor() as threads:
        collected, offered = threads.submit(attempt.collect), threads.submit(attempt.offer)
        try:
            until(lambda: arrived() == (LAYERS - 1) * 149 * LAYER_BYTES, "all layers but the last")
            assert not offered.done()
        finally:
            (tmp_path / "go").touch()
        assert gap(decode, attempt.body["prompt"], collected.result()[1]) < TOLERANCE["none"]
    wait_idle(*pair)
    assert arrived() == LAYERS * 149 * LAYER_BYTES


def test_prefill_ends_although_none_of_its_frames_is_read(pair):
    prefill, decode = pair
    attempt = Attempt(*pair, request(tokens(2000)))
    decode.ranks("stall_reads")
    with ThreadPoolExecutor() as threads:
        collected = threads.submit(attempt.collect)
        attempt.offer()
        until(lambda: metrics(prefill.url)("kvbaton_buffer_slots_in_use"), "a frame that waits")
        assert not collected.done()
        decode.ranks("mend")
        assert gap(decode, attempt.body["prompt"], collected.result()[1]) < TOLERANCE["none"]
    wait_idle(*pair)


def test_engines_that_only_wait_for_a_peer_sleep(pair):
    prefill, decode = pair
    held, awaited = (Attempt(*pair, request(tokens(100))) for _ in range(2))
    held.offer()
    with ThreadPoolExecutor() as threads:
        collected = threads.submit(awaited.collect)
        until(lambda: metrics(decode.url)("kvbaton_transfers_open"), "decode's claim")
        for engine in pair:
            engine.ranks("count_steps")
        time.sleep(1)
        steps = [int(engine.ranks("count_steps")[0]) for engine in pair]
        awaited.offer()
        assert (collected.result()[0], held.collect()[0]) == (200, 200)
    assert 0 < max(steps) < 100, "vLLM on its own steps every millisecond"
    wait_idle(prefill, decode)


@pytest.mark.slow
@pytest.mark.engine(turn=3)
def test_loads_wait_for_room_and_evict_no_stream(pool):
    # Four prompts fit, and their answers would not.
    small = Wanted("decode", args=("--num-gpu-blocks-override", "13", "--max-model-len", "1024"))
    prefill, decode = pool.get(PREFILL, small)
    attempts = [Attempt(prefill, decode, request(tokens(380, seed), max_tokens=200)) for seed in range(6)]
    preempted, received = metrics(decode.url)("vllm:num_preemptions_total"), decode.received_tokens()
    for attempt in attempts:
        attempt.offer()
    with ThreadPoolExecutor(len(attempts)) as threads:
        for attempt, (_, answer) in zip(attempts, threads.map(Attempt.collect, attempts), strict=True):
            assert gap(decode, attempt.body["prompt"], answer) < TOLERANCE["none"]
    wait_idle(prefill, decode)
    assert metrics(decode.url)("vllm:num_preemptions_total") == preempted
    assert decode.received_tokens() - received == 6 * 379


def test_a_decode_worker_that_collects_nothing_leaves_prefill_to_the_others(pair):
    prefill, _ = pair
    # Prefill's cache holds about 7,200 tokens.
    unread = [Attempt(*pair, request(tokens(2600))) for _ in range(3)]

    def offer(attempt):
        return attempt.offer(kv_transfer_params=msgspec.to_builtins(PrefillParams(attempt.id, "full")))

    with ThreadPoolExecutor() as threads:
        offer(unread[0])
        waiting = [threads.submit(offer, attempt) for attempt in unread[1:]]
        until(lambda: metrics(prefill.url)("kvbaton_transfers_open") == 3, "the offers")
        other = Attempt(*pair, request(tokens(3000)))
        other.offer()
        assert other.collect()[0] == 200
        assert not any(offered.done() for offered in waiting)
        for attempt in unread:
            prefill.private(routes.TRANSFERS_PATH + attempt.id, "DELETE")
    wait_idle(*pair)
