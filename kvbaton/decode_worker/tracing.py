"""A hand-over's span. It leaves by the exporter that vLLM has set up in the scheduler's process."""

import time

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvbaton.decode_worker.timeline import Timeline, Work


def record_span(timeline: Timeline, ended: float) -> None:
    """`ended` is now, on the timeline's clock."""
    now = time.time_ns()
    span = trace.get_tracer("kvbaton").start_span(
        "handover",
        TraceContextTextMapPropagator().extract(timeline.trace_headers or {}),
        start_time=now - int((ended - timeline.claimed) * 1e9),
    )
    prefix, work = "kvbaton.handover.", timeline.work or Work()
    attributes: dict[str, str | float] = {
        "outcome": timeline.outcome,
        "codec": timeline.params.codec,
        "tokens": timeline.tokens,
        "wire_bytes": work.wire_bytes,
        "raw_bytes": work.raw_bytes,
        **{f"{phase}_seconds": seconds for phase, seconds in timeline.phases(ended).items()},
    }
    span.set_attributes({prefix + name: value for name, value in attributes.items()})
    if timeline.outcome == "failed":
        span.set_status(trace.StatusCode.ERROR)  # the cause stays in the log, since it may describe a prompt
        span.set_attribute("error.type", "transfer")
    span.end(now)
