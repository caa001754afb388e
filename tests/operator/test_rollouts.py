from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.operator.names import PAUSED, timestamp
from tests.operator import pods
from tests.operator.world import CRASHES, GARBLES, HANGS, World, args

NEW = ["--seed", "1"]
ROLES = ("prefill", "decode")


def serving(devices=1000, **spec):
    world = World(devices, **spec).run(120)
    assert world.condition("RolledOut")[:2] == ("True", "Complete")
    return world.watch()


def flags(world, role):
    return [args(pod)[args(pod).index("--") + 1 :] for pod in world.serving(role)]


def complete(world):
    return all(each["status"] == "True" for each in world.resource["status"]["conditions"])


def test_a_new_resource_takes_no_traffic_until_a_probe_has_passed():
    world = World(engineArgs=[GARBLES]).run(300)
    assert not world.serving("prefill")
    assert not world.serving("decode")
    assert world.condition("PrefillReady")[0] == "True"
    assert world.condition("Ready")[:2] == ("False", "ProbeFailed")
    assert "did not arrive as it was made" in world.condition("TransferVerified")[2]
    assert 2 < world.probes < 8  # it backs off


def test_a_steady_resource_reports_its_probe_and_is_never_written_to():
    world = serving(decode={"replicas": 2}).run()
    status = world.resource["status"]
    assert (world.writes, world.probes) == (0, 1)
    assert status["url"] == "http://chat.ns.svc:8000/v1"
    assert status["decode"]["summary"] == "2/2"
    assert {"transport": "tcp", "bytesPerSecond": 10**9, "codecError": 0.01}.items() <= status[
        "transfer"
    ].items()


@pytest.mark.parametrize(("role", "other"), [ROLES, ROLES[::-1]])
def test_a_change_to_one_role_rolls_it_and_leaves_the_other_running(role, other):
    world = serving(**{role: {"replicas": 3}}).set(**{role: {"engineArgs": NEW}}).run()
    assert flags(world, role) == [NEW] * 3
    assert not [name for name in world.started if role not in name]
    assert (world.fewest[role], world.most[role], world.fewest[other]) == (3, 4, 1)
    assert len(world.of_kind("ControllerRevision")) == 2
    assert complete(world)


@pytest.mark.parametrize(
    "change",
    [
        {"decode": {"maxSurge": 3, "maxUnavailable": 1, "strategy": "Recreate"}},
        {"router": {"replicas": 2, "serviceType": "NodePort"}},
        {"kvTransfer": {"codec": "none"}},
        {"scheduling": {"deadlineSeconds": 5}},
        {"ascend": {"generation": "A3"}},
        {"sharedMemory": "16Gi", "prefill": {"tensorParallel": 1}},  # as the API server fills in
        {"image": World().settings.images["cuda"]},
    ],
)
def test_what_does_not_reach_an_engine_restarts_none(change):
    world = serving().set(**change).run()
    assert not [name for name in world.started if "router" not in name]
    assert complete(world)


@pytest.mark.parametrize("accelerator", ["ascend", "cuda"])
def test_the_routers_settings_reach_it_and_restart_no_engine(accelerator):
    world = serving(accelerator=accelerator)
    world.set(router={"split": "auto", "maxQueue": 7}, kvTransfer={"codec": "auto"})
    world.set(apiKeySecret={"name": "door", "key": "k"}).run()
    assert [name.split("-")[1] for name in world.started if "router" not in name] == []
    assert "--codec auto --split auto --max-queue 7" in " ".join(args(*world.pods("router")))
    assert "as none and c8 over" in world.condition("TransferVerified")[2]
    assert complete(world)


@pytest.mark.parametrize(("working", "broken"), [("c8", "none"), ("none", "c8")])
def test_codec_auto_carries_no_traffic_until_both_codecs_have_passed(working, broken):
    world = serving(kvTransfer={"codec": working})
    world.broken_codecs = [broken]
    assert not world.set(kvTransfer={"codec": "auto"}).run().started
    assert (world.condition("Ready")[0], world.condition("RolledOut")[1]) == ("True", "ProbeFailed")


def test_a_new_codec_carries_no_traffic_until_it_has_passed():
    world = serving(kvTransfer={"codec": "none"})
    world.broken_codecs = ["c8"]
    assert not world.set(kvTransfer={"codec": "c8"}).run().started
    assert (world.condition("Ready")[0], world.condition("RolledOut")[1]) == ("True", "ProbeFailed")
    world.broken_codecs = []
    assert complete(world.run(1200))
    assert ["c8" in args(pod) for pod in world.pods("router")] == [True]


