"""The parts of the resource that say where pods run and what they are given."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from kvbaton.protocol.cluster import NODE_RANK, POD_IP
from kvbaton.protocol.routes import SECRET_VARIABLE
from kvbaton.spec.rules import InSchema, Rule, number_or_shaped, shaped
from kvbaton.spec.section import Section

OWN_VARIABLES = (SECRET_VARIABLE, POD_IP, NODE_RANK)
NPUS_PER_NODE = {"A2": 8, "A3": 16}

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"

ObjectName = Annotated[
    str,
    Field(max_length=253),
    shaped(
        rf"{_LABEL}(\.{_LABEL})*",
        "is no Kubernetes name; use small letters and digits, with - or . between them",
    ),
]
Quantity = Annotated[
    str,
    Field(max_length=32),
    InSchema({"minimum": 0}),
    number_or_shaped(
        r"([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?",
        "is no amount; write one such as 2, 500m or 16Gi",
        hint="an amount such as 2 or 500m or 16Gi",
    ),
]
Size = Annotated[
    Quantity,
    Rule(
        "must be more than 0",
        "type(self) == int ? self > 0 : self.matches('^[0.]*[1-9]')",
        lambda amount: amount.lstrip("0.")[:1].isdigit(),
    ),
]
_Amounts = Annotated[dict[str, Quantity], Field(max_length=64)]

# Kubernetes' own structure, which the API server judges when the operator applies it.
Verbatim = dict[str, Any]


def _without_empty_parts(template: Any) -> Any:
    """The API server drops them too."""
    if not isinstance(template, dict):
        return template
    return {name: part for name, part in template.items() if part is not None}


# A map with a rule, since some clients would let the API server drop a misplaced field in silence.
PodTemplate = Annotated[
    dict[str, Verbatim],
    Field(max_length=64),
    Rule(
        "may hold only metadata and spec; a pod's own fields, such as nodeSelector, go under spec",
        "self.all(part, part in ['metadata', 'spec'])",
        lambda template: template.keys() <= {"metadata", "spec"},
    ),
    BeforeValidator(_without_empty_parts),
]


class Reference(Section):
    name: ObjectName = Field(description="The name of a Secret in the resource's namespace.")


class SecretKey(Reference):
    key: Annotated[
        str,
        Field(max_length=253),
        shaped(r"[-._a-zA-Z0-9]+", "is no key of a Secret; use letters, digits, -, _ and ."),
    ] = Field(description="The key within the Secret.")


class Variable(Section):
    name: Annotated[
        str,
        Field(max_length=253),
        shaped(
            r"[-._a-zA-Z][-._a-zA-Z0-9]*",
            "is no variable's name; use letters, digits, _, - and ., and start with no digit",
        ),
        Rule(
            "is set by kvbaton itself; remove it",
            f"!(self in {list(OWN_VARIABLES)!r})",
            lambda name: name not in OWN_VARIABLES,
        ),
    ] = Field(description="Its name.")
    value: (
        Annotated[
            str,
            Field(max_length=100_000),
            number_or_shaped(r"[^\x00]*", "holds a NUL; remove that", hint="text without NUL"),
        ]
        | None
    ) = Field(default=None, description="Its value.")
    value_from: Verbatim | None = Field(default=None, description="Where its value comes from, as in a pod.")

    rules = (
        Rule(
            "set value or valueFrom, not both",
            "!has(self.value) || !has(self.valueFrom)",
            lambda self: self.value is None or self.value_from is None,
        ),
    )


def _distinct(variables: tuple[Variable, ...]) -> tuple[Variable, ...]:
    names = [variable.name for variable in variables]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{repeated} is set twice; keep one")
    return variables


Variables = Annotated[
    tuple[Variable, ...],
    Field(max_length=256),
    InSchema({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}),
    AfterValidator(_distinct),
]


class Resources(Section):
    requests: _Amounts = Field(default={}, description="What each pod is guaranteed.")
    limits: _Amounts = Field(default={}, description="What each pod may use at most.")


_AbsolutePath = Annotated[str, Field(max_length=4096), shaped(r"/[^\x00]*", "must start with /")]
_RelativePath = Annotated[
    str,
    Field(max_length=4096),
    Rule(
        "must be a relative path without `..`",
        "!self.startsWith('/') && !('/' + self + '/').contains('/../')",
        lambda path: not path.startswith("/") and "/../" not in f"/{path}/",
    ),
]
_ONE_VOLUME = Rule(
    "set persistentVolumeClaim or hostPath, not both",
    "!has(self.persistentVolumeClaim) || !has(self.hostPath)",
    lambda self: not self.persistent_volume_claim or not self.host_path,
)


class Volume(Section):
    """A claim or a folder of the nodes. Each use describes the two fields in its own words."""

    persistent_volume_claim: ObjectName | None = None
    host_path: _AbsolutePath | None = None

    @property
    def on_volume(self) -> bool:
        return bool(self.persistent_volume_claim or self.host_path)


class Weights(Volume):
    token_secret: SecretKey | None = Field(default=None, description="Holds the token for the model hub.")
    persistent_volume_claim: ObjectName | None = Field(
        default=None, description="A claim that holds the model's files. It is mounted read-only."
    )
    host_path: _AbsolutePath | None = Field(
        default=None,
        description="A folder on every node that holds the model's files. It is mounted read-only.",
    )
    sub_path: _RelativePath | None = Field(
        default=None, description="The model's folder within the claim or the host path."
    )

    rules = (
        _ONE_VOLUME,
        Rule(
            "subPath needs persistentVolumeClaim or hostPath",
            "!has(self.subPath) || self.subPath == '' "
            "|| has(self.persistentVolumeClaim) || has(self.hostPath)",
            lambda self: not self.sub_path or self.on_volume,
        ),
    )


class DraftWeights(Volume):
    persistent_volume_claim: ObjectName | None = Field(
        default=None, description="A claim that holds the draft's files. It is mounted read-only."
    )
    host_path: _AbsolutePath | None = Field(
        default=None,
        description="A folder on every node that holds the draft's files. It is mounted read-only.",
    )
    sub_path: _RelativePath | None = Field(
        default=None, description="The draft's folder within the claim or the host path."
    )

    rules = (
        _ONE_VOLUME,
        Rule(
            "set persistentVolumeClaim or hostPath",
            "has(self.persistentVolumeClaim) || has(self.hostPath)",
            lambda self: self.on_volume,
        ),
    )


_PATH_WITHIN = Rule(
    "within persistentVolumeClaim or hostPath, path must be a relative path without `..`",
    "!has(self.persistentVolumeClaim) && !has(self.hostPath) "
    "|| !self.path.startsWith('/') && !('/' + self.path + '/').contains('/../')",
    lambda self: not self.on_volume or (self.path[0] != "/" and "/../" not in f"/{self.path}/"),
)


class KvScales(Volume):
    path: Annotated[str, Field(max_length=4096), shaped(r"[^\x00]+", "names no file")] = Field(
        description="The file that `kvbaton calibrate` wrote: within the claim or the host path, or with "
        "neither, as the engine sees it."
    )
    persistent_volume_claim: ObjectName | None = Field(
        default=None, description="A claim that holds the file. It is mounted read-only."
    )
    host_path: _AbsolutePath | None = Field(
        default=None, description="A folder on every node that holds the file. It is mounted read-only."
    )

    rules = (_ONE_VOLUME, _PATH_WITHIN)


def _each_once(layers: tuple[int, ...]) -> tuple[int, ...]:
    if not layers:
        raise ValueError("give at least 1 layer")
    if repeated := [layer for layer in layers if layers.count(layer) > 1]:
        raise ValueError(f"{repeated[0]} is given twice; keep one")
    return layers


class HiddenStates(Volume):
    layers: Annotated[
        tuple[Annotated[int, Field(ge=0, le=1024)], ...],
        Field(max_length=256),
        InSchema({"minItems": 1, "x-kubernetes-list-type": "set"}),
        AfterValidator(_each_once),
    ] = Field(description="0 is the embeddings, and N the output of the Nth layer, before any final norm.")
    path: Annotated[str, Field(max_length=4096), shaped(r"[^\x00]+", "names no folder")] = Field(
        description="The folder to write to: within the claim or the host path, where `.` is the top, or "
        "with neither, as the engine sees it."
    )
    persistent_volume_claim: ObjectName | None = Field(
        default=None, description="A claim that prefill's pods write to."
    )
    host_path: _AbsolutePath | None = Field(
        default=None, description="A folder on every node that prefill's pods write to."
    )

    rules = (_ONE_VOLUME, _PATH_WITHIN)


_Interface = Annotated[
    str,
    Field(max_length=15),
    shaped(r"[a-zA-Z0-9][-._a-zA-Z0-9]*", "is no interface's name; give one such as eth0"),
]


class Network(Section):
    host: bool = Field(default=False, description="Whether engine pods use their node's network.")
    interface: _Interface | None = Field(
        default=None,
        description="The interface for collectives and the hand-over. Left out, the one with the pod's IP.",
    )


class Ascend(Section):
    generation: Literal["A2", "A3"] = Field(
        default="A2", description="Atlas A2 nodes have 8 NPUs, and A3 nodes 16. Each has its own image."
    )
    fabric: Literal["hccs", "roce"] = Field(
        default="hccs", description="What joins the NPUs of one node. Between A2 nodes it is always RoCE."
    )
    resource_name: Annotated[
        str,
        Field(max_length=253),
        shaped(
            r"[a-z0-9][-.a-z0-9]*/[A-Za-z0-9][-._A-Za-z0-9]*",
            "is no resource's name; give one such as huawei.com/Ascend910",
        ),
    ] = Field(
        default="huawei.com/Ascend910",
        description="The resource that the device plugin advertises. CCE's is huawei.com/ascend-1980.",
    )

    @property
    def devices_per_node(self) -> int:
        return NPUS_PER_NODE[self.generation]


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
