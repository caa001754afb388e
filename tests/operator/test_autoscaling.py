"""What the operator does around the policy: whose count holds, where it is kept, and what users are told."""

import asyncio
import copy

import msgspec
import pytest

from kvbaton.operator import autoscaler
from kvbaton.operator.api import ApiError
from kvbaton.operator.names import PAUSED
from kvbaton.operator.router_client import RouterClient
from kvbaton.operator.sizes import RELEASE_SECONDS
from kvbaton.protocol.stats import FleetStats
from tests.operator.traffic import Traffic
from tests.operator.world import CRASHES, LOADING, World

BOUNDS = {"maxReplicas": 6}
AUTO = {"prefill": BOUNDS, "decode": BOUNDS, "firstToken": "2s", "tokenGap": "50ms"}
STEPS = ("ScaledUp", "ScaledDown")
HIGH = 11  # takes three engines of each role at least


def started(**spec):
    return Traffic(**{"autoscaling": AUTO} | spec).run(100).watch()


@pytest.fixture(scope="module")
def grown():
    return started().at(HIGH).run(600)


@pytest.fixture
def busy(grown):
    world = copy.copy(grown)
    vars(world).update(copy.deepcopy({name: v for name, v in vars(grown).items() if name != "_uids"}))
    assert min(world.engines) >= 3
    return world.watch()


def test_both_roles_follow_the_load_up_and_down_and_each_step_is_explained():
    world = started()
    spec = copy.deepcopy(world.resource["spec"])
    assert world.condition("Autoscaling")[:2] == ("True", "FollowingLoad")
    assert min(world.at(HIGH).run(300).engines) >= 3
    assert world.resource["status"]["decode"]["summary"] == "{1}/{1}".format(*world.engines)
    assert world.at(0.5).run(900).engines == (1, 1)
    for role in ("prefill", "decode"):
        steps = [
            message.split(":")[0].split()[3::2] for message in world.told(*STEPS) if f"g {role}" in message
        ]
        assert [before for before, _ in steps] == ["1", *(after for _, after in steps[:-1])]
        assert steps[-1][1] == "1"
    assert not [event for event in world.events if event.warning]
    assert world.resource["spec"] == spec


def test_scale_down_seconds_is_how_long_a_lull_must_last():
    world = started(autoscaling=AUTO | {"scaleDownSeconds": 60})
    before = world.at(HIGH).run(200).engines
    assert world.at(0.5).run(30).engines == before
    assert world.run(170).engines == (1, 1)


def test_a_steady_load_causes_no_write_even_when_the_operator_restarts(busy):
    assert busy.run(200).restart_operator().run(400).writes == 0


def test_the_policy_is_told_how_long_engines_take_to_start_and_which_still_drain(busy):
    before = busy.engines[1]
    asked = busy.set(autoscaling={"decode": {"maxReplicas": 1}}).run(10).plan().question
    assert asked.replicas["decode"] == (1, 1, before - 1, LOADING)


def test_a_status_that_is_lost_takes_no_engine_with_it(busy):
    before = busy.engines
    del busy.resource["status"]
    assert (busy.restart_operator().run(60).engines, busy.started) == (before, [])


def test_without_figures_it_holds_still_and_says_so_once(busy):
    before, busy.silent = busy.engines, True
    assert busy.at(0).run(20).writes == 0
    assert busy.run(400).restart_operator().run(20).writes == 1
    assert busy.condition("Autoscaling")[:2] == ("False", "MetricsMissing")
    assert (busy.engines, len(busy.told("MetricsMissing"))) == (before, 1)
    assert "no answer" in busy.told("MetricsMissing")[0]
    busy.silent = False
    assert busy.run(900).engines == (1, 1)
    assert busy.condition("Autoscaling")[1] == "FollowingLoad"


def test_while_paused_nothing_is_asked_and_nothing_moves(busy):
    before = busy.engines
    busy.resource["metadata"]["annotations"] = {PAUSED: "true"}
    busy.at(0).set(autoscaling={"decode": {"maxReplicas": 2}}).run(400)
    assert (busy.engines, busy.told(*STEPS), busy.plan().question) == (before, [], None)
    assert busy.condition("Autoscaling")[1] == "Paused"
    busy.resource["metadata"]["annotations"] = {}
    assert busy.run(30).engines == (before[0], 2)


def test_turning_it_on_starts_from_the_engines_that_run_though_replicas_is_removed():
    world = Traffic(decode={"replicas": 4}).run(100).watch()
    world.set(autoscaling=AUTO, decode={"replicas": None}).run(60)
    assert (world.engines, world.started, world.told(*STEPS)) == ((1, 4), [], [])


def test_turning_it_off_goes_back_to_replicas_slowly(busy):
    before = busy.engines
    busy.set(autoscaling=None).run(RELEASE_SECONDS - 10)
    assert (busy.engines, busy.plan().question) == (before, None)
    assert "change decode.replicas" in busy.told("TurnedOff")[0]
    assert busy.restart_operator().run(40).engines == (before[0] - 1, before[1] - 1)
    assert (busy.run(max(before) * RELEASE_SECONDS).engines, busy.started) == ((1, 1), [])
    assert "scaling" not in str(busy.resource["status"])


