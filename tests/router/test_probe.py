import pytest
from msgspec.structs import replace

from kvbaton.protocol.transfer import Receipt
from kvbaton.router.answering.probe import logprob_gap
from tests.router import fake_worker as fake
from tests.router.fake_worker import COMPATIBILITY, FakeWorker


def probe(rig, prefill="prefill-0", decode="decode-0"):
    response = rig.http.post("/probe", json={"prefill": prefill, "decode": decode})
    assert response.status_code == 200
    return response.json()


def test_a_good_handover_passes_with_the_receipts_figures(start):
    rig = start(1, 2)
    rig.decodes[1].drift = 0.1
    assert probe(rig, decode="decode-1") == {
        "prefill": "prefill-0",
        "decode": "decode-1",
        "verdict": "pass",
        "reason": None,
        "transport": "tcp",
        "codec": "c8",
        "tokens": 330,
        "wire_bytes": 530,
        "raw_bytes": 1000,
        "bytes_per_second": 1060,
        "codec_error": pytest.approx(0.01),
        "logprob_gap": pytest.approx(0.1),
    }
    assert [len(worker.calls) for worker in rig.workers] == [1, 0, 1]
    assert rig.decodes[1].calls[0].params["measure"] is True
    assert rig.counts("requests") == {}


def test_the_prompt_fits_the_model_and_is_salted_afresh(start):
    rig = start([FakeWorker("prefill", max_model_len=64, vocab_size=9)], [FakeWorker("decode", vocab_size=9)])
    assert probe(rig)["verdict"] == probe(rig)["verdict"] == "pass"
    first, second = (call.body for call in rig.prefill.calls)
    assert first["prompt"] == second["prompt"]
    assert len(first["prompt"]) == 63
    assert max(first["prompt"]) < 9 == first["logprobs"]
    assert first["cache_salt"] != second["cache_salt"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"drift": 1.0}, "logprobs are 1.00 from prefill's"),
        ({"receipt": Receipt()}, "no bytes moved"),
        ({"receipt": None}, "has no receipt"),
        ({"script": [fake.fail_transfer("the link is down")]}, "the link is down"),
        ({"script": [fake.reply(400, "Unknown field")]}, "decode-0 answered 400: 'Unknown field'"),
        ({"script": [fake.hang_up]}, "decode-0 did not answer"),
    ],
)
def test_a_bad_handover_fails_with_its_cause_and_is_never_retried(rig, fault, reason):
    vars(rig.decode).update(fault)
    result = probe(rig)
    assert result["verdict"] == "fail"
    assert reason in result["reason"]
    assert [len(worker.calls) for worker in rig.workers] == [1, 1]


def test_a_pair_that_cannot_work_fails_before_any_prefill(start):
    other = FakeWorker("decode", compatibility=replace(COMPATIBILITY, geometry="other"))
    rig = start(1, [other, FakeWorker("decode", secret=b"another")], ready=False)
    assert "geometry differs" in probe(rig)["reason"]
    assert "decode-1 refused the router's secret" in probe(rig, decode="decode-1")["reason"]
    assert rig.prefill.calls == []


def test_ids_that_name_no_such_worker_are_the_callers_error(rig):
    def status(**body):
        return rig.http.post("/probe", json=body).json()["error"]["code"]

    assert status(prefill="prefill-1", decode="decode-0") == 404
    assert status(prefill="decode-0", decode="prefill-0") == 404
    assert status(prefill="prefill-0") == status(prefill=[], decode="decode-0") == 400


def test_the_gap_sees_other_tokens_with_the_same_values_but_not_a_changed_tail():
    flat = {f"token_id:{n}": -8 - n / 100 for n in range(20)}
    others = {f"token_id:{n + 20}": -8 - n / 100 for n in range(20)}
    assert logprob_gap(flat, others) == 1
    assert logprob_gap(flat, dict([*flat.items()][:15] + [*others.items()][15:])) == 0


def test_another_codec_can_be_tried_without_changing_the_routers_own(start):
    rig = start(1, 1)
    pair = {"prefill": "prefill-0", "decode": "decode-0"}
    assert rig.http.post("/probe", json=pair | {"codec": "none"}).json()["codec"] == "none"
    assert probe(rig)["codec"] == "c8"
    assert [call.params["codec"] for call in rig.decodes[0].calls] == ["none", "c8"]
    assert rig.http.post("/probe", json=pair | {"codec": ["zip"]}).status_code == 400
