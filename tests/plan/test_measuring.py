"""No test here holds a figure to the clock. That the fit finds known costs is shown on simulated time."""

import asyncio
import json

import pytest

from kvbaton.capacity import speeds as stored
from kvbaton.capacity import timings
from kvbaton.capacity.costs import Costs, first_token, seconds, token_gap
from kvbaton.capacity.engine import Profile
from kvbaton.capacity.simulator import simulate
from kvbaton.capacity.timings import Batch, Lone
from kvbaton.capacity.trace import Arrival, Trace
from kvbaton.cli import measuring
from kvbaton.errors import KvbatonError
from tests import engines
from tests.router.fake_worker import DONE, FakeWorker, answer, event

PREFILL = Costs(request=0.004, step=0.03, token=1e-4, pair=3e-9, handover=0.012)
DECODE = Costs(request=0.004, step=0.02, token=3e-4, pair=9e-9, sequence=5e-4, context=2e-7)
SMALL = {"cache_tokens": 4096, "seats": 4}


@pytest.mark.parametrize(
    ("travel", "probed"),
    [(2e-5, 2e-5), (4e-4, 1e-5)],
    ids=["a fast link", "a slow one that flatters the probe"],
)
def test_each_roles_costs_are_found_from_what_a_client_and_the_figures_show(travel, probed):
    prefill, decode = Profile(PREFILL._replace(travel=travel), 10**6, 2048), Profile(DECODE, 10**6, 1024)

    def lone(tokens, prefills):
        outcome = simulate(Trace([Arrival(0, tokens, 1)]), prefills, [decode])
        return Lone(tokens, outcome.served[0].first_token, outcome.busy.get("prefill-0", 0))

    split, whole = ([lone(n, prefills) for n in (32, 512, 2048, 8192)] for prefills in ([prefill], []))
    batches = [Batch(n, c, seconds(DECODE, token_gap(n, c))) for n, c in ((1, 50), (27, 50), (8, 8000))]
    decodes = timings.decode(whole, batches, 1024)
    assert decodes.costs._asdict() == pytest.approx(DECODE._asdict(), rel=0.02)
    assert timings.prefill(split, 2048, decodes.costs, probed).costs._asdict() == pytest.approx(
        prefill.costs._asdict(), rel=0.04
    )
    assert decodes.error < 0.01
    assert timings.decode(whole, [*batches, batches[0]._replace(gap=0.06)], 1024).error > 0.5


def test_short_prompts_that_all_take_one_step_do_not_make_long_ones_look_cheap():
    def roofline(tokens):
        return max(0.04, tokens * 2e-4 + tokens**2 * 1e-8)

    whole = [Lone(tokens, roofline(tokens)) for tokens in (32, 128, 512, 2048, 8192)]
    costs = timings.decode(whole, [Batch(answers, 50, 0.04) for answers in (1, 9, 27)], 8192).costs
    for tokens in (1000, 2000, 4000, 8000):
        assert seconds(costs, first_token(tokens, 8192)) == pytest.approx(roofline(tokens), rel=0.06)


class Counting(FakeWorker):
    """It counts each prompt's real length, and streams for as long as it is asked to."""

    def __init__(self, role, **changes):
        super().__init__(role, **SMALL | changes)
        self.habit, self.figures = self._answer, {"computed_tokens": 0}

    async def _answer(self, call):
        body = call.body
        if not call.collects:
            self.figures["computed_tokens"] += len(body["prompt"])
        if body["max_tokens"] < 10:
            return await answer(call)
        response = await call.open_stream()
        for _ in range(body["max_tokens"]):
            await response.write(event({"choices": [{"index": 0, "text": "a", "finish_reason": None}]}))
            await asyncio.sleep(0.002)
        await response.write(DONE)
        return response

    async def _models(self, request):
        response = await super()._models(request)
        response.text = json.dumps({"data": [{"id": self.names[0], "max_model_len": 4096}]})
        return response


@pytest.fixture
def fresh_figures(monkeypatch):
    monkeypatch.setattr("kvbaton.router.workers.census.SHARED_SECONDS", 0)
    monkeypatch.setattr(measuring, "SHARED_SECONDS", 0)


