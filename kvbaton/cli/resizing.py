"""The manifest of a plan: the user's own with other counts, or a new one for the engines that were measured.

The user's is edited as YAML's nodes, so that every other value stays as it was typed.
"""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from kvbaton.capacity.speeds import RoleSpeeds, Speeds
from kvbaton.spec.deployment import API_VERSION, KIND, Spec
from kvbaton.spec.manifest import parse_manifest, parse_resource

_TAG = "tag:yaml.org,2002:"
_Pairs = dict[str, tuple[yaml.Node, yaml.Node]]


def as_measured(model: str, speeds: Speeds, *, splits: bool = True) -> bytes:
    def workers(role: RoleSpeeds) -> dict[str, Any]:
        sizes = zip(("tensorParallel", "pipelineParallel", "dataParallel"), role.sizes, strict=True)
        flags = ["--max-num-seqs", str(role.seats), "--max-num-batched-tokens", str(role.step_tokens)]
        return {"replicas": 1, **{name: size for name, size in sizes if size > 1}, "engineArgs": flags}

    spec = {
        "model": model,
        "accelerator": speeds.accelerator,
        "engineArgs": ["--max-model-len", str(speeds.max_model_len)],
        "prefill": workers(speeds.prefill) if splits and speeds.prefill else None,
        "decode": workers(speeds.decode),
    }
    stated = {name: value for name, value in spec.items() if value is not None}
    resource = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": _name(model)}, "spec": stated}
    return yaml.safe_dump(resource, sort_keys=False, default_flow_style=None, width=110).encode()


def checked(manifest: bytes) -> tuple[bytes, Spec]:
    """With its spec, if a cluster would take it once it had a name."""
    spec = parse_manifest(manifest)
    resized(manifest, spec, spec.prefill.replicas if "prefill" in spec.roles else 0, spec.decode.replicas)
    return manifest, spec


def resized(manifest: bytes, spec: Spec, prefill: int, decode: int) -> str:
    """`spec` is that of `manifest`. With no `prefill`, it does not split. Other documents are kept.

    It raises if a cluster would refuse the result.
    """
    changes: dict[str, object] = {"spec.decode.replicas": decode}
    if prefill:
        changes["spec.prefill.replicas"] = prefill
        if spec.router.split == "never":
            changes["spec.router.split"] = "always"
    else:
        changes["spec.router.split"] = "never"
        if spec.autoscaling and spec.autoscaling.prefill:
            changes["spec.autoscaling.prefill" if spec.autoscaling.decode else "spec.autoscaling"] = None
    documents = []
    for node in yaml.compose_all(manifest, yaml.SafeLoader):
        if _at(node, "kind") == KIND:
            if not _at(node, "metadata", "name"):
                changes["metadata.name"] = _name(spec.model)
            for path, value in changes.items():
                node = _with(node, path.split("."), value)
        if node.tag != _TAG + "null":
            documents.append(node)
    text: str = yaml.serialize_all(documents, Dumper=yaml.SafeDumper, allow_unicode=True, width=2**20)
    parse_resource(text.encode())
    return text


def _name(model: str) -> str:
    """Short, since the names of pods are made from it, and from a letter on, as a Service's must be."""
    words = re.sub("[^a-z0-9]+", "-", model.rstrip("/").rpartition("/")[2].lower())
    return words.lstrip("-0123456789")[:32].rstrip("-") or "model"


def _pairs(node: yaml.Node | None) -> _Pairs:
    """A mapping's keys and values, with those that `<<` brings in."""
    found: _Pairs = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if key.tag == _TAG + "merge":
            for merged in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                found |= {name: pair for name, pair in _pairs(merged).items() if name not in found}
        else:
            found[str(key.value)] = key, value
    return found


def _at(node: yaml.Node, *path: str) -> object:
    for name in path:
        if name not in (pairs := _pairs(node)):
            return None
        node = pairs[name][1]
    return None if node.tag == _TAG + "null" else node.value


def _with(node: yaml.Node | None, path: Sequence[str], value: object) -> yaml.Node:
    """A copy, since an alias may share the node with the other role. None removes the field."""
    represent = yaml.representer.SafeRepresenter().represent_data
    if not path:
        return represent(value)
    pairs, name = _pairs(node), path[0]
    key, old = pairs.get(name, (represent(name), None))
    pairs[name] = key, _with(old, path[1:], value)
    if value is None and len(path) == 1:
        del pairs[name]
    return yaml.MappingNode(_TAG + "map", list(pairs.values()), flow_style=getattr(node, "flow_style", False))
