"""An isolated tool's telemetry. Its spans go to its executor, so that no call waits for a collector."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from planbus.telemetry import providers
from planbus.telemetry.ids import Parent
from planbus.telemetry.logs import LOG_CONTEXT, LogContext, LogFormatter, redact_log_records
from planbus_bus.trace import CURRENT_TRACE, new_trace

Say = Callable[[dict[str, Any]], None]


class ChildSettings(NamedTuple):
    trace_id: str
    traceparent: str
    traced: bool
    #: The executor's own format, if a command has set one, and the level of its root logger.
    lines: dict[str, Any] | None
    level: int


def child_settings() -> ChildSettings:
    root = logging.getLogger()
    ours = next((it.formatter for it in root.handlers if isinstance(it.formatter, LogFormatter)), None)
    lines = {"json": ours._json, "timed": ours._timed} if ours else None
    return ChildSettings(*new_trace(), providers.tracer is not None, lines, root.level)


def configure_child(briefing: ChildSettings, work: LogContext, say: Say) -> None:
    """In the tool's process, for the rest of its life. What the tool's own file has set up is left alone."""
    LOG_CONTEXT.set(work)
    redact_log_records()
    CURRENT_TRACE.set((briefing.trace_id, briefing.traceparent))
    if briefing.lines and not logging.getLogger().handlers:
        (handler := logging.StreamHandler()).setFormatter(LogFormatter(**briefing.lines))
        logging.basicConfig(handlers=[handler], level=briefing.level)
        logging.captureWarnings(briefing.lines["json"])
    if briefing.traced:
        _send_spans(briefing.traceparent, say)


def _send_spans(traceparent: str, say: Say) -> None:
    from opentelemetry import context, trace
    from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
    from opentelemetry.sdk.trace.sampling import DEFAULT_ON
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    class Relay(SpanProcessor):
        def on_end(self, span: ReadableSpan) -> None:
            parent = span.parent and f"{span.parent.span_id:016x}"
            say(
                {
                    "name": span.name,
                    "parent": [f"{span.context.trace_id:032x}", parent, True],
                    "id": f"{span.context.span_id:016x}",
                    "kind": span.kind.name,
                    "times": [span.start_time, span.end_time],
                    "attributes": dict(span.attributes or {}),
                    "status": [span.status.status_code.name, span.status.description],
                    "events": [[it.name, dict(it.attributes or {}), it.timestamp] for it in span.events],
                }
            )

    if providers.programs_own("TRACES") is None:
        provider = TracerProvider(DEFAULT_ON, shutdown_on_exit=False)
        provider.add_span_processor(Relay())
        trace.set_tracer_provider(provider)
    providers.start("executor", only="TRACES")
    context.attach(TraceContextTextMapPropagator().extract({"traceparent": traceparent}))


def export_span(said: dict[str, Any]) -> None:
    """In the executor."""
    from opentelemetry.trace import StatusCode

    if tracer := providers.tracer:
        (began, ended), (code, description) = said["times"], said["status"]
        place = Parent(*said["parent"])
        span = tracer.start(
            said["name"], place, said["attributes"], kind=said["kind"], span_id=said["id"], at=began / 1e9
        )
        for event in said["events"]:
            span.add_event(*event)
        span.set_status(StatusCode[code], description)
        span.end(ended)
