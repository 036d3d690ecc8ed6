"""A run's spans, built by replaying its log a record at a time."""

import math
from dataclasses import dataclass
from typing import Any

from planbus.insight.activities import Activities, Request
from planbus.insight.clocks import Clocks
from planbus.insight.planner_spans import NOT_TAKEN, PlannerSpans
from planbus.insight.span_builder import ROOT, SpanBuilder, is_over
from planbus.insight.spans import Kind, Party, Span
from planbus.runs.apply import apply
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus.runs.usage import add_cost
from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.intents import Trigger
from planbus_schemas.outcomes import Cost, Failure
from planbus_schemas.plans import Limits
from planbus_schemas.tools import name_in, tool_of

_CHANGES_OF_COURSE = {e.PlanAccepted, e.Concluded, e.RunStopping, e.RunEnded}
_WITHOUT_SPANS = {e.RunDeleted, e.RunRestored, e.RunHosted, e.TimerSet, e.Spent}


@dataclass(slots=True)
class StepFailure:
    """One failure of a step or an item, whatever followed from it."""

    task: Task
    key: str
    tool: str
    failure: Failure
    rule: str
    #: 0 for the step's own tool, n for its nth fallback.
    fallback_index: int
    #: The call that ended in it. None if no call was made.
    span: Span | None


