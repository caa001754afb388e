"""`kvbaton verify` against a real router over fake workers."""

import asyncio
import json
import signal

import pytest
import typer
from msgspec.structs import replace

from kvbaton.cli.client import Client
from kvbaton.cli.commands.verify import verify as command
from kvbaton.errors import KvbatonError
from kvbaton.protocol.transfer import Receipt
from tests.router import fake_worker as fake
from tests.router.fake_worker import COMPATIBILITY, FakeWorker
from tests.router.rig import eventually

RETRAINED = replace(COMPATIBILITY, weights="retrained")
# No fake prefill is quick enough for the first, or slow enough for the second.
FAST, SLOW = Receipt(None, 530, 1000, 1e-9), Receipt(None, 530_000, 1_000_000, 500.0)


@pytest.fixture
def run(capsys, monkeypatch):
    """Gives what the command printed, and its last line on standard error if it failed."""
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    for name in ("KVBATON_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    app = typer.Typer()
    app.command()(command)

    def run(*words):
        try:
            app(list(words), standalone_mode=False)
        except KvbatonError as error:
            return capsys.readouterr().out, str(error)
        return capsys.readouterr().out, None

    return run


@pytest.fixture
def verify(run):
    def verify(rig, *words):
        out, error = run(rig.url, "--json", *words)
        report = json.loads(out)
        assert (report["reason"], report["verdict"]) == (error, "fail" if error else "pass")
        report["verdicts"] = {(row["prefill"], row["decode"]): row["verdict"] for row in report["pairs"]}
        return report

    return verify


def test_a_healthy_fleet_passes_with_a_row_for_each_pair(start, run):
    rig = start(2, 2)
    for decode in rig.decodes:
        decode.receipt = replace(FAST, error_energy=1.0, signal_energy=10_000.0)
    out, error = run(f"127.0.0.1:{rig.port}/v1/")
    header, *rows, _, note, summary = out.splitlines()
    assert error is None
    assert " ".join(header.split()) == "PREFILL DECODE TRANSPORT BANDWIDTH NEEDED ERROR GAP VERDICT"
    assert [row.split()[:5] + row.split()[-3:] for row in rows] == [
        [f"prefill-{p}", f"decode-{d}", "tcp", ">530", "GB/s", "1.00%", "0.000", "pass"]
        for p in (0, 1)
        for d in (0, 1)
    ]
    assert "far outruns prefill, so `codec: none` would cost nothing" in note
    assert summary == "4 passed, 0 failed"


def test_a_failed_pair_is_named_and_its_text_stays_text(start, run):
    rig = start(1, 2)
    rig.decodes[1].habit = fake.fail_transfer("[red]no\x1b[2J answer")
    out, error = run(rig.url)
    assert error.startswith("prefill-0 -> decode-1 failed: ")
    assert "[red]no [2J answer\n" in out
    assert out.endswith("1 passed, 1 failed\n")
    assert len(rig.decodes[1].calls) == 1


def test_a_worker_with_other_weights_fails_with_the_field_that_differs(start, verify):
    stranger = FakeWorker("prefill", compatibility=replace(COMPATIBILITY, model="other"))
    rig = start(
        [stranger, FakeWorker("prefill")],
        [FakeWorker("decode"), FakeWorker("decode", compatibility=RETRAINED)],
    )
    reasons = {row["prefill"] or row["decode"]: row["reason"] for row in verify(rig)["pairs"]}
    assert reasons["prefill-1"] is None
    assert "against decode-0, model differs: prefill has 'other'" in reasons["prefill-0"]
    assert (
        "against prefill-1, weights differs: prefill has 'weights' and decode has 'retr"
        in reasons["decode-1"]
    )


def test_two_revisions_pass_and_the_old_one_may_drain(start, verify):
    rig = start(
        *([FakeWorker(role), FakeWorker(role, compatibility=RETRAINED)] for role in ("prefill", "decode"))
    )
    report = verify(rig, "--quick")
    assert report["verdicts"] == {("prefill-0", "decode-0"): "pass", ("prefill-1", "decode-1"): "pass"}
    assert "one on prefill-0, decode-0 and one on prefill-1, decode-1" in report["warnings"][0]
    assert report["notes"][0].startswith("no link was timed")
    (p0, p1), (d0, d1) = rig.prefills, rig.decodes
    rig.enrol(p0=p0, d0=(d0, "draining"), p1=p1, d1=(d1, "unverified"))
    report = verify(rig)
    assert report["verdicts"] == {("p0", None): "skip", (None, "d0"): "skip", ("p1", "d1"): "pass"}
    assert report["verdict"] == "pass"
    assert "passed, but out of rotation: d1 (unverified)" in report["warnings"]


def test_other_weights_are_noticed_where_nothing_is_split(start, verify):
    rig = start(0, [FakeWorker("decode"), FakeWorker("decode", compatibility=RETRAINED)], split="never")
    (warning,) = verify(rig)["warnings"]
    assert "one on decode-0 and one on decode-1" in warning


@pytest.fixture
def in_the_foreground():
    """A shell's background job ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("in_the_foreground")
@pytest.mark.parametrize(
    ("fault", "cause"), [(KvbatonError("cannot reach it"), "cannot reach it"), (None, "it was interrupted")]
)
def test_a_run_that_is_cut_short_reports_what_it_found(start, verify, monkeypatch, fault, cause):
    rig, post = start(1, 3), Client.post
    rig.decodes[0].habit = fake.fail_transfer("cut link")

    async def until_the_third(client, path, body, *rest):
        if body["decode"] == "decode-2":
            if fault:
                raise fault
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(30)
        return await post(client, path, body, *rest)

    monkeypatch.setattr(Client, "post", until_the_third)
    report = verify(rig)
    assert list(report["verdicts"].values()) == ["fail", "pass", "skip"]
    assert report["reason"].startswith("prefill-0 -> decode-0 failed: ")
    assert report["reason"].endswith(f"; then {cause}")


@pytest.mark.parametrize(("split", "cure"), [("always", "try router.split auto"), ("auto", "a faster link")])
def test_auto_is_advised_only_where_it_is_not_set(start, verify, split, cure):
    rig = start(split=split)
    rig.decode.receipt = SLOW
    assert verify(rig)["warnings"][0].endswith(cure)


def test_a_worker_that_leaves_during_its_probe_is_no_failure(start, verify):
    rig = start(1, 2)

    async def leave(call):
        call.worker.descriptor = replace(call.worker.descriptor, draining=True)
        await rig.router.fleet.refresh(rig.router.fleet.members["decode-1"])
        return await fake.hang_up(call)

    rig.decodes[1].habit = leave
    assert verify(rig)["verdicts"] == {("prefill-0", "decode-0"): "pass", ("prefill-0", "decode-1"): "skip"}


def test_workers_that_are_down_or_misconfigured_fail_with_the_cause(start, verify):
    rig = start(1, [FakeWorker("decode"), FakeWorker("decode", secret=b"another")], ready=False)
    eventually(lambda: rig.fleet("state") == ["ready", "ready", "misconfigured"])
    rig.run(rig.decode.kill())
    rig.beat(1)
    alone, down, misconfigured = (row["reason"] for row in verify(rig)["pairs"])
    assert alone == "no decode worker that it pairs with is up"
    assert down.startswith("it is down: ")
    assert "refused the router's secret" in misconfigured


def test_a_fleet_with_nothing_to_probe_fails(rig, verify):
    rig.enrol(p=(rig.prefill, "draining"), d=(rig.decode, "draining"))
    assert verify(rig)["reason"] == "there is nothing to probe: p: it is draining"
    rig.enrol()
    assert verify(rig)["reason"] == "there is nothing to probe: no workers"


def test_a_router_that_never_splits_has_each_decode_worker_make_a_token(start, verify):
    rig = start(1, 2, split="never")
    rig.decodes[1].habit = fake.reply(500, "Out of memory")
    report = verify(rig)
    assert report["verdicts"] == {(None, "decode-0"): "pass", (None, "decode-1"): "fail"}
    assert "Out of memory" in report["reason"]
    assert "never splits" in report["notes"][0]
    assert [[call.params for call in worker.calls] for worker in rig.workers] == [[], [None], [None]]


def test_under_the_upstream_connector_pairs_are_checked_but_not_timed(start, verify):
    theirs = replace(COMPATIBILITY, protocol="MooncakeConnector")
    rig = start(
        *([FakeWorker(role, compatibility=theirs, transport="auto")] for role in ("prefill", "decode"))
    )
    rig.decode.cached = 330
    report = verify(rig)
    (row,) = report["pairs"]
    assert (row["verdict"], row["transport"], row["bytes_per_second"]) == ("pass", "unknown", None)
    assert "no figures for bandwidth" in report["notes"][0]
    assert len(rig.decode.calls) == 1


def test_a_slow_link_and_a_fall_back_to_tcp_are_warnings(start, verify):
    rig = start(1, [FakeWorker("decode"), FakeWorker("decode", fell_back=True)])
    rig.decodes[0].receipt, rig.decodes[1].receipt = SLOW, FAST
    report = verify(rig)
    fall_back, slow = report["warnings"]
    assert report["verdict"] == "pass"
    assert "fell back to TCP on decode-1:" in fall_back
    assert slow.startswith("the link prefill-0 -> decode-0 is too slow for the model: it carries 1.06 kB/s")
    assert "on 1 of 2 pairs" in report["notes"][0]


@pytest.mark.parametrize(("codec", "about"), [("none", {}), ("c8", {"dtype": "int8"})])
def test_no_codec_is_advised_where_it_is_in_use_or_cannot_be(start, verify, codec, about):
    rig = start(1, [FakeWorker("decode", **about)], codec=codec)
    rig.decode.receipt = FAST
    report = verify(rig)
    assert (report["verdict"], report["warnings"], report["notes"]) == ("pass", [], [])
    assert {call.params["codec"] for call in rig.decode.calls} == {codec}


def test_a_raw_hand_over_does_not_show_that_c8_would_save_nothing(start, verify):
    rig = start(codec="none")
    rig.decode.receipt = replace(SLOW, wire_bytes=SLOW.raw_bytes)
    report = verify(rig)
    assert report["pairs"][0]["auto_codec"] == "fewer_bytes"
    assert report["warnings"][0].endswith("try kvTransfer.codec c8")


def test_under_auto_both_codecs_must_pass(start, verify):
    rig = start(codec="auto")
    assert verify(rig, "--quick")["verdict"] == "pass"
    assert [call.params["codec"] for call in rig.decode.calls] == ["none", "c8"]
    rig.decode.script = [fake.fail_transfer("no")]
    assert [(row["codec"], row["verdict"]) for row in verify(rig)["pairs"]] == [("none", "fail")]
    rig.decode.script = [fake.answer, fake.fail_transfer("no")]
    assert "failed: only with codec c8, " in verify(rig)["reason"]


def test_workers_can_be_picked(start, verify, run):
    rig = start(2, 2)
    assert [*verify(rig, "--worker", "decode-1", "--quick")["verdicts"]] == [
        ("prefill-0", "decode-1"),
        ("prefill-1", "decode-1"),
    ]
    assert [len(worker.calls) for worker in rig.workers] == [1, 1, 0, 2]
    assert "no worker 'decode-2': it has prefill-0, " in run(rig.url, "--worker", "decode-2")[1]


@pytest.mark.parametrize(("words", "nodes"), [((), "abcd"), (("--parallel", "9"), "abad")])
def test_checks_run_together_but_links_that_may_share_a_wire_are_timed_in_turn(start, verify, words, nodes):
    workers = [
        FakeWorker(role, node=node) for role, node in zip(["prefill", "decode"] * 2, nodes, strict=True)
    ]
    rig, timing, seen = start(workers[::2], workers[1::2]), [], []

    async def watched(call):
        if call.params["measure"]:  # a check, which never ends unless another is under way
            return await fake.after(lambda: all(each.calls for each in rig.decodes), fake.answer)(call)
        seen.append(len(timing) + 1)
        timing.append(call)
        await asyncio.sleep(0.01)
        timing.remove(call)
        return await fake.answer(call)

    for decode in rig.decodes:
        decode.habit = watched
    assert verify(rig, *words)["verdict"] == "pass"
    assert set(seen) == {1}


def test_a_wrong_key_or_an_engines_url_is_one_line(start, run):
    rig = start(api_key="sesame")
    assert "needs an API key" in run(rig.url)[1]
    assert "refuses the API key" in run(rig.url, "--api-key", "barley")[1]
    assert run(rig.url, "--api-key", "sesame", "--quick")[1] is None
    assert run(rig.control_url, "--quick")[1] is None
    assert run(rig.decode.url) == (
        "",
        f"{rig.decode.url} has no /probe/workers: give the URL of a kvbaton router, not of an engine",
    )
