"""Where traces go, as OpenTelemetry's own variables say. vLLM reads them differently, so it is told."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from kvbaton.errors import KvbatonError

_ALL, _TRACES = "OTEL_EXPORTER_OTLP_", "OTEL_EXPORTER_OTLP_TRACES_"
# Those that `export_of` reads. The SDK reads the rest, such as headers and the sampler, by itself.
VARIABLES = (
    *(prefix + name for name in ("ENDPOINT", "PROTOCOL") for prefix in (_ALL, _TRACES)),
    "OTEL_SDK_DISABLED",
    "OTEL_SERVICE_NAME",
    "OTEL_TRACES_EXPORTER",
)

GRPC, HTTP = "grpc", "http/protobuf"
_GRPC_PORT = 4317


@dataclass(frozen=True)
class Export:
    endpoint: str  # in full: over HTTP, with its path
    protocol: str
    service: str  # each part adds its own name


def export_of(environment: Mapping[str, str]) -> Export | None:
    """None if tracing is off. Raises KvbatonError."""
    said = {name: value for name in VARIABLES if (value := environment.get(name, "").strip())}

    def most_exact(name: str) -> str:
        return _TRACES + name if _TRACES + name in said else _ALL + name

    where, how = most_exact("ENDPOINT"), most_exact("PROTOCOL")
    disabled = said.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if where not in said or disabled or said.get("OTEL_TRACES_EXPORTER", "").lower() == "none":
        return None
    endpoint = said[where] if "://" in said[where] else f"http://{said[where]}"
    try:
        url = urlsplit(endpoint)
        port = url.port
        if (
            not (url.scheme in ("http", "https") and url.hostname and endpoint.isprintable())
            or " " in endpoint
        ):
            raise ValueError
    except ValueError:
        # It is not quoted, since it may hold a password.
        raise KvbatonError(
            f"{where} is not a collector's URL: write one like http://collector:4318"
        ) from None
    protocol = said.get(how, GRPC if port == _GRPC_PORT else HTTP).lower()
    if protocol not in (GRPC, HTTP):
        raise KvbatonError(f"{how} is {said[how]!r}: set it to {GRPC} or {HTTP}")
    if protocol == HTTP and where.startswith(_ALL + "ENDPOINT"):
        endpoint = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    service = re.sub(r"-(router|prefill|decode)$", "", said.get("OTEL_SERVICE_NAME", "kvbaton"))
    return Export(endpoint, protocol, service)


def engine_env(export: Export, role: str) -> dict[str, str]:
    """For an engine that is also given `--otlp-traces-endpoint`."""
    return {
        # A node with no HTTP server has only this.
        _TRACES + "ENDPOINT": export.endpoint,
        _TRACES + "PROTOCOL": export.protocol,
        "OTEL_SERVICE_NAME": f"{export.service}-{role}",
        # The router alone decides, so a trace is whole or absent, and its own probes make none.
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
    }
