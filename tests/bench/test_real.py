"""Real engines, and vLLM's own arithmetic."""

import json
import random

import pytest

from kvbaton.bench.outcome import Outcome
from kvbaton.bench.summary import summarize
from kvbaton.capacity.trace import Arrival
from tests import engines
from tests.bench.server import events


@pytest.fixture
def fleet(pool):
    plain, prefill, decode = pool.get(engines.PLAIN, engines.PREFILL, engines.DECODE)
    with engines.router([prefill], [decode]) as url:
        yield url, plain
    engines.wait_idle(prefill, decode, plain)


@pytest.mark.engine(turn=1)
@pytest.mark.parametrize("route", [(), ("--chat",)], ids=["completions", "chat"])
def test_lengths_are_exact_and_only_the_runs_own_prefix_is_found_cached(fleet, bench, route):
    router, plain = fleet

    def hits():
        return engines.metrics(plain.url)("vllm:prompt_tokens_by_source_total", source="local_cache_hit")

    before = hits()
    load = ("--num-prompts", 2, "--request-rate", 20, "--input-len", 200, "--output-len", 5, *route)
    ran = bench(router, plain.url, plain.url, *load, "--prefix-len", 130, "--json")
    for server in ran.report["servers"]:
        found = server["results"]
        assert (found["completed"], found["total_input_tokens"], found["total_output_tokens"]) == (2, 400, 10)
        assert server["ignore_eos"]
    engines.wait_idle(plain)
    # One block of 128 for the second request of each run, and none for the second run's first.
    assert engines.until(lambda: hits() - before >= 256 and hits() - before, "the hits") == 256


@pytest.mark.engine(turn=1)
@pytest.mark.parametrize("chat", [False, True])
def test_the_scripted_servers_events_are_a_part_of_vllms(pool, chat):
    def within(ours, real):
        if isinstance(ours, dict):
            return all(within(value, real[name]) for name, value in ours.items())
        if isinstance(ours, list):
            return len(ours) == len(real) and all(map(within, ours, real))
        return type(ours) is type(real)

    def parsed(stream):
        *parts, done = stream.strip().split("\n\n")
        return [*(json.loads(part.removeprefix("data: ")) for part in parts), done]

    (plain,) = pool.get(engines.PLAIN)
    body = {"messages": [{"role": "user", "content": "a"}]} if chat else {"prompt": "a"}
    body |= {"max_tokens": 1, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    _, real = engines.call(f"{plain.url}/v1/{'chat/' * chat}completions", body)
    assert within(parsed(b"".join(events(body)).decode()), parsed(real)), real


@pytest.mark.slow
def test_the_figures_are_those_that_vllm_computes_from_the_same_times():
    from vllm.benchmarks.lib.endpoint_request_func import RequestFuncOutput
    from vllm.benchmarks.serve import calculate_metrics

    source, ours, theirs = random.Random(0), [], []
    for due in range(200):
        times = sorted(source.uniform(due, due + 2) for _ in range(source.randint(1, 9)))
        count, done = len(times) * source.randint(1, 2), source.random() < 0.9
        state = "completed" if done else "failed"
        ours.append(one := Outcome(due, due, times, times[-1], state, completion_tokens=count))
        spans = {"ttft": times[0] - due, "itl": one.gaps, "latency": times[-1] - due}
        theirs.append(RequestFuncOutput(success=done, output_tokens=count, prompt_len=7, **spans))
    limits = {"ttft": 600, "tpot": 250, "e2el": 1900}
    found = summarize(ours, [Arrival(0, 7, 1)] * 200, limits)
    real, _ = calculate_metrics([], theirs, found.duration_s, None, [50, 90, 99], limits)
    assert 0 < found.good < found.completed
    for name in ("request_goodput", "request_throughput", "output_throughput", "total_token_throughput"):
        assert getattr(found, name) == pytest.approx(getattr(real, name))
    for name in ("ttft_ms", "itl_ms", "tpot_ms", "e2el_ms"):
        spread = getattr(found, name)
        expected = [getattr(real, f"mean_{name}"), *(ms for _, ms in getattr(real, f"percentiles_{name}"))]
        assert [spread.mean, spread.p50, spread.p90, spread.p99] == pytest.approx(expected, abs=1e-3)
