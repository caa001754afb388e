"""The ModelDeployment: one resource that describes a whole system, on a laptop or on a cluster."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel

from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.transfer import Codec
from kvbaton.spec.flags import check_engine_args

API_VERSION = "kvbaton.io/v1alpha1"
KIND = "ModelDeployment"

Split = Literal["always", "never"]
Transport = Literal["auto", "tcp", "rdma"]
EngineArgs = Annotated[tuple[str, ...], AfterValidator(check_engine_args)]


class Section(BaseModel):
    """Fields are written in camelCase, and an unknown one is an error."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, value: Any) -> Any:
        """As in Kubernetes. It is what remains when all the lines under a key are commented out."""
        if not isinstance(value, dict):
            return value
        known = {field.alias for field in cls.model_fields.values()}
        return {key: item for key, item in value.items() if item is not None or key not in known}


class Workers(Section):
    """The engines of one role."""

    replicas: int = Field(default=1, ge=1, le=1024, description="How many engines.")
    tensor_parallel: int = Field(default=1, ge=1, le=1024, description="Ranks in each engine.")
    engine_args: EngineArgs = Field(default=(), description="vLLM flags that override the shared ones.")


class DecodeWorkers(Workers):
    kv_cache: Literal["auto"] = Field(default="auto", description="How decode stores its cache.")


class KvTransfer(Section):
    codec: Codec = Field(default="c8", description="How the cache travels: as int8, or bit for bit.")
    transport: Transport = Field(default="auto", description="What Mooncake carries it over.")


class Router(Section):
    split: Split = Field(default="always", description="Whether requests go through a prefill engine.")


class Spec(Section):
    model: str = Field(description="A Hugging Face model id, or a folder.")
    accelerator: Literal["ascend", "cuda", "cpu"] | None = Field(
        default=None, description="What the engines run on. Left out, it is what the machine has."
    )
    prefill: Workers = Workers()
    decode: DecodeWorkers = DecodeWorkers()
    kv_transfer: KvTransfer = KvTransfer()
    router: Router = Router()
    engine_args: EngineArgs = Field(default=(), description="vLLM flags for both roles.")

    @field_validator("model")
    @classmethod
    def _names_a_model(cls, model: str) -> str:
        if not model.strip() or model.startswith("-") or not model.isprintable():
            raise ValueError(f"{model!r} names no model; give a Hugging Face model id or a folder")
        return model

    def workers(self, role: Role) -> Workers:
        return self.prefill if role == "prefill" else self.decode

    def args_of(self, role: Role) -> tuple[str, ...]:
        """The user's vLLM flags for one role. The role's own come last, so they win."""
        return self.engine_args + self.workers(role).engine_args


class ModelDeployment(Section):
    api_version: Literal["kvbaton.io/v1alpha1"]
    kind: Literal["ModelDeployment"]
    # Kubernetes owns these two. They are accepted so that a resource read back from a cluster still loads.
    metadata: dict[str, Any] = {}
    status: dict[str, Any] = {}
    spec: Spec
