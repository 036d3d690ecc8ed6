"""The activities of the run itself, as opposed to a step's: consultations, and the waits around them."""

from planbus.insight.activities import Activities, Request
from planbus.insight.span_builder import SpanBuilder
from planbus.insight.spans import Kind, Party, Span
from planbus.runs.state import Run
from planbus.runs.transitions import Phase
from planbus_schemas import events as e
from planbus_schemas.codes import Code, Layer, Reason
from planbus_schemas.tools import CHECK, PLANNER

#: Reasons to withdraw a call that belong to the call's own span.
NOBODY_CAME = ("unserved", "overdue")


class PlannerSpans:
    def __init__(self, run: Run, ledger: SpanBuilder, activities: Activities) -> None:
        self._run, self._ledger, self._activities = run, ledger, activities
        self.consult: Span | None = None
        self._pause: Span | None = None
        self._withdrawal: Span | None = None
        self._idle: Span | None = None

    def stir(self, event: e.Event) -> None:
        if idle := self._idle:
            if isinstance(event, e.PlanRejected):
                # The tool never came, so the plan had named one that does not exist.
                idle.layer = Party.PLANNER
            self._idle = None
            self._ledger.end(idle, None, "ok")

    def fall_idle(self) -> None:
        """Nothing is under way, so the run waits for what no event announces."""
        if self._run.proposal:
            what = Kind.REGISTRY, Party.EXECUTOR, "wait for tools"
        elif self._run.phase is Phase.PLANNING and not self._run.submission.dispute:
            what = Kind.REGISTRY, Party.PLANNER, "wait for a planner"
        else:
            what = Kind.LOOK, Party.ROUTER, "read the world"
        self._idle = self._ledger.begin("idle", None, *what)

    def follow(self, event: e.Event) -> None:
        """The event has been applied."""
        run, ledger, activities = self._run, self._ledger, self._activities
        if self._withdrawal and not run.withdrawing:
            self._withdrawal.agent = activities.router
            ledger.end(self._withdrawal, None, "ok")
            self._withdrawal = None
        if self._pause and (run.consult or not run.consult_failures):
            activities.end(self._pause, None, "cancelled" if run.stop else "ok")
            self._pause = None
        if self.consult and (run.consult is None or run.consult.request != self.consult.id):
            self._replied(self.consult, event)
            self.consult = None
        match event:
            case e.Consulted():
                self._consulted(event)
            case e.ConsultFailed():
                self._pause = ledger.begin("backoff", None, Kind.BACKOFF, Party.PLANNER, "back-off")
                activities.due[self._pause.id] = event.retry_at
            case e.Withdrawing() if event.why not in NOBODY_CAME and not self._withdrawal:
                self._withdrawal = ledger.begin(
                    "withdrawal", None, Kind.WITHDRAWAL, Party.ROUTER, "withdraw calls", detail=event.why
                )

    def _consulted(self, event: e.Consulted) -> None:
        whom = event.pool.partition(":")[2]
        kind, name = Kind.CHECK, "checks"
        if whom != CHECK:
            order = list(Reason)
            trigger = min(self._run.triggers, key=lambda each: order.index(each.reason), default=None)
            kind, name = Kind.CONSULT, "planner" if whom == PLANNER else whom.lstrip("@")
            if trigger:
                about = trigger.step and trigger.reason is not Reason.REJECTED
                name += f": {trigger.reason}" + (f" of {trigger.step}" if about else "")
        self.consult = self._ledger.begin(event.request, None, kind, Party.PLANNER, name)
        self._activities.requests[self.consult.id] = Request()

    def _replied(self, span: Span, event: e.Event) -> None:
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
                unheard = event.interrupt or (event.error.step and not event.rule.startswith("Continue"))
                outcome = "cancelled" if unheard else "ok"
        self._activities.end(span, None, outcome, unstarted=outcome == Code.UNAVAILABLE)
