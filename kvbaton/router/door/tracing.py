"""A request's timeline as OpenTelemetry spans. It is imported only when tracing is on.

No span has a client's text, or an engine's, which may repeat it. The SDK sends from a thread of its own, out
of a bounded queue, so a collector that is slow or gone costs spans and nothing else.
"""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvbaton.errors import KvbatonError
from kvbaton.protocol.tracing import GRPC, Export
from kvbaton.router.formats.legs import COMPLETIONS_PATH
from kvbaton.router.formats.timeline import Attempt, Leg, Timeline

FLUSH_SECONDS = 1.0  # for the last spans, when the router stops
_W3C = TraceContextTextMapPropagator()
_BLAMED = {"prefill": "prefill", "transfer": "decode", "decode": "decode", "whole": "whole"}  # leg by stage


@dataclass(frozen=True, slots=True)
class Tracing:
    tracer: Tracer

    def begin(self, timeline: Timeline, headers: dict[str, str]) -> None:
        """Continues the trace that the client's `headers` name, and leaves ours there in its place."""
        parent = _W3C.extract({name: headers.pop(name) for name in _W3C.fields if name in headers})
        epoch = time.time() - time.monotonic()
        began = int((epoch + timeline.arrived) * 1e9)
        root = self.tracer.start_span(f"POST {timeline.path}", parent, SpanKind.SERVER, start_time=began)
        if root.is_recording():
            timeline.trace = _Trace(
                self.tracer, root, epoch, format_trace_id(root.get_span_context().trace_id)
            )
            headers |= _headers(root)


@dataclass(slots=True)
class _Trace:
    tracer: Tracer
    root: Span
    epoch: float  # the time of day at which the monotonic clock read 0
    id: str
    attempts: dict[Attempt, tuple[Span, dict[Leg, Span]]] = field(default_factory=dict)

    def leg(self, attempt: Attempt, leg: Leg) -> Mapping[str, str]:
        if attempt not in self.attempts:
            self.attempts[attempt] = self._start("attempt", self.root, attempt.began), {}
        parent, legs = self.attempts[attempt]
        if leg not in legs:  # a body that an engine refuses is sent once more, as the client wrote it
            legs[leg] = self._start(leg, parent, time.monotonic(), SpanKind.CLIENT)
        return _headers(legs[leg])

    def end(self, timeline: Timeline, model: str) -> None:
        root, ended = self.root, timeline.ended
        for name, began, until in (
            ("queue", timeline.queued, timeline.admitted),
            ("placement", timeline.admitted, timeline.placed),
        ):
            if began:
                self._start(name, root, began).end(self._ns(until or ended))
        for number, attempt in enumerate(self.attempts, 1):
            self._end_attempt(attempt, number, ended)
        root.set_attributes(
            {
                "http.request.method": "POST",
                "http.route": timeline.path,
                "gen_ai.operation.name": "text_completion" if timeline.path == COMPLETIONS_PATH else "chat",
                "gen_ai.provider.name": "vllm",
                "gen_ai.response.model": model,
                "kvbaton.request_id": timeline.id,
                "kvbaton.outcome": timeline.outcome,
                "kvbaton.attempts": len(timeline.attempts),
            }
        )
        if timeline.status:
            root.set_attribute("http.response.status_code", timeline.status)
        if timeline.first_token:
            root.set_attribute("gen_ai.latency.time_to_first_token", timeline.first_token - timeline.arrived)
        if timeline.outcome == "failed":
            _fail(root, "stream" if timeline.status == 200 else str(timeline.status))
        root.end(self._ns(ended))

    def _end_attempt(self, attempt: Attempt, number: int, request_ended: float) -> None:
        (span, legs), ended = self.attempts[attempt], attempt.failed or request_ended
        span.set_attributes(
            {"kvbaton.attempt": number, "kvbaton.route": attempt.route, "kvbaton.reason": attempt.reason}
        )
        if attempt.failure:
            _fail(span, attempt.failure)
        for leg, child in legs.items():
            computes = leg == "prefill"
            child.set_attribute("kvbaton.worker", (attempt.prefill or "") if computes else attempt.worker)
            if attempt.answered and not computes:
                child.add_event("first result", timestamp=self._ns(attempt.answered))
            if _BLAMED.get(attempt.failure) == leg or (attempt.failure and attempt.answered and not computes):
                _fail(child, attempt.failure)
            child.end(self._ns((computes and attempt.prefilled) or ended))
        span.end(self._ns(ended))

    def _start(self, name: str, parent: Span, began: float, kind: SpanKind = SpanKind.INTERNAL) -> Span:
        return self.tracer.start_span(name, _under(parent), kind, start_time=self._ns(began))

    def _ns(self, monotonic: float) -> int:
        return int((self.epoch + monotonic) * 1e9)


def _under(span: Span) -> Context:
    return set_span_in_context(span, Context())


def _headers(span: Span) -> dict[str, str]:
    headers: dict[str, str] = {}
    _W3C.inject(headers, _under(span))
    return headers


def _fail(span: Span, kind: str) -> None:
    span.set_status(StatusCode.ERROR)
    span.set_attribute("error.type", kind)


def _exporter(export: Export) -> SpanExporter:
    if export.protocol == GRPC:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        # As vLLM has it: TLS only for https.
        return grpc.OTLPSpanExporter(export.endpoint, insecure=not export.endpoint.startswith("https"))
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(export.endpoint)


@asynccontextmanager
async def exporting(export: Export) -> AsyncIterator[Tracing]:
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it quotes a bad `tracestate`
    try:
        resource = Resource.create({"service.name": f"{export.service}-router"})
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(_exporter(export)))
    except (ValueError, OSError) as error:
        raise KvbatonError(f"OpenTelemetry cannot use its OTEL_* variables: {error}") from None
    try:
        yield Tracing(provider.get_tracer("kvbaton"))
    finally:
        # The SDK would go on trying a collector that is gone, and Python waits for all but daemons.
        last = threading.Thread(target=provider.shutdown, name="last spans", daemon=True)
        last.start()
        await asyncio.to_thread(last.join, FLUSH_SECONDS)