@pytest.mark.parametrize("later", [0, 50])
@pytest.mark.parametrize("replicas", [2, 7])
def test_once_it_is_off_a_new_replicas_is_obeyed_at_once(busy, later, replicas):
    busy.set(autoscaling={"decode": None}).run(later).set(decode={"replicas": replicas})
    assert busy.run(50).engines[1] == replicas
    assert busy.set(decode={"replicas": 1}).run(20).engines[1] == 1
    assert busy.condition("Autoscaling")[1] == "FollowingLoad"


def test_kubectl_scale_of_an_autoscaled_role_is_ignored_with_one_warning(busy):
    before = busy.engines
    assert busy.set(decode={"replicas": 9}).run(100).engines == before
    (warning,) = busy.told("ReplicasIgnored")
    assert "autoscaling.decode" in warning


def test_a_role_that_is_left_out_keeps_to_its_replicas_and_counts_against_the_budget():
    world = started(autoscaling=AUTO | {"decode": None, "maxDevices": 8}, decode={"replicas": 3})
    prefill, decode = world.at(HIGH).run(300).engines
    assert (prefill >= 3, decode) == (True, 3)
    assert world.set(decode={"replicas": 6}).run(100).engines == (2, 6)


def test_bounds_and_the_budget_hold_from_the_start_and_without_figures():
    limits = {"prefill": {"minReplicas": 2, "maxReplicas": 3}, "maxDevices": 7}
    world = Traffic(autoscaling=AUTO | limits, decode={"replicas": 5, "tensorParallel": 2})
    world.silent = True
    assert (world.run(100).most, world.told(*STEPS)) == ({"prefill": 2, "decode": 2}, [])
    assert world.set(autoscaling={"maxDevices": 5}).run(50).engines == (2, 1)
    assert world.told(*STEPS) == ["Scaling decode from 2 to 1, to keep to maxDevices."]


def test_a_rollout_keeps_the_chosen_size(busy):
    before = busy.engines
    busy.set(engineArgs=["--seed=1"]).run(600)
    assert busy.condition("RolledOut")[1] == "Complete"
    assert (busy.engines, tuple(busy.fewest.values()), busy.told(*STEPS)) == (before, before, [])


def test_beside_a_broken_revision_it_scales_the_one_that_serves():
    world = started().set(decode={"engineArgs": [CRASHES]}).at(HIGH).run(300)
    assert world.engines[1] >= 3
    assert world.condition("DecodeReady")[1] == "Crashed"


def test_larger_engines_count_against_the_budget_only_once_they_have_passed(busy):
    before = busy.engines
    busy.set(autoscaling={"maxDevices": sum(before)}, decode={"tensorParallel": 2, "engineArgs": [CRASHES]})
    assert (busy.run(100).engines, busy.told(*STEPS)) == (before, [])
    prefill, decode = busy.set(decode={"engineArgs": []}).run(300).engines
    assert busy.condition("RolledOut")[1] == "Complete"
    assert prefill + 2 * decode <= sum(before)


def test_one_role_follows_the_load_while_the_other_goes_back_to_its_replicas(busy):
    prefill, decode = busy.engines
    busy.set(autoscaling={"decode": None}).at(2 * HIGH).run(100)
    assert (busy.engines[0] > prefill, busy.engines[1]) == (True, decode)


def test_with_no_split_it_scales_decode():
    world = started(autoscaling=AUTO | {"prefill": None}, router={"split": "never"})
    assert world.at(HIGH).run(300).engines[1] >= 3


def test_without_autoscaling_no_router_is_asked_and_the_status_says_nothing_of_it():
    world = World().run(100)
    assert world.plan().question is None
    assert "scaling" not in str(world.resource["status"])


class Proxy:
    """An API server, with routers behind it."""

    def __init__(self, answer):
        self.answer, self.asked = answer, []

    async def request(self, method, path, body, seconds):
        self.asked.append(path.partition("/pods/")[2])
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (ApiError(503, "connection refused"), "on port 8001: connection refused"),
        ({"workers": "many"}, "of another version"),
        (msgspec.to_builtins(FleetStats([])), "a router gave no figures"),
    ],
)
def test_every_router_is_asked_until_there_is_no_question(monkeypatch, answer, cause):
    monkeypatch.setattr(autoscaler, "INTERVAL_SECONDS", 0)
    question = started(router={"replicas": 2}).plan().question
    scaler, proxy, said = autoscaler.Autoscaler(), Proxy(answer), []

    def wake():
        said.append(scaler.advice.holding)
        scaler.ask(None)

    scaler.ask(question)
    asyncio.run(scaler.run(RouterClient(proxy, None), ("ns", "chat"), wake))
    assert cause in said[0]
    assert set(proxy.asked) == {f"{each.pod}:8001/proxy/fleet?stats=true" for each in question.routers}
    assert len(question.routers) == 2
