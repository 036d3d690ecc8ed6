"""Starts spans with the ids, the parents and the times that planbus gives them."""

import secrets
from collections.abc import Mapping
from contextlib import AbstractContextManager
from copy import copy
from functools import lru_cache
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from planbus.telemetry import names
from planbus.telemetry.ids import Parent


class _Ids:
    def __init__(self, trace_id: str, span_id: str) -> None:
        self.generate_trace_id = lambda: int(trace_id, 16)
        self.generate_span_id = lambda: int(span_id, 16)

    def is_trace_id_random(self) -> bool:
        return False


class Tracer:
    def __init__(self, provider: Any) -> None:
        self._tracer = provider.get_tracer(names.SCOPE)
        #: The API has no way to choose an id. The SDK's tracer has, and another vendor's may not.
        self.sets_ids = hasattr(self._tracer, "id_generator") and hasattr(self._tracer, "sampler")
        # Cached, as a sampler need not give the same answer twice.
        self.samples = lru_cache(maxsize=16_384)(self._samples)
        if self.sets_ids:
            from opentelemetry.sdk.trace.sampling import ALWAYS_ON

            self._always = ALWAYS_ON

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
            tracer = copy(tracer)
            tracer.id_generator, tracer.sampler = _Ids(parent.trace_id, span_id), self._always
        span: trace.Span = tracer.start_span(
            name,
            trace.set_span_in_context(_remote(parent), Context()) if parent.span_id else Context(),
            trace.SpanKind[kind],
            {key: value for key, value in attributes.items() if value is not None},
            start_time=nanoseconds(at),
        )
        return span

    @staticmethod
    def current(span: trace.Span) -> AbstractContextManager[trace.Span]:
        """Ends the span on leaving. An exception's message may quote an argument, so none is recorded."""
        return trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False)

    @staticmethod
    def outside() -> AbstractContextManager[trace.Span]:
        """Hides a span that was open when a server was started, and that its tasks have inherited."""
        return trace.use_span(trace.INVALID_SPAN)

    @staticmethod
    def fail(span: trace.Span, code: str, message: str | None = None) -> None:
        span.set_attribute(names.ERROR_TYPE, code)
        span.set_status(trace.StatusCode.ERROR, f"{code}: {message}" if message else code)


def nanoseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6) * 1000


def _remote(parent: Parent) -> trace.Span:
    ids = int(parent.trace_id, 16), int(parent.span_id or "0", 16)
    return trace.NonRecordingSpan(trace.SpanContext(*ids, True, trace.TraceFlags(parent.sampled)))
