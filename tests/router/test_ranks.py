"""Engines with several data-parallel ranks."""

from collections import Counter

from tests.router import fake_worker as fake
from tests.router.fake_worker import FakeWorker
from tests.router.rig import eventually


def endpoints(ranks):
    return tuple(f"tcp://127.0.0.1:{100 + rank}" for rank in range(ranks))


def engine(role, ranks):
    return FakeWorker(role, endpoints=endpoints(ranks))


def ranks(worker):
    return [call.rank for call in worker.calls]


def test_each_leg_names_its_rank_and_decode_is_sent_to_that_of_prefill(start):
    rig = start([engine("prefill", 2)], [engine("decode", 3)])
    for _ in range(4):
        assert rig.post(b'{"prompt": "Hello"}', **{"x-data-parallel-rank": "7"}).status_code == 200
    assert (ranks(rig.prefill), ranks(rig.decode)) == (list("0101"), list("0120"))
    assert [call.params["endpoint"] for call in rig.decode.calls] == [*endpoints(2)] * 2


def test_a_whole_request_names_its_rank_too_and_an_engine_of_one_is_told_none(start):
    rig = start(1, [engine("decode", 2)])
    rig.create()
    rig.create(n=2)
    assert (ranks(rig.prefill), ranks(rig.decode)) == ([None], ["0", "1"])


def test_engines_are_loaded_in_proportion_to_their_ranks(start):
    rig = start(1, [engine("decode", 1), engine("decode", 4)])
    small, large = rig.decodes
    small.habit = large.habit = fake.wait
    connections = [rig.begin() for _ in range(15)]
    eventually(lambda: len(small.calls + large.calls) == 15)
    assert rig.fleet("inflight") == [0, 3, 12]
    assert Counter(ranks(large)) == dict.fromkeys("0123", 3)
    for connection in connections:
        connection.close()


def test_an_engine_may_come_back_with_fewer_ranks_while_a_request_holds_its_last(start):
    rig = start(1, [engine("decode", 3)])
    rig.decode.script = [fake.answer, fake.answer, fake.wait]
    rig.create(), rig.create()
    waiting = rig.begin()
    eventually(lambda: len(rig.decode.calls) == 3)
    rig.decode.descriptor = fake.descriptor("decode", boot_id="new", endpoints=endpoints(2), node="b")
    assert waiting.getresponse().status == 200
    waiting.close()
    for _ in range(2):
        rig.create()
    assert ranks(rig.decode) == list("012010")


def test_the_probe_goes_through_the_last_rank_of_each_side(start):
    rig = start([engine("prefill", 2)], [engine("decode", 4)])
    assert rig.probe("prefill-0", "decode-0").json()["verdict"] == "pass"
    assert (ranks(rig.prefill), ranks(rig.decode)) == (["1"], ["3"])
    assert rig.decode.calls[0].params["endpoint"] == endpoints(2)[1]
