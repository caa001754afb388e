"""The part of the resource that lets the operator choose how many engines each role has."""

import re
from typing import Annotated, Any

from pydantic import Field

from kvbaton.protocol.descriptor import Role
from kvbaton.spec.rules import Rule, shaped
from kvbaton.spec.section import Section

_DURATION = r"([0-9]+(?:\.[0-9]+)?)(ms|s|m)"
_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0}

Duration = Annotated[
    str,
    Field(max_length=16),
    shaped(_DURATION, "is no duration; write one with its unit, such as 50ms, 1.5s or 2m"),
    Rule("must be more than 0", "!self.matches('^[0.]+[ms]+$')", lambda text: seconds_of(text) > 0),
]


def seconds_of(duration: str) -> float:
    ((number, unit),) = re.findall(_DURATION, duration)
    return float(number) * _UNITS[unit]


class Bounds(Section):
    min_replicas: int = Field(default=1, ge=1, le=1024, description="The fewest engines.")
    max_replicas: int = Field(ge=1, le=1024, description="The most engines.")

    rules = (
        Rule(
            "minReplicas cannot be above maxReplicas",
            "self.minReplicas <= self.maxReplicas",
            lambda self: self.min_replicas <= self.max_replicas,
        ),
    )


class Autoscaling(Section):
    prefill: Bounds | None = Field(default=None, description="Left out, prefill keeps to its replicas.")
    decode: Bounds | None = Field(default=None, description="Left out, decode keeps to its replicas.")
    first_token: Duration = Field(description="The longest wait for an answer's first token, such as 2s.")
    token_gap: Duration = Field(
        description="The longest that an answer may take for each token, on average, such as 50ms."
    )
    max_devices: int | None = Field(
        default=None,
        ge=1,
        le=1_000_000,
        description="The most devices that both roles' engines may take together, at one for each rank. "
        "A rollout's surge comes on top.",
    )
    scale_down_seconds: int | None = Field(
        default=None,
        ge=10,
        le=86400,
        description="How long fewer engines must have been enough before one is stopped. Left out, "
        "several times what an engine takes to start.",
    )

    rules = (
        Rule(
            "give prefill or decode a maxReplicas, or remove autoscaling",
            "has(self.prefill) || has(self.decode)",
            lambda self: self.prefill or self.decode,
        ),
    )

    def bounds(self, role: Role) -> Bounds | None:
        return self.prefill if role == "prefill" else self.decode

    @property
    def first_token_seconds(self) -> float:
        return seconds_of(self.first_token)

    @property
    def token_gap_seconds(self) -> float:
        return seconds_of(self.token_gap)


def _cel_least_devices(role: Role) -> str:
    """CEL cannot afford to read the size of prefill context parallelism, so it counts the other ranks."""
    return (
        f"(has(self.autoscaling.{role}) ? self.autoscaling.{role}.minReplicas : self.{role}.replicas) "
        f"* self.{role}.tensorParallel * self.{role}.pipelineParallel * self.{role}.dataParallel"
    )


def _fits_the_budget(spec: Any) -> bool:
    if spec.autoscaling is None or spec.autoscaling.max_devices is None:
        return True
    least = sum(spec.replica_range(role)[0] * spec.ranks(role) for role in spec.roles)
    return bool(least <= spec.autoscaling.max_devices)


# Of a Spec.
AUTOSCALING_RULES = (
    Rule(
        "with router.split never there are no prefill engines: remove autoscaling.prefill",
        "!has(self.autoscaling) || !has(self.autoscaling.prefill) || self.router.split != 'never'",
        lambda spec: not (spec.autoscaling and spec.autoscaling.prefill) or spec.router.split != "never",
    ),
    Rule(
        "the fewest engines of both roles must fit the budget: raise autoscaling.maxDevices, or lower "
        "minReplicas (replicas, for a role that is not autoscaled)",
        "!has(self.autoscaling) || !has(self.autoscaling.maxDevices) "
        f"|| (self.router.split == 'never' ? 0 : {_cel_least_devices('prefill')}) "
        f"+ {_cel_least_devices('decode')} <= self.autoscaling.maxDevices",
        _fits_the_budget,
    ),
)