def test_an_engine_that_routers_do_not_use_is_the_first_to_go():
    world = serving(decode={"replicas": 2})
    names = sorted(pod["metadata"]["name"] for pod in world.pods("decode"))
    world.set(decode={"replicas": 1})
    for unused in names:
        (stopped,) = world.plan(routed=set(names) - {unused}).delete
        assert f"{stopped['metadata']['name']}-0" == unused


def test_changing_replicas_restarts_nothing():
    world = serving()
    first = world.serving("decode")[0]["metadata"]["uid"]
    assert len(world.set(decode={"replicas": 3}).run().serving("decode")) == 3
    assert [pod["metadata"]["uid"] for pod in world.set(decode={"replicas": 1}).run().pods("decode")] == [
        first
    ]
    assert (len(world.started), world.probes) == (2, 1)


@pytest.mark.parametrize(
    ("fault", "reason", "cause"),
    [
        (CRASHES, "Crashed", pods.CAUSE),
        (GARBLES, "ProbeFailed", "did not arrive"),
        (HANGS, "Loading", "not ready"),
    ],
)
def test_a_broken_revision_displaces_nothing_and_a_revert_removes_it(fault, reason, cause):
    world = serving(decode={"replicas": 2, "maxUnavailable": 1}).set(decode={"engineArgs": [fault]}).run(3000)
    assert flags(world, "decode") == [[], []]
    assert world.condition("Ready")[0] == "True"
    assert world.condition("RolledOut")[:2] == ("False", reason)
    assert cause in world.condition("RolledOut")[2]
    assert flags(world.set(decode={"replicas": 3}).run(), "decode") == [[], [], []]
    world.set(decode={"engineArgs": []}).run()
    assert (len(world.pods("decode")), world.fewest["decode"]) == (3, 2)
    assert len(world.of_kind("ControllerRevision")) == 2
    assert complete(world)


def test_one_broken_role_holds_back_the_other():
    world = serving().set(prefill={"engineArgs": NEW}, decode={"engineArgs": [CRASHES]}).run()
    assert flags(world, "prefill") == flags(world, "decode") == [[]]


@pytest.mark.parametrize("limits", [{"maxSurge": 0, "maxUnavailable": 1}, {"maxUnavailable": 1}])
def test_a_full_fleet_rolls_in_place_within_max_unavailable(limits):
    world = serving(4, decode={"replicas": 3, **limits}).set(decode={"engineArgs": NEW}).run()
    assert flags(world, "decode") == [NEW] * 3
    assert world.fewest["decode"] == 2
    assert complete(world)


@pytest.mark.parametrize(
    ("decode", "why"),
    [
        (
            {},
            "no room for another engine, and decode's last engine stops first only if decode.strategy is Rec",
        ),
        ({"maxSurge": 0, "maxUnavailable": 5}, "decode.maxSurge is 0, and decode's last engine"),
        ({"replicas": 2}, "only if decode.maxUnavailable is at least 1"),
    ],
)
def test_a_rollout_with_no_room_says_why_it_waits(decode, why):
    replicas = decode.get("replicas", 1)
    world = serving(1 + replicas, decode=decode).set(decode={"engineArgs": NEW}).run(3000)
    assert world.fewest["decode"] == replicas
    assert world.condition("RolledOut")[1] == "Waiting"
    assert why in world.condition("RolledOut")[2]
    assert flags(world.set(decode={"strategy": "Recreate"}).run(), "decode") == [NEW] * replicas
    assert complete(world)


