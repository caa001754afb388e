"""The rules of a Spec that span its sections: what cannot be asked for together."""

from collections.abc import Callable
from typing import Any, get_args

from kvbaton.protocol.descriptor import Role
from kvbaton.spec import context
from kvbaton.spec.autoscaling import AUTOSCALING_RULES
from kvbaton.spec.pods import NPUS_PER_NODE
from kvbaton.spec.rules import Rule

_NOT_UPSTREAM = "self.kvTransfer.connector != 'upstream'"
_ALWAYS_HANDS_OVER = f"{_NOT_UPSTREAM} && self.router.split == 'always'"
_NO_PULL = f"{_NOT_UPSTREAM} || self.router.split == 'never'"
_NOT_ASCEND = "(has(self.accelerator) && self.accelerator != 'ascend')"
_PREFILL_TP, _DECODE_TP = "self.prefill.tensorParallel", "self.decode.tensorParallel"


def _no_extras(role: Role) -> str:
    return f"(!has(self.{role}.extraConnectors) || size(self.{role}.extraConnectors) == 0)"


def _no_context_parallelism(path: str, args: Callable[[Any], tuple[str, ...]]) -> Rule:
    return Rule(
        f"{path} asks for context parallelism (--decode-context-parallel-size or "
        "--prefill-context-parallel-size), whose caches kvbaton's connector cannot hand over: "
        "remove the flag, or set kvTransfer.connector to upstream",
        f"self.kvTransfer.connector == 'upstream' || !({context.cel_is_asked_for(f'self.{path}')})",
        lambda spec: spec.kv_transfer.is_upstream or not context.is_asked_for(args(spec)),
    )


SPEC_RULES = (
    Rule(
        "decode.kvCache c8 needs kvTransfer.codec c8, as none cannot make floats into int8",
        "self.decode.kvCache != 'c8' || self.kvTransfer.codec == 'c8'",
        lambda self: self.decode.kv_cache != "c8" or self.kv_transfer.codec == "c8",
    ),
    Rule(
        "decode.kvCache c8 has no attention kernel on cuda: set it to auto",
        "self.decode.kvCache != 'c8' || !has(self.accelerator) || self.accelerator != 'cuda'",
        lambda self: self.decode.kv_cache != "c8" or self.accelerator != "cuda",
    ),
    Rule(
        "the upstream connector copies floats as they are, so it cannot fill a C8 cache: "
        "set decode.kvCache to auto",
        f"{_NOT_UPSTREAM} || self.decode.kvCache == 'auto'",
        lambda self: not self.kv_transfer.is_upstream or self.decode.kv_cache == "auto",
    ),
    Rule(
        "the upstream connector needs one role's tensorParallel to be a multiple of the other's",
        f"{_NO_PULL} || {_PREFILL_TP} < 1 || {_DECODE_TP} < 1 "
        f"|| {_PREFILL_TP} % {_DECODE_TP} == 0 || {_DECODE_TP} % {_PREFILL_TP} == 0",
        lambda self: (
            not self.kv_transfer.is_upstream
            or self.router.split == "never"
            or self.prefill.tensor_parallel % self.decode.tensor_parallel == 0
            or self.decode.tensor_parallel % self.prefill.tensor_parallel == 0
        ),
    ),
    _no_context_parallelism("engineArgs", lambda self: self.engine_args),
    _no_context_parallelism("prefill.engineArgs", lambda self: self.prefill.engine_args),
    _no_context_parallelism("decode.engineArgs", lambda self: self.decode.engine_args),
    Rule(
        "hiddenStates are written by kvbaton's connector on prefill: "
        "they need kvTransfer.connector kvbaton and router.split always",
        f"!has(self.hiddenStates) || {_ALWAYS_HANDS_OVER}",
        lambda self: not self.hidden_states or self.always_hands_over,
    ),
    Rule(
        "hiddenStates cannot be gathered from several stages: remove prefill.pipelineParallel",
        "!has(self.hiddenStates) || self.prefill.pipelineParallel <= 1",
        lambda self: not self.hidden_states or self.prefill.pipeline_parallel == 1,
    ),
    Rule(
        "a prompt that another connector loads has no hiddenStates: remove prefill.extraConnectors",
        f"!has(self.hiddenStates) || {_no_extras('prefill')}",
        lambda self: not self.hidden_states or not self.prefill.extra_connectors,
    ),
    Rule(
        "deterministic serves every request by kvbaton's hand-over, and none whole: "
        "it needs kvTransfer.connector kvbaton and router.split always",
        f"!self.deterministic || {_ALWAYS_HANDS_OVER}",
        lambda self: not self.deterministic or self.always_hands_over,
    ),
    Rule(
        "under kvTransfer.codec auto, a request's numbers depend on the link's speed: "
        "set it to c8 or none, or remove deterministic",
        "!self.deterministic || self.kvTransfer.codec != 'auto'",
        lambda self: not self.deterministic or self.kv_transfer.codec != "auto",
    ),
    Rule(
        "what another connector loads depends on earlier requests: "
        "remove both roles' extraConnectors, or deterministic",
        f"!self.deterministic || {_no_extras('prefill')} && {_no_extras('decode')}",
        lambda self: (
            not self.deterministic or not (self.prefill.extra_connectors or self.decode.extra_connectors)
        ),
    ),
    *AUTOSCALING_RULES,
)


