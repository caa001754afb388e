import json

import pytest

from kvbaton.protocol.cluster import ENGINE_PORTS
from kvbaton.spec.connector import connector_ports
from kvbaton.spec.deployment import Spec
from tests.operator.world import TICK, World, args

ROLES = ("prefill", "decode")
UPSTREAM = {"connector": "upstream"}


def connectors(world, role):
    return {"upstream" if "--connector" in args(pod) else "kvbaton" for pod in world.serving(role)}


def value(pod, flag):
    return args(pod)[args(pod).index(flag) + 1]


@pytest.mark.parametrize("replicas", [(1, 1), (1, 4), (3, 2)])
def test_a_pair_serves_at_every_moment_of_the_way_there_and_back(replicas):
    sizes = {role: {"replicas": count} for role, count in zip(ROLES, replicas, strict=True)}
    world = World(kvTransfer=UPSTREAM, **sizes).run(120)
    for probes, connector in enumerate(("kvbaton", "upstream"), start=2):
        world.set(kvTransfer={"connector": connector})
        for _ in range(50):
            world.run(TICK)
            assert connectors(world, "prefill") & connectors(world, "decode")
        assert connectors(world, "prefill") == connectors(world, "decode") == {connector}
        assert (world.probes, world.condition("RolledOut")[1]) == (probes, "Complete")


def test_a_pair_serves_at_every_moment_of_turning_deterministic():
    def modes(role):
        return {"--deterministic" in args(pod) for pod in world.serving(role)}

    world = World(decode={"replicas": 3}).run(120).set(deterministic=True)
    for _ in range(50):
        world.run(TICK)
        assert modes("prefill") & modes("decode")
    assert modes("prefill") == modes("decode") == {True}


@pytest.mark.parametrize(("accelerator", "restarts"), [("ascend", True), ("cuda", False)])
def test_only_on_ascend_does_upstream_tie_prefill_to_decodes_size(accelerator, restarts):
    world = (
        World(accelerator=accelerator, kvTransfer=UPSTREAM, prefill={"tensorParallel": 4}).run(120).watch()
    )
    world.set(decode={"tensorParallel": 2}).run()
    assert any("prefill" in name for name in world.started) == restarts
    if restarts:
        assert [value(*world.serving(role), "--peer-tp") for role in ROLES] == ["2", "4"]


@pytest.mark.parametrize("connector", ["kvbaton", "upstream"])
def test_prefills_stages_take_devices_and_only_upstreams_decode_is_told_of_them(connector):
    world = World(accelerator="ascend", kvTransfer={"connector": connector}).run(120).watch()
    (pod,) = world.set(prefill={"tensorParallel": 2, "pipelineParallel": 3}).run().serving("prefill")
    assert value(pod, "--pp") == "3"
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"huawei.com/Ascend910": "6"}
    assert any("decode" in name for name in world.started) == (connector == "upstream")
    if connector == "upstream":
        assert value(*world.serving("decode"), "--peer-pp") == "3"


@pytest.mark.parametrize("accelerator", ["ascend", "cuda"])
def test_on_a_nodes_network_upstreams_ports_are_declared_and_differ_between_engines(accelerator):
    fields = {
        "accelerator": accelerator,
        "kvTransfer": UPSTREAM,
        "prefill": {"replicas": 3, "tensorParallel": 8},
    }
    spec, seen = Spec.model_validate({"model": "a/b", **fields}), set()
    for pod in World(network={"host": True}, **fields).run(120).serving("prefill"):
        declared = {port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
        wanted = set(connector_ports(spec, "prefill", int(value(pod, "--port"))))
        assert set() < wanted <= declared
        assert not declared & seen
        seen |= declared
    assert len(seen) >= 3 * ENGINE_PORTS


def test_an_extra_connector_reaches_its_role_as_text_and_leaves_the_other_running():
    pool = {"name": "Pool", "config": {"path": "$(HOME)"}}
    world = World().run(120).watch().set(prefill={"extraConnectors": [pool]}).run()
    assert all("prefill" in name for name in world.started)
    assert json.loads(value(*world.serving("prefill"), "--extra-connector").replace("$$", "$")) == pool
    assert "$$(HOME)" in value(*world.serving("prefill"), "--extra-connector")
