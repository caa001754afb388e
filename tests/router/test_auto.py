"""`auto` through a real router. Receipts give speeds so extreme that no machine's own can change a choice."""

import json

import pytest
from msgspec.structs import replace

from kvbaton.protocol.prefixes import Prompt
from kvbaton.protocol.transfer import Receipt
from kvbaton.router.answering import meter
from kvbaton.router.policy.placement import Worker
from kvbaton.router.policy.speeds import TINY_TOKENS, Speeds
from tests.router.fake_worker import (
    COMPATIBILITY,
    PROMPT_TOKENS,
    FakeWorker,
    descriptor,
    fail_transfer,
    reply,
)
from tests.router.rig import eventually

SLOW, FAST = Receipt(None, 530, 1000, 1e6), Receipt(None, 530, 1000, 1e-9)


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(meter, "ROUND_SECONDS", 0)


def decode(receipt, **changes):
    worker = FakeWorker("decode", **changes)
    worker.receipt = receipt
    return worker


def ask(rig, **fields):
    """How it went, in the headers' words."""
    body = {"prompt": [7] * PROMPT_TOKENS, "stream": True} | fields
    response = rig.http.post("/v1/completions", json=body)
    assert response.status_code == 200
    return tuple(response.headers.get(f"x-kvbaton-{name}") for name in ("route", "codec", "reason"))


def tinies(worker):
    return [call for call in worker.calls if len(call.body["prompt"]) == TINY_TOKENS]


@pytest.mark.parametrize("stream", [True, False])
def test_requests_run_whole_once_the_link_is_seen_to_be_slow(start, eager, stream):
    rig = start(decode=[decode(SLOW)], split="auto")
    assert ask(rig, stream=stream) == ("split", "c8", "unmeasured")
    eventually(lambda: ask(rig, stream=stream) == ("whole", None, "slow_link"))
    assert not rig.counts("fallbacks")


def test_the_codec_that_is_chosen_is_the_one_that_decode_asks_for(start, eager):
    rig = start(decode=[decode(FAST)], codec="auto")
    assert ask(rig) == ("split", "c8", "always, new_link")
    eventually(lambda: ask(rig) == ("split", "none", "always, fast_link"))
    assert [call.params["codec"] for call in (rig.decode.calls[0], rig.decode.calls[-1])] == ["c8", "none"]
    assert not tinies(rig.decode)


@pytest.mark.parametrize(
    ("receipt", "prefill", "about", "reason"),
    [
        (SLOW, {}, {"runs_whole": False}, "cannot_prefill, fewer_bytes"),
        (FAST, {}, {"runs_whole": False, "dtype": "int8"}, "cannot_prefill, int8_cache"),
        (
            FAST,
            *2 * [{"compatibility": replace(COMPATIBILITY, deterministic=True)}],
            "cannot_prefill, deterministic",
        ),
    ],
)
def test_what_a_worker_cannot_do_is_never_chosen(start, eager, receipt, prefill, about, reason):
    rig = start([FakeWorker("prefill", **prefill)], [decode(receipt, **about)], split="auto", codec="auto")
    eventually(lambda: ask(rig)[2] == reason and rig.decode.receipts_asked > 5)
    assert {(call.params or {}).get("codec") for call in rig.decode.calls} == {"c8"}
    assert not tinies(rig.decode)


def test_a_failed_hand_over_is_retried_as_ever(start):
    rig = start(split="auto")
    rig.decode.script = [fail_transfer("a frame was lost")]
    assert ask(rig) == ("split", "c8", "retry")


def test_the_routers_own_requests_are_few_and_their_failure_harms_nobody(start, eager, monkeypatch):
    monkeypatch.setattr(meter, "TINY_SECONDS", 1e6)
    rig = start(split="auto")
    eventually(lambda: ask(rig) and sum(call.collects for call in tinies(rig.decode)) == meter.EAGER_TINIES)
    for _ in range(10):
        ask(rig)
    assert sum(call.collects for call in tinies(rig.decode)) == meter.EAGER_TINIES

    rig = start(split="auto")
    rig.prefill.script = [rig.prefill.habit, reply(500, "not this one")]
    ask(rig)
    eventually(lambda: rig.prefill.released)
    ask(rig)
    assert (rig.counts("requests"), rig.counts("failures")) == ({"served": 2}, {})


def test_prefills_hits_do_not_pass_for_speed(start, eager, monkeypatch):
    timed = []
    monkeypatch.setattr(Speeds, "computed", lambda _, worker, tokens, *rest, **more: timed.append(tokens))
    rig = start(codec="auto")
    ask(rig)
    eventually(lambda: timed)
    assert timed == [PROMPT_TOKENS - rig.prefill.cached]


def test_receipts_are_sampled_and_only_where_there_is_a_choice(start, monkeypatch):
    monkeypatch.setattr(meter, "ROUND_SECONDS", 1e6)
    fixed, choosing = start(), start(codec="auto")
    for _ in range(10):
        ask(fixed)
        ask(choosing)
    eventually(lambda: choosing.decode.receipts_asked)
    assert choosing.decode.receipts_asked <= 4  # with and without a queue, at prefill and on the link
    assert not fixed.decode.receipts_asked


def test_a_slow_link_is_shunned_without_auto(start, eager):
    slow, fast = decode(SLOW), decode(FAST)
    rig = start(decode=[slow, fast])
    salts = iter(range(10**6))

    def shunned():
        before = len(slow.calls)
        for _ in range(6):
            ask(rig, prompt=[next(salts)] * PROMPT_TOKENS)
        return len(slow.calls) == before > 0

    eventually(shunned)


@pytest.mark.parametrize(
    ("usage", "computed"),
    [
        ({"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 900}}, 200),
        ({"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 900}}, 200),
        ({"input_tokens": 40, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 60}, 200),
        ({"prompt_tokens": 1000, "prompt_tokens_details": None}, 2000),
    ],
    ids=["completion", "response", "message", "no details"],
)
def test_prefills_pace_leaves_out_its_hits_in_every_api(usage, computed):
    prefill = Worker("p", "", descriptor("prefill"), prompt=Prompt(2000))
    assert meter._computed(prefill, json.dumps({"usage": usage}).encode()) == computed
