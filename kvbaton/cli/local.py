"""What a resource that was written for a cluster means on this machine."""

import ipaddress
import os
from pathlib import Path
from typing import get_args

from kvbaton.cli import report
from kvbaton.cli.installation import installed_accelerator
from kvbaton.errors import KvbatonError
from kvbaton.protocol.cluster import API_KEY_VARIABLE
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.pods import HiddenStates, KvScales, Network, Volume, Weights
from kvbaton.spec.speculation import with_draft_in


def without_cluster(spec: Spec) -> Spec:
    """Weights come from the folder that pods would mount, if this machine has it, under the same name."""
    spec = spec.model_copy(update={"accelerator": spec.accelerator or installed_accelerator()})
    spec = spec.model_copy(update={"network": Network()})  # it names the interface of a cluster's nodes
    spec = _with_local_states(_with_local_draft(_with_local_scales(spec)))
    weights = spec.weights
    if weights.token_secret and not os.environ.get("HF_TOKEN"):
        _warn("weights.tokenSecret names a Secret, which only a cluster has: set HF_TOKEN in its place")
    if not weights.on_volume:
        return spec
    update: dict[str, object] = {"weights": Weights()}
    if folder := _folder(weights, weights.sub_path, f"the weights come from {spec.model}"):
        update |= {"model": folder, "served_name": spec.served_name or spec.model}
    return spec.model_copy(update=update)


def _with_local_scales(spec: Spec) -> Spec:
    stated = spec.decode.kv_scales
    if stated is None or not stated.on_volume:
        return spec
    folder = _folder(stated, None, "decode.kvScales is left out")
    scales = KvScales.model_construct(path=os.path.join(folder, stated.path)) if folder else None
    return spec.model_copy(update={"decode": spec.decode.model_copy(update={"kv_scales": scales})})


def _with_local_draft(spec: Spec) -> Spec:
    if (draft := spec.draft_weights) is None:
        return spec
    update: dict[str, object] = {"draft_weights": None}
    if folder := _folder(draft, draft.sub_path, "the draft is the model that --speculative-config names"):
        update["engine_args"] = ()
        for role in get_args(Role):
            args = with_draft_in(folder, spec.args_of(role))
            update[role] = spec.workers(role).model_copy(update={"engine_args": args})
    return spec.model_copy(update=update)


def _with_local_states(spec: Spec) -> Spec:
    """Clients are told the files' paths, and do not share the engine's working directory."""
    if (stated := spec.hidden_states) is None:
        return spec
    states = None
    if folder := _folder(stated, None, "hiddenStates is left out") if stated.on_volume else os.getcwd():
        states = HiddenStates.model_construct(layers=stated.layers, path=str(Path(folder, stated.path)))
    return spec.model_copy(update={"hidden_states": states})


def _folder(volume: Volume, sub_path: str | None, otherwise: str) -> str | None:
    """The folder that pods would mount, or else a warning."""
    folder = str(Path(volume.host_path, sub_path or "")) if volume.host_path else None
    if folder and os.path.isdir(folder):
        return folder
    place = f"the folder {folder}" if folder else f"the claim {volume.persistent_volume_claim}"
    _warn(f"{place} is not on this machine, so {otherwise}")
    return None


def at_fixed_size(spec: Spec) -> Spec:
    """Each role gets the engines that the operator would start it with."""
    if spec.autoscaling is None:
        return spec
    counts = {role: spec.within_range(role, spec.workers(role).replicas) for role in spec.roles}
    told = " and ".join(f"{count} {role}" for role, count in counts.items())
    _warn(f"autoscaling needs a cluster's operator, so here the engines stay at {told}")
    sized = {role: spec.workers(role).model_copy(update={"replicas": n}) for role, n in counts.items()}
    return spec.model_copy(update={"autoscaling": None} | sized)


def on_one_node(spec: Spec, role: Role) -> Spec:
    workers = spec.workers(role)
    if workers.nodes == 1:
        return spec
    ranks = spec.ranks(role)
    _warn(f"{role}.nodes is {workers.nodes}, but here each engine runs its {ranks} ranks on one node")
    return spec.model_copy(update={role: workers.model_copy(update={"nodes": 1})})


def environment(spec: Spec, role: Role) -> dict[str, str]:
    """To lay over the caller's own, which stands in for the cluster's Secrets and ConfigMaps."""
    env = {}
    for variable in spec.env_of(role):
        if variable.value_from is None:
            env[variable.name] = variable.value or ""
        elif variable.name not in os.environ:
            _warn(
                f"{role} runs without {variable.name}, whose valueFrom needs a cluster: set it in your shell"
            )
    return env


def check_front_door(spec: Spec, address: str, *, keyed: bool) -> None:
    """A file that asks for a key must never open the router to the network without one."""
    if not spec.api_key_secret or keyed:
        return
    fault = "apiKeySecret names a Secret, which only a cluster has"
    cure = f"set {API_KEY_VARIABLE}, or give --api-key or --api-key-file"
    if not ipaddress.ip_address(address).is_loopback:
        raise KvbatonError(f"{fault}, and {address} would be open to anyone: {cure}")
    _warn(f"{fault}, so the router checks no key: {cure}")


def _warn(message: str) -> None:
    report.complain("warning", message)
