"""The engines' own connectors, where a real engine cannot show it: vllm-ascend's legs, and faults."""

import pytest
from aiohttp import web
from msgspec.structs import replace

from kvbaton.protocol.descriptor import ASCEND_PULL
from tests.router import fake_worker as fake
from tests.router.rig import eventually

# Some of what `request_finished` returns in vllm-ascend's mooncake_connector.py.
HELD = {"do_remote_prefill": True, "remote_block_ids": [[3, 4]], "remote_port": 61000, "remote_host": "a"}


def worker(role, protocol="MooncakeConnector"):
    made = fake.FakeWorker(role, compatibility=replace(fake.COMPATIBILITY, protocol=protocol))
    made.cached = 0 if role == "prefill" else 330
    return made


def answering(finish_reason="length", params=None):
    async def behaviour(call):
        document = fake.completion(call.chat, call.body, call.worker.cached) | {"kv_transfer_params": params}
        document["choices"][0]["finish_reason"] = finish_reason
        return web.json_response(document)

    return behaviour


def test_on_ascend_decode_gets_what_prefill_returned_and_the_client_does_not(start):
    rig = start([worker("prefill", ASCEND_PULL)], [worker("decode", ASCEND_PULL)])
    rig.prefill.habit, rig.decode.habit = answering(params=HELD), answering(params=HELD)
    answer = rig.post('{"prompt": "Hello", "stop": ["a"], "stop_token_ids": [1], "ignore_eos": false}').json()
    (cut,), (whole,) = rig.prefill.calls, rig.decode.calls
    assert (cut.params["do_remote_decode"], cut.body["ignore_eos"]) == (True, True)
    assert not {"stop", "stop_token_ids"} & cut.body.keys()
    assert (whole.params, whole.body["stop"], whole.body["ignore_eos"]) == (HELD, ["a"], False)
    assert answer["kv_transfer_params"] is None


@pytest.mark.parametrize(("protocol", "ending"), [(ASCEND_PULL, "length"), ("MooncakeConnector", "stop")])
def test_decode_is_never_sent_to_wait_for_blocks_that_prefill_did_not_keep(start, protocol, ending):
    rig = start([worker("prefill", protocol)], [worker("decode", protocol)])
    rig.prefill.habit = answering(ending)
    assert rig.text() == fake.TEXT
    assert [call.params for call in rig.decode.calls] == [None]
    assert rig.counts("failures") == {"prefill": 2}


def test_a_failed_pull_goes_back_through_another_prefill(start):
    rig = start([worker("prefill"), worker("prefill")], [worker("decode")])
    rig.decode.script = [fake.reply(500, "Internal server error")]
    assert rig.text() == fake.TEXT
    assert [(len(each.calls), each.released) for each in rig.prefills] == [(1, []), (1, [])]
    assert rig.counts("failures") == {"transfer": 1}


def test_a_draining_decode_still_collects_what_no_other_could_free(start):
    rig = start([worker("prefill")], [worker("decode")])
    ours = {role[0]: rig.add(fake.FakeWorker(role)) for role in ("prefill", "decode")}
    rig.prefill.script = [fake.wait]
    connection = rig.begin()
    eventually(lambda: rig.prefill.calls)
    rig.enrol(**{"prefill-0": (rig.prefill, "draining"), "decode-0": (rig.decode, "draining")}, **ours)
    rig.prefill.proceed.set()
    assert connection.getresponse().status == 200
    assert [len(each.calls) for each in rig.workers] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("cached", "drift", "reason"),
    [
        (330, 0, None),
        (128, 0, "reports 128 of the 330"),
        (None, 0, "reports 0 of"),
        (330, 1, "different weights"),
    ],
)
def test_the_probe_wants_both_received_tokens_and_the_right_logprobs(start, cached, drift, reason):
    rig = start([worker("prefill")], [worker("decode")])
    rig.decode.cached, rig.decode.drift = cached, drift
    result = rig.probe("prefill-0", "decode-0").json()
    assert (result["verdict"], result["codec"]) == ("fail" if reason else "pass", "none")
    assert not reason or reason in result["reason"]
