"""How an engine's ranks lie over its nodes, in the terms of vLLM's own multi-node launch or of Ray."""

from dataclasses import dataclass

from kvbaton.protocol.addresses import with_port
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Accelerator, Spec, Workers

# Where the nodes meet on the leader, counted from the port of its API. The next one is the control port.
_DATA_PARALLEL, _TORCH, _ROLL, _RAY = 2, 3, 4, 5

# Turns on the platform plugin that lets vLLM's CPU build use Ray.
CPU_RAY_VARIABLE = "KVBATON_CPU_RAY"


@dataclass(frozen=True)
class Place:
    """One node's place in an engine that spans several."""

    rank: int = 0
    leader: str = ""  # the IP address of the node with rank 0, which that node itself may leave empty


ALONE = Place()


@dataclass(frozen=True)
class RayNode:
    """One node of the Ray cluster that an engine has to itself."""

    address: str
    head: str  # the leader's address
    port: int  # the head's, or 0 for any where no other node must find it
    is_head: bool
    nodes: int
    resource: str  # Ray's name for a device
    devices: int


def group_flags(workers: Workers, place: Place, port: int) -> list[str]:
    copies, nodes = workers.data_parallel, workers.nodes
    local_copies = max(1, copies // nodes)
    flags: dict[str, object] = {"--tensor-parallel-size": workers.tensor_parallel}
    if workers.pipeline_parallel > 1:
        flags["--pipeline-parallel-size"] = workers.pipeline_parallel
    if copies > 1:
        flags |= {"--data-parallel-size": copies, "--data-parallel-size-local": local_copies}
    if workers.executor == "ray":
        flags["--distributed-executor-backend"] = "ray"
        if copies > 1:
            flags |= {"--data-parallel-backend": "ray", "--data-parallel-address": place.leader}
    elif nodes > 1:
        if copies > 1:
            flags["--data-parallel-address"] = place.leader
            flags["--data-parallel-rpc-port"] = port + _DATA_PARALLEL
        if nodes > copies:
            flags |= {"--nnodes": nodes, "--node-rank": place.rank}
            flags |= {"--master-addr": place.leader, "--master-port": port + _TORCH}
        elif place.rank:  # on the leader, this flag would ask for an API server on every node
            flags["--data-parallel-start-rank"] = place.rank * local_copies
    return [
        *(item for flag, value in flags.items() for item in (flag, str(value))),
        *(["--enable-expert-parallel"] if workers.expert_parallel else []),
        *(["--headless"] if place.rank else []),
    ]


def roll_address(workers: Workers, place: Place, port: int) -> str | None:
    """Where the schedulers of an engine's data-parallel ranks learn of each other."""
    if workers.data_parallel == 1:
        return None
    if workers.nodes == 1:
        return f"ipc://@kvbaton-roll-{place.leader}-{port}"  # so that such an engine needs no further port
    return f"tcp://{with_port(place.leader, port + _ROLL)}"


def ray_node(spec: Spec, role: Role, place: Place, address: str, port: int) -> RayNode:
    workers = spec.workers(role)
    return RayNode(
        address=address,
        head=place.leader,
        port=port + _RAY if workers.nodes > 1 else 0,
        is_head=not place.rank,
        nodes=workers.nodes,
        resource="NPU" if spec.accelerator == "ascend" else "GPU",  # a CPU's ranks take make-believe GPUs
        devices=spec.ranks_per_node(role),
    )


def ray_env(workers: Workers, accelerator: Accelerator) -> dict[str, str]:
    # vLLM picks each rank's device itself, from all that the node has.
    visible = "ASCEND_RT_VISIBLE_DEVICES" if accelerator == "ascend" else "CUDA_VISIBLE_DEVICES"
    env = {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0", f"RAY_EXPERIMENTAL_NOSET_{visible}": "1"}
    if workers.nodes > workers.data_parallel > 1:
        env["VLLM_RAY_DP_PACK_STRATEGY"] = "span"
    if accelerator == "cpu":
        env[CPU_RAY_VARIABLE] = "1"
    return env