@pytest.fixture
def steady_times(monkeypatch):
    """A fake's own times are noise, to which any prices may fit."""

    def lone(tokens, _, computing=0):
        took = seconds(DECODE, first_token(tokens, 1024))
        return Lone(tokens, took, took * bool(computing))

    monkeypatch.setattr(measuring, "Lone", lone)
    monkeypatch.setattr(measuring, "Batch", lambda n, c, _: Batch(n, c, seconds(DECODE, token_gap(n, c))))


@pytest.mark.usefixtures("fresh_figures", "steady_times")
@pytest.mark.parametrize(("prefills", "runs_whole"), [(1, True), (1, False), (0, True)])
def test_what_each_role_can_do_is_timed_and_saved(start, plan, tmp_path, prefills, runs_whole):
    decode = Counting("decode", runs_whole=runs_whole, endpoints=("tcp://127.0.0.1:1",) * 2)
    settings = {} if prefills else {"split": "never"}
    rig = start([Counting("prefill", tensor_parallel=3)] * prefills, [decode], **settings)
    shown = plan("--measure", rig.url, "--save", tmp_path / "saved").out
    found = stored.read(tmp_path / "saved")
    assert (found.prefill and found.prefill.sizes) == ((3, 1, 1) if prefills else None)
    assert (found.decode.sizes, found.decode.seats, found.decode.cache_tokens) == ((1, 1, 2), 4, 4096)
    assert (bool(found.decode.longest_prompt), bool(found.whole)) == (runs_whole, runs_whole)
    assert f"in a batch of {found.decode.largest_batch}" in shown
    assert plan("--speeds", tmp_path / "saved").out == shown


@pytest.mark.parametrize(
    ("figures", "said"),
    [({"running": 1}, "decode-0 is serving requests"), ({"step_tokens": 0}, "decode-0 reports no figures")],
)
def test_a_fleet_that_cannot_be_timed_is_sent_nothing(start, plan, figures, said):
    rig = start([Counting("prefill")], [Counting("decode")])
    rig.decode.figures |= figures
    with pytest.raises(KvbatonError, match=said):
        plan("--measure", rig.url)
    assert not rig.decode.calls


def test_what_would_waste_a_measurement_is_refused_before_it(start, plan, tmp_path):
    rig = start([Counting("prefill", tensor_parallel=3)], [Counting("decode")])
    manifest = (
        "apiVersion: kvbaton.io/v1alpha1\nkind: ModelDeployment\nspec: {model: m, router: {split: never}}"
    )
    (file := tmp_path / "mine.yaml").write_text(manifest)
    load = ("--input-len", 9, "--output-len", 9, "--first-token", "1s", "--token-gap", "1s", "--request-rate")
    for words, said in (
        (("--save", file), "exists and holds no speeds"),
        ((*load, 1e5), "plan for a part of the rate"),
        ((*load, 1, "-f", file), "set it to 3, or give --split never"),
    ):
        with pytest.raises(KvbatonError, match=said):
            plan("--measure", rig.url, *words)
    assert (rig.decode.calls, file.read_text()) == ([], manifest)


def test_a_server_that_is_no_router_or_wants_a_key_is_one_line(start, plan):
    rig = start(api_key="right")
    with pytest.raises(KvbatonError, match="the URL of a kvbaton router"):
        plan("--measure", rig.decode.url)
    with pytest.raises(KvbatonError, match="refuses the API key"):
        plan("--measure", rig.url, "--api-key", "wrong")


@pytest.mark.slow
@pytest.mark.engine(turn=1)
def test_real_engines_are_measured_planned_for_and_left_idle(pool, plan, tmp_path):
    prefill, decode = pool.get(engines.PREFILL, engines.DECODE)
    with engines.router([prefill], [decode]) as url:
        load = ("--request-rate", 0.05, "--input-len", 100, "--output-len", 10)
        limits = ("--first-token", "2m", "--token-gap", "1m")
        report = plan("--measure", url, "--save", tmp_path / "saved", *load, *limits, "--json").report
    engines.wait_idle(prefill, decode)
    found = stored.read(tmp_path / "saved")
    assert min(found.prefill.longest_prompt, found.decode.longest_prompt, found.decode.largest_batch) > 1
    assert found.prefill.seconds.token + found.prefill.seconds.pair > 0
    assert report["split"]["meets"]
    assert "accelerator: cpu" in report["manifest"]
