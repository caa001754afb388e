"""What a resource that was written for a cluster means on this machine."""

import ipaddress
import os
from pathlib import Path

from kvbaton.cli import report
from kvbaton.cli.installation import installed_accelerator
from kvbaton.errors import KvbatonError
from kvbaton.protocol.cluster import API_KEY_VARIABLE
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.pods import KvScales, Network, Weights


def without_cluster(spec: Spec) -> Spec:
    """Weights come from the folder that pods would mount, if this machine has it, under the same name."""
    spec = spec.model_copy(update={"accelerator": spec.accelerator or installed_accelerator()})
    spec = spec.model_copy(update={"network": Network()})  # it names the interface of a cluster's nodes
    spec = _with_local_scales(spec)
    weights = spec.weights
    if weights.token_secret and not os.environ.get("HF_TOKEN"):
        _warn("weights.tokenSecret names a Secret, which only a cluster has: set HF_TOKEN in its place")
    if not weights.on_volume:
        return spec
    folder = Path(weights.host_path, weights.sub_path or "") if weights.host_path else None
    update: dict[str, object] = {"weights": Weights()}
    if folder and os.path.isdir(folder):
        update |= {"model": str(folder), "served_name": spec.served_name or spec.model}
    else:
        place = f"the folder {folder}" if folder else f"the claim {weights.persistent_volume_claim}"
        _warn(f"{place} is not on this machine, so the weights come from {spec.model}")
    return spec.model_copy(update=update)


def _with_local_scales(spec: Spec) -> Spec:
    stated = spec.decode.kv_scales
    if stated is None or not stated.on_volume:
        return spec
    scales = None
    if stated.host_path and os.path.isdir(stated.host_path):
        scales = KvScales.model_construct(path=os.path.join(stated.host_path, stated.path))
    else:
        claim = stated.persistent_volume_claim
        place = f"the claim {claim}" if claim else f"the folder {stated.host_path}"
        _warn(f"{place} is not on this machine, so decode.kvScales is left out")
    return spec.model_copy(update={"decode": spec.decode.model_copy(update={"kv_scales": scales})})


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


def check_front_door(spec: Spec, address: str, api_key: str | None) -> None:
    """A file that asks for a key must never open the router to the network without one."""
    if not spec.api_key_secret or api_key:
        return
    fault = "apiKeySecret names a Secret, which only a cluster has"
    cure = f"set {API_KEY_VARIABLE} or give --api-key"
    if not ipaddress.ip_address(address).is_loopback:
        raise KvbatonError(f"{fault}, and {address} would be open to anyone: {cure}")
    _warn(f"{fault}, so the router checks no key: {cure}")


def _warn(message: str) -> None:
    report.complain("warning", message)
