"""From a spec and a role to one engine's flags and environment. Every engine is started through this."""

import ipaddress
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.routes import DESCRIPTOR_PATH
from kvbaton.spec.deployment import Spec
from kvbaton.spec.flags import has_flag, is_switched_off

# vLLM's own default is nearly all the memory, which leaves none for the next engine.
CACHE_BYTES = 2**30

# The variables of the caller's environment that a launch depends on.
SETTINGS = (
    "GLOO_SOCKET_IFNAME",
    "OMP_NUM_THREADS",
    "TORCH_COMPILE_DISABLE",
    "VLLM_CPU_OMP_THREADS_BIND",
    "VLLM_HOST_IP",
)

_CONNECTORS = {
    "prefill": ("PrefillConnector", "kvbaton.prefill_worker.connector", "kv_producer"),
    "decode": ("DecodeConnector", "kvbaton.decode_worker.connector", "kv_consumer"),
}


@dataclass(frozen=True)
class Machine:
    """What a launch needs to know of the machine that will run it."""

    cores: int
    ranks: int  # of all the engines that share those cores
    native_bf16: bool
    settings: Mapping[str, str] = field(default_factory=dict)  # those of `SETTINGS` that the user has set


@dataclass(frozen=True)
class Place:
    """One node's place in an engine that spans several."""

    rank: int = 0
    leader: str = ""  # the IP address of the node with rank 0; empty where the engine has one node


ALONE = Place()


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...]  # the flags of vLLM's server; each of ours is followed by its value as one item
    env: Mapping[str, str]  # to lay over the caller's environment


def launch(spec: Spec, role: Role, *, host: str, port: int, machine: Machine, place: Place = ALONE) -> Launch:
    """`host` is the IP address that the engine's HTTP server listens on."""
    if spec.accelerator not in (None, "cpu"):
        raise KvbatonError(
            f"accelerator is {spec.accelerator}, but this version has kernels for the CPU only: set it to cpu"
        )
    ranks = spec.workers(role).tensor_parallel
    theirs = spec.args_of(role)
    argv = (
        *("--model", spec.model),
        *("--host", host),
        *("--port", str(port)),
        *("--tensor-parallel-size", str(ranks)),
        *("--kv-transfer-config", _transfer_config(spec, role)),
        # vLLM adds up repeats of this flag, so the user's middleware joins ours.
        *("--middleware", "kvbaton.engine.routes.WorkerRoutes"),
        *_defaults(spec, theirs, machine),
        *theirs,
    )
    env = {
        **_cpu_env(ranks, theirs, machine),
        "VLLM_HOST_IP": _advertised(host, machine),
        "VLLM_NO_USAGE_STATS": "1",
        # The router checks clients' keys, and holds none for its workers.
        "VLLM_API_KEY": "",
    }
    return Launch(argv, env)


def _transfer_config(spec: Spec, role: Role) -> str:
    connector, module, kv_role = _CONNECTORS[role]
    return json.dumps(
        {
            "kv_connector": connector,
            "kv_connector_module_path": module,
            "kv_role": kv_role,
            "kv_load_failure_policy": "fail",  # the router owns every retry
            "kv_connector_extra_config": {"transport": spec.kv_transfer.transport},
        }
    )


def _defaults(spec: Spec, theirs: tuple[str, ...], machine: Machine) -> list[str]:
    defaults = [
        # Offline, vLLM would name the model after the path of its snapshot.
        ("--served-model-name", spec.model),
        # Emulated bf16 prefills four times slower than fp32.
        ("--dtype", "bfloat16" if machine.native_bf16 else "float32"),
        ("--max-model-len", "auto"),
        ("--enforce-eager",),
        ("--enable-prompt-tokens-details",),
        # The router asks every second.
        ("--disable-access-log-for-endpoints", DESCRIPTOR_PATH),
    ]
    # A size in bytes would silently beat the user's share of the memory.
    if not has_flag(theirs, "--gpu-memory-utilization") and not has_flag(
        theirs, "--device-memory-utilization"
    ):
        defaults.append(("--kv-cache-memory-bytes", str(CACHE_BYTES)))
    return [item for default in defaults if not has_flag(theirs, default[0]) for item in default]


def _cpu_env(ranks: int, theirs: tuple[str, ...], machine: Machine) -> dict[str, str]:
    defaults = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": str(max(1, machine.cores // machine.ranks)),
        # Even an eager engine compiles parts of its sampler, on the first request to need them. That
        # stalls it for up to half a minute, and takes a C++ compiler.
        "TORCH_COMPILE_DISABLE": "0" if is_switched_off(theirs, "--enforce-eager") else "1",
        # Left to bind its own threads, every engine would pick the same cores.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    env = {name: machine.settings.get(name, value) for name, value in defaults.items()}
    # Saves a process, but vLLM can bind threads only in a process of their own.
    if ranks == 1 and env["VLLM_CPU_OMP_THREADS_BIND"] == "nobind":
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if machine.ranks * _threads(env["OMP_NUM_THREADS"]) > machine.cores:
        env["KVBATON_SHARED_CORES"] = "1"
    return env


def _threads(setting: str) -> int:
    outermost = setting.partition(",")[0].strip()  # OpenMP takes a count per level of nesting
    if not outermost.isdecimal() or int(outermost) < 1:
        raise KvbatonError(f"OMP_NUM_THREADS is {setting!r}: set it to the threads per rank, or unset it")
    return int(outermost)


def _advertised(host: str, machine: Machine) -> str:
    """Where the worker binds its control sockets, and where it tells its peers to find them."""
    for address in (host, machine.settings.get("VLLM_HOST_IP", "")):
        if _is_concrete(address):
            return address
    raise KvbatonError(
        f"peers cannot dial {host}: give --host this machine's own IP address, or set VLLM_HOST_IP to it"
    )


def _is_concrete(address: str) -> bool:
    try:
        return not ipaddress.ip_address(address).is_unspecified
    except ValueError:
        return False
