"""An OTLP receiver on OpenTelemetry's own stubs: a gRPC server and an HTTP one, which keep what they get."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.trace.v1.trace_pb2 import Status

PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "20"}  # milliseconds between a sender's batches


@dataclass(frozen=True)
class Span:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    began: int
    ended: int
    failed: bool
    attributes: dict


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


def tree(spans, parent=""):
    """As nested {"service name": children}. Attempts are told apart by their numbers."""
    return {
        f"{span.service} {span.name} {span.attributes.get('kvbaton.attempt', '')}".strip(): tree(
            spans, span.id
        )
        for span in spans
        if span.parent == parent
    }


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.calls = 0
        self.answering = threading.Event()  # clear it, and every call hangs
        self.answering.set()

    def __enter__(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if known := self.path == "/v1/traces":
                    receiver.Export(messages.ExportTraceServiceRequest.FromString(body), None)
                self.send_response_only(200 if known else 404)
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        self._grpc = grpc.server(ThreadPoolExecutor(8))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        ports = {"http/protobuf": self._http.server_port, "grpc": self._grpc.add_insecure_port("127.0.0.1:0")}
        self.urls = {protocol: f"http://127.0.0.1:{port}" for protocol, port in ports.items()}
        self._grpc.start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, _):
        self.calls += 1
        self.answering.wait()
        self.spans += [
            Span(
                _plain(sender.resource.attributes)["service.name"],
                span.name,
                *(name.hex() for name in (span.trace_id, span.span_id, span.parent_span_id)),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                span.status.code == Status.STATUS_CODE_ERROR,
                _plain(span.attributes),
            )
            for sender in request.resource_spans
            for scope in sender.scope_spans
            for span in scope.spans
        ]
        return messages.ExportTraceServiceResponse()

    def of_request(self, request_id):
        """All that has come of the traces whose roots name it."""
        spans = list(self.spans)
        traces = {span.trace for span in spans if span.attributes.get("kvbaton.request_id") == request_id}
        return [span for span in spans if span.trace in traces]
