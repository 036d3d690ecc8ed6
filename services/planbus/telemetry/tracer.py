"""Starts spans with the ids, the parents and the times that planbus gives them."""

import os
import re
import secrets
from collections.abc import Mapping
from contextvars import Token
from functools import lru_cache, partial
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context, attach, detach

from planbus.telemetry import names
from planbus.telemetry.ids import Parent

_KINDS = {kind.name: kind for kind in trace.SpanKind}
_FLAGS = trace.TraceFlags(0), trace.TraceFlags(1)


class _Ids:
    def __init__(self, trace_id: str, span_id: str) -> None:
        self._trace_id, self._span_id = trace_id, span_id

    def generate_trace_id(self) -> int:
        return int(self._trace_id, 16)

    def generate_span_id(self) -> int:
        return int(self._span_id, 16)

    def is_trace_id_random(self) -> bool:
        return False


class Tracer:
    def __init__(self, provider: Any, *, is_own: bool = False) -> None:
        """`is_own` says that planbus built the provider, so its processors need not see a span start."""
        self._tracer = provider.get_tracer(names.SCOPE)
        #: The API has no way to choose an id. The SDK's tracer has, and another vendor's may not.
        self.sets_ids = hasattr(self._tracer, "id_generator") and hasattr(self._tracer, "sampler")
        # Cached, as a sampler need not give the same answer twice.
        self.samples = lru_cache(maxsize=16_384)(self._samples)
        if self.sets_ids:
            from opentelemetry.sdk.trace.sampling import ALWAYS_ON

            self._always = ALWAYS_ON
        # Only the SDK's own spans keep to limits that the environment sets.
        self._skips_sdk_spans = is_own and not any(
            re.fullmatch("OTEL_.*ATTRIBUTE.*_LIMIT", each) for each in os.environ
        )
        if self._skips_sdk_spans:
            from opentelemetry.sdk.trace import ReadableSpan
            from opentelemetry.sdk.util.instrumentation import InstrumentationScope

            scope = InstrumentationScope(names.SCOPE)
            self._ended = partial(ReadableSpan, instrumentation_scope=scope)

    def _samples(self, trace_id: str) -> bool:
        if not self.sets_ids:
            return False
        result = self._tracer.sampler.should_sample(Context(), int(trace_id, 16), names.INVOKE_AGENT)
        return bool(result.decision.is_sampled())

    def start(
        self,
        name: str,
        parent: Parent,
        attributes: Mapping[str, Any],
        *,
        kind: str = "INTERNAL",
        span_id: str | None = None,
        at: float | None = None,
    ) -> trace.Span:
        """The parent's sampling decision is final: a span dropped here would orphan those beneath it."""
        span_id = span_id or secrets.token_hex(8)
        if not parent.sampled:
            return _remote(parent._replace(span_id=parent.span_id or span_id))
        tracer = self._tracer
        if self.sets_ids:
            # A copy shares the provider's processors, and leaves the provider as its owner made it.
            tracer = object.__new__(type(tracer))
            vars(tracer).update(
                vars(self._tracer), id_generator=_Ids(parent.trace_id, span_id), sampler=self._always
            )
        span: trace.Span = tracer.start_span(
            name,
            trace.set_span_in_context(_remote(parent), Context()) if parent.span_id else Context(),
            _KINDS[kind],
            {key: value for key, value in attributes.items() if value is not None},
            start_time=nanoseconds(at),
        )
        return span

    def add_ended(
        self,
        name: str,
        parent: Parent,
        attributes: Mapping[str, Any],
        kind: str,
        span_id: str,
        start: float,
        end: float,
        error: tuple[str, str | None] | None,
    ) -> None:
        """Exports an ended span, whose parent is sampled. `error` is a code and a message."""
        if error or not self._skips_sdk_spans:
            span = self.start(name, parent, attributes, kind=kind, span_id=span_id, at=start)
            if error:
                self.fail(span, *error)
            return span.end(nanoseconds(end))
        # Starting and ending it would cost several times as much.
        trace_id = int(parent.trace_id, 16)
        ended = self._ended(
            name,
            trace.SpanContext(trace_id, int(span_id, 16), False, _FLAGS[True]),
            trace.SpanContext(trace_id, int(parent.span_id, 16), True, _FLAGS[True])
            if parent.span_id
            else None,
            attributes={key: value for key, value in attributes.items() if value is not None},
            kind=_KINDS[kind],
            resource=self._tracer.resource,
            start_time=nanoseconds(start),
            end_time=nanoseconds(end),
        )
        self._tracer.span_processor.on_end(ended)

    @staticmethod
    def enter(span: trace.Span) -> Token[Context]:
        """Makes it the current span, until `leave`."""
        return attach(trace.set_span_in_context(span))

    leave = staticmethod(detach)

    @staticmethod
    def fail(span: trace.Span, code: str, message: str | None = None) -> None:
        span.set_attribute(names.ERROR_TYPE, code)
        span.set_status(trace.StatusCode.ERROR, f"{code}: {message}" if message else code)


def nanoseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6) * 1000


def _remote(parent: Parent) -> trace.Span:
    ids = int(parent.trace_id, 16), int(parent.span_id or "0", 16)
    return trace.NonRecordingSpan(trace.SpanContext(*ids, True, _FLAGS[parent.sampled]))
