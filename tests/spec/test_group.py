"""Each node's launch, for engines that span several and for accelerators."""

import json
from dataclasses import replace

import pytest

from kvbaton.cli.machine import this_machine
from kvbaton.spec.deployment import Spec
from kvbaton.spec.devices import device_env
from kvbaton.spec.group import RayNode
from kvbaton.spec.launch import Machine, Place, launch

POD = Machine(cores=8, ranks=1, native_bf16=True, interface="eth0")
LEADER = "192.0.2.1"


def node(rank, workers, *, machine=POD, port=8200, **fields):
    spec = Spec.model_validate({"model": "a/b", "decode": workers, **fields})
    place = Place(rank, LEADER if rank else "")
    return launch(spec, "decode", host=f"192.0.2.{rank + 1}", port=port, machine=machine, place=place)


def layout(plan):
    """The flags that lay the ranks out."""
    return " ".join(plan.argv[plan.argv.index("--port") + 2 : plan.argv.index("--kv-transfer-config")])


def roll(plan):
    config = json.loads(plan.argv[plan.argv.index("--kv-transfer-config") + 1])
    return config["kv_connector_extra_config"].get("roll")


def test_nodes_share_out_whole_data_parallel_ranks():
    workers = {"tensorParallel": 4, "dataParallel": 8, "nodes": 2, "expertParallel": True}
    shared = (
        "--tensor-parallel-size 4 --data-parallel-size 8 --data-parallel-size-local 4 "
        "--data-parallel-address 192.0.2.1 --data-parallel-rpc-port 8202"
    )
    leader, follower = node(0, workers), node(1, workers)
    assert layout(leader) == f"{shared} --enable-expert-parallel"
    assert layout(follower) == f"{shared} --data-parallel-start-rank 4 --enable-expert-parallel --headless"
    assert roll(leader) == roll(follower) == {"address": "tcp://192.0.2.1:8204", "ranks": 8}
    assert follower.env["VLLM_HOST_IP"] == "192.0.2.2"


def test_one_data_parallel_rank_can_span_nodes():
    follower = node(1, {"tensorParallel": 16, "nodes": 2})
    assert layout(follower) == (
        "--tensor-parallel-size 16 --nnodes 2 --node-rank 1 "
        "--master-addr 192.0.2.1 --master-port 8203 --headless"
    )
    assert (roll(follower), follower.env["GLOO_SOCKET_IFNAME"]) == (None, "eth0")


def test_pipeline_stages_lie_over_the_nodes():
    workers = {"tensorParallel": 4, "pipelineParallel": 2, "nodes": 2}
    assert layout(node(1, workers)).startswith(
        "--tensor-parallel-size 4 --pipeline-parallel-size 2 --nnodes 2 --node-rank 1 "
    )
    assert node(1, workers | {"executor": "ray"}).ray.devices == 4


def test_pipeline_stages_on_a_cpu_keep_processes_of_their_own():
    plan = node(0, {"pipelineParallel": 2, "dataParallel": 2})
    assert {"VLLM_ENABLE_V1_MULTIPROCESSING", "uni"}.isdisjoint({*plan.env, *plan.argv})


def test_only_prefill_context_parallelism_takes_devices():
    workers = {"tensorParallel": 2, "executor": "ray", "engineArgs": ["-dcp", "2"]}
    fields = {"kvTransfer": {"connector": "upstream"}, "prefill": {"tensorParallel": 2}}
    assert node(0, workers, **fields).ray.devices == 2
    assert node(0, workers, engineArgs=["-pcp", "2"], **fields).ray.devices == 4


def test_each_of_several_data_parallel_ranks_can_span_nodes():
    flags = layout(node(2, {"tensorParallel": 16, "dataParallel": 2, "nodes": 4}))
    assert "--data-parallel-size-local 1 " in flags
    assert "--nnodes 4 --node-rank 2 " in flags
    assert "--data-parallel-start-rank" not in flags, "vLLM derives it from the node's rank"


@pytest.mark.parametrize("executor", ["native", "ray"])
def test_an_engine_on_one_node_takes_no_port_but_its_own(executor):
    plan = node(0, {"dataParallel": 2, "executor": executor}, port=65535)
    assert "port" not in layout(plan)
    assert roll(plan)["address"].startswith("ipc://")
    assert plan.ray is None or plan.ray.port == 0


