"""An engine's pod: its command, devices, volumes and variables."""

import math
import posixpath

from kvbaton.operator import containers
from kvbaton.operator.containers import from_field, from_secret, http_probe, literal
from kvbaton.operator.names import Object, Owner
from kvbaton.protocol.cluster import (
    ENGINE_PORT_NAME,
    ENGINE_PORTS,
    HEALTH_PATH,
    NODE_RANK,
    POD_INDEX,
    POD_IP,
    READY_PATH,
)
from kvbaton.protocol.descriptor import Role, peer_of
from kvbaton.spec.connector import connector_ports
from kvbaton.spec.deployment import Spec
from kvbaton.spec.devices import device_env
from kvbaton.spec.flags import has_flag
from kvbaton.spec.pods import HiddenStates, KvScales, Volume
from kvbaton.spec.speculation import with_draft_in

CONTAINER = "engine"

_WEIGHTS_PATH = "/models"
_DRAFT_PATH = "/draft"
_SCALES_PATH = "/scales"
_STATES_PATH = "/hidden-states"
_CACHE_PATH = "/cache"
_STARTUP_PERIOD = 2

# The node's driver, and the NPUs' addresses for HCCL. With a type, a missing one is reported and not made.
_ASCEND_PATHS = {
    "ascend-driver": ("/usr/local/Ascend/driver", "Directory"),
    "ascend-dcmi": ("/usr/local/dcmi", "Directory"),
    "ascend-smi": ("/usr/local/bin/npu-smi", "File"),
    "ascend-install": ("/etc/ascend_install.info", "File"),
    "ascend-hccn": ("/etc/hccn.conf", "File"),
}


def as_in_pod(spec: Spec, role: Role) -> Spec:
    """A pod is given a model and flags, so its weights' place and its served name become those."""
    model = _WEIGHTS_PATH if spec.weights.on_volume else spec.model
    name, flags = spec.served_name or spec.model, spec.args_of(role)
    if name != model and not has_flag(flags, "--served-model-name"):
        flags = ("--served-model-name", name, *flags)
    if spec.draft_weights:
        flags = with_draft_in(_DRAFT_PATH, flags)
    if (states := spec.hidden_states) and states.on_volume:
        folder = posixpath.normpath(f"{_STATES_PATH}/{states.path}")
        states = HiddenStates.model_construct(layers=states.layers, path=folder)
    own = spec.workers(role).model_copy(update={"engine_args": ()})
    if role == "decode" and (scales := spec.decode.kv_scales) and scales.on_volume:
        mounted = KvScales.model_construct(path=f"{_SCALES_PATH}/{scales.path}")
        own = own.model_copy(update={"kv_scales": mounted})
    update = {"model": model, "served_name": None, "engine_args": flags, "hidden_states": states, role: own}
    return spec.model_copy(update=update)


def engine_pod(owner: Owner, spec: Spec, role: Role, *, group: str, port: int, metadata: Object) -> Object:
    """`spec` is a revision's, in which the image and the accelerator are settled."""
    workers, device, ranks = spec.workers(role), _device(spec), spec.ranks_per_node(role)
    volumes, mounts = _volumes(spec)
    # Declared, a host's ports keep the scheduler from placing two engines that want the same ones together.
    fixed = {*range(port + 2, port + ENGINE_PORTS), *connector_ports(spec, role, port)}
    others = sorted(fixed) if spec.network.host else ()
    cpu = {"cpu": f"{250 * ranks}m", "memory": f"{2 * ranks}Gi"}
    container = {
        "name": CONTAINER,
        "image": spec.image,
        "args": _args(owner, as_in_pod(spec, role), role, group, port),
        "env": _env(owner, spec, role),
        "ports": [
            {"name": ENGINE_PORT_NAME, "containerPort": port},
            {"name": "control", "containerPort": port + 1},
            *({"containerPort": other} for other in others),
        ],
        "resources": containers.amounts(
            spec.resources_of(role),
            requests={} if device else cpu,
            limits={device: str(ranks)} if device else {},
        ),
        "volumeMounts": mounts,
        "startupProbe": http_probe(
            READY_PATH, period=_STARTUP_PERIOD, failures=math.ceil(spec.startup_seconds / _STARTUP_PERIOD)
        ),
        "readinessProbe": http_probe(READY_PATH, period=2, failures=3),
        "livenessProbe": http_probe(HEALTH_PATH, period=10, failures=6),
    }
    if spec.kv_transfer.transport == "rdma":
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}  # to pin the unified buffer
    pod: Object = {"automountServiceAccountToken": False, "volumes": volumes}
    if device:
        pod["tolerations"] = [{"key": device, "operator": "Exists", "effect": "NoSchedule"}]
    if spec.network.host:
        pod |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    if spec.scheduling.gang == "volcano":
        pod["schedulerName"] = "volcano"
        metadata = metadata | {"annotations": {"scheduling.k8s.io/group-name": group}}
    return containers.pod_template(spec, container, pod, metadata, (spec.pod_template, workers.pod_template))


def _device(spec: Spec) -> str | None:
    return {"ascend": spec.ascend.resource_name, "cuda": "nvidia.com/gpu"}.get(spec.accelerator or "")


