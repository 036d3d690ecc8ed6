"""Where a step or an item stands for a reader: its status, refined by its undo and by what it waits for."""

from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from functools import cache
from typing import Literal

from msgspec import Struct

from planbus.insight.pauses import PauseOf
from planbus.insight.timeline import Timeline
from planbus.runs.fact_waits import FactWait
from planbus.runs.fills import Fill
from planbus.runs.private import queue_of
from planbus.runs.tasks import Task
from planbus_schemas.codes import StepStatus
from planbus_schemas.stored import Pause


class State(StrEnum):
    """Every `StepStatus`, and five more."""

    PENDING = "pending"
    #: It could start, and waits for a free executor or for room in the run's limits.
    QUEUED = "queued"
    #: Its call is in a pool's queue. The log does not record when an executor takes a call from there.
    DISPATCHED = "dispatched"
    HELD = "held"
    DELAYED = "delayed"
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNKNOWN = "unknown"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"
    UNDOING = "undoing"
    UNDONE = "undone"
    UNDO_FAILED = "undo_failed"

    @property
    def words(self) -> str:
        return "queued or running" if self is State.DISPATCHED else self.replace("_", " ")


class Hold(Struct, kw_only=True, omit_defaults=True):
    """What a task waits for. `until` is when the wait ends at the latest."""

    kind: Literal["fact", "question", "delay", "pause", "budget", "plan_review", "unknown_outcome"]
    since: float | None = None
    until: float | None = None
    fact: str | None = None
    pause: Pause | None = None


# While its items are at work, a step shows the first of these that any of them is in.
_AT_WORK = (
    State.UNKNOWN,
    State.RUNNING,
    State.DISPATCHED,
    State.WAITING,
    State.HELD,
    State.QUEUED,
    State.DELAYED,
)
_BY_UNDO = {
    StepStatus.SUCCEEDED: State.UNDONE,
    StepStatus.FAILED: State.UNDO_FAILED,
    StepStatus.CANCELLED: State.UNDO_FAILED,
}


class States:
    """For one reading of a timeline: make another after the next record.

    `has_reported` is whether a call has reported progress, which shows that it has started.
    """

    def __init__(
        self, timeline: Timeline, pause_of: PauseOf, has_reported: Callable[[Task], object] = lambda _: False
    ) -> None:
        self._timeline, self._run = timeline, timeline.run
        self._pause_of, self._has_reported = cache(pause_of), has_reported
        #: By the task that it undoes.
        self.undos = {undo.undoes: undo for undo in self._run.effects.undos}

    def of(self, task: Task) -> State:
        if task.fan_out:
            return self._of_fan_out(task)
        if undo := self.undos.get(task):
            return _BY_UNDO.get(undo.status, State.UNDOING)
        if task.status not in (StepStatus.PENDING, StepStatus.RUNNING):
            return State(task.status)
        if self._blocker(task):
            return State.HELD
        if self._queued_at(task) is not None:
            return State.DISPATCHED
        return State.QUEUED if self._is_ready(task) else State(task.status)

    def items(self, task: Task) -> Counter[State]:
        return Counter(map(self.of, task.fan_out.items if task.fan_out else ()))

    def _of_fan_out(self, task: Task) -> State:
        at_work = _AT_WORK if task.status is StepStatus.RUNNING else ()
        counts = self.items(task)
        pressing = (State.UNDOING, State.UNDO_FAILED, *at_work)
        return next((state for state in pressing if counts[state]), State(task.status))

    def hold(self, task: Task) -> Hold | None:
        """For a step with items, only what holds back their tool. Any other wait is an item's own."""
        if task.fan_out:
            return next(filter(None, map(self._blocker, task.fan_out.items)), None)
        span = self._timeline.activity_of(task)
        since = span.start if span else None
        if task.question and task.status in (StepStatus.WAITING, StepStatus.UNKNOWN):
            return Hold(kind="question", since=since, until=task.question.expires_at)
        if isinstance(wait := task.wait, FactWait):
            return Hold(kind="fact", since=since, until=wait.event.deadline, fact=wait.event.key)
        if task.status is StepStatus.DELAYED:
            return Hold(kind="delay", since=since, until=task.wake_at)
        return self._blocker(task)

    def _is_ready(self, task: Task) -> bool:
        return task in self._run.ready.get(self._run.queue(task), ())

    def _queued_at(self, task: Task) -> float | None:
        """When its open request went to a queue, unless it is known to have been taken."""
        if sent := task.in_flight:
            return None if sent.started or sent.call.executor or self._has_reported(task) else sent.at
        return task.wait.at if isinstance(task.wait, Fill) else None

    def _blocker(self, task: Task) -> Hold | None:
        run, queued_at = self._run, self._queued_at(task)
        if task in run.blocked:
            return Hold(kind="plan_review")
        if queued_at is None and not self._is_ready(task):
            return None
        pool = task.wait.event.pool if isinstance(task.wait, Fill) else run.queue(task)
        pause = self._pause_of(queue_of(run.submission.private, pool)) if pool else None
        # A request from before the pause may have started, and then it will finish.
        if pause and (queued_at is None or queued_at >= pause.at):
            return Hold(kind="pause", since=pause.at, pause=pause)
        if queued_at is not None:
            return None
        if pool in run.blocked_pools:
            return Hold(kind="unknown_outcome")
        since = run.usage.waiting_since.get(pool)
        return None if since is None else Hold(kind="budget", since=since)
