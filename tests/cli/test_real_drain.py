"""Real engines, run as their pods run them, are stopped in the middle of their work."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from kvbaton.cli.activity import activity_of
from kvbaton.protocol.cluster import SETTLE_SECONDS
from kvbaton.protocol.routes import DESCRIPTOR_PATH
from tests.cli.streams import answer
from tests.engine.handover import Attempt, request, tokens
from tests.engines import MODEL, SECRET, Engine, metrics, until

pytestmark = [pytest.mark.slow, pytest.mark.engine(turn=100)]

FLAGS = ["--drain-seconds", 300, "--", "--served-model-name", MODEL, "--kv-cache-memory-bytes", 96 << 20]
FLAGS += ["--dtype", "float32"]
ENV = {"KVBATON_SECRET": SECRET.decode(), "OMP_NUM_THREADS": "1"}


def long_stream(url):
    """How many tokens take this machine several times as long as a drain takes to settle."""
    for count in (4, 32):  # the first only warms up
        began = time.monotonic()
        httpx.post(
            f"{url}/v1/completions", json=request([1], max_tokens=count), timeout=120
        ).raise_for_status()
    return min(7000, int(5 * SETTLE_SECONDS * count / (time.monotonic() - began)))


def finish_stream(url, body, worker, headers=None):
    """Send `worker` SIGTERM as a long stream begins. Returns the prompt tokens that were handed over."""
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, headers=headers, timeout=60) as stream:
        next(lines := stream.iter_lines())
        worker.process.terminate()
        told = time.monotonic()
        received = metrics(url)("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
        *_, usage, done = filter(None, lines)
    assert time.monotonic() - told > SETTLE_SECONDS + 1, "the stream was too short to need a drain"
    assert json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == body["max_tokens"]
    assert done == "data: [DONE]"
    return received


def check_clean_exit(*workers):
    for worker in workers:
        assert worker.process.wait(60) == 0
        assert not worker.err
        assert not worker.processes()
        assert "GET /metrics" not in worker.out


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_prefill_waits_for_its_lease_and_decode_finishes_its_stream(kvbaton, pool, tiny, host):
    pool.empty()
    flags = ["--host", host, "--port", 0, "--control-port", 0, *FLAGS]
    prefill, decode = (kvbaton(role, tiny("six-heads"), *flags, **ENV) for role in ("prefill", "decode"))
    servers = [SimpleNamespace(url=each.expect(r"^Ready .* at (\S+)", 400)[1]) for each in (prefill, decode)]
    servers[0].private = lambda path: Engine.private(servers[0], path)
    url = servers[1].url

    # A client that leaves must leave no gauge raised, or it would hold up a drain and look like a stall.
    with httpx.stream(
        "POST", f"{url}/v1/completions", json=request([1], max_tokens=4000, stream=True)
    ) as left:
        lines = left.iter_lines()  # it would close the connection if it were dropped
        next(lines)
        assert activity_of(httpx.get(f"{url}/metrics").text).unfinished == 1
    until(lambda: activity_of(httpx.get(f"{url}/metrics").text).idle, "the request to be aborted")

    attempt = Attempt(*servers, request(tokens(200), max_tokens=long_stream(url)))
    attempt.offer()
    prefill.process.terminate()
    prefill.reach("draining", SETTLE_SECONDS)
    time.sleep(SETTLE_SECONDS + 3)
    assert servers[0].private(DESCRIPTOR_PATH)[1]["draining"]

    assert finish_stream(url, attempt.decode_body(), decode) == 199
    check_clean_exit(prefill, decode)


def test_what_a_drain_cuts_off_is_finished_by_another_worker(kvbaton, pool, tiny):
    pool.empty()
    flags = [tiny("six-heads"), "--port", 0, "--drain-seconds", 1, *FLAGS[2:]]
    workers = [kvbaton("decode", *flags, **ENV) for _ in range(2)]
    urls = [each.expect(r"^Ready .* at (\S+)", 400)[1] for each in workers]
    router = kvbaton(
        "router", "--decode", urls[0], "--decode", urls[1], "--split", "never", "--port", 0, **ENV
    )
    url = router.expect(r" at (http://\S+)/v1")[1]

    def fleet(field):
        return [each[field] for each in httpx.get(f"{url}/fleet").json()["workers"]]

    until(lambda: fleet("state") == ["ready"] * 2, "the router")
    body = request(tokens(50), max_tokens=long_stream(urls[0]), logprobs=None)
    with ThreadPoolExecutor() as clients:
        # Each worker gets one of each kind.
        streams = [clients.submit(answer, url, body) for _ in range(2)]
        until(lambda: fleet("inflight") == [1, 1], "the streams")
        wholes = [
            clients.submit(httpx.post, f"{url}/v1/completions", json=body, timeout=300) for _ in range(2)
        ]
        until(lambda: fleet("inflight") == [2, 2], "the unstreamed requests")
        workers[0].process.terminate()
    for stream, whole in zip(streams, wholes, strict=True):
        stream.result()
        assert whole.result().json()["usage"]["completion_tokens"] == body["max_tokens"]
    assert metrics(url)("kvbaton_router_interruptions_total", outcome="resumed") == 1
    assert workers[0].process.wait(60) == 0
    assert "with 2 requests and 0 hand-overs open" in workers[0].err


def test_a_follower_that_is_told_to_stop_finishes_the_stream_that_its_rank_runs(kvbaton, pool, tiny):
    pool.empty()
    group = ["--dp", 2, "--nodes", 2, "--leader", "localhost", "--port", 28200]
    leader, follower = (
        kvbaton("decode", tiny("six-heads"), *group, "--node-rank", rank, "--host", host, *FLAGS, **ENV)
        for rank, host in enumerate(("127.0.0.1", "127.0.0.2"))
    )
    url = leader.expect(r"^Ready .* at (\S+)", 400)[1]
    follower.reach("ready")
    finish_stream(url, request([1], max_tokens=long_stream(url)), follower, {"x-data-parallel-rank": "1"})
    check_clean_exit(leader, follower)


def test_an_engine_that_freezes_behind_a_healthy_server_is_stopped(kvbaton, pool, tiny):
    pool.empty()
    decode = kvbaton("decode", tiny("six-heads"), "--port", 0, *FLAGS, KVBATON_STALL_SECONDS="15", **ENV)
    url = decode.expect(r"^Ready .* at (\S+)", 400)[1]
    (core,) = (each for each in decode.processes() if "EngineCore" in each.name())
    core.suspend()
    assert httpx.get(f"{url}/health").is_success
    assert "decode stopped: its engine did not answer for 15 s" in decode.error()
    assert not decode.processes()
