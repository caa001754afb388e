"""Real workers' figures, against vLLM's own metrics and against a fake worker's."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from kvbaton.protocol.routes import STATS_PATH
from kvbaton.protocol.stats import FleetStats
from kvbaton.router.workers import census
from tests import engines
from tests.engine.figures import COUNTS, figures, ours, vllms
from tests.engine.handover import Attempt, request, tokens
from tests.router import fake_worker as fake

pytestmark = pytest.mark.engine(turn=1)


@pytest.fixture
def pair(pool):
    pair = pool.get(engines.PREFILL, engines.DECODE)
    engines.wait_idle(*pair)
    return pair


def growth(after, before):
    return [now - then for now, then in zip(after, before, strict=True)]


def test_they_grow_as_vllms_metrics_do_and_as_a_fake_workers_figures(pair, rig, monkeypatch):
    monkeypatch.setattr(census, "PATIENCE_SECONDS", 60)
    body = request(tokens(fake.PROMPT_TOKENS), max_tokens=len(fake.WORDS))
    # The fake prefill worker has 128 tokens cached.
    engines.call(f"{pair[0].url}/v1/completions", body | {"prompt": body["prompt"][:130]})
    engines.wait_idle(*pair)
    before = [(figures(engine), vllms(engine)) for engine in pair]
    with engines.router(pair[:1], pair[1:]) as url:
        assert engines.call(f"{url}/v1/completions", body)[0] == 200
        engines.wait_idle(*pair)
        found = msgspec.convert(engines.call(f"{url}/fleet?stats=true")[1], FleetStats)
    rig.text()
    for engine, (then, its), row, worker in zip(pair, before, found.workers, rig.workers, strict=True):
        now, faked = row.stats, worker.stats()
        assert growth(ours(now), ours(then)) == growth(vllms(engine), its) == ours(faked)
        for name in (*COUNTS, "requests", "steps", "handovers", "failed_handovers"):
            assert getattr(now, name) - getattr(then, name) == getattr(faked, name), name
        for name in (
            "ranks",
            "running",
            "waiting",
            "cache_used",
            "step_seconds",
            "step_tokens",
            "accelerator",
        ):
            assert getattr(now, name) == getattr(faked, name), name
        assert now.wire_bytes > then.wire_bytes
        gaps = now.token_gaps.since(then.token_gaps).total
        assert gaps < now.busy_seconds - then.busy_seconds < now.uptime - then.uptime


def test_a_request_that_waits_for_prefill_is_not_work_and_held_blocks_are_cache_in_use(pair):
    prefill, decode = pair
    held, early = (Attempt(*pair, request(tokens(300, seed))) for seed in range(2))
    held.offer()
    assert figures(prefill).cache_used == pytest.approx(384 / figures(prefill).cache_tokens, abs=1e-6)
    before = figures(decode)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(early.collect)
        engines.until(lambda: figures(decode).waiting == 1, "decode to wait")
        waiting = figures(decode)
        early.offer()
    assert (waiting.running, waiting.busy_seconds, waiting.steps) == (0, before.busy_seconds, before.steps)
    assert (answer.result()[0], held.collect()[0]) == (200, 200)
    engines.wait_idle(*pair)


def test_they_need_the_secret(pair):
    assert engines.call(pair[0].url + STATS_PATH)[0] == 403


@pytest.mark.slow
@pytest.mark.engine(turn=4)
def test_they_cover_every_data_parallel_rank_and_need_none_of_vllms_statistics(pool):
    wanted = engines.Wanted("decode", args=("--disable-log-stats",), fields='{"dataParallel": 2}')
    (engine,) = pool.get(wanted)
    for rank in "01":
        headers = {"x-data-parallel-rank": rank}
        assert engines.call(f"{engine.url}/v1/completions", request(tokens(50)), headers=headers)[0] == 200
    found = figures(engine)
    assert (found.ranks, found.requests, found.steps, ours(found)) == (2, 2, 6, [100, 0, 0, 6, 4])
    assert found.busy_seconds > 0
    pool.stop(wanted)
