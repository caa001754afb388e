"""Tokenizing, and adapters that only some workers have. `test_api_fleets.py` has real engines."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbaton.router.workers import directory
from tests.router import fake_worker as fake
from tests.router.fake_worker import MODEL
from tests.router.rig import eventually


@pytest.fixture
def rig(start, monkeypatch):
    monkeypatch.setattr(directory, "_PAUSE_SECONDS", 0.01)
    rig = start(2, 3)
    for worker in rig.workers:
        worker.habit = fake.check_model
    return rig


def ask(rig, model, path="/v1/completions"):
    return rig.post(json.dumps({"prompt": "Hello", "model": model}), path)


def served_by(response):
    return [response.headers.get(f"x-kvbaton-{role}") for role in ("prefill", "worker")]


def test_an_adapter_that_one_pair_has_is_listed_found_and_remembered(rig):
    for worker in (rig.prefills[1], rig.decodes[2]):
        worker.names.append("tuned")
    assert [model.id for model in rig.client.models.list()] == [MODEL, "tuned"]
    assert [served_by(ask(rig, "tuned")) for _ in range(5)] == [["prefill-1", "decode-2"]] * 5
    assert sum(len(worker.calls) for worker in rig.decodes[:2]) <= 1
    assert len({served_by(ask(rig, MODEL))[1] for _ in range(6)}) == 3


def test_an_adapter_is_followed_when_it_moves_and_spreads(rig, monkeypatch):
    rig.decodes[2].names.append("tuned")
    assert served_by(ask(rig, "tuned")) == [None, "decode-2"]
    monkeypatch.setattr(directory, "KEPT_SECONDS", 0.5)
    rig.decodes[1].names.append(rig.decodes[2].names.pop())
    assert served_by(ask(rig, "tuned")) == [None, "decode-1"]
    for worker in rig.workers:
        worker.names.append("tuned")
    eventually(lambda: served_by(ask(rig, "tuned"))[0])


def test_requests_for_an_unknown_model_share_their_search(rig, monkeypatch):
    rounds, ask_all = [], directory.Directory._ask_all

    async def counted(self):
        rounds.append(self)
        await rig.decode.held()
        return await ask_all(self)

    monkeypatch.setattr(directory.Directory, "_ask_all", counted)
    with ThreadPoolExecutor(10) as threads:
        answers = threads.map(lambda index: ask(rig, f"unknown-{index}").status_code, range(10))
        eventually(lambda: sum(len(worker.calls) for worker in rig.decodes) == 10 and rig.idle())
        rig.decode.proceed.set()
        assert list(answers) == [404] * 10
    assert len(rounds) <= 2


def test_tokenizing_steps_around_workers_that_fail_or_lack_the_model(rig):
    async def by_order(call):
        return await failures.pop()(call) if failures else await fake.check_model(call)

    failures = [fake.hang_up, fake.reply(500, "broken")]
    rig.decodes[2].names.append("tuned")
    for worker in rig.workers:
        worker.habit = by_order
    assert ask(rig, MODEL, "/tokenize").status_code == 200
    assert sorted(len(worker.calls) for worker in rig.workers) == [0, 0, 1, 1, 1]
    assert ask(rig, "tuned", "/detokenize").status_code == 200
    assert ask(rig, "unknown", "/v1/messages/count_tokens").json()["error"]["type"] == "not_found_error"

    failures += [fake.hang_up] * 5
    assert (ask(rig, MODEL, "/tokenize").status_code, len(failures)) == (502, 1)