def test_an_ipv6_leader_is_bracketed_only_where_a_port_follows():
    spec = Spec.model_validate({"model": "a/b", "decode": {"dataParallel": 2, "nodes": 2}})
    plan = launch(spec, "decode", host="2001:db8::2", port=8200, machine=POD, place=Place(1, "2001:db8::1"))
    assert roll(plan)["address"] == "tcp://[2001:db8::1]:8204"
    assert "--data-parallel-address 2001:db8::1 " in layout(plan)


@pytest.mark.parametrize(("accelerator", "resource"), [("ascend", "NPU"), ("cuda", "GPU"), ("cpu", "GPU")])
def test_on_ray_only_the_leader_runs_vllm(accelerator, resource):
    workers = {"tensorParallel": 16, "nodes": 2, "executor": "ray"}
    leader, follower = (node(rank, workers, accelerator=accelerator) for rank in range(2))
    assert layout(leader) == "--tensor-parallel-size 16 --distributed-executor-backend ray"
    assert leader.ray == RayNode(LEADER, LEADER, 8205, True, 2, resource, 8)
    assert (follower.argv, follower.ray) == ((), replace(leader.ray, address="192.0.2.2", is_head=False))
    assert (follower.env["RAY_AUTH_MODE"], follower.env["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")
    assert ("KVBATON_CPU_RAY" in follower.env) == (accelerator == "cpu")
    assert ("RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES" in follower.env) == (accelerator == "ascend")


@pytest.mark.parametrize(("nodes", "strategy"), [(2, None), (4, "span")])
def test_ray_is_told_when_data_parallel_ranks_span_nodes(nodes, strategy):
    plan = node(0, {"tensorParallel": 2, "dataParallel": 2, "nodes": nodes, "executor": "ray"})
    assert "--data-parallel-backend ray --data-parallel-address 192.0.2.1" in layout(plan)
    assert plan.env.get("VLLM_RAY_DP_PACK_STRATEGY") == strategy


@pytest.mark.parametrize("accelerator", ["ascend", "cuda"])
def test_an_accelerator_gets_none_of_the_cpus_defaults(accelerator):
    cpu, plan = (node(0, {"dataParallel": 2}, accelerator=kind) for kind in ("cpu", accelerator))
    flags = {"--dtype", "--enforce-eager", "--kv-cache-memory-bytes", "--distributed-executor-backend"}
    names = {"OMP_NUM_THREADS", "TORCH_COMPILE_DISABLE", "VLLM_ENABLE_V1_MULTIPROCESSING"}
    assert flags | names <= {*cpu.argv, *cpu.env}
    assert (flags | names).isdisjoint({*plan.argv, *plan.env})


@pytest.mark.parametrize(("network", "interface"), [({}, "eth0"), ({"interface": "bond1"}, "bond1")])
def test_collectives_use_the_named_interface_or_else_that_of_the_address(network, interface):
    workers = {"tensorParallel": 2, "nodes": 2}
    ascend, cuda = (node(1, workers, accelerator=kind, network=network).env for kind in ("ascend", "cuda"))
    assert ascend["HCCL_IF_IP"] == "192.0.2.2"
    assert {ascend[f"{name}_SOCKET_IFNAME"] for name in ("HCCL", "GLOO", "TP")} == {interface}
    assert {cuda[f"{name}_SOCKET_IFNAME"] for name in ("NCCL", "GLOO")} == {interface}


@pytest.mark.parametrize(
    "fields", [{"accelerator": "cuda"}, {"accelerator": "ascend", "ascend": {"fabric": "roce"}}]
)
def test_the_users_environment_overrides_every_default_of_a_device(fields, monkeypatch):
    names = {name for name in node(0, {}, **fields).env if not name.startswith("VLLM_")}
    assert names >= device_env(Spec.model_validate({"model": "a/b", **fields})).keys()
    for name in names:
        monkeypatch.setenv(name, "theirs")
    env = node(0, {}, machine=this_machine(1), **fields).env
    assert {env[name] for name in names} == {"theirs"}


def test_clients_ask_for_the_served_name():
    argv = node(0, {}, servedName="chat").argv
    assert argv[argv.index("--served-model-name") + 1] == "chat"
