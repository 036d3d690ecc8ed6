"""Tracks each task's current activity, and divides a finished activity's time between the layers."""

from dataclasses import dataclass

from planbus.insight.clocks import Clocks
from planbus.insight.span_builder import SpanBuilder
from planbus.insight.spans import Kind, Party, Span
from planbus.runs.tasks import Task
from planbus_schemas.events import Dispatched
from planbus_schemas.outcomes import Work


@dataclass(slots=True)
class Request:
    """What is known of a call, a fill or a consultation while its span is open."""

    call: Dispatched | None = None
    #: The run's other calls in the pool when this one joined it.
    ahead: int = 0
    work: Work | None = None


class Activities:
    def __init__(self, builder: SpanBuilder, clocks: Clocks) -> None:
        self._builder, self._clocks = builder, clocks
        self.current: dict[Task, Span] = {}
        #: These two are keyed by the id of an open span.
        self.requests: dict[str, Request] = {}
        self.due: dict[str, float] = {}
        #: The router that wrote the current record.
        self.router: str | None = None

    def finish(self, task: Task, outcome: str, error: str | None = None, *, unstarted: bool = False) -> None:
        if span := self.current.pop(task, None):
            span.error = error
            self.end(span, task, outcome, unstarted=unstarted)

    def end(self, span: Span, task: Task | None, outcome: str, *, unstarted: bool = False) -> None:
        builder, now = self._builder, self._builder.now
        request, due = self.requests.pop(span.id, None), self.due.pop(span.id, None)
        # From this time on, the activity only waited for a router.
        ready = now
        if request and request.work:
            span.agent = request.work.agent
            began, ready = self._clocks.divide(span.start, now, request.work)
            self._add_queue_phase(span, request, began)
            builder.phase(span, Kind.WORK, span.layer or Party.EXECUTOR, began, ready, span.agent)
        elif request and unstarted:
            self._add_queue_phase(span, request, now)
        elif due is not None:
            ready = min(max(due, span.start), now)
        elif outcome not in ("abandoned", "cancelled", "void") and span.layer is not Party.ROUTER:
            ready = max(span.start, now - self._clocks.lag())
        builder.phase(span, Kind.INBOX, Party.ROUTER, ready, now, self.router)
        builder.end(span, task, outcome)

    def _add_queue_phase(self, span: Span, request: Request, until: float) -> None:
        """Time in the queue is put down to the policy if the run's own calls are enough to explain it."""
        call, ahead = request.call, request.ahead
        rate, cap = (call.rate, call.concurrency) if call else (None, None)
        rated = rate and (ahead + 1) / rate >= (until - span.start) / 2
        capped = cap and ahead >= cap
        bounds = [f"rate: {rate:g}"] if rate and (rated or not capped) else []
        bounds += [f"concurrency: {cap}"] if cap and (capped or not rated) else []
        kind, layer = (Kind.THROTTLE, Party.ROUTER) if rated or capped else (Kind.QUEUE, span.layer)
        self._builder.phase(span, kind, layer, span.start, until, None, ", ".join(bounds) or None)
