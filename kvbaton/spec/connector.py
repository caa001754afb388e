"""Which connectors an engine loads, as vLLM's `--kv-transfer-config`, and what else they need."""

import json

from kvbaton.errors import KvbatonError
from kvbaton.protocol.cluster import ENGINE_PORTS
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.combinations import ASCEND_ALONE, ASCEND_UPSTREAM, ASCEND_UPSTREAM_STAGES
from kvbaton.spec.deployment import ExtraConnector, Spec
from kvbaton.spec.flags import keeps_no_stats

_OURS = {
    "prefill": ("PrefillConnector", "kvbaton.prefill_worker.connector"),
    "decode": ("DecodeConnector", "kvbaton.decode_worker.connector"),
}
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}

# Where vLLM's connector lists prefill's ranks, counted from the port of the API, after those of `group`.
_DIRECTORY = 6
# vllm-ascend's connector takes a port for each rank. These lie above Mooncake's and the kernel's own choices,
# and leave room for 1,024 ranks. Engines that can share a node have at most 16 ranks on it.
_KV_PORTS = range(61000, 64456, 16)

Config = dict[str, object]


def transfer_flags(spec: Spec, role: Role, port: int, roll: str | None) -> tuple[str, ...]:
    """`port` is that of the API, and `roll` where the schedulers of data-parallel ranks meet."""
    if not spec.has_connector:
        if not ASCEND_ALONE.holds(spec):
            raise KvbatonError(ASCEND_ALONE.message)
        return ()
    main = _upstream(spec, role, port) if spec.kv_transfer.is_upstream else _ours(spec, role, roll)
    config = main
    if extras := spec.workers(role).extra_connectors:
        # vLLM loads from the first connector that has tokens, and up to 0.32 carries only its handshake.
        children = [main, *(_extra(extra, role) for extra in extras)]
        config = _connector("MultiConnector", None, _KV_ROLES[role], {"connectors": children})
    config = config | {"kv_load_failure_policy": "fail"}  # the router owns every retry
    return "--kv-transfer-config", json.dumps(config)


def middleware(spec: Spec) -> str:
    upstream = spec.kv_transfer.is_upstream or not spec.has_connector
    return "kvbaton.engine.upstream.UpstreamRoutes" if upstream else "kvbaton.engine.routes.WorkerRoutes"


def connector_ports(spec: Spec, role: Role, port: int) -> range:
    """The fixed ports on which the connector listens. Ours has none."""
    if not spec.kv_transfer.is_upstream or role != "prefill":
        return range(0)
    if spec.accelerator == "ascend":
        return range(_kv_port(port), _kv_port(port) + spec.ranks("prefill"))
    return range(port + _DIRECTORY, port + _DIRECTORY + 1)


def connector_env(spec: Spec, role: Role, port: int) -> dict[str, str]:
    if not spec.kv_transfer.is_upstream or spec.accelerator == "ascend":
        return {}
    env = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(port + _DIRECTORY)} if role == "prefill" else {}
    # The protocol that Mooncake is asked for chooses nothing.
    return env | ({"MC_FORCE_TCP": "1"} if spec.kv_transfer.transport == "tcp" else {})


def _ours(spec: Spec, role: Role, roll: str | None) -> Config:
    extra: Config = {"transport": spec.kv_transfer.transport}
    if roll:
        extra["roll"] = {"address": roll, "ranks": spec.workers(role).data_parallel}
    if role == "prefill" and spec.hidden_states:
        extra["hidden_states_folder"] = spec.hidden_states.path
    return _connector(*_OURS[role], _KV_ROLES[role], extra)


def _upstream(spec: Spec, role: Role, port: int) -> Config:
    args = spec.args_of(role)
    if keeps_no_stats(args):
        raise KvbatonError(
            "under the upstream connector, only vLLM's gauges tell a draining worker that its hand-overs "
            "have ended: remove --disable-log-stats"
        )
    if connector_ports(spec, role, port).stop > 2**16:
        raise KvbatonError(f"the upstream connector needs ports above {port} too: give a lower --port")
    if spec.accelerator == "ascend":
        if not ASCEND_UPSTREAM.holds(spec):
            raise KvbatonError(f"{ASCEND_UPSTREAM.message} (--tp and --peer-tp, for one worker)")
        if not ASCEND_UPSTREAM_STAGES.holds(spec):
            raise KvbatonError(ASCEND_UPSTREAM_STAGES.message)
        # Each role checks its own sizes. Of the other's, the connector reads only the TP and PP sizes.
        sizes: Config = {
            name: {"tp_size": workers.tensor_parallel, "dp_size": workers.data_parallel}
            | ({"pp_size": workers.pipeline_parallel} if workers.pipeline_parallel > 1 else {})
            for name, workers in (("prefill", spec.prefill), ("decode", spec.decode))
        }
        return _connector("MooncakeConnectorV1", None, _KV_ROLES[role], sizes) | {"kv_port": _kv_port(port)}
    module = None if spec.accelerator == "cuda" else "kvbaton.engine.cpu_mooncake"
    protocol = "tcp" if spec.kv_transfer.transport == "tcp" else "rdma"
    return _connector("MooncakeConnector", module, _KV_ROLES[role], {"mooncake_protocol": protocol})


def _kv_port(port: int) -> int:
    """Engines whose APIs are `ENGINE_PORTS` apart get neighbouring ranges."""
    return _KV_PORTS[port // ENGINE_PORTS % len(_KV_PORTS)]


def _extra(extra: ExtraConnector, role: Role) -> Config:
    return _connector(extra.name, extra.module, extra.kv_role or _KV_ROLES[role], extra.config)


def _connector(name: str, module: str | None, kv_role: str, extra: Config) -> Config:
    path = {"kv_connector_module_path": module} if module else {}
    return {"kv_connector": name, **path, "kv_role": kv_role, "kv_connector_extra_config": extra}
