"""The parts of the resource that say where pods run and what they are given."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from kvbaton.protocol.routes import SECRET_VARIABLE
from kvbaton.spec.section import Section

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_QUANTITY = r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$"

ObjectName = Annotated[str, Field(max_length=253, pattern=rf"^{_LABEL}(\.{_LABEL})*$")]
Quantity = Annotated[str, Field(max_length=32, pattern=_QUANTITY)]
# Kubernetes' own structure, which the API server judges when the operator applies it.
Verbatim = dict[str, Any]

OWN_VARIABLES = (SECRET_VARIABLE, "KVBATON_POD_IP", "KVBATON_NODE_RANK")


class Reference(Section):
    name: ObjectName = Field(description="The name of a Secret in the resource's namespace.")


class SecretKey(Reference):
    key: str = Field(max_length=253, pattern=r"^[-._a-zA-Z0-9]+$", description="The key within the Secret.")


class Variable(Section):
    name: str = Field(max_length=253, pattern=r"^[-._a-zA-Z][-._a-zA-Z0-9]*$", description="Its name.")
    value: str | None = Field(default=None, description="Its value.")
    value_from: Verbatim | None = Field(default=None, description="Where its value comes from, as in a pod.")

    @field_validator("name")
    @classmethod
    def _is_not_ours(cls, name: str) -> str:
        if name in OWN_VARIABLES:
            raise ValueError(f"kvbaton sets {name} itself; remove it")
        return name

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.value is not None and self.value_from is not None:
            raise ValueError("set value or valueFrom, not both")
        return self


def _distinct(variables: tuple[Variable, ...]) -> tuple[Variable, ...]:
    names = [variable.name for variable in variables]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{repeated} is set twice; keep one")
    return variables


Variables = Annotated[tuple[Variable, ...], Field(max_length=256), AfterValidator(_distinct)]


class Resources(Section):
    requests: dict[str, Quantity] = Field(default={}, description="What each pod is guaranteed.")
    limits: dict[str, Quantity] = Field(default={}, description="What each pod may use at most.")


class Weights(Section):
    token_secret: SecretKey | None = Field(default=None, description="Holds the token for the model hub.")
    persistent_volume_claim: ObjectName | None = Field(
        default=None, description="A claim that holds the model's files. It is mounted read-only."
    )
    host_path: str | None = Field(
        default=None,
        max_length=4096,
        pattern=r"^/",
        description="A folder on every node that holds the model's files. It is mounted read-only.",
    )
    sub_path: str | None = Field(
        default=None, max_length=4096, description="The model's folder within the claim or the host path."
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.persistent_volume_claim and self.host_path:
            raise ValueError("set persistentVolumeClaim or hostPath, not both")
        if self.sub_path and not self.on_volume:
            raise ValueError("subPath needs persistentVolumeClaim or hostPath")
        if self.sub_path and (self.sub_path.startswith("/") or ".." in self.sub_path.split("/")):
            raise ValueError("subPath must be a relative path without `..`")
        return self

    @property
    def on_volume(self) -> bool:
        return bool(self.persistent_volume_claim or self.host_path)


class Network(Section):
    host: bool = Field(default=False, description="Whether engine pods use their node's network.")
    interface: str | None = Field(
        default=None,
        max_length=15,
        pattern=r"^[a-zA-Z0-9][-._a-zA-Z0-9]*$",
        description="The interface for collectives and the hand-over. Left out, the one with the pod's IP.",
    )


class Ascend(Section):
    generation: Literal["A2", "A3"] = Field(
        default="A2", description="Atlas A2 nodes have 8 NPUs, and A3 nodes 16. Each has its own image."
    )
    fabric: Literal["hccs", "roce"] = Field(
        default="hccs", description="What joins the NPUs of one node. Between A2 nodes it is always RoCE."
    )
    resource_name: str = Field(
        default="huawei.com/Ascend910",
        max_length=253,
        pattern=r"^[a-z0-9][-.a-z0-9]*/[A-Za-z0-9][-._A-Za-z0-9]*$",
        description="The resource that the device plugin advertises. CCE's is huawei.com/ascend-1980.",
    )

    @property
    def devices_per_node(self) -> int:
        return 8 if self.generation == "A2" else 16


class Scheduling(Section):
    gang: Literal["none", "volcano"] = Field(
        default="none", description="With volcano, each engine's pods are placed all at once or not at all."
    )
    queue: ObjectName | None = Field(default=None, description="The Volcano queue.")
    deadline_seconds: int = Field(
        default=300,
        ge=1,
        le=86400,
        description="How long an engine may stay half placed before it gives its devices back, and how long "
        "a replacement may stay unable to start before a rollout in place goes back.",
    )
