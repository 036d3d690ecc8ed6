"""An isolated tool's telemetry. Its spans go to its executor, so that no call waits for a collector."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from planbus.telemetry import providers
from planbus.telemetry.ids import Parent
from planbus.telemetry.logs import LOG_CONTEXT, LogContext, LogFormatter, redact_log_records, root_log_format
from planbus_bus.trace import CURRENT_TRACE, new_trace

Send = Callable[[dict[str, Any]], None]


class ChildSettings(NamedTuple):
    trace_id: str
    traceparent: str
    traced: bool
    #: The arguments of the executor's `LogFormatter`, if it has one, and the level of its root logger.
    log_format: dict[str, Any] | None
    level: int


def child_settings() -> ChildSettings:
    return ChildSettings(*new_trace(), providers.tracer is not None, root_log_format(), logging.root.level)


def configure_child(settings: ChildSettings, log_context: LogContext, send: Send) -> None:
    """Sets up the tool's process for the rest of its life, keeping what the tool's own file has set up."""
    LOG_CONTEXT.set(log_context)
    redact_log_records()
    CURRENT_TRACE.set((settings.trace_id, settings.traceparent))
    if settings.log_format and not logging.getLogger().handlers:
        (handler := logging.StreamHandler()).setFormatter(LogFormatter(**settings.log_format))
        logging.basicConfig(handlers=[handler], level=settings.level)
        logging.captureWarnings(settings.log_format["json"])
    if settings.traced:
        _send_spans(settings.traceparent, send)


def _send_spans(traceparent: str, send: Send) -> None:
    from opentelemetry import context, trace
    from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
    from opentelemetry.sdk.trace.sampling import DEFAULT_ON
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    class Relay(SpanProcessor):
        def on_end(self, span: ReadableSpan) -> None:
            parent = span.parent and f"{span.parent.span_id:016x}"
            send(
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

    if providers.existing_provider("TRACES") is None:
        provider = TracerProvider(DEFAULT_ON, shutdown_on_exit=False)
        provider.add_span_processor(Relay())
        trace.set_tracer_provider(provider)
    providers.start("executor", only="TRACES")
    context.attach(TraceContextTextMapPropagator().extract({"traceparent": traceparent}))


def export_span(sent: dict[str, Any]) -> None:
    """In the executor, exports a span that the tool's process has sent."""
    from opentelemetry.trace import StatusCode

    if tracer := providers.tracer:
        (began, ended), (code, description) = sent["times"], sent["status"]
        name, parent, attributes = sent["name"], Parent(*sent["parent"]), sent["attributes"]
        span = tracer.start(name, parent, attributes, kind=sent["kind"], span_id=sent["id"], at=began / 1e9)
        for event in sent["events"]:
            span.add_event(*event)
        span.set_status(StatusCode[code], description)
        span.end(ended)