def _args(owner: Owner, spec: Spec, role: Role, group: str, port: int) -> list[str]:
    """A resource keeps its image when the operator is upgraded, so a new flag may be passed only if set."""
    workers = spec.workers(role)
    leader = f"{group}-0.{owner.engines_service}.{owner.namespace}.svc"
    place = ("--node-rank", f"$({NODE_RANK})", "--leader", leader)
    return [
        *(role, literal(spec.model)),
        *("--tp", str(workers.tensor_parallel), "--dp", str(workers.data_parallel)),
        *(("--pp", str(workers.pipeline_parallel)) if workers.pipeline_parallel > 1 else ()),
        *(["--expert-parallel"] if workers.expert_parallel else []),
        *("--nodes", str(workers.nodes), *(place if workers.nodes > 1 else ())),
        *("--executor", workers.executor),
        *("--accelerator", str(spec.accelerator), "--transport", spec.kv_transfer.transport),
        *_connector_args(spec, role),
        *(["--deterministic"] if spec.deterministic else []),
        *(_cache_args(spec) if role == "decode" else _states_args(spec)),
        *(("--interface", spec.network.interface) if spec.network.interface else ()),
        *("--host", f"$({POD_IP})", "--port", str(port), "--control-port", str(port + 1)),
        *("--drain-seconds", str(spec.drain_seconds)),
        *("--", *map(literal, spec.engine_args)),
    ]


def _connector_args(spec: Spec, role: Role) -> list[str]:
    args = [] if spec.has_connector else ["--split", spec.router.split]
    if spec.kv_transfer.is_upstream:
        args += ["--connector", spec.kv_transfer.connector]
        if spec.accelerator == "ascend":
            peer = spec.workers(peer_of(role))
            args += ["--peer-tp", str(peer.tensor_parallel)]
            args += ["--peer-pp", str(peer.pipeline_parallel)] if peer.pipeline_parallel > 1 else []
    for extra in spec.workers(role).extra_connectors:
        args += ["--extra-connector", literal(extra.model_dump_json(exclude_defaults=True))]
    return args


def _cache_args(spec: Spec) -> list[str]:
    args = [] if spec.decode.kv_cache == "auto" else ["--decode-kv-cache", spec.decode.kv_cache]
    if scales := spec.decode.kv_scales:
        args += ["--decode-kv-scales", literal(scales.path)]
    return args


def _states_args(spec: Spec) -> list[str]:
    if not (states := spec.hidden_states):
        return []
    layers = ",".join(map(str, states.layers))
    return ["--hidden-states-layers", layers, "--hidden-states-folder", literal(states.path)]


def _env(owner: Owner, spec: Spec, role: Role) -> list[Object]:
    defaults = {"HF_HOME": f"{_CACHE_PATH}/huggingface", **device_env(spec)}
    env = containers.own_env(owner) + [{"name": name, "value": value} for name, value in defaults.items()]
    if spec.workers(role).nodes > 1:
        env.append(from_field(NODE_RANK, f"metadata.labels['{POD_INDEX}']"))
    if token := spec.weights.token_secret:
        env.append(from_secret("HF_TOKEN", token.name, token.key))
    for each in spec.env_of(role):
        source = {"valueFrom": each.value_from} if each.value_from else {"value": literal(each.value or "")}
        env.append({"name": each.name, **source})
    return list({variable["name"]: variable for variable in env}.values())


def _volumes(spec: Spec) -> tuple[list[Object], list[Object]]:
    """The pod's volumes, and the container's mounts."""
    found: dict[str, tuple[Object, Object]] = {
        "shm": (
            {"emptyDir": {"medium": "Memory", "sizeLimit": spec.shared_memory}},
            {"mountPath": "/dev/shm"},
        ),
        # Outlives the container, so a restarted engine does not fetch its model again.
        "cache": ({"emptyDir": {}}, {"mountPath": _CACHE_PATH}),
    }
    weights, draft = spec.weights, spec.draft_weights
    places: dict[str, tuple[Volume | None, Object]] = {
        "weights": (weights, _read_only(_WEIGHTS_PATH, weights.sub_path)),
        "draft": (draft, _read_only(_DRAFT_PATH, draft.sub_path if draft else None)),
        "scales": (spec.decode.kv_scales, _read_only(_SCALES_PATH)),
        "hidden-states": (spec.hidden_states, {"mountPath": _STATES_PATH}),
    }
    theirs = {name: (_source(at), mount) for name, (at, mount) in places.items() if at and at.on_volume}
    if "weights" in theirs:  # another order would change the pods of engines that are running
        found["weights"] = theirs.pop("weights")
    if spec.accelerator == "ascend":
        for name, (path, kind) in _ASCEND_PATHS.items():
            found[name] = {"hostPath": {"path": path, "type": kind}}, _read_only(path)
    sources = {name: source for name, (source, _) in found.items()}
    mounts = [{"name": name, **mount} for name, (_, mount) in found.items()]
    for name, (source, mount) in theirs.items():
        # A pod that lists one claim as two volumes never starts.
        volume = next((other for other in sources if sources[other] == source), name)
        sources[volume] = source
        mounts.append({"name": volume, **mount})
    written = {mount["name"] for mount in mounts if not mount.get("readOnly")}
    for name, source in sources.items():
        if "persistentVolumeClaim" in source and name not in written:
            source["persistentVolumeClaim"]["readOnly"] = True
    return [{"name": name, **source} for name, source in sources.items()], mounts


def _read_only(path: str, sub_path: str | None = None) -> Object:
    return {"mountPath": path, "readOnly": True} | ({"subPath": sub_path} if sub_path else {})


def _source(place: Volume) -> Object:
    if claim := place.persistent_volume_claim:
        return {"persistentVolumeClaim": {"claimName": claim}}
    return {"hostPath": {"path": place.host_path, "type": "Directory"}}
