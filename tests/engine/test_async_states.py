"""Hidden states under vLLM's asynchronous scheduler and its second runner's hooks, on each tested release."""

import threading
import time
import uuid

import msgspec
import pytest
from safetensors.torch import load_file

from kvbaton.prefill_worker.hidden_states import cache
from kvbaton.protocol.transfer import PrefillParams
from tests.engine.handover import tokens

BLOCKS = 34  # 352 tokens, in both groups


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("states")


@pytest.fixture(scope="module")
def prefill(folder, tmp_path_factory):
    from tests.engine.scripted import Engine

    engine = Engine(tmp_path_factory.mktemp("model"), "prefill", BLOCKS, folder)
    yield engine
    engine.close()


def add(prefill, length, offered=False):
    """(the request, its export id). An offer has that for its transfer id too."""
    name = uuid.uuid4().hex
    params = msgspec.to_builtins(PrefillParams(name, export_id=name)) if offered else {"export_id": name}
    return prefill.add([token % 1000 for token in tokens(length, name)], 1, params), name


def run(prefill, condition):
    deadline = time.monotonic() + 15  # within the lease, so nothing may be freed by expiring
    while not condition():
        assert time.monotonic() < deadline
        prefill.step()
        time.sleep(0.001)  # for the connector's threads


def stays_held(prefill, request):
    for _ in range(20):
        prefill.step()
    return request.request_id in prefill.scheduler.requests


def check(folder, request, name):
    from tests.engine.scripted import rows_of

    prompt, tensors = list(request.prompt_token_ids), load_file(folder / f"{name}.safetensors")
    assert tensors["token_ids"].tolist() == prompt
    assert tensors["hidden_states"].equal(rows_of(prompt, 0).flatten(2))


@pytest.mark.parametrize("first", ["export", "hand-over"])
def test_blocks_outlive_both_the_export_and_the_hand_over(prefill, folder, first, monkeypatch):
    """vLLM's scheduler asserts that it hears of the completion once."""
    copy, read = threading.Event(), cache.States.read
    monkeypatch.setattr(cache.States, "read", lambda *args: copy.wait(30) and read(*args))
    request, name = add(prefill, 150, offered=True)
    run(prefill, request.is_finished)

    def export():
        copy.set()
        run(prefill, (folder / f"{name}.safetensors").exists)

    def hand_over():
        with prefill.connector._leases.locked() as leases:
            leases.revoke(name, "decode has all of it already")

    for end in (export, hand_over) if first == "export" else (hand_over, export):
        assert stays_held(prefill, request)
        end()
    run(prefill, lambda: prefill.is_idle)
    check(folder, request, name)


def test_prompts_that_are_chunked_and_preempted_each_get_their_own_states(prefill, folder):
    prefill.scheduler.scheduler_config.long_prefill_token_threshold = 24  # so that they grow side by side
    added = [add(prefill, length) for length in (200, 201, 1, 16, 33)]
    run(prefill, lambda: prefill.is_idle)
    prefill.scheduler.scheduler_config.long_prefill_token_threshold = 0
    assert any(request.num_preemptions for request, _ in added)
    for request, name in added:
        check(folder, request, name)


@pytest.mark.parametrize("steps", range(4))
def test_a_prompt_that_is_aborted_at_any_step_writes_nothing(prefill, folder, steps):
    request, name = add(prefill, 150, offered=True)
    for _ in range(steps):
        prefill.step()
    assert not request.is_finished()
    prefill.abort(request)
    run(prefill, lambda: prefill.is_idle)
    assert not list(folder.rglob(f"{name}*"))


def test_an_id_that_is_a_path_is_not_followed(prefill, folder):
    request = prefill.add([1, 2, 3], 1, {"export_id": "../outside"})
    run(prefill, lambda: prefill.is_idle)
    assert request.num_output_tokens
    assert not list(folder.parent.glob("outside*"))
