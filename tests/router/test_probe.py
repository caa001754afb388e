import asyncio

import pytest
from msgspec.structs import replace

from kvbaton.protocol.probe import ProbeResult
from kvbaton.protocol.transfer import Receipt
from kvbaton.router.answering import timing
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


async def _mend(call):
    response = await fake.answer(call)
    call.worker.drift = 0.0
    return response


@pytest.mark.parametrize(
    ("about", "script", "cause"),
    [
        ({}, [], "1.00 apart with no hand-over too, so the two hold different weights"),
        ({"dtype": "int8"}, [], "different weights, or decode's cache has wrong scales"),
        ({}, [_mend], ": the cache did not arrive as it was made"),
        ({}, [fake.answer, fake.hang_up], "as it was made, or the two hold different weights"),
        ({"runs_whole": False}, [], "as it was made, or the two hold different weights"),
    ],
)
def test_decode_by_itself_tells_other_weights_from_a_spoilt_cache(start, about, script, cause):
    rig = start(1, [FakeWorker("decode", **about)])
    rig.decode.drift, rig.decode.script = 1.0, list(script)
    result = probe(rig)
    assert result["verdict"] == "fail"
    assert result["reason"].startswith("decode's logprobs are 1.00 from prefill's")
    assert result["reason"].endswith(cause)
    # Under the first salt, it would answer from the very cache that is in doubt.
    assert len({call.body["cache_salt"] for call in rig.decode.calls}) == len(rig.decode.calls)


def test_a_failure_between_two_transports_names_them(start):
    rig = start([FakeWorker("prefill", transport="rdma")], 1)
    rig.decode.script = [fake.fail_transfer("Mooncake could not read")]
    assert probe(rig)["reason"].endswith("prefill's transport is rdma and decode's is tcp")


def test_a_timed_probe_has_decode_ask_for_long_prompts_that_are_all_there(start):
    rig, early = start(1, [FakeWorker("decode", cache_tokens=8000)]), []
    rig.decode.receipt = Receipt(None, 530, 1000, 1e-9)

    async def watched(call):
        await asyncio.sleep(0.02)
        early.append(len(rig.decode.calls) == len(rig.prefill.calls))
        return await fake.answer(call)

    rig.prefill.script, rig.prefill.habit = [fake.answer], watched
    pair = {"prefill": "prefill-0", "decode": "decode-0"}
    result = rig.http.post("/probe", json=pair | {"timed": True}).json()
    assert (result["verdict"], result["codec"], result["timing"]["auto_codec"]) == ("pass", "c8", "fast_link")
    assert set(early) == {False}
    assert {(call.params["codec"], call.params["measure"]) for call in rig.decode.calls[1:]} == {
        ("none", False)
    }
    assert max(len(call.body["prompt"]) for call in rig.decode.calls) <= 2000
    assert rig.http.post("/probe", json=pair | {"timed": "yes"}).status_code == 400


@pytest.mark.parametrize(
    ("link", "tokens", "why"),
    [
        (1e10, [330, 4096, 4096], "fast_link"),
        (1e9, [330, 4096, 4096], "fewer_bytes"),
        (1e6, [330], "fewer_bytes"),
    ],
)
def test_timing_sees_through_latency_and_spends_little_on_a_slow_link(link, tokens, why):
    async def take(count):
        size = count * 100_000
        return timing.Sample(count, 0.01 + size / 1e9, Receipt(None, size, size, 0.002 + size / link))

    samples = asyncio.run(timing.take_samples(take, 330, timing.MOST_TOKENS))
    checked = ProbeResult("p", "d", "pass", None, "tcp", "c8", 330, wire_bytes=1, raw_bytes=2)
    result = timing.with_timing(checked, samples, fake.descriptor("decode"))
    assert [sample.tokens for sample in samples] == tokens
    assert 0.95 * link < result.bytes_per_second < link
    assert 0.7 * 5e8 < result.timing.prefill_bytes_per_second < 5e8
    assert result.timing.auto_codec == why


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
