"""Finds the activity that each new activity had to wait for.

A router acts only on a message, so whatever begins in a record was released by something that ended in it.
That covers more than dependencies: a slot in a `concurrency`, a planner's reply, a plan's review.
"""

from collections.abc import Iterable

from planbus.insight.spans import Span
from planbus.runs.state import Task

_CUT_SHORT = ("void", "withdrawn", "cancelled")


class Causes:
    """The activities that have ended in one record."""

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
