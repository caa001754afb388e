"""Both connectors under vLLM's asynchronous scheduler, over real Mooncake. It runs on each tested release."""

import asyncio
import random
import time
import uuid
from collections import Counter, defaultdict
from contextlib import aclosing

import msgspec
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from kvbaton.engine.metrics import WorkerMetrics
from kvbaton.protocol import prefixes
from kvbaton.protocol.routes import deployment_secret
from kvbaton.protocol.transfer import DecodeParams, PrefillParams
from tests.engine.handover import tokens

pytestmark = pytest.mark.slow

LENGTH = 4
TRACE, PARENT = "ab" * 16, "cd" * 8


class Pair:
    def __init__(self, folder):
        from tests.engine.scripted import Engine

        # Prefill has room for 352 tokens, so two prompts of 200 cannot both finish.
        self.prefill, self.decode = Engine(folder, "prefill", 12), Engine(folder, "decode", 40)
        self._seeds = iter(range(10**6))

    def begin(self, length):
        """(a fresh prompt, prefill's request, and a function that gives decode the client's)."""
        prompt = [token % 1000 for token in tokens(length, next(self._seeds))]
        transfer = uuid.uuid4().hex
        with self.prefill.connector._leases.locked() as leases:
            params = DecodeParams(transfer, leases.descriptor.endpoints[0], leases.descriptor.boot_id, "none")
        offered = self.prefill.add(prompt, 1, msgspec.to_builtins(PrefillParams(transfer)))

        def ask(own=prompt, **more):
            return self.decode.add(own, LENGTH, msgspec.to_builtins(params), **more)

        return prompt, offered, ask

    def step(self):
        self.prefill.step()
        self.decode.step()
        time.sleep(0.001)  # for the connectors' threads

    def until(self, condition):
        deadline = time.monotonic() + 15  # within the lease, so nothing may be freed by expiring
        while not condition():
            assert time.monotonic() < deadline
            self.step()

    def settle(self):
        self.until(lambda: self.prefill.is_idle and self.decode.is_idle)
        assert not self.decode.connector._timelines


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    pair = Pair(tmp_path_factory.mktemp("model"))
    yield pair
    pair.prefill.close()
    pair.decode.close()


def outcome(prompt, request):
    """Whatever became of the request, its tokens must be the model's."""
    from tests.engine.scripted import right_answer

    answer = list(request.output_token_ids)
    assert answer == right_answer(prompt, LENGTH)[: len(answer)]
    return request.status.name.removeprefix("FINISHED_")


def handed_over(pair):
    with pair.decode.connector._claims.locked() as claims:
        return claims.counts["handovers_done"]


@pytest.mark.parametrize("early", [True, False], ids=["decode asks first", "prefill ends first"])
@pytest.mark.parametrize("length", [2, 33, 64, 65, 300])
def test_a_chunked_prompt_arrives_whole(pair, length, early):
    before = handed_over(pair)
    prompt, offered, ask = pair.begin(length)
    pair.until(lambda: early or offered.is_finished())
    asked = ask()
    pair.settle()
    assert (outcome(prompt, asked), handed_over(pair) - before) == ("LENGTH_CAPPED", 1)


def test_each_scheduler_counts_its_own_work_and_ends_every_step(pair):
    def figures():
        return [
            Counter(each.connector._steps.figures(time.monotonic())) for each in (pair.prefill, pair.decode)
        ]

    before, began = figures(), time.monotonic()
    pair.begin(150)[2]()
    pair.settle()
    prefill, decode = (now - then for now, then in zip(figures(), before, strict=True))
    names = ("requests", "steps", "computed_tokens", "received_tokens", "generated_tokens")
    assert [prefill[name] for name in names] == [1, 3, 150, 0, 1]
    assert [decode[name] for name in names] == [1, LENGTH, 1, 149, LENGTH]
    assert 0 < prefill["busy"] < (time.monotonic() - began) * 1e6
    assert not any(each[name] for each in figures() for name in ("running", "waiting", "stepping"))


def timed(pair):
    """Each histogram's (count, sum), by phase, as decode would serve them."""
    collector = WorkerMetrics()
    with pair.decode.connector._claims.locked() as claims:
        collector.latest = claims.descriptor, Counter(claims.counts)
    found = defaultdict(list)
    for sample in (sample for family in collector.collect() for sample in family.samples):
        if sample.name.endswith(("_seconds_count", "_seconds_sum")):
            found[sample.labels.get("phase", "whole")].append(sample.value)
    return found


