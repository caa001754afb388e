import asyncio

import pytest

from kvbaton.router.answering import quarantine
from tests.router.fake_worker import TEXT, FakeWorker, answer, fail_transfer, reply, wait
from tests.router.rig import eventually

BROKEN = reply(500, "out of order")


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr(quarantine, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(quarantine, "_PAUSE_SECONDS", (0.02, 0.02))


def probes(worker):
    return [call for call in worker.calls if "cache_salt" in call.body]


def serve_until(rig, condition):
    def served():
        assert rig.text() == TEXT
        return condition()

    eventually(served)


@pytest.mark.parametrize(
    ("name", "habit", "split"),
    [
        ("prefill-0", BROKEN, "always"),
        ("decode-0", BROKEN, "always"),
        ("decode-0", fail_transfer("its buffer is broken"), "always"),
        ("decode-0", BROKEN, "never"),
    ],
)
def test_a_worker_that_fails_its_requests_is_out_until_it_passes_a_probe(start, name, habit, split):
    rig = start(prefill=2, decode=2, split=split)
    broken = rig.prefill if name == "prefill-0" else rig.decode
    broken.habit = habit
    serve_until(rig, lambda: rig.states()[name] == "failing")
    assert list(rig.states().values()).count("ready") == 3

    had = len(broken.calls) - len(probes(broken))
    assert [rig.text() for _ in range(4)] == [TEXT] * 4
    assert len(broken.calls) - len(probes(broken)) == had

    broken.habit = answer
    eventually(lambda: rig.states()[name] == "ready")
    serve_until(rig, lambda: len(broken.calls) - len(probes(broken)) > had)


def test_requests_that_fail_everywhere_take_no_worker_out(start, caplog):
    async def choosy(call):
        return await (BROKEN if call.body["prompt"] == "poison" else answer)(call)

    rig = start(prefill=[FakeWorker("prefill", runs_whole=False)], decode=2)
    for worker in rig.decodes:
        worker.habit = choosy
    while not all(map(probes, rig.decodes)):
        assert rig.post(b'{"prompt": "poison"}').status_code == 500
        assert len(rig.prefill.calls) < 1000
    eventually(rig.idle)
    assert "leaves rotation" not in caplog.text


def test_the_last_worker_of_a_role_stays_and_one_that_becomes_the_last_returns(start):
    rig = start(decode=2)
    rig.decode.habit = BROKEN
    serve_until(rig, lambda: rig.states()["decode-0"] == "failing")
    rig.enrol(**{"prefill-0": rig.prefill, "decode-0": rig.decode})
    eventually(lambda: rig.states()["decode-0"] == "ready")
    for _ in range(3):
        rig.post(b'{"prompt": "Hello"}')
    assert rig.states()["decode-0"] == "ready"


def test_a_worker_that_answers_polls_and_makes_no_token_is_taken_out(start, monkeypatch):
    monkeypatch.setattr(quarantine, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(quarantine, "QUIET_BEATS", 8)
    rig = start(decode=2)
    rig.decode.habit = wait
    stuck = rig.begin()
    eventually(lambda: rig.decode.calls)
    rig.beat(8)
    eventually(lambda: rig.states()["decode-0"] == "failing")
    rig.decode.proceed.set()
    assert stuck.getresponse().status == 200
    eventually(lambda: rig.states()["decode-0"] == "ready")


def test_a_suspect_that_serves_stays_in_while_its_probe_waits_in_a_queue(start, monkeypatch):
    async def holds_probes(call):
        return await (wait if "cache_salt" in call.body else answer)(call)

    monkeypatch.setattr(quarantine, "PATIENCE_SECONDS", 1.0)
    rig = start(decode=2)
    rig.prefill.habit = holds_probes
    member = rig.router.fleet.members["decode-0"]
    member.strikes = quarantine.STRIKES
    eventually(lambda: probes(rig.prefill))
    member.served()
    rig.run(asyncio.sleep(quarantine.PATIENCE_SECONDS))
    assert rig.states()["decode-0"] == "ready"
    rig.prefill.proceed.set()


def test_a_worker_that_cannot_be_probed_stays_out(start):
    rig = start(decode=[FakeWorker("decode", runs_whole=False) for _ in range(2)])
    rig.decode.habit = BROKEN
    serve_until(rig, lambda: rig.states()["decode-0"] == "failing")
    rig.router.fleet.members["prefill-0"].strikes = 1
    rig.run(asyncio.sleep(0.2))
    assert rig.states()["decode-0"] == "failing"


def test_a_restart_clears_a_worker(start):
    rig = start(decode=2)
    rig.decode.habit = BROKEN
    serve_until(rig, lambda: rig.states()["decode-0"] == "failing")
    rig.decode.habit = wait  # so that no probe passes
    rig.run(rig.decode.restart())
    eventually(lambda: rig.states()["decode-0"] == "ready")
    rig.decode.proceed.set()
