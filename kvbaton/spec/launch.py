"""From a spec and a role to one engine's flags and environment. Every engine is started through this."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvbaton.errors import KvbatonError
from kvbaton.protocol import tracing
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.routes import DESCRIPTOR_PATH, PROMPT_PATH, STATS_PATH
from kvbaton.spec.cache import UNREAD, Checkpoint, cache_env, cache_flags, model_to_load
from kvbaton.spec.connector import connector_env, middleware, transfer_flags
from kvbaton.spec.deployment import Spec, Workers
from kvbaton.spec.determinism import determinism_env, determinism_flags
from kvbaton.spec.devices import device_env, with_device_flags
from kvbaton.spec.flags import flag_value, has_flag, is_switched_off, keeps_no_stats
from kvbaton.spec.group import ALONE, Place, RayNode, group_flags, ray_env, ray_node, roll_address
from kvbaton.spec.hidden_states import extraction_flags
from kvbaton.spec.merge import merge_json_flags
from kvbaton.spec.telemetry import engine_variables

__all__ = ["ALONE", "SETTINGS", "Launch", "Machine", "Place", "launch"]

# vLLM's own default is nearly all the memory, which leaves none for the next engine.
CACHE_BYTES = 2**30

# The variables of the caller's environment that a launch depends on.
SETTINGS = (
    "GLOO_SOCKET_IFNAME",
    "HCCL_BUFFSIZE",
    "HCCL_IF_IP",
    "HCCL_INTRA_PCIE_ENABLE",
    "HCCL_INTRA_ROCE_ENABLE",
    "HCCL_OP_EXPANSION_MODE",
    "HCCL_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "OMP_NUM_THREADS",
    "PYTORCH_NPU_ALLOC_CONF",
    "TORCH_COMPILE_DISABLE",
    "TP_SOCKET_IFNAME",
    "VLLM_CPU_OMP_THREADS_BIND",
    *tracing.VARIABLES,
)


@dataclass(frozen=True)
class Machine:
    """What a launch needs to know of the machine that will run it."""

    cores: int
    ranks: int  # of all the engines that share those cores
    native_bf16: bool
    settings: Mapping[str, str] = field(default_factory=dict)  # those of `SETTINGS` that the user has set
    interface: str = "lo"  # the one that holds the engine's address
    address: str = ""  # that address, where peers are to dial another than the HTTP server's


@dataclass(frozen=True)
class Launch:
    """What one node of an engine runs."""

    argv: tuple[str, ...]  # vLLM's flags; each of ours is followed by its value as one item
    env: Mapping[str, str]  # to lay over the caller's environment
    ray: RayNode | None = None  # started first. Ray starts a follower's ranks, so its `argv` is empty.


def launch(
    spec: Spec,
    role: Role,
    *,
    host: str,
    port: int,
    machine: Machine,
    place: Place = ALONE,
    checkpoint: Checkpoint = UNREAD,
) -> Launch:
    """`host` is this node's IP address. `port` is that of the leader's HTTP server, on every node."""
    workers, theirs = spec.workers(role), spec.args_of(role)
    address = machine.address or host
    place = Place(place.rank, place.leader or address)
    backend = flag_value(theirs, "--distributed-executor-backend")
    if backend is not None and (backend == "ray") != (workers.executor == "ray"):
        raise KvbatonError(
            f"--distributed-executor-backend is {backend!r}, but {role}'s executor is {workers.executor}: "
            f"remove the flag, and choose by {role}.executor (--executor)"
        )
    export = tracing.export_of({**engine_variables(spec.tracing, spec.log_format), **machine.settings})
    if export and keeps_no_stats(theirs):
        raise KvbatonError(
            "vLLM makes its spans from its statistics, and dies at the first request without them: "
            f"remove --disable-log-stats from {role}'s flags, or turn tracing off"
        )
    argv = (
        *("--model", model_to_load(spec, checkpoint)),
        *("--host", host),
        *("--port", str(port)),
        *group_flags(workers, place, port),
        *transfer_flags(spec, role, port, roll_address(workers, place, port)),
        # vLLM adds up repeats of this flag, so the user's middleware joins ours.
        *("--middleware", middleware(spec)),
        *_defaults(spec, role, machine, export),
        *merge_json_flags((*cache_flags(spec, role, checkpoint), *with_device_flags(spec, role))),
        *extraction_flags(spec, role),
        *determinism_flags(spec, role),
    )
    defaults = device_env(spec) | _network_env(spec, workers, address, machine)
    env = {
        **{name: machine.settings.get(name, value) for name, value in defaults.items()},
        **(_cpu_env(spec, role, machine) if _on_cpu(spec) else {}),
        **connector_env(spec, role, port),
        **cache_env(spec, role, checkpoint),
        **determinism_env(spec),
        **(tracing.engine_env(export, role) if export else {}),
        # Clients choose their requests' ids, and every attempt has the same. Only vLLM's suffix parts them.
        "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "0",
        "VLLM_HOST_IP": address,
        "VLLM_NO_USAGE_STATS": "1",
        # The router checks clients' keys, and holds none for its workers.
        "VLLM_API_KEY": "",
    }
    if workers.executor == "native":
        return Launch(argv, env)
    node = ray_node(spec, role, place, address, port)
    return Launch(() if place.rank else argv, env | ray_env(workers, spec.accelerator or "cpu"), node)


def _on_cpu(spec: Spec) -> bool:
    return spec.accelerator in (None, "cpu")


def _defaults(spec: Spec, role: Role, machine: Machine, export: tracing.Export | None) -> list[str]:
    workers, theirs = spec.workers(role), spec.args_of(role)
    defaults: list[tuple[str, ...]] = [
        # Offline, vLLM would name the model after the path of its snapshot.
        ("--served-model-name", spec.served_name or spec.model),
        ("--max-model-len", "auto"),
        ("--enable-prompt-tokens-details",),
        # The router and the supervisor ask all the time.
        ("--disable-access-log-for-endpoints", f"{DESCRIPTOR_PATH},{PROMPT_PATH},{STATS_PATH},/metrics"),
    ]
    if export:
        defaults.append(("--otlp-traces-endpoint", export.endpoint))
    if _on_cpu(spec):
        # Emulated bf16 prefills four times slower than fp32.
        defaults += [("--dtype", "bfloat16" if machine.native_bf16 else "float32"), ("--enforce-eager",)]
        # A size in bytes would silently beat the user's share of the memory.
        if not any(has_flag(theirs, f"--{kind}-memory-utilization") for kind in ("gpu", "device")):
            defaults.append(("--kv-cache-memory-bytes", str(CACHE_BYTES)))
        if workers.data_parallel > 1 and _rank_joins_scheduler(spec, role, machine):
            defaults.append(("--distributed-executor-backend", "uni"))
    return [item for default in defaults if not has_flag(theirs, default[0]) for item in default]


def _network_env(spec: Spec, workers: Workers, address: str, machine: Machine) -> dict[str, str]:
    """Left alone, each library picks an interface by a rule of its own, and nodes may pick differently."""
    interface = spec.network.interface or machine.interface
    if spec.accelerator == "ascend":
        names = ("GLOO_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
        return {"HCCL_IF_IP": address, **dict.fromkeys(names, interface)}
    if spec.accelerator == "cuda":
        return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    return {"GLOO_SOCKET_IFNAME": interface if workers.nodes > 1 else "lo"}


def _cpu_env(spec: Spec, role: Role, machine: Machine) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(max(1, machine.cores // machine.ranks)),
        # Even an eager engine compiles parts of its sampler, on the first request to need them. That
        # stalls it for up to half a minute, and takes a C++ compiler.
        "TORCH_COMPILE_DISABLE": "0" if is_switched_off(spec.args_of(role), "--enforce-eager") else "1",
        # Left to bind its own threads, every engine would pick the same cores.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    env = {name: machine.settings.get(name, value) for name, value in defaults.items()}
    if _rank_joins_scheduler(spec, role, machine):
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    env["KVBATON_SHARED_CORES"] = str(int(machine.ranks * _threads(env["OMP_NUM_THREADS"]) > machine.cores))
    return env


def _rank_joins_scheduler(spec: Spec, role: Role, machine: Machine) -> bool:
    """That saves a CPU engine a process, but vLLM can bind threads only in a process of their own."""
    unbound = machine.settings.get("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind"
    workers = spec.workers(role)
    return unbound and spec.ranks(role) == workers.data_parallel and workers.executor == "native"


def _threads(setting: str) -> int:
    outermost = setting.partition(",")[0].strip()  # OpenMP takes a count per level of nesting
    if not outermost.isdecimal() or int(outermost) < 1:
        raise KvbatonError(f"OMP_NUM_THREADS is {setting!r}: set it to the threads per rank, or unset it")
    return int(outermost)
