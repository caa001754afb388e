"""The names, labels and owner of all that is made for one resource."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from kvbaton.protocol.cluster import DEPLOYMENT, MANAGED_BY, MANAGER, ROLE
from kvbaton.spec.deployment import API_VERSION, KIND

Object = dict[str, Any]  # as the API server sends and takes it

PAUSED = "kvbaton.io/paused"

# A StatefulSet's name may have 52 characters, of which the role, the revision and the slot take up to 24.
_STEM_LENGTH = 28
_SERVICE_NAME = re.compile(r"[a-z]([-a-z0-9]*[a-z0-9])?")
# Taken as they are, these names could collide with another resource's headless Service or shortened name.
_RESERVED = re.compile(r".*-(engines|[0-9a-f]{8})")
_REVISION = "-(prefill|decode)-[0-9a-f]{8}"
_SUFFIXES = {
    "ControllerRevision": _REVISION,
    "StatefulSet": rf"{_REVISION}-\d+",
    "PodGroup": rf"{_REVISION}-\d+",
    "Pod": rf"({_REVISION}-\d+-\d+|-router-\w+-\w+)",
}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def stem(name: str) -> str:
    """What a resource's objects are named after: its own name wherever that is valid and cannot collide."""
    if len(name) <= _STEM_LENGTH and _SERVICE_NAME.fullmatch(name) and not _RESERVED.fullmatch(name):
        return name
    readable = re.sub(r"[^a-z0-9]+", "-", name).lstrip("-0123456789")[: _STEM_LENGTH - 9].rstrip("-")
    return f"{readable or 'model'}-{digest(name)}"


def seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(frozen=True)
class Owner:
    """One ModelDeployment."""

    name: str
    namespace: str
    uid: str = ""  # empty where it is on no cluster

    @classmethod
    def of(cls, resource: Object) -> "Owner":
        metadata = resource["metadata"]
        return cls(metadata["name"], metadata["namespace"], metadata.get("uid", ""))

    @cached_property
    def stem(self) -> str:
        return stem(self.name)

    @property
    def engines_service(self) -> str:
        return f"{self.stem}-engines"

    @property
    def secret(self) -> str:
        return f"{self.stem}-peers"

    @property
    def reference(self) -> Object:
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}

    def selector(self, role: str | None = None) -> dict[str, str]:
        return {DEPLOYMENT: self.stem} | ({ROLE: role} if role else {})

    def labels(self, role: str | None = None) -> dict[str, str]:
        return {MANAGED_BY: MANAGER} | self.selector(role)

    def metadata(self, name: str, labels: dict[str, str] | None = None) -> Object:
        """Of a child. Kubernetes deletes it with its owner, so no finalizer is needed."""
        owners = {"ownerReferences": [self.reference | {"controller": True}]} if self.uid else {}
        return {"name": name, "namespace": self.namespace, "labels": self.labels() | (labels or {}), **owners}

    def claims(self, found: Object) -> bool:
        """Whether an object is ours to change. A user's own is not, though it may share a name or a label."""
        metadata = found["metadata"]
        owners = [(each["kind"], each["name"]) for each in metadata.get("ownerReferences", ())]
        if (KIND, self.name) in owners:
            return True
        labels = metadata.get("labels", {})
        # Pods and PodGroups belong to our workloads. The rest is adopted if a deletion left it an orphan.
        if owners and found["kind"] not in ("Pod", "PodGroup"):
            return False
        return self.labels().items() <= labels.items() and self._would_name(found["kind"], metadata["name"])

    def outlives(self, child: Object) -> bool:
        """Whether it belonged to a deleted resource of the same name, so that Kubernetes will collect it."""
        owners = child["metadata"].get("ownerReferences", ())
        return any(each["kind"] == KIND and each["uid"] != self.uid for each in owners)

    def _would_name(self, kind: str, name: str) -> bool:
        return (
            re.fullmatch(self.stem + _SUFFIXES.get(kind, "(-engines|-prefill|-decode|-router)?"), name)
            is not None
        )
