"""W3C trace context."""

import re
import secrets
import sys
from contextvars import ContextVar

from planbus_schemas.errors import BadInput

_TRACE_ID = re.compile(r"[0-9a-f]{32}")
_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")

#: The trace id and `traceparent` of the request that the current task is serving.
CURRENT_TRACE: ContextVar[tuple[str, str] | None] = ContextVar("current_trace", default=None)


def valid_traceparent(traceparent: str | None) -> str | None:
    """None for a malformed one, which the standard says to ignore."""
    return traceparent if traceparent and _TRACEPARENT.fullmatch(traceparent) else None


def is_trace_id(text: object) -> bool:
    return isinstance(text, str) and bool(_TRACE_ID.fullmatch(text))


def new_trace(trace_id: str | None = None) -> tuple[str, str]:
    """A trace id and its `traceparent`: the given trace, else the caller's current one, else a new one.

    With no span to name, the `traceparent` is empty. A made-up one would be a parent that never arrives.
    """
    if trace_id is not None and not is_trace_id(trace_id):
        raise BadInput(f"{trace_id!r:.100} is no trace id: give 32 lower-case hex digits.")
    current = _from_current_span() or CURRENT_TRACE.get()
    if current and trace_id in (None, current[0]):
        return current
    return trace_id or secrets.token_hex(16), ""


def trace_headers(traceparent: str | None) -> dict[str, str]:
    return {"traceparent": traceparent} if traceparent else {}


def _from_current_span() -> tuple[str, str] | None:
    # A program that has not imported OpenTelemetry has no span, and need not pay for the import.
    if current_span := getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None):
        context = current_span().get_span_context()
        if context.is_valid:
            trace_id = f"{context.trace_id:032x}"
            return trace_id, f"00-{trace_id}-{context.span_id:016x}-{context.trace_flags:02x}"
    return None
