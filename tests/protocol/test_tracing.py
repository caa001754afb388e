import pytest

from kvbaton.errors import KvbatonError
from kvbaton.protocol.tracing import GRPC, HTTP, Export, export_of

ALL, TRACES = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
PROTOCOL = "OTEL_EXPORTER_OTLP_PROTOCOL"


@pytest.mark.parametrize(
    ("variables", "export"),
    [
        ({}, None),
        ({ALL: " "}, None),
        ({ALL: "http://c", "OTEL_SDK_DISABLED": "True"}, None),
        ({ALL: "http://c", "OTEL_TRACES_EXPORTER": "none"}, None),
        ({ALL: "c:4317"}, Export("http://c:4317", GRPC, "kvbaton")),
        ({ALL: "https://c:9", PROTOCOL: "GRPC"}, Export("https://c:9", GRPC, "kvbaton")),
        ({ALL: "http://c:4318/"}, Export("http://c:4318/v1/traces", HTTP, "kvbaton")),
        ({ALL: "http://c/v1/traces"}, Export("http://c/v1/traces", HTTP, "kvbaton")),
        ({ALL: "http://a", TRACES: "http://b/own"}, Export("http://b/own", HTTP, "kvbaton")),
        ({ALL: "c:4317", "OTEL_SERVICE_NAME": "chat-decode"}, Export("http://c:4317", GRPC, "chat")),
    ],
)
def test_opentelemetrys_variables_say_where_traces_go(variables, export):
    assert export_of(variables) == export


@pytest.mark.parametrize(
    "url", ["ftp://c", "http://", "http://me:secret@c:port", "http://a b", "http://a\x1b"]
)
def test_a_bad_url_is_named_by_its_variable_and_not_repeated(url):
    with pytest.raises(KvbatonError, match=f"^{ALL} is not a collector's URL: write one like [^ ]+:4318$"):
        export_of({ALL: url})


def test_a_protocol_that_vllm_cannot_speak_is_refused():
    with pytest.raises(KvbatonError, match=f"{PROTOCOL} is 'http/json': set it to grpc or"):
        export_of({ALL: "http://c", PROTOCOL: "http/json"})
