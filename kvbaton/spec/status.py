"""What the operator reports on a ModelDeployment."""

from typing import Annotated, Literal

from pydantic import Field

from kvbaton.spec.rules import InSchema
from kvbaton.spec.section import Section


class Condition(Section):
    type: str = Field(
        description="Ready, PrefillReady, DecodeReady, RouterReady, TransferVerified, RolledOut "
        "or Autoscaling."
    )
    status: Literal["True", "False", "Unknown"] = Field(description="Whether it holds.")
    reason: str = Field(description="The cause, in one word.")
    message: str = Field(description="The cause, in full.")
    observed_generation: int = Field(description="The generation of the spec that it speaks of.")
    last_transition_time: str = Field(description="When its status last changed.")


_Conditions = Annotated[
    tuple[Condition, ...], InSchema({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]})
]


class Scaling(Section):
    replicas: int = Field(description="The engines that the operator has chosen to have.")
    spec_replicas: int = Field(description="The spec's replicas, in whose place that stands.")
    next_step_time: str | None = Field(
        default=None, description="With autoscaling turned off, when the next engine is stopped."
    )


class RoleStatus(Section):
    replicas: int = Field(description="Engines that exist, of any revision.")
    ready_replicas: int = Field(description="Engines that take traffic, of any revision.")
    updated_replicas: int = Field(description="Engines that take traffic and match the spec.")
    summary: str = Field(description="Engines that take traffic, over those asked for.")
    revision: str = Field(description="The revision that matches the spec.")
    selector: str = Field(description="Selects the first pod of each engine.")
    scaling: Scaling | None = Field(
        default=None,
        description="Present while the role is autoscaled, and until it is back at its replicas.",
    )


class TransferStatus(Section):
    prefill: str = Field(description="The prefill pod.")
    decode: str = Field(description="The decode pod.")
    time: str = Field(description="When it ran.")
    verdict: Literal["pass", "fail"] = Field(description="Whether the hand-over was right.")
    transport: str = Field(description="What Mooncake really used.")
    codec: str = Field(description="How the cache travelled.")
    bytes_per_second: int | None = Field(default=None, description="The bandwidth measured.")
    wire_bytes: int | None = Field(default=None, description="Bytes sent.")
    raw_bytes: int | None = Field(default=None, description="Bytes of the cache that they stand for.")
    codec_error: float | None = Field(default=None, description="Root mean square, relative to the values'.")
    logprob_gap: float | None = Field(default=None, description="Between decode's logprobs and prefill's.")


class Status(Section):
    observed_generation: int = Field(description="The generation of the spec that this status speaks of.")
    url: str | None = Field(default=None, description="The OpenAI base URL.")
    conditions: _Conditions = Field(default=(), description="Whether it serves, and why not.")
    prefill: RoleStatus | None = Field(default=None, description="The prefill engines.")
    decode: RoleStatus | None = Field(default=None, description="The decode engines.")
    transfer: TransferStatus | None = Field(default=None, description="The last probe hand-over.")