def test_no_engine_is_displaced_while_the_other_role_cannot_start_one():
    world = serving(2, decode={"strategy": "Recreate"}).set(engineArgs=NEW).run(3000)
    assert world.fewest == {"prefill": 1, "decode": 1}
    assert "once the other role has a ready engine" in world.condition("RolledOut")[2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"engineArgs": [CRASHES]}, pods.CAUSE),
        ({"engineArgs": [GARBLES]}, "the probe failed"),
        ({"engineArgs": [HANGS]}, "was not ready within 2100 s"),
        ({"tensorParallel": 4}, "Insufficient nvidia.com/gpu"),
        ({"image": "refused"}, "no such field"),
    ],
)
def test_recreate_goes_back_when_the_new_revision_fails(change, cause):
    world = serving(2, prefill={"strategy": "Recreate"}, decode={"strategy": "Recreate"})
    world.refuse = lambda wanted: (
        "no such field" * (wanted["kind"] == "StatefulSet" and "refused" in str(wanted))
    )
    world.set(prefill={"engineArgs": NEW}, decode=change).run(2400)
    assert world.fewest == {"prefill": 0, "decode": 0}
    assert flags(world, "prefill") == flags(world, "decode") == [[]]
    assert world.condition("Ready")[0] == "True"
    assert world.condition("RolledOut")[1] == "RolledBack"
    assert cause in world.condition("RolledOut")[2]
    assert not world.watch().set(router={"replicas": 1}).run().started  # and it stays there
    world.set(decode={"engineArgs": NEW, "tensorParallel": 1, "image": None}).run()
    assert flags(world, "prefill") == flags(world, "decode") == [NEW]


def test_an_old_engine_stays_until_every_router_uses_its_successor():
    world = serving().set(decode={"engineArgs": NEW})
    while len(world.serving("decode")) < 2:
        world.run(10)
    held = world.plan(routed=set())
    assert not held.delete
    assert "not every router uses chat-decode-" in held.status["conditions"][-1]["message"]
    assert [each["kind"] for each in world.plan().delete] == ["StatefulSet"]


def test_new_default_images_restart_no_engine_not_even_at_its_next_change():
    world = serving()
    world.settings = replace(world.settings, images=dict.fromkeys(world.settings.images, "newer"))
    assert [name.split("-")[1] for name in world.run().started] == ["router"]
    world.set(decode={"engineArgs": NEW}).run()
    assert "newer" not in str(world.pods("decode"))


def test_a_default_image_that_never_served_is_not_kept():
    world = World(engineArgs=[HANGS]).run(60)
    world.settings = replace(world.settings, images=dict.fromkeys(world.settings.images, "newer"))
    assert [pod["spec"]["containers"][0]["image"] for pod in world.run().pods("decode")] == ["newer"]


def test_prefill_goes_and_comes_with_the_split():
    world = serving().set(router={"split": "never"}).run()
    assert not [name for _, name in world.objects if "prefill" in name]
    assert world.condition("TransferVerified")[:2] == ("Unknown", "NotSplit")
    assert world.condition("RolledOut")[0] == "True"
    assert flags(world.set(decode={"engineArgs": NEW}).run(), "decode") == [NEW]
    assert complete(world.set(router={"split": "always"}).run())
    assert world.fewest["decode"] == 1


def test_a_paused_resource_is_reported_on_but_not_touched():
    world = serving()
    world.resource["metadata"]["annotations"] = {PAUSED: "true"}
    del world.objects["Service", "chat"]
    world.set(engineArgs=NEW).run()
    assert not world.started
    assert ("Service", "chat") not in world.objects
    assert (world.condition("Ready")[0], world.condition("RolledOut")[1]) == ("True", "Paused")
    world.resource["metadata"]["annotations"] = {}
    assert flags(world.run(), "decode") == [NEW]


def test_a_half_placed_engine_gives_its_devices_back_and_tries_again():
    world = World(2, decode={"nodes": 2, "dataParallel": 2}, scheduling={"deadlineSeconds": 100}).run(100)
    assert world.condition("DecodeReady")[1] == "Unschedulable"
    assert not world.run(50).pods("decode")
    assert world.condition("DecodeReady")[1] == "HalfPlaced"
    world.devices = 3
    assert complete(world.run(200))


def test_an_engine_on_a_dead_node_is_replaced_under_another_name():
    world = serving()
    (pod,) = world.pods("decode")
    pod["stuck"], pod["metadata"]["deletionTimestamp"] = True, timestamp(world.now)
    assert [each["metadata"]["name"][-4:] for each in world.run().serving("decode")] == ["-1-0"]
    assert complete(world)


def test_the_objects_of_a_deleted_namesake_are_not_built_on():
    world = serving()
    world.resource = {
        "metadata": world.resource["metadata"] | {"uid": "second"},
        "spec": world.resource["spec"],
    }
    assert complete(world.run())
    assert "first" not in str(world.objects)


