"""Traces and logs. Their fields become variables, so a process without a resource is set up the same way."""

from typing import Annotated, Literal

from pydantic import Field

from kvbaton.protocol.cluster import LOG_FORMAT_VARIABLE
from kvbaton.protocol.logs import LogFormat
from kvbaton.spec.rules import shaped
from kvbaton.spec.section import Section

# With a port of 65535 at most, which a pod would otherwise be the first to find fault with.
_PORT = "[0-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]"
_URL = rf"https?://([-._a-zA-Z0-9]+|\[[0-9a-fA-F:]+\])(:({_PORT}))?(/[!-~]*)?"


class Tracing(Section):
    endpoint: Annotated[
        str,
        Field(max_length=1024),
        shaped(_URL, "is no URL of an OTLP receiver; give one such as http://collector.monitoring:4318"),
    ] = Field(description="An OTLP receiver's URL. Over HTTP, /v1/traces is added unless it is there.")
    protocol: Literal["grpc", "http/protobuf"] | None = Field(
        default=None, description="Left out, grpc on port 4317 and http/protobuf on any other."
    )
    sample_percent: int = Field(
        default=100,
        ge=0,
        le=100,
        description="The share of requests to trace, of those whose client sent no traceparent.",
    )


def engine_variables(tracing: Tracing | None, log_format: LogFormat) -> dict[str, str]:
    """Engines follow the router's choice of requests, so another share restarts none of them."""
    env = {
        LOG_FORMAT_VARIABLE: None if log_format == "text" else log_format,
        "OTEL_EXPORTER_OTLP_ENDPOINT": tracing.endpoint if tracing else None,
        "OTEL_EXPORTER_OTLP_PROTOCOL": tracing.protocol if tracing else None,
    }
    return {name: value for name, value in env.items() if value}


def router_variables(tracing: Tracing | None, log_format: LogFormat) -> dict[str, str]:
    env = engine_variables(tracing, log_format)
    if tracing:
        env["OTEL_TRACES_SAMPLER"] = "parentbased_traceidratio"
        env["OTEL_TRACES_SAMPLER_ARG"] = str(tracing.sample_percent / 100)
    return env