@pytest.fixture
def spans(pair, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    monkeypatch.setattr(pair.decode.connector._vllm_config.observability_config, "otlp_traces_endpoint", "on")
    return exporter.get_finished_spans


def test_a_hand_over_is_timed_once_and_its_span_and_histograms_agree(pair, spans):
    before, began = timed(pair), time.monotonic()
    pair.begin(150)[2](trace_headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    time.sleep(0.05)  # in which prefill takes no step
    pair.settle()
    after, (span,) = timed(pair), spans()
    assert [after[name][0] - before[name][0] for name in after] == [1] * 8
    seconds = {name: after[name][1] - before[name][1] for name in after}
    whole = seconds.pop("whole")
    assert 0.05 <= seconds["prefill_wait"] < whole < time.monotonic() - began
    assert whole == pytest.approx(sum(map(seconds.get, ("prefill_wait", "room_wait", "frames", "commit"))))
    assert all(seconds[name] > 0 for name in ("frames", "commit", "pack", "wire", "unpack"))

    assert (f"{span.context.trace_id:x}", f"{span.parent.span_id:x}") == (TRACE, PARENT)
    assert (span.end_time - span.start_time) / 1e9 == pytest.approx(whole, abs=1e-6)
    size = 149 * 2 * 2 * 32 * 4  # K and V, of two heads, in float32
    expected = {"outcome": "done", "codec": "none", "tokens": 149, "wire_bytes": size, "raw_bytes": size}
    expected |= {f"{name}_seconds": pytest.approx(value, abs=1e-6) for name, value in seconds.items()}
    assert span.attributes == {f"kvbaton.handover.{name}": value for name, value in expected.items()}


@pytest.mark.parametrize("ending", ["failed", "dropped"])
def test_one_that_ends_badly_has_a_span_and_is_in_no_histogram(pair, spans, ending):
    before = timed(pair)
    prompt, offered, ask = pair.begin(100)
    asked = ask(prompt[::-1], trace_headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    if ending == "dropped":
        pair.decode.abort(asked)
        pair.prefill.abort(offered)
    pair.settle()
    (span,) = spans()
    assert (span.attributes["kvbaton.handover.outcome"], span.status.is_ok) == (ending, ending == "dropped")
    assert timed(pair) == before


def test_another_prompt_is_refused_with_no_token(pair):
    prompt, _, ask = pair.begin(100)
    asked = ask(prompt[::-1])
    pair.settle()
    assert (asked.status.name, len(asked.output_token_ids)) == ("FINISHED_ERROR", 0)


def test_a_prompt_that_prefill_preempts_fails_and_its_neighbour_arrives(pair):
    first, second = pair.begin(10), pair.begin(340)
    asked = second[2]()
    pair.until(lambda: second[1].num_preemptions)
    neighbour = first[2]()
    pair.settle()
    assert (outcome(first[0], neighbour), outcome(second[0], asked)) == ("LENGTH_CAPPED", "ERROR")


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_an_abort_at_any_step_leaks_nothing_and_spoils_no_answer(pair, side):
    outcomes = set()
    for steps in range(1000):
        prompt, offered, ask = pair.begin(150)
        asked = ask()
        for _ in range(steps):
            pair.step()
        request = offered if side == "prefill" else asked
        if late := request.is_finished():
            pair.settle()
        getattr(pair, side).abort(request)
        # It takes over the blocks that the abort freed, while the last step for their old owner is still due.
        successor, _, follow = pair.begin(150)
        followed = follow()
        pair.settle()
        assert outcome(successor, followed) == "LENGTH_CAPPED"
        outcomes.add(outcome(prompt, asked))
        if late:
            break
    assert outcomes == {"LENGTH_CAPPED", "ERROR" if side == "prefill" else "ABORTED"}


def test_a_crowd_with_aborts_gets_only_right_answers(pair):
    generator, begun = random.Random(0), []
    for _ in range(40):
        prompt, offered, ask = pair.begin(generator.randrange(2, 200))
        begun.append((prompt, offered, ask()))
        for _ in range(generator.randrange(8)):
            pair.step()
        if generator.random() < 0.3:
            side = generator.choice((1, 2))
            (pair.prefill, pair.decode)[side - 1].abort(generator.choice(begun[-3:])[side])
    pair.settle()
    outcomes = [outcome(prompt, asked) for prompt, _, asked in begun]
    assert outcomes.count("LENGTH_CAPPED") >= 10


def test_each_feed_names_just_the_prefixes_that_its_scheduler_would_hit(pair):
    from kvbaton.engine.reports import follow

    async def snapshot(engine):
        async with aclosing(follow(engine.connector._feed.address, deployment_secret())) as updates:
            return await anext(updates)

    asked = []
    for length in (300, 140, 270, 300, 290, 300, 130):  # more than either cache holds
        prompt, offered, collect = pair.begin(length)
        collect()
        pair.settle()
        asked.append((prefixes.of_tokens(prefixes.root(deployment_secret(), "", ""), prompt), offered))
    for engine in (pair.prefill, pair.decode):
        update, manager = asyncio.run(snapshot(engine)), engine.scheduler.kv_cache_manager
        named = [len(set(update.stored).intersection(prompt.digests)) for prompt, _ in asked]
        assert named == [manager.get_computed_blocks(request)[1] // prefixes.STRIDE for _, request in asked]
        assert (named[0], named[-1]) == (0, 1)
        assert update.free == engine.connector._feed.cache_tokens
