"""`kvbaton serve` on real engines, parts of which are killed as they work."""

import signal

import httpx
import psutil
import pytest

from tests.cli.commands import gone
from tests.cli.streams import answer
from tests.engine.handover import request, tokens
from tests.engines import SMALL, metrics, until

pytestmark = [pytest.mark.slow, pytest.mark.engine(turn=100)]


def test_a_stream_and_serve_outlive_a_killed_rank_and_a_killed_core(kvbaton, pool, tiny):
    pool.empty()
    flags = ["--port", 0, "--decode-tp", 2, "--codec", "none", "--", *SMALL]
    serve = kvbaton("serve", tiny("six-heads"), *flags, OMP_NUM_THREADS="1")
    url = serve.expect(r"^curl (http://\S+)/v1/", 400)[1]
    urls = {each["id"]: each["url"] for each in httpx.get(f"{url}/fleet").json()["workers"]}

    def family(name):
        guards = psutil.Process(serve.process.pid).children()
        (guard,) = (each for each in guards if urls[name].rpartition(":")[2] in each.cmdline())
        return [guard, *guard.children(recursive=True)]

    def process(name, title):
        return next(each for each in family(name) if title in each.cmdline()[0])

    def received():
        return metrics(urls["decode-0"])("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    body = request(tokens(200), max_tokens=300)
    expected = answer(url, body)
    old = family("decode-0") + family("prefill-0")

    assert answer(url, body, process("decode-0", "Worker_TP1").kill) == expected
    assert metrics(url)("kvbaton_router_interruptions_total", outcome="resumed") == 1
    serve.warned("decode-0 stopped: .*Restarting it in 1 s")
    serve.expect("^decode-0 is back. Hand-over prefill-0 -> decode-0 passed", 400)

    process("prefill-0", "EngineCore").kill()
    assert answer(url, body) == expected
    serve.expect("^prefill-0 is back. Hand-over prefill-0 -> decode-0 passed", 400)
    assert gone(old)

    before = received()
    answer(url, request(tokens(300), max_tokens=2))
    assert until(lambda: received() - before, "the tokens to be counted") == 299

    serve.process.send_signal(signal.SIGTERM)
    assert serve.process.wait(60) == 0
    assert not serve.processes()
    rank, core = serve.err.splitlines()
    assert "decode-0 stopped: Worker proc VllmWorker-1 died" in rank
    assert "prefill-0 stopped: its engine core ended" in core