class Timeline:
    """Give `add` every record of one run, in order. It may be read between any two."""

    def __init__(self, run_id: str) -> None:
        self.run = Run(run_id)
        self.clocks = Clocks()
        self._builder = SpanBuilder()
        self._activities = Activities(self._builder, self.clocks)
        self._planner = PlannerSpans(self.run, self._builder, self._activities)
        self._last_call: dict[Task, Span] = {}
        #: By id, each parent before its children.
        self.spans = self._builder.spans
        self.children = self._builder.children
        self.under_way = self._builder.under_way
        self.tasks = self._builder.tasks
        self.records = 0
        self.limits: Limits | None = None
        self.failures: list[StepFailure] = []
        #: By step, including its items. The cost of planning is under None.
        self.costs: dict[str | None, Cost] = {}
        #: What the planner had yet to deal with when the run began to stop.
        self.unanswered: list[Trigger] = []
        self.stopped_at = math.inf
        self._planner_began = False

    @property
    def root(self) -> Span | None:
        return self.spans.get(ROOT)

    @property
    def last_record_at(self) -> float:
        return self._builder.now

    def activity_of(self, task: Task) -> Span | None:
        """The call, wait or question that the task is in now."""
        return self._activities.current.get(task)

    def was_submitted(self, version: int) -> bool:
        """Whether that version of the plan came with the submission, and not from a planner."""
        return version == 1 and not self._planner_began

    def add(self, record: e.Record) -> list[Span]:
        """Returns the spans that the record ended, children first. They never change again."""
        self._builder.begin_record(record.at)
        self.clocks.observe(record.at, record.stored_at)
        self.run.trace_id, self._activities.router = record.trace_id, record.router
        self.records += 1
        for event in record.events:
            self._add_event(event, record)
        if not (self.run.end or self.under_way):
            self._planner.begin_idle()
        return self._builder.closed

    def _add_event(self, event: e.Event, record: e.Record) -> None:
        run, task = self.run, self._task_of(event)
        if type(event) is e.Spent and event.cost != Cost():
            self._spend(event, task)
        if run.end or type(event) in _WITHOUT_SPANS:
            return apply(run, event, record.at)
        self._planner.end_idle(event)
        # Endings come first, as some of what an event means is gone from the run once it is applied.
        self._end(event, task)
        moved = list(run.planning.held) if type(event) is e.Continued else [task] if task else []
        apply(run, event, record.at)
        if not run.version:
            self._planner_began = run.planning.planned
        self._planner.after_event(event)
        self._begin(event, task, record)
        for each in moved:
            self._builder.close_if_done(each)
        if type(event) in _CHANGES_OF_COURSE:
            self._close_cut_short()

    def _task_of(self, event: e.Event) -> Task | None:
        if type(event) is e.Withdrawn:
            return self.run.calls.in_flight[event.call].task
        if type(event) is e.QuestionClosed:
            return self.run.asker(event.question)
        key = event.question.step if type(event) is e.QuestionAsked else getattr(event, "step", None)
        return self.run.tasks.get(key) if key else None

    def _spend(self, event: e.Spent, task: Task | None) -> None:
        owner, usd, tokens = task.root.key if task else event.step, event.cost.usd, event.cost.tokens
        self.costs[owner] = add_cost(self.costs.get(owner, Cost()), usd, tokens)
        span = self._activities.current.get(task) if task else self._planner.consult
        if span and span.id in self._activities.requests:
            span.cost = add_cost(span.cost or Cost(), usd, tokens)

    def _end(self, event: e.Event, task: Task | None) -> None:
        run, activities, finish = self.run, self._activities, self._activities.finish
        # Cases are tried in order, so the most frequent events come first.
        match event:
            case e.Dispatched():
                pass
            case e.Worked():
                if request := activities.requests.get(event.request):
                    request.work = event.work
            case e.StepSucceeded() | e.StepWoke() if task:
                finish(task, "ok")
            case e.FactsSeen():
                for key in event.steps:
                    finish(run.tasks[key], "ok")
            case e.Reconsidering():
                self._builder.causes.changed_course(run.tasks.get(event.trigger.step or ""))
            case e.RunStopping() if run.stop is None:
                self.unanswered, self.stopped_at = list(run.planning.triggers), self._builder.now
                self._builder.causes.changed_course(run.tasks.get(event.error.step or ""))
            case e.QuestionClosed() if span := self.under_way.get(event.question):
                span.agent = event.by
                if task:
                    finish(task, event.how)
                else:
                    activities.end(span, None, event.how)
            case _ if task is None:
                pass
            case e.LateResult() if (span := activities.current.get(task)) and task in run.calls.unknown:
                # The tool's result came before any person's answer, so the run had waited for the tool.
                span.layer = Party.EXECUTOR
            case e.Withdrawn():
                unserved = run.calls.in_flight[event.call].withdrawing in NOT_TAKEN
                finish(task, Code.UNAVAILABLE.value if unserved else "withdrawn", unstarted=True)
            case e.Retrying() | e.FellBack() | e.StepFailed() | e.OutcomeUnknown():
                self._fail(task, event.failure, getattr(event, "rule", ""))
            case e.SettleFailed():
                finish(task, Code.UNKNOWN_OUTCOME.value, event.message)
            case e.StepCancelled():
                finish(task, "cancelled")
            case e.QuestionAsked() if not event.question.child:
                finish(task, "asked")
            case e.Filled() if event.request in self.under_way:
                finish(task, "ok")
            case e.FillFailed() if event.request in self.under_way:
                code = Code.PROMPT_FAILED if task.kind == "prompt" else Code.FILL_FAILED
                finish(task, code.value, event.message)

    def _fail(self, task: Task, failure: Failure, rule: str) -> None:
        self._builder.span_of(task)
        current, call = self._activities.current.get(task), self._last_call.get(task)
        if current is call:
            unstarted = failure.code is Code.UNAVAILABLE
            self._activities.finish(task, failure.code.value, failure.message, unstarted=unstarted)
        else:
            self._activities.finish(task, "ok" if current and current.kind is Kind.LOOK else "cancelled")
        call = call if call and call.outcome == failure.code else None
        if call and call.error is None:
            # A call that no executor took was withdrawn earlier in this record, with no message yet.
            call.error = failure.message
        self.failures.append(StepFailure(task, task.key, task.tool, failure, rule, task.fallback_index, call))

    def _begin(self, event: e.Event, task: Task | None, record: e.Record) -> None:
        match event:
            case e.Worked() | e.StepSucceeded():
                pass
            case e.RunStarted():
                self._start(event, record)
            case e.StepReused():
                self._builder.reuse(event.step, tool_of(event.definition))
            # A child run's question has its span in that run.
            case e.QuestionAsked(question=question) if not question.child:
                name = f"{question.id}: {question.kind.replace('_', ' ')}"
                details: dict[str, Any] = {"id": question.id, "detail": question.text, "rule": event.rule}
                self._begin_activity(task, Kind.QUESTION, Party.PERSON, name, **details)
            case _ if task is None:
                pass
            case e.Dispatched():
                kind = Kind.SETTLE if event.settle else Kind.ATTEMPT
                name = name_in(self.run.app, event.pool)
                if event.child:
                    kind, name = Kind.CHILD, event.pool.partition(":")[0]
                details = {"id": event.call, "rule": event.rule, "child": event.child}
                span = self._begin_activity(task, kind, Party.EXECUTOR, name, **details)
                self._activities.requests[span.id] = Request(event, self.run.calls.window[event.pool] - 1)
                self._last_call[task] = span
            case e.Filling():
                kind = Kind.PROMPT if event.prompt else Kind.FILL
                span = self._begin_activity(task, kind, Party.PLANNER, kind.value, id=event.request)
                span.detail, self._last_call[task] = event.model or "", span
                self._activities.requests[span.id] = Request()
            case e.WaitBegan():
                span = self._begin_activity(
                    task, Kind.WAIT, Party.PERSON, "wait", rule="wait", detail=event.key
                )
                self._last_call[task] = span
            case e.FillFailed() if event.retry_at is not None:
                span = self._begin_activity(task, Kind.BACKOFF, Party.PLANNER, "back-off")
                self._activities.due[span.id] = event.retry_at
            case e.Retrying():
                layer = Party.PLANNER if task.kind == "prompt" else Party.EXECUTOR
                span = self._begin_activity(task, Kind.BACKOFF, layer, "back-off", rule=event.rule)
                self._activities.due[span.id] = event.at
            case e.Looking():
                self._begin_activity(task, Kind.LOOK, Party.ROUTER, "read the world", rule="assumes")
            case e.StepExpanded() | e.StepSkipped():
                self._builder.span_of(task)
            # A delay, or any other kind of wait. With no span, its time would count as the router's.
            case _ if (wait := task.wait) and wait.event is event:
                layer = Party.PERSON if wait.external else Party.PLANNER
                span = self._begin_activity(task, Kind.DELAY, layer, "delay", rule="delay")
                if wait.deadline is not None:
                    self._activities.due[span.id] = wait.deadline

    def _begin_activity(
        self, task: Task | None, kind: Kind, layer: Party, name: str, id: str = "", **fields: Any
    ) -> Span:
        if task:
            self._activities.finish(task, "ok")
            id = id or f"{kind}:{task.key}@{task.version}"
        span = self._builder.begin(id, task, kind, layer, name, **fields)
        if task:
            self._activities.current[task] = span
        return span

    def _start(self, event: e.RunStarted, record: e.Record) -> None:
        builder, self.limits = self._builder, event.limits
        start = record.at if record.stored_at is None else min(record.at, record.stored_at)
        fields: dict[str, Any] = {"start": start, "agent": record.router}
        builder.open(ROOT, None, Kind.RUN, None, name=self.run.id, detail=self.run.app, **fields)
        if start < record.at:
            waited = builder.begin("submission", None, Kind.INBOX, Party.ROUTER, "submission", **fields)
            builder.end(waited, None, "ok")

    def _close_cut_short(self) -> None:
        """A revision, a stop or the end cuts steps short with no event of their own."""
        builder, end, root = self._builder, self.run.end, self.spans[ROOT]
        if end and (cause := builder.causes.of(None, self.under_way.values())):
            root.after = cause.id
        for task in builder.open_tasks():
            span = self._activities.current.get(task)
            # A question is closed by an event of its own, which follows.
            if span and (end or (is_over(task) and span.kind is not Kind.QUESTION)):
                self._activities.finish(task, "abandoned" if end else "cancelled")
            builder.close_if_done(task, abandon=end is not None)
        if end:
            for span in list(self.under_way.values()):
                builder.close(span, "abandoned")
            root.cost = self.run.usage.spent
            builder.close(root, end.error.code.value if end.error else "ok")