def test_a_spec_that_cannot_be_read_leaves_what_runs_alone():
    world = serving().set(decode={"replicas": "many"}).run()
    assert world.fewest["decode"] == 1
    assert world.condition("RolledOut")[1] == "InvalidSpec"
    assert "spec.decode.replicas" in world.condition("RolledOut")[2]


def test_a_full_fleet_rolls_one_role_while_the_other_is_half_way():
    prefill, decode = (
        {"replicas": 3, "maxUnavailable": 1},
        {"replicas": 2, "maxSurge": 0, "maxUnavailable": 1},
    )
    for delay in range(60, 200, 35):
        world = serving(5, prefill=prefill, decode=decode).set(prefill={"engineArgs": NEW}).run(delay)
        assert complete(world.set(decode={"engineArgs": NEW}).run(700))


def test_time_spent_waiting_or_draining_does_not_count_against_a_revision():
    recreate = {"strategy": "Recreate"}
    waited = serving(3).set(engineArgs=NEW).run(3000)
    assert complete(waited.set(prefill=recreate, decode=recreate).run())

    slow = serving(6, prefill=recreate | {"tensorParallel": 2}, decode=recreate | {"tensorParallel": 4})
    slow.draining = lambda pod: 800 if "decode" in pod["metadata"]["name"] else 20
    assert complete(slow.set(prefill={"tensorParallel": 4}, decode={"tensorParallel": 2}).run(1200))

    unattended = serving(2, decode=recreate).set(decode={"engineArgs": NEW}).run(50)
    unattended.now += 3000
    unattended.kubernetes()
    assert complete(unattended.run())


def test_one_refusal_does_not_condemn_a_revision_and_new_limits_try_it_again():
    world, refusals = serving(2, decode={"strategy": "Recreate"}), iter(["etcdserver: leader changed"])
    world.refuse = lambda wanted: (
        wanted["kind"] == "StatefulSet" and "--seed" in str(wanted) and next(refusals, "")
    )
    assert complete(world.set(decode={"engineArgs": NEW}).run())
    assert world.set(decode={"tensorParallel": 2}).run(900).condition("RolledOut")[1] == "RolledBack"
    world.devices = 10
    assert complete(world.set(decode={"strategy": "RollingUpdate"}).run())


def test_engines_of_an_old_model_keep_a_partner_and_both_roles_fall_back_to_one_model():
    def models(role):
        return [args(pod)[1] for pod in world.serving(role)]

    world = serving(servedName="m", decode={"replicas": 4}).set(model="c/d")
    while models("decode").count("a/b") > 2:
        assert "a/b" in models("prefill")
        world.run(10)
    world.set(decode={"engineArgs": [CRASHES], "replicas": 1}).run()
    assert set(models("decode")) & set(models("prefill"))


def test_a_deleted_record_is_restored_before_its_engines_are_taken_for_strays():
    world = serving().set(decode={"engineArgs": [CRASHES]}).run(100)
    world.objects = {name: each for name, each in world.objects.items() if name[0] != "ControllerRevision"}
    assert world.run().fewest == {"prefill": 1, "decode": 1}


limits = st.sampled_from([(1, 0), (2, 0), (0, 1), (1, 1), (0, 2), (3, 3)])
edits = st.tuples(
    st.sampled_from([("prefill",), ("decode",), ROLES]),
    st.sampled_from([[], NEW, ["--seed", "2"], [CRASHES], [GARBLES]]),
    st.integers(1, 12),
)


@settings(max_examples=20)
@given(st.integers(2, 4), limits, st.lists(edits, min_size=1, max_size=5))
def test_any_run_of_edits_keeps_the_limits_and_ends_at_the_last_spec(replicas, limits, edits):
    surge, unavailable = limits
    workers = {"replicas": replicas, "maxSurge": surge, "maxUnavailable": unavailable}
    world = serving(prefill=workers, decode=workers)
    for roles, engine_args, ticks in edits:
        world.set(**{role: {"engineArgs": engine_args} for role in roles})
        for _ in range(ticks):
            world.run(10)
            assert not [each for role in ROLES for each in flags(world, role) if GARBLES in each]
    world.set(prefill={"engineArgs": NEW}, decode={"engineArgs": NEW}).run(400)
    for role in ROLES:
        assert world.fewest[role] >= max(1, replicas - unavailable)
        assert flags(world, role) == [NEW] * replicas
    assert complete(world)
