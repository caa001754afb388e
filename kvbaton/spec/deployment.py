"""The ModelDeployment: one resource that describes a whole system, on a laptop or on a cluster."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from kvbaton.protocol.cluster import LONGEST_QUEUE, MAX_QUEUE
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.logs import LogFormat
from kvbaton.protocol.transfer import Codec, CodecSetting, Split, codecs_of
from kvbaton.spec import context
from kvbaton.spec.autoscaling import Autoscaling
from kvbaton.spec.combinations import SPEC_RULES
from kvbaton.spec.merge import merge_json_flags
from kvbaton.spec.owned import EngineArgs
from kvbaton.spec.pods import (
    Ascend,
    DraftWeights,
    HiddenStates,
    KvScales,
    Network,
    PodTemplate,
    Reference,
    Resources,
    Scheduling,
    SecretKey,
    Size,
    Variable,
    Variables,
    Verbatim,
    Weights,
)
from kvbaton.spec.rules import Rule, shaped
from kvbaton.spec.section import Section
from kvbaton.spec.speculation import has_draft
from kvbaton.spec.telemetry import Tracing, engine_variables, router_variables

GROUP, VERSION, PLURAL = "kvbaton.io", "v1alpha1", "modeldeployments"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "ModelDeployment"

Accelerator = Literal["ascend", "cuda", "cpu"]
Connector = Literal["kvbaton", "upstream"]
Executor = Literal["native", "ray"]
KvCache = Literal["auto", "c8"]
Transport = Literal["auto", "tcp", "rdma"]
Image = Annotated[
    str, Field(max_length=1024), shaped("[!-~]+", "names no image; give one such as example.com/vllm:1.0")
]

_OVERLAY = (
    "A pod's metadata and spec, laid over {pods}, for all that has no field here. Maps merge, lists of named "
    "items merge by name, and other values replace. The container is named {container}."
)


_Identifier = Annotated[
    str, Field(max_length=256), shaped("[A-Za-z_][A-Za-z0-9_.]*", "is no Python name; check its spelling")
]


class ExtraConnector(Section):
    name: _Identifier = Field(description="vLLM's kv_connector, such as AscendStoreConnector.")
    module: _Identifier | None = Field(
        default=None, description="Its kv_connector_module_path, if the engine does not know it by name."
    )
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] | None = Field(
        default=None, description="Left out, kv_producer on prefill and kv_consumer on decode."
    )
    config: Verbatim = Field(default={}, description="Its kv_connector_extra_config.")


class Workers(Section):
    """The engines of one role."""

    replicas: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="How many engines. Under autoscaling, only how many to start with.",
    )
    tensor_parallel: int = Field(default=1, ge=1, le=1024, description="Ranks that share each layer.")
    pipeline_parallel: int = Field(
        default=1, ge=1, le=128, description="Stages that share out the layers, each with that many ranks."
    )
    data_parallel: int = Field(
        default=1, ge=1, le=1024, description="Copies of those ranks in each engine, each with its own cache."
    )
    expert_parallel: bool = Field(
        default=False, description="Whether an MoE model's experts are spread over all of an engine's ranks."
    )
    nodes: int = Field(
        default=1, ge=1, le=128, description="Pods in each engine. They share its ranks equally."
    )
    executor: Executor = Field(
        default="native", description="What starts the ranks: vLLM's own launch, or a Ray cluster per engine."
    )
    engine_args: EngineArgs = Field(
        default=(), description="vLLM flags that override the shared ones. JSON values merge."
    )
    extra_connectors: tuple[ExtraConnector, ...] = Field(
        default=(),
        max_length=8,
        description="vLLM connectors, such as a KV pool, to run after the hand-over's.",
    )
    env: Variables = Field(default=(), description="Variables that override the shared ones.")
    resources: Resources = Field(default=Resources(), description="Amounts that override the shared ones.")
    image: Image | None = Field(default=None, description="Overrides the shared image.")
    pod_template: PodTemplate = Field(
        default={}, description=_OVERLAY.format(pods="this role's pods", container="engine")
    )
    strategy: Literal["RollingUpdate", "Recreate"] = Field(
        default="RollingUpdate",
        description="Recreate stops old engines first, even the last, and goes back if the new ones fail.",
    )
    max_surge: int = Field(default=1, ge=0, le=1024, description="Engines beyond replicas during a rollout.")
    max_unavailable: int = Field(
        default=0, ge=0, le=1024, description="Engines that a rollout may take out of service at once."
    )

    # The API server runs these even on sizes that it has refused, hence the guards against dividing by 0.
    rules: ClassVar[tuple[Rule, ...]] = (
        Rule(
            "dataParallel must be a multiple of nodes, or nodes a multiple of dataParallel",
            "self.nodes < 1 || self.dataParallel < 1 "
            "|| self.dataParallel % self.nodes == 0 || self.nodes % self.dataParallel == 0",
            lambda self: self.data_parallel % self.nodes == 0 or self.nodes % self.data_parallel == 0,
        ),
        Rule(
            "tensorParallel x pipelineParallel x dataParallel must be a multiple of nodes",
            "self.nodes < 1 "
            "|| self.tensorParallel * self.pipelineParallel * self.dataParallel % self.nodes == 0",
            lambda self: self.tensor_parallel * self.pipeline_parallel * self.data_parallel % self.nodes == 0,
        ),
        Rule(
            "maxSurge and maxUnavailable cannot both be 0, unless strategy is Recreate",
            "self.strategy == 'Recreate' || self.maxSurge != 0 || self.maxUnavailable != 0",
            lambda self: self.strategy == "Recreate" or self.max_surge or self.max_unavailable,
        ),
    )


class DecodeWorkers(Workers):
    kv_cache: KvCache = Field(
        default="auto",
        description="How decode stores its cache: as the checkpoint asks, or as int8 under static scales.",
    )
    kv_scales: KvScales | None = Field(
        default=None, description="The scales for c8. Left out, the checkpoint's own."
    )

    rules = (
        *Workers.rules,
        Rule(
            "kvScales needs kvCache c8",
            "!has(self.kvScales) || self.kvCache == 'c8'",
            lambda self: self.kv_scales is None or self.kv_cache == "c8",
        ),
    )


class KvTransfer(Section):
    connector: Connector = Field(
        default="kvbaton",
        description="Whose code moves the cache. upstream is the engine's own, which ignores codec.",
    )
    codec: CodecSetting = Field(
        default="c8",
        description="How the cache travels: as int8, or bit for bit. auto is bit for bit over any link on "
        "which int8 would save no time.",
    )
    transport: Transport = Field(default="auto", description="What Mooncake carries it over.")

    @property
    def is_upstream(self) -> bool:
        return self.connector == "upstream"

    @property
    def codecs(self) -> tuple[Codec, ...]:
        """Those to probe with. The upstream connector ignores them, so there one is enough."""
        return codecs_of(self.codec)[-1:] if self.is_upstream else codecs_of(self.codec)


class Router(Section):
    split: Split = Field(
        default="always",
        description="Whether requests go through a prefill engine. auto chooses for each, by measured speeds "
        "and load.",
    )
    max_queue: int = Field(
        default=MAX_QUEUE,
        ge=0,
        le=LONGEST_QUEUE,
        description="Requests that may wait in each router for room on decode. Any more get a 429.",
    )
    replicas: int = Field(default=1, ge=1, le=64, description="How many router pods.")
    service_type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = Field(
        default="ClusterIP", description="The type of the Service in front of them."
    )
    resources: Resources = Field(default=Resources(), description="CPU and memory for each router pod.")
    pod_template: PodTemplate = Field(
        default={}, description=_OVERLAY.format(pods="the router's pods", container="router")
    )


def _name(message: str) -> Rule:
    return Rule(
        message,
        r"self.matches(r'^[\pL\pM\pN\pP\pS ]+$') && self.trim() != '' && !self.startsWith('-')",
        lambda text: text.isprintable() and text.strip() and not text.startswith("-"),
    )


_Model = Annotated[
    str, Field(max_length=1024), _name("names no model; give a Hugging Face model id or a folder")
]
_ServedName = Annotated[
    str, Field(max_length=1024), _name("is no name; give printable text that does not start with a dash")
]


class Spec(Section):
    model: _Model = Field(
        description="A Hugging Face model id, or a folder. With weights on a volume, only the model's name.",
    )
    served_name: _ServedName | None = Field(
        default=None, description="The name that clients ask for. Left out, it is model."
    )
    accelerator: Accelerator | None = Field(
        default=None,
        description="What the engines run on. Left out, ascend on a cluster, and locally what is there.",
    )
    prefill: Workers = Field(default=Workers(), description="The engines that compute prompts.")
    decode: DecodeWorkers = Field(default=DecodeWorkers(), description="The engines that generate tokens.")
    kv_transfer: KvTransfer = Field(default=KvTransfer(), description="The hand-over between the two.")
    router: Router = Field(default=Router(), description="The OpenAI-compatible front door.")
    autoscaling: Autoscaling | None = Field(
        default=None,
        description="Lets the operator choose how many engines each role has. Left out, replicas says.",
    )
    tracing: Tracing | None = Field(
        default=None, description="Where the router and the engines send OpenTelemetry traces."
    )
    log_format: LogFormat = Field(
        default="text", description="How the router and the engines log. json is one object a line."
    )
    deterministic: bool = Field(
        default=False,
        description="Whether a request's numbers are kept independent of all other requests, at some cost in "
        "speed. It needs attention backends that declare batch invariance, which a CPU has not.",
    )
    engine_args: EngineArgs = Field(default=(), description="vLLM flags for both roles.")
    env: Variables = Field(default=(), description="Environment variables for both roles.")
    resources: Resources = Field(
        default=Resources(), description="For each engine pod. Its accelerators are counted for you."
    )
    image: Image | None = Field(
        default=None, description="The engines' image. Left out, the operator's default for the accelerator."
    )
    image_pull_secrets: tuple[Reference, ...] = Field(
        default=(), max_length=16, description="For pulling the engines' and the router's images."
    )
    weights: Weights = Field(
        default=Weights(), description="Where the model's files come from. Left out, the model hub."
    )
    draft_weights: DraftWeights | None = Field(
        default=None,
        description="Where a speculative draft's own files come from. They take the place of the model that "
        "--speculative-config names.",
    )
    hidden_states: HiddenStates | None = Field(
        default=None, description="The layers whose states prefill writes out for each prompt, and where to."
    )
    api_key_secret: SecretKey | None = Field(
        default=None,
        description="Holds the keys that clients may send, one to a line. A change needs no restart.",
    )
    shared_memory: Size = Field(default="16Gi", description="The limit of each engine pod's /dev/shm.")
    network: Network = Field(default=Network(), description="How engine pods reach each other.")
    ascend: Ascend = Field(default=Ascend(), description="The kind of Ascend nodes.")
    scheduling: Scheduling = Field(default=Scheduling(), description="How an engine's pods are placed.")
    startup_seconds: int = Field(
        default=1800, ge=1, le=86400, description="How long an engine may take to fetch and load the model."
    )
    drain_seconds: int = Field(
        default=300, ge=1, le=86400, description="How long a stopping pod may take to finish its requests."
    )
    pod_template: PodTemplate = Field(
        default={},
        description=_OVERLAY.format(pods="both roles' pods, before a role's own", container="engine"),
    )

    rules = SPEC_RULES

    @model_validator(mode="after")
    def _draft_weights_are_used(self) -> Self:
        """No rule of the API server's, since CEL cannot read a flag's JSON."""
        if self.draft_weights and not any(has_draft(self.args_of(role)) for role in self.roles):
            raise ValueError(
                "draftWeights is set, but no engine has a draft: in engineArgs, give --speculative-config "
                'a method that runs on weights, as in {"method": "eagle3", "num_speculative_tokens": 3}'
            )
        return self

    def workers(self, role: Role) -> Workers:
        return self.prefill if role == "prefill" else self.decode

    def ranks(self, role: Role) -> int:
        """Of one whole engine. Each takes one device."""
        workers = self.workers(role)
        contexts = context.prefill_context_size(self.engine_args + workers.engine_args)
        return workers.tensor_parallel * workers.pipeline_parallel * workers.data_parallel * contexts

    def replica_range(self, role: Role) -> tuple[int, int]:
        """The fewest and the most engines that a role may have."""
        bounds, replicas = self.autoscaling and self.autoscaling.bounds(role), self.workers(role).replicas
        return (bounds.min_replicas, bounds.max_replicas) if bounds else (replicas, replicas)

    def within_range(self, role: Role, replicas: int) -> int:
        least, most = self.replica_range(role)
        return min(max(replicas, least), most)

    def ranks_per_node(self, role: Role) -> int:
        return self.ranks(role) // self.workers(role).nodes

    @property
    def roles(self) -> tuple[Role, ...]:
        """Those that have engines."""
        return ("decode",) if self.router.split == "never" else ("prefill", "decode")

    @property
    def always_hands_over(self) -> bool:
        """By kvbaton's own connector."""
        return not self.kv_transfer.is_upstream and self.router.split == "always"

    @property
    def has_connector(self) -> bool:
        """Under any connector, vllm-ascend may leave out what prefill needs, or what decode does."""
        return self.router.split != "never" or self.accelerator != "ascend"

    def args_of(self, role: Role) -> tuple[str, ...]:
        """The user's vLLM flags for one role. The role's own come last, so they win."""
        return merge_json_flags(self.engine_args + self.workers(role).engine_args)

    def env_of(self, role: Role) -> tuple[Variable, ...]:
        ours = engine_variables(self.tracing, self.log_format)
        stated = (*(Variable(name=name, value=value) for name, value in ours.items()), *self.env)
        return tuple({variable.name: variable for variable in stated + self.workers(role).env}.values())

    @property
    def router_env(self) -> dict[str, str]:
        return router_variables(self.tracing, self.log_format)

    def resources_of(self, role: Role) -> Resources:
        shared, own = self.resources, self.workers(role).resources
        return Resources(requests=shared.requests | own.requests, limits=shared.limits | own.limits)


class ModelDeployment(Section):
    api_version: Literal["kvbaton.io/v1alpha1"]
    kind: Literal["ModelDeployment"]
    # Kubernetes owns these two. They are accepted so that a resource read back from a cluster still loads.
    metadata: dict[str, Any] = Field(default={})
    status: dict[str, Any] = Field(default={})
    spec: Spec
