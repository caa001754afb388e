"""A role's revision: all that shapes its pods, and what is known of it. A ControllerRevision stores it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import msgspec

from kvbaton.operator.names import Object, Owner, digest
from kvbaton.operator.settings import Settings, image_kind
from kvbaton.protocol.cluster import ADMITTED, REVISION, ROLE
from kvbaton.protocol.descriptor import Role, peer_of
from kvbaton.protocol.probe import ProbeResult
from kvbaton.protocol.transfer import CodecSetting
from kvbaton.spec.deployment import Spec
from kvbaton.spec.speculation import has_draft

NOTES = "kvbaton.io/notes"

# The fields that reach an engine's pod as they are. A change to any other restarts nothing.
_SHARED: dict[str, Any] = {
    "model": True,
    "served_name": True,
    "deterministic": True,
    "image_pull_secrets": True,
    "weights": True,
    "shared_memory": True,
    "network": True,
    "startup_seconds": True,
    "drain_seconds": True,
    "pod_template": True,
    "kv_transfer": {"connector", "transport"},
    "scheduling": {"gang", "queue"},
}
_OWN = {
    "tensor_parallel",
    "pipeline_parallel",
    "data_parallel",
    "expert_parallel",
    "nodes",
    "executor",
    "pod_template",
    "extra_connectors",
    "kv_cache",
    "kv_scales",
}


class Probe(msgspec.Struct, frozen=True):
    pair: str  # the two revisions and the codec
    time: float
    result: ProbeResult
    failures: int = 0  # in a row, of this pair


class Pass(msgspec.Struct, frozen=True):
    time: float
    codec: CodecSetting


class Failure(msgspec.Struct, frozen=True):
    attempt: str  # the pair, and the limits that it was tried under
    cause: str


class Notes(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A rollout's whole memory, so that a restarted operator goes on where the last one stopped."""

    default_image: str = ""  # the kind of image, where the spec left the choice to the operator
    passed: Pass | None = None  # the last probe through it that passed
    displacing: float = 0  # since when it has had the place of engines that served, to be tried in
    failure: Failure | None = None  # why it gave that place back
    probe: Probe | None = None  # the last one, kept on decode's revision


@dataclass(frozen=True)
class Revision:
    role: Role
    id: str
    number: int  # rises with each new revision of the role
    data: Object  # the part of the spec that shapes the role's pods
    admitted: bool = False
    notes: Notes = field(default_factory=Notes)

    @property
    def spec(self) -> Spec:
        return _parsed(msgspec.json.encode(self.data))

    @property
    def recency(self) -> tuple[float, int]:
        """The last of each role by this measure were probed together, so they can pair."""
        return self.notes.passed.time if self.notes.passed else 0, self.number

    def noting(self, **changes: Any) -> "Revision":
        return replace(self, notes=msgspec.structs.replace(self.notes, **changes))

    def name(self, owner: Owner) -> str:
        return f"{owner.stem}-{self.role}-{self.id}"

    def record(self, owner: Owner) -> Object:
        labels = {ROLE: self.role, REVISION: self.id, ADMITTED: str(self.admitted).lower()}
        notes = {NOTES: msgspec.json.encode(self.notes).decode()}
        return {
            "apiVersion": "apps/v1",
            "kind": "ControllerRevision",
            "metadata": owner.metadata(self.name(owner), labels) | {"annotations": notes},
            "revision": self.number,
            "data": {"spec": self.data},
        }

    @classmethod
    def read(cls, record: Object) -> "Revision":
        labels = record["metadata"]["labels"]
        notes = msgspec.json.decode(record["metadata"].get("annotations", {}).get(NOTES, "{}"), type=Notes)
        admitted = labels[ADMITTED] == "true"
        return cls(
            labels[ROLE], labels[REVISION], record["revision"], record["data"]["spec"], admitted, notes
        )


@lru_cache(maxsize=4096)
def _parsed(data: bytes) -> Spec:
    """Each engine needs its revision's spec in every pass, and parsing it would be most of the pass."""
    return Spec.model_validate(msgspec.json.decode(data))


def target(spec: Spec, role: Role, known: Iterable[Revision], settings: Settings) -> Revision:
    """The revision that the spec asks for. `known` holds those of both roles."""
    known = sorted(known, key=lambda revision: revision.number, reverse=True)
    chosen, kind = spec.workers(role).image or spec.image, image_kind(spec)
    # A default that has served is kept, so a new chart restarts nothing. One that never worked is not.
    proven = (each.data["image"] for each in known if each.admitted and each.notes.default_image == kind)
    data = _shaping(spec, role) | {"image": chosen or next(proven, settings.images[kind])}
    own = [revision for revision in known if revision.role == role]
    new = Revision(role, digest(data), own[0].number + 1 if own else 1, data)
    found = next((revision for revision in own if revision.id == new.id), new)
    return found.noting(default_image="" if chosen else kind)


def _shaping(spec: Spec, role: Role) -> Object:
    """Defaults are left out, so a field that a later version adds changes no revision."""
    merged = spec.model_copy(
        update={
            "engine_args": spec.args_of(role),
            "env": spec.env_of(role),
            "resources": spec.resources_of(role),
        }
    )
    accelerator = spec.accelerator or "ascend"
    include: dict[str, Any] = _SHARED | {"engine_args": True, "env": True, "resources": True, role: _OWN}
    include |= {"hidden_states": True} if role == "prefill" else {}
    include |= {"draft_weights": True} if has_draft(spec.args_of(role)) else {}
    if accelerator == "ascend":
        include |= {"ascend": True}
        if spec.router.split == "never":  # its engines then have no connector
            include |= {"router": {"split"}}
        if spec.kv_transfer.is_upstream:  # that connector is told both roles' sizes
            include |= {peer_of(role): {"tensor_parallel", "pipeline_parallel"}}
    data = merged.model_dump(mode="json", include=include, exclude_defaults=True)
    return {name: value for name, value in data.items() if value != {}} | {"accelerator": accelerator}
