"""What the router does for hidden states when attempts fail, with workers that fail on demand."""

import asyncio
import json

import pytest
from aiohttp import web

from kvbaton.router.formats import body, legs
from tests.router import fake_worker
from tests.router.fake_worker import TEXT, FakeWorker, completion, fail_transfer, hang_up
from tests.router.rig import eventually


def saying(params):
    async def behaviour(call):
        return web.json_response(completion(call.chat, call.body, 0) | {"kv_transfer_params": params(call)})

    return behaviour


export = saying(lambda call: {"hidden_states_path": path(call)} if "export_id" in call.params else None)
cut = saying(lambda call: None)
full = saying(lambda call: {"hidden_states_error": "could not write to /states: No space left on device"})


def path(call):
    return f"/states/{call.params['export_id']}.safetensors"


def exporter(*script):
    worker = FakeWorker("prefill", exporter="tcp://127.0.0.1:2")
    worker.habit, worker.script = export, list(script)
    return worker


def ask(rig, **fields):
    return rig.post(json.dumps({"prompt": "Hello"} | fields))


def assert_keeps_only(rig, answer, kept):
    """The client is told of the file of the call `kept`, and every other is discarded."""
    if kept:
        assert answer.json()["kv_transfer_params"] == {"hidden_states_path": path(kept)}
    for worker in rig.prefills:
        others = sorted(call.params["export_id"] for call in worker.calls if call is not kept)
        eventually(lambda worker=worker, others=others: sorted(worker.discarded) == others)


def test_the_prefill_leg_exports_and_the_client_learns_nothing_of_the_transfer(start):
    rig = start([exporter()])
    answer = ask(rig)
    (leg,) = rig.prefill.calls
    assert_keeps_only(rig, answer, leg)
    assert leg.params["transfer_id"] not in answer.text


@pytest.mark.parametrize("chat", [False, True])
def test_a_stream_waits_for_the_file_and_names_it_in_its_first_event(start, chat, monkeypatch):
    async def slow_disk(call):
        call.computed()
        await asyncio.sleep(0.2)
        return await export(call)

    monkeypatch.setattr("kvbaton.router.answering.prefill_leg.GRACE_SECONDS", 0.01)
    rig = start([exporter(slow_disk)])
    first, *rest = (event.model_extra for event in rig.create(chat, stream=True))
    (leg,) = rig.prefill.calls
    assert first["kv_transfer_params"] == {"hidden_states_path": path(leg)}
    assert not any("kv_transfer_params" in event for event in rest)


def test_a_prompt_that_was_cut_for_its_hand_over_goes_to_the_same_worker_again(start):
    rig = start([exporter(cut), exporter(cut)])
    answer = ask(rig, max_tokens=3)
    leg, again = rig.prefill.calls
    assert_keeps_only(rig, answer, again)
    assert again.body == {"prompt": "Hello", "max_tokens": 1, "kv_transfer_params": again.params}
    assert again.params == {"export_id": again.params["export_id"]} != {"export_id": leg.params["export_id"]}
    assert not rig.counts("failures")


def test_a_failed_hand_overs_file_is_discarded(start):
    rig = start([exporter()])
    rig.decode.script = [fail_transfer("a read failed")]
    answer = ask(rig)
    assert len(rig.prefill.calls) == 2
    assert_keeps_only(rig, answer, rig.prefill.calls[-1])


def test_a_refused_request_keeps_no_file(start):
    rig = start([exporter()])
    rig.decode.script = [fake_worker.after(lambda: rig.prefill.calls, fake_worker.reply(422, "No."))]
    assert ask(rig).status_code == 422
    assert_keeps_only(rig, None, None)


async def lost_after_its_kv(call):
    call.computed()
    while call.params["transfer_id"] not in call.worker.peer.receipts:
        await asyncio.sleep(0.005)
    return await hang_up(call)


@pytest.mark.parametrize("fault", [full, lost_after_its_kv])
def test_another_worker_exports_what_one_could_not_and_decode_is_not_asked_again(start, fault):
    rig = start([exporter(fault), exporter()])
    rig.prefill.peer = rig.decode
    answer = ask(rig)
    assert answer.json()["choices"][0]["text"] == TEXT
    assert_keeps_only(rig, answer, *rig.prefills[1].calls)
    assert len(rig.decode.calls) == 1
    assert rig.counts("failures") == {"export": 1}


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_folder_ends_the_request_with_the_cause(start, stream):
    rig = start([exporter(full, full, full)])
    answer = ask(rig, stream=stream)
    assert answer.status_code == 502
    assert "prefill-0 could not write to /states: No space left" in answer.json()["error"]["message"]


def test_files_of_earlier_prompts_go_when_a_later_one_fails(start):
    rig = start([exporter(export, full, full)])
    assert ask(rig, prompt=["one", "two"]).status_code == 502
    assert [call.body["prompt"] for call in rig.prefill.calls] == ["one", "two", "two"]
    assert_keeps_only(rig, None, None)


def test_with_prefill_down_an_answer_is_not_given_without_its_states(start):
    rig = start([exporter()])
    rig.run(rig.prefill.kill())
    answer = ask(rig)
    assert answer.status_code == 503
    assert "hidden states" in answer.json()["error"]["message"]


def test_a_rollout_that_turns_them_off_fails_no_request(start):
    rig = start([exporter()])
    rig.enrol(old=(rig.prefill, "draining"), decode=rig.decode)
    assert ask(rig).json()["kv_transfer_params"] is None
    new = rig.add(FakeWorker("prefill"))
    rig.enrol(old=(rig.prefill, "unready"), new=new, decode=rig.decode)
    assert [ask(rig, n=n).json()["kv_transfer_params"] for n in (1, 2)] == [None, None]
    assert "export_id" not in new.calls[0].params


def test_a_probe_asks_for_none(start):
    rig = start([exporter()])
    assert rig.probe("prefill-0", "decode-0").json()["verdict"] == "pass"
    assert "export_id" not in rig.prefill.calls[0].params


@pytest.mark.parametrize(
    ("fields", "each"),
    [
        ({"prompt": [1, 2]}, [{"prompt": [1, 2]}]),
        ({"prompt": [[1], [2]]}, [{"prompt": [1]}, {"prompt": [2]}]),
        (
            {"prompt": "a", "prompt_embeds": ["b", "c"]},
            [{"prompt_embeds": "b"}, {"prompt_embeds": "c"}, {"prompt": "a"}],
        ),
        ({"prompt": None, "prompt_embeds": "b"}, [{"prompt_embeds": "b"}]),
    ],
)
def test_prompts_are_exported_one_by_one_in_vllms_order(fields, each):
    request = legs.Request(legs.COMPLETIONS_PATH, body.parse(json.dumps(fields).encode()), {})
    assert [json.loads(legs.whole(one)) for one in legs.each_prompt(request)] == each
