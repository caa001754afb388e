"""A fleet with deterministic workers serves by hand-over or not at all."""

import openai
import pytest
from msgspec.structs import replace

from tests.router.fake_worker import COMPATIBILITY, TEXT, FakeWorker, reply
from tests.router.rig import eventually


def strict(role):
    return FakeWorker(role, compatibility=replace(COMPATIBILITY, deterministic=True), runs_whole=False)


@pytest.fixture
def rig(start):
    """Beside the pair stands a worker that was started without the flag, and could run requests whole."""
    return start([strict("prefill")], [strict("decode"), FakeWorker("decode")])


def test_only_workers_of_one_mode_pair(rig):
    assert [rig.text() for _ in range(4)] == [TEXT] * 4
    assert [len(worker.calls) for worker in rig.decodes] == [4, 0]
    assert rig.probe("prefill-0", "decode-1").json()["reason"].startswith("deterministic differs")


@pytest.mark.parametrize("fields", [{"best_of": 2}, {"echo": True, "logprobs": 1, "prompt": ["a", "b"]}])
def test_a_request_that_cannot_be_split_is_told_why(rig, fields):
    with pytest.raises(openai.BadRequestError, match=f"`{next(iter(fields))}`, and a deterministic"):
        rig.create(**fields)
    assert not any(worker.calls for worker in rig.workers)


def test_a_failed_hand_over_is_retried_and_never_runs_whole(rig):
    rig.prefill.script = [reply(500, "broken")]
    assert rig.text() == TEXT
    rig.prefill.habit = reply(500, "broken")
    with pytest.raises(openai.InternalServerError, match="only by hand-over"):
        rig.text()
    assert not rig.decodes[1].calls
    assert rig.counts("fallbacks") == {}


def test_the_router_is_not_ready_without_prefill(rig):
    rig.run(rig.prefill.kill())
    eventually(lambda: rig.http.get("/ready").status_code == 503)


def test_a_revision_on_trial_takes_no_fallback_from_the_one_that_serves(start):
    rig = start()
    rig.enrol(p=rig.prefill, d=rig.decode, new=(rig.add(strict("decode")), "unverified"))
    assert rig.text(n=2) == TEXT
