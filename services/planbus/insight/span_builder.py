"""Opens and closes the spans of one run. `Timeline` decides when."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from planbus.insight.spans import Kind, Party, Span
from planbus.runs.tasks import Task
from planbus_schemas.codes import StepStatus
from planbus_schemas.tools import tool_of

_OVER = (StepStatus.SUCCEEDED, StepStatus.FAILED, StepStatus.CANCELLED, StepStatus.UNDONE, StepStatus.SKIPPED)
_CUT_SHORT = ("void", "withdrawn", "cancelled")
ROOT = "run"


class _Causes:
    """Finds the activity that a new one had to wait for, among those that ended in the same record.

    A router acts only on a message, so whatever begins in a record was released by something that ended in
    it. That covers more than dependencies: a slot in a `concurrency`, a planner's reply, a plan's review.
    """

    def __init__(self) -> None:
        self._ended: dict[Task | None, Span] = {}
        self._steps: dict[str, Span] = {}
        self._last: Span | None = None
        self._decisive: Span | None = None
        self._cut: Span | None = None

    def ended(self, task: Task | None, span: Span) -> None:
        if span.outcome in _CUT_SHORT:
            if self._cut is None or span.start < self._cut.start:
                self._cut = span
            return
        self._ended[task] = self._last = span
        if task:
            self._steps[task.root.key] = span

    def changed_course(self, task: Task | None) -> None:
        """Marks this task, and no other that ended in the record, as why the run replans or stops."""
        self._decisive = self._decisive or self._ended.get(task)

    def of(self, task: Task | None, under_way: Iterable[Span]) -> Span | None:
        """After a cancel or a deadline nothing has ended, and the run was waiting for its oldest activity."""
        found = self._ended.get(task) or self._ended.get(None) or self._decisive
        if task and not found:
            needed = (span for key, span in self._steps.items() if key in task.inputs)
            found = self._steps.get(task.root.key) or next(needed, None)
        return found or self._last or self._cut or next(iter(under_way), None)


class SpanBuilder:
    def __init__(self) -> None:
        #: By id. A parent comes before its children.
        self.spans: dict[str, Span] = {}
        self.children: dict[str, list[Span]] = {}
        #: The activities that have not ended, oldest first.
        self.under_way: dict[str, Span] = {}
        #: By the id of its span, each task that has one, even if a revision has since replaced it.
        self.tasks: dict[str, Task] = {}
        self.now = 0.0
        self.causes = _Causes()
        self.closed: list[Span] = []
        self._span_of: dict[Task, Span] = {}
        self._open_children: defaultdict[str | None, int] = defaultdict(int)
        self._names: defaultdict[str, int] = defaultdict(int)

    def begin_record(self, at: float) -> None:
        # Two routers' clocks may differ, and no span may end before it began.
        self.now, self.causes, self.closed = max(at, self.now), _Causes(), []

    def open(self, id: str, parent: Span | None, kind: Kind, layer: Party | None, **fields: Any) -> Span:
        count = self._names[id] = self._names[id] + 1
        if count > 1:
            id = f"{id}~{count}"
        fields.setdefault("start", self.now)
        span = self.spans[id] = Span(
            id=id, parent=parent.id if parent else None, kind=kind, layer=layer, **fields
        )
        if parent:
            self.children.setdefault(parent.id, []).append(span)
        self._open_children[span.parent] += 1
        return span

    def close(self, span: Span, outcome: str, end: float | None = None) -> None:
        span.end, span.outcome = self.now if end is None else end, outcome
        self._open_children[span.parent] -= 1
        self.under_way.pop(span.id, None)
        self.closed.append(span)

    def begin(self, id: str, task: Task | None, kind: Kind, layer: Party, name: str, **fields: Any) -> Span:
        """Open an activity of a task, or of the run itself."""
        cause = self.causes.of(task, self.under_way.values())
        parent = self.span_of(task) if task else self.spans[ROOT]
        span = self.open(
            id, parent, kind, layer, name=name, step=parent.step, after=cause and cause.id, **fields
        )
        self.under_way[span.id] = span
        return span

    def end(self, span: Span, task: Task | None, outcome: str) -> None:
        self.close(span, outcome)
        self.causes.ended(task, span)

    def phase(
        self,
        of: Span,
        kind: Kind,
        layer: Party | None,
        start: float,
        end: float,
        agent: str | None,
        rule: str | None = None,
    ) -> None:
        if end > start:
            name = str(kind)
            span = self.open(f"{of.id}/{name}", of, kind, layer, name=name, start=start)
            span.step, span.agent, span.rule = of.step, agent, rule
            self.close(span, "ok", end)

    def span_of(self, task: Task) -> Span:
        """A step's span begins with the first thing that happens to it."""
        if task not in self._span_of:
            parent = self.span_of(task.parent) if task.parent else self.spans[ROOT]
            kind = Kind.ITEM if task.parent else Kind.UNDO if task.undoes else Kind.STEP
            id = f"step:{task.key}@{task.version}"
            self._span_of[task] = self.open(
                id, parent, kind, None, name=task.key, step=task.key, detail=tool_of(task.step)
            )
            self.tasks[self._span_of[task].id] = task
        return self._span_of[task]

    def reuse(self, step: str, tool: str) -> None:
        """Adds the span of a step whose result a fork reuses from its source."""
        fields = {"name": step, "step": step, "detail": tool}
        self.close(self.open(f"reused:{step}", self.spans[ROOT], Kind.STEP, None, **fields), "reused")

    def open_tasks(self) -> list[Task]:
        """The tasks with open spans, items before their steps."""
        return list(reversed(self._span_of))

    def close_if_done(self, task: Task, *, abandon: bool = False) -> None:
        """Close a task's span if nothing more can happen in it, and then its step's."""
        span = self._span_of.get(task)
        if span and not self._open_children[span.id] and (abandon or is_over(task)):
            del self._span_of[task]
            self.close(span, _outcome(task))
            span.error = task.failure.message if task.failure and span.failed else None
        if task.parent:
            self.close_if_done(task.parent)


def is_over(task: Task) -> bool:
    return task.status in _OVER


def _outcome(task: Task) -> str:
    if task.status is StepStatus.FAILED and task.failure:
        return task.failure.code.value
    if task.status is StepStatus.UNKNOWN:
        return "unknown_outcome"
    if task.status in (StepStatus.CANCELLED, StepStatus.SKIPPED):
        return task.status.value
    return "ok" if is_over(task) else "abandoned"
