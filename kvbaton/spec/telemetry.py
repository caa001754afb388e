"""Traces and logs. Their fields become variables, so a process without a resource is set up the same way."""

from typing import Annotated, Literal

from pydantic import Field

from kvbaton.protocol.cluster import LOG_FORMAT_VARIABLE
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.logs import LogFormat
from kvbaton.spec.rules import shaped
from kvbaton.spec.section import Section

ENDPOINT = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


class Tracing(Section):
    endpoint: Annotated[
        str,
        Field(max_length=1024),
        shaped(
            r"https?://[-._:a-zA-Z0-9\[\]]+(/[!-~]*)?",
            "is no URL of an OTLP receiver; give one such as http://collector.monitoring:4317",
        ),
    ] = Field(description="An OTLP receiver's URL. Over HTTP, one without a path gets /v1/traces.")
    protocol: Literal["grpc", "http/protobuf"] = Field(
        default="grpc", description="Receivers usually take grpc on port 4317, and http/protobuf on 4318."
    )
    sample_percent: int = Field(
        default=100,
        ge=0,
        le=100,
        description="The share of requests to trace, of those whose client sent no traceparent.",
    )

    @property
    def url(self) -> str:
        base = self.endpoint.rstrip("/")
        return f"{base}/v1/traces" if self.protocol != "grpc" and base.count("/") == 2 else self.endpoint


def router_variables(tracing: Tracing | None, log_format: LogFormat) -> dict[str, str]:
    env = _variables(tracing, log_format, "router")
    if tracing:
        env["OTEL_TRACES_SAMPLER"] = "parentbased_traceidratio"
        env["OTEL_TRACES_SAMPLER_ARG"] = str(tracing.sample_percent / 100)
    return env


def engine_variables(tracing: Tracing | None, log_format: LogFormat, role: Role) -> dict[str, str]:
    """Engines follow the router's choice of requests, so another share restarts none of them."""
    env = _variables(tracing, log_format, role)
    return env | ({"OTEL_TRACES_SAMPLER": "parentbased_always_off"} if tracing else {})


def _variables(tracing: Tracing | None, log_format: LogFormat, part: str) -> dict[str, str]:
    env: dict[str, str] = {} if log_format == "text" else {LOG_FORMAT_VARIABLE: log_format}
    if tracing:
        env |= {ENDPOINT: tracing.url, PROTOCOL: tracing.protocol, "OTEL_SERVICE_NAME": f"kvbaton-{part}"}
    return env
