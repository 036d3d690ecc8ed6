"""A task: a step, an item of a step, or an undo. Each has calls and a status of its own."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from planbus.plans.fields import WAIT_FIELDS
from planbus.plans.kinds import StepKind, kind_of
from planbus.runs.approvals import Review
from planbus.runs.assumed_facts import AssumedFacts
from planbus.runs.filled_args import FilledArgs
from planbus.runs.transitions import Move, next_status
from planbus.runs.uncertainty import Uncertainty
from planbus.runs.waits import Wait
from planbus_schemas.codes import QuestionKind, StepStatus
from planbus_schemas.events import Dispatched
from planbus_schemas.outcomes import Failure, Question
from planbus_schemas.plans import Step
from planbus_schemas.tools import tool_of

UNSTARTED = (StepStatus.PENDING, StepStatus.DELAYED, StepStatus.WAITING)


def step_id_of(key: str) -> str:
    """A task's key without an item's index: `pack` for `pack[3]`, as for `pack`."""
    return key.partition("[")[0]


@dataclass(slots=True, eq=False)
class Task:
    key: str
    step: Step
    #: The plan version that defined the step.
    version: int
    #: What the idempotency key is made from. It outlives a change of `key`.
    seed: str
    inputs: dict[str, Task]
    parent: Task | None = None
    item: Any = None
    #: The item's place in its list.
    position: int = 0
    undoes: Task | None = None
    status: StepStatus = StepStatus.PENDING

    # Scheduling (schedule.py). A released task no longer holds back its dependents.
    unmet: int = 0
    dependents: list[Task] = field(default_factory=list)
    released: bool = False
    fan_out: FanOut | None = None
    wait: StepWait | None = None
    #: The fields of its step whose waits it has begun.
    waited: tuple[str, ...] = ()
    #: A revision has given its key to another task.
    retired: bool = False
    #: It had started when the planner dropped its step, after a message from the user.
    dropped: bool = False

    # Calls and their outcome (steps.py). `fallback_index` is 0 for the step's tool, n for its nth fallback.
    fallback_index: int = 0
    #: The fallback index of `last_call`.
    last_index: int = 0
    retries: int = 0
    attempts: int = 0
    in_flight: InFlightCall | None = None
    last_call: Dispatched | None = None
    child_id: str | None = None
    value: Any = None
    failure: Failure | None = None
    tolerated: bool = False
    took_effect: bool = False
    #: Why it was skipped.
    skipped: str | None = None
    #: Its result comes from the source of a fork.
    reused: bool = False

    # questions.py. A question is a wait of the run, since it can stay open after its task is cancelled.
    question: Question | None = None
    answers: list[Any] = field(default_factory=list)
    #: By fallback index, the arguments that approvers have changed.
    corrections: dict[int, dict[str, Any]] = field(default_factory=dict)

    # One group for each feature.
    uncertain: Uncertainty = field(default_factory=Uncertainty)
    review: Review = field(default_factory=Review)
    filled: FilledArgs = field(default_factory=FilledArgs)
    assumed: AssumedFacts = field(default_factory=AssumedFacts)

    @property
    def root(self) -> Task:
        return self.parent or self

    @property
    def kind(self) -> StepKind:
        """The kind of its present call. A fallback is always a tool."""
        return "tool" if self.step.tool or self.fallback_index else kind_of(self.step)

    @property
    def tool(self) -> str:
        """The tool that it calls now. For the other kinds, `app:@run`, `@prompt` or `@wait`."""
        if self.fallback_index:
            return self.step.fallbacks[self.fallback_index - 1].tool
        return self.step.tool or tool_of(self.step)

    @property
    def unfilled(self) -> bool:
        return bool(self.step.fill) and not self.fallback_index and self.filled.args is None

    @property
    def correction(self) -> dict[str, Any]:
        """The arguments of its present call that approvers have changed."""
        return self.corrections.get(self.fallback_index, {})

    @property
    def next_wait(self) -> str | None:
        """The field of its step, such as `delay`, that it has yet to wait for."""
        for name in WAIT_FIELDS:
            if getattr(self.step, name) and not (self.parent or name in self.waited):
                return name
        return None

    @property
    def wake_at(self) -> float | None:
        return self.wait.deadline if isinstance(self.wait, Timer) else None

    def template(self, fallback_index: int) -> dict[str, Any]:
        """The arguments of one of its calls, as the plan has them."""
        step = self.step
        if fallback_index:
            return step.fallbacks[fallback_index - 1].args
        if step.tool:
            return step.args
        if step.wait:
            return {"fact": step.wait.fact}
        return {"goal": step.goal, "input": step.args} if step.prompt is None else {"prompt": step.prompt}

    @property
    def clarifying(self) -> bool:
        return self.question is not None and self.question.kind is QuestionKind.CLARIFICATION

    @property
    def started(self) -> bool:
        """Whether something has happened that a revision may not take back."""
        if self.fan_out:
            return any(item.started for item in self.fan_out.items)
        if self.status not in UNSTARTED:
            return self.status not in (StepStatus.CANCELLED, StepStatus.SKIPPED)
        return self.clarifying or bool(self.answers or self.uncertain.attempts)

    def move(self, move: Move) -> None:
        self.status = next_status(self.key, self.status, move)


@dataclass(slots=True, eq=False)
class FanOut:
    """The items of a `for_each` step."""

    items: list[Task]
    admitted: int = 0
    #: Admitted and not yet finished.
    active: int = 0
    released: int = 0
    undone: int = 0
    #: No further item is to start.
    halted: bool = False

    @property
    def complete(self) -> bool:
        """Every item has its value, though the planner may have yet to see some."""
        return all(item.released or item.status is StepStatus.SUCCEEDED for item in self.items)

    @property
    def values(self) -> list[Any]:
        """The step's result."""
        return [item.value for item in self.items if not item.skipped]


@dataclass(slots=True, eq=False)
class InFlightCall:
    """A call that is queued or running."""

    call: Dispatched
    task: Task
    at: float
    withdrawing: str | None = None
    started: bool = False

    @property
    def withdrawable(self) -> bool:
        """A call of the tool's `settle` changes nothing, so it is never withdrawn."""
        return not (self.started or self.withdrawing or self.call.settle)


@dataclass(slots=True, eq=False)
class StepWait(Wait):
    """What a task waits for. It has one at most, which ends when the task moves or is cancelled."""

    task: Task
    #: The queue in whose window it holds a place, if any.
    queue: str | None = field(default=None, kw_only=True)

    @property
    def active(self) -> bool:
        return self.task.wait is self


class Timer(StepWait):
    """A delay, or the pause before a retry. At the deadline of any `Timer`, the watchdog wakes its task."""

    __slots__ = ()