def _fits_a_node(role: Role, generation: str, npus: int) -> Rule:
    """CEL cannot afford to read the size of prefill context parallelism, so it counts the other ranks."""
    unused = "self.router.split == 'never' || " if role == "prefill" else ""
    return Rule(
        f"each {role} pod would need more than the {npus} NPUs of an {generation} node: "
        f"raise {role}.nodes, or set ascend.generation or accelerator to what the nodes have",
        f"{_NOT_ASCEND} || self.ascend.generation != '{generation}' || {unused}self.{role}.nodes < 1 "
        f"|| self.{role}.tensorParallel * self.{role}.pipelineParallel * self.{role}.dataParallel "
        f"<= {npus} * self.{role}.nodes",
        lambda spec: (
            spec.accelerator not in (None, "ascend")
            or spec.ascend.generation != generation
            or role not in spec.roles
            or spec.ranks_per_node(role) <= npus
        ),
    )


ASCEND_UPSTREAM = Rule(
    "on Ascend, the upstream connector has no tcp transport, "
    "and needs prefill.tensorParallel to be at least decode.tensorParallel",
    f"{_NO_PULL} || {_NOT_ASCEND} || (self.kvTransfer.transport != 'tcp' && {_PREFILL_TP} >= {_DECODE_TP})",
    lambda spec: (
        not spec.kv_transfer.is_upstream
        or spec.router.split == "never"
        or spec.accelerator not in (None, "ascend")
        or (
            spec.kv_transfer.transport != "tcp"
            and spec.prefill.tensor_parallel >= spec.decode.tensor_parallel
        )
    ),
)

ASCEND_UPSTREAM_STAGES = Rule(
    "on Ascend, the upstream connector has pipeline parallelism on prefill only: "
    "remove decode.pipelineParallel, or use kvbaton's connector",
    f"{_NO_PULL} || {_NOT_ASCEND} || self.decode.pipelineParallel <= 1",
    lambda spec: (
        not spec.kv_transfer.is_upstream
        or spec.router.split == "never"
        or spec.accelerator not in (None, "ascend")
        or spec.decode.pipeline_parallel == 1
    ),
)

ASCEND_ALONE = Rule(
    "with router.split never, an Ascend engine must run without connectors to both prefill and decode: "
    "remove decode.extraConnectors, or split",
    f"self.router.split != 'never' || {_NOT_ASCEND} "
    "|| !has(self.decode.extraConnectors) || size(self.decode.extraConnectors) == 0",
    lambda spec: (
        spec.router.split != "never"
        or spec.accelerator not in (None, "ascend")
        or not spec.decode.extra_connectors
    ),
)

# Of a Spec, but on a cluster only. Elsewhere, no accelerator means this machine's, and no node is chosen.
CLUSTER_RULES = (
    *(
        _fits_a_node(role, generation, npus)
        for role in get_args(Role)
        for generation, npus in NPUS_PER_NODE.items()
    ),
    ASCEND_UPSTREAM,
    ASCEND_UPSTREAM_STAGES,
    ASCEND_ALONE,
)
