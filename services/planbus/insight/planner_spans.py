"""The activities of the run itself, as opposed to a step's: consultations, and the waits around them."""

from planbus.insight.activities import Activities, Request
from planbus.insight.span_builder import SpanBuilder
from planbus.insight.spans import Kind, Party, Span
from planbus.runs.state import Run
from planbus.runs.transitions import Phase
from planbus_schemas import events as e
from planbus_schemas.codes import Code, Layer, Reason
from planbus_schemas.tools import CHECK, PLANNER, name_in

#: A withdrawal for these reasons belongs to the call's own span: no executor took the call.
NOT_TAKEN = ("unserved", "overdue")


class PlannerSpans:
    def __init__(self, run: Run, builder: SpanBuilder, activities: Activities) -> None:
        self._run, self._builder, self._activities = run, builder, activities
        self.consult: Span | None = None
        self._backoff: Span | None = None
        self._withdrawal: Span | None = None
        self._idle: Span | None = None

    def end_idle(self, event: e.Event) -> None:
        if idle := self._idle:
            if isinstance(event, e.PlanRejected):
                # The tool never came, so the plan had named one that does not exist.
                idle.layer = Party.PLANNER
            self._idle = None
            self._builder.end(idle, None, "ok")

    def begin_idle(self) -> None:
        """Opens a span for a run with no activity, which waits for something that no event announces."""
        if pools := self._run.usage.waiting_since:
            what = (
                Kind.THROTTLE,
                Party.ROUTER,
                f"{name_in(self._run.app, next(reversed(pools)))} for a budget",
            )
        elif self._run.planning.proposal:
            what = Kind.REGISTRY, Party.EXECUTOR, "wait for tools"
        elif self._run.phase is Phase.PLANNING and not self._run.submission.dispute:
            what = Kind.REGISTRY, Party.PLANNER, "wait for a planner"
        elif self._run.ready:
            what = Kind.LOOK, Party.ROUTER, "wait to dispatch"
        else:
            what = Kind.LOOK, Party.ROUTER, "read the world"
        self._idle = self._builder.begin("idle", None, *what)

    def after_event(self, event: e.Event) -> None:
        """Opens and closes spans for an event that has been applied."""
        run, builder, activities = self._run, self._builder, self._activities
        if self._withdrawal and not run.calls.withdrawing:
            self._withdrawal.agent = activities.router
            builder.end(self._withdrawal, None, "ok")
            self._withdrawal = None
        if self._backoff and (run.planning.consult or not run.planning.failures):
            activities.end(self._backoff, None, "cancelled" if run.stop else "ok")
            self._backoff = None
        if self.consult and (run.planning.consult is None or run.planning.consult.request != self.consult.id):
            self._end_consult(self.consult, event)
            self.consult = None
        match event:
            case e.Consulted():
                self._begin_consult(event)
            case e.ConsultFailed():
                self._backoff = builder.begin("backoff", None, Kind.BACKOFF, Party.PLANNER, "back-off")
                activities.due[self._backoff.id] = event.retry_at
            case e.Withdrawing() if event.why not in (*NOT_TAKEN, "declined") and not self._withdrawal:
                self._withdrawal = builder.begin(
                    "withdrawal", None, Kind.WITHDRAWAL, Party.ROUTER, "withdraw calls", detail=event.why
                )

    def _begin_consult(self, event: e.Consulted) -> None:
        target = event.pool.partition(":")[2]
        kind, name = Kind.CHECK, "checks"
        if target != CHECK:
            order, triggers = list(Reason), self._run.planning.triggers
            trigger = min(triggers, key=lambda each: order.index(each.reason), default=None)
            kind, name = Kind.CONSULT, "planner" if target == PLANNER else target.lstrip("@")
            if trigger:
                about = trigger.step and trigger.reason is not Reason.REJECTED
                name += f": {trigger.reason}" + (f" of {trigger.step}" if about else "")
        self.consult = self._builder.begin(event.request, None, kind, Party.PLANNER, name)
        self._activities.requests[self.consult.id] = Request()

    def _end_consult(self, span: Span, event: e.Event) -> None:
        outcome = "ok"
        match event:
            case e.PlanAccepted():
                span.detail = f"plan v{event.version}"
            case e.PlanProposed():
                span.detail = "a plan"
            case e.Continued():
                span.detail = "continue"
            case e.Concluded():
                span.detail = "the answer"
            case e.IntentOutdated():
                outcome = "outdated"
            case e.QuestionAsked():
                outcome = "asked"
            case e.PlanRejected():
                outcome, span.error = "rejected", str(event.problems[0]) if event.problems else None
            case e.ConsultFailed():
                outcome, span.error = Code.PLANNER_ERROR.value, event.message
            case e.RunStopping(error=error) if error.layer is Layer.PLANNER and error.step is None:
                outcome, span.error = error.code.value, error.message
            case e.RunStopping():
                discarded = event.interrupt or (event.error.step and not event.rule.startswith("Continue"))
                outcome = "cancelled" if discarded else "ok"
        self._activities.end(span, None, outcome, unstarted=outcome == Code.UNAVAILABLE)
