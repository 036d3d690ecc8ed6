"""The ids of a run's spans. They follow from its log, so any process can name one before it is exported."""

import hashlib
from functools import lru_cache
from typing import NamedTuple

from planbus.runs.state import Run
from planbus_bus.trace import is_trace_id, valid_traceparent


class Parent(NamedTuple):
    """A place in a trace. With no `span_id`, whatever starts here is the trace's root."""

    trace_id: str
    span_id: str | None
    sampled: bool

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(traceparent: str | None) -> "Parent | None":
        """Cached, since a router parses a run's header for each request and record."""
        if not (traceparent := valid_traceparent(traceparent)):
            return None
        _, trace_id, span_id, flags = traceparent.split("-")
        return Parent(trace_id, span_id, bool(int(flags, 16) & 1))

    @property
    def header(self) -> str:
        return f"00-{self.trace_id}-{self.span_id}-{self.sampled:02x}" if self.span_id else ""


def _hex(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()


def span_id_of(run: Run, name: str) -> str:
    """`name` is the span's id in the run's timeline. For a request, that is the request's own id."""
    return _hex(f"{run.nonce}/{name}", 8)


def work_id(request: str) -> str:
    """The id of the span in which a worker serves a request. A request's id holds its run's nonce."""
    return _hex(f"{request}/work", 8)


def valid_trace_id(trace_id: str) -> str:
    """A valid trace id, since a sender in another language may have written anything."""
    return trace_id if is_trace_id(trace_id) else _hex(trace_id, 16)
