"""A run's state. Only `apply` changes it."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from planbus.plans.references import resolve
from planbus.runs.transitions import Move, Phase, next_status
from planbus_schemas.budgets import Allowance, Amounts, Price
from planbus_schemas.codes import Effect, QuestionKind, RunStatus, StepStatus
from planbus_schemas.events import (
    Consulted,
    Dispatched,
    Filling,
    Forked,
    Kept,
    QuestionClosed,
    RunEnded,
    RunStopping,
)
from planbus_schemas.facts import Fact, Relied
from planbus_schemas.intents import Message, Trigger
from planbus_schemas.messages import Returned, Submit
from planbus_schemas.outcomes import Cost, Failure, Question, SideEffect, Standing
from planbus_schemas.plans import Action, Plan, Step
from planbus_schemas.tools import pool_of, tool_of

#: The `rule` of the stop of a run that was ended without a replay of its log.
UNREPLAYABLE = "its log cannot be replayed"
UNSTARTED = (StepStatus.PENDING, StepStatus.DELAYED, StepStatus.WAITING)


@dataclass(slots=True, frozen=True)
class Approval:
    step: str
    effect: Effect
    idempotent: bool
    until: float | None
    defaults: str | None


@dataclass(slots=True, frozen=True)
class Doubt:
    """An attempt of an idempotent write that may have taken effect."""

    running: bool = False
    # Its own result, if that came while a later attempt was under way.
    result: Returned | None = None


@dataclass(slots=True, eq=False)
class Made:
    """A side effect that is not idempotent, and the version of the plan under which it began."""

    task: Task
    route: int
    pool: str
    version: int
    # For a child run, those of its own calls too.
    fingerprints: dict[str, None] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class FanOut:
    """The items of a `for_each` step."""

    items: list[Task]
    admitted: int = 0
    # Admitted and not yet over.
    active: int = 0
    released: int = 0
    undone: int = 0
    # No further item is to start.
    halted: bool = False

    @property
    def whole(self) -> bool:
        """Every item has its value, though the planner may have yet to see some."""
        return all(item.released or item.status is StepStatus.SUCCEEDED for item in self.items)


@dataclass(slots=True, eq=False)
class Task:
    """A step, an item of a step, or an undo: whatever has calls and a status of its own."""

    key: str
    step: Step
    # The plan version that defined the step.
    version: int
    # What the idempotency key is made from. It outlives a change of `key`.
    seed: str
    inputs: dict[str, Task]
    parent: Task | None = None
    item: Any = None
    undoes: Task | None = None
    status: StepStatus = StepStatus.PENDING

    unmet: int = 0
    dependents: list[Task] = field(default_factory=list)
    released: bool = False
    fan_out: FanOut | None = None
    retired: bool = False

    delay_served: bool = False
    wake_at: float | None = None
    # 0 for the step's own tool, n for its nth fallback.
    fallback_index: int = 0
    # What a model gave for the step's `fill`, and why its earlier tries came to nothing.
    filled: dict[str, Any] | None = None
    fill_faults: list[str] = field(default_factory=list)
    retries: int = 0
    attempts: int = 0
    in_flight: InFlightCall | None = None
    last_call: Dispatched | None = None
    # Its latest child run.
    child: Child | None = None
    question: Question | None = None
    answers: list[Any] = field(default_factory=list)
    # On a step, for itself and its items, by digest.
    approvals: dict[str, Approval] = field(default_factory=dict)
    reviewed: bool = False
    # The keys that it assumes, and the facts as it last saw them.
    relied: dict[str, Fact | None] = field(default_factory=dict)
    has_looked: bool = False
    # On a step: the refusal of a plan that listed it, for its calls to meet when their turn comes.
    refusal: QuestionClosed | None = None

    value: Any = None
    failure: Failure | None = None
    tolerated: bool = False
    took_effect: bool = False
    still_running: bool = False
    settle_tried: bool = False
    cleared: int = 0
    # By call.
    doubts: dict[str, Doubt] = field(default_factory=dict)
    # The attempts of an idempotent write that ran on after their timeout, and how long an undo awaits each.
    overruns: dict[str, float] = field(default_factory=dict)
    # The route whose outcome was last unknown, since any restore.
    doubted_route: int | None = None
    # Its result comes from the source of a fork.
    reused: bool = False

    @property
    def root(self) -> Task:
        return self.parent or self

    @property
    def action(self) -> Step | Action:
        return self.step.fallbacks[self.fallback_index - 1] if self.fallback_index else self.step

    @property
    def tool(self) -> str:
        """The tool that it calls now. For a child run, `app:@run`."""
        return tool_of(self.action)

    @property
    def unfilled(self) -> bool:
        return bool(self.step.fill) and not self.fallback_index and self.filled is None

    @property
    def relied_on(self) -> list[Relied]:
        return [
            Relied(key, fact.version, fact.revision, fact.scope) if fact else Relied(key)
            for key, fact in self.relied.items()
        ]

    def template(self, route: int) -> dict[str, Any]:
        """The arguments of one of its calls, as the plan has them."""
        step = self.step
        if route:
            return step.fallbacks[route - 1].args
        return step.args if step.app is None else {"goal": step.goal, "input": step.args}

    @property
    def started(self) -> bool:
        """Whether something has happened that a revision may not take back."""
        if self.fan_out:
            return any(item.started for item in self.fan_out.items)
        if self.status not in UNSTARTED:
            return self.status is not StepStatus.CANCELLED
        asking = self.question is not None and self.question.kind is QuestionKind.CLARIFICATION
        return asking or bool(self.answers or self.doubts)

    def move(self, move: Move) -> None:
        self.status = next_status(self.key, self.status, move)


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
        """A `settle` only asks, so nothing calls it back."""
        return not (self.started or self.withdrawing or self.call.settle)


@dataclass(slots=True, eq=False)
class Fill:
    """A request for a task's arguments. It holds a place in the window of `queue`."""

    event: Filling
    task: Task
    at: float
    queue: str


@dataclass(slots=True, eq=False)
class Child:
    id: str
    call: Dispatched
    task: Task
    started_at: float
    sought_at: float
    reported: Standing = field(default_factory=Standing)
    # The ids of its open questions, each with the id of the parent's copy.
    questions: dict[str, str] = field(default_factory=dict)
    # Its latest allowance, what it has yet to use of that, and the number of the last with an overdraft.
    allowance: Allowance | None = None
    held: Amounts = field(default_factory=Amounts)
    overdraft: int = 0


@dataclass(slots=True, eq=False)
class Run:
    id: str
    trace_id: str = ""
    nonce: str = ""
    traceparent: str | None = None
    submission: Submit = field(default_factory=Submit)
    started_at: float = 0.0
    phase: Phase = Phase.NEW
    timer_at: float | None = None
    stop: RunStopping | None = None
    end: RunEnded | None = None
    deleted_by: str | None = None
    # The latest time at which any of its calls may start.
    not_after: float = 0.0
    # The time of the backup that it was restored from, and the version of its plan in the first such.
    restored_from: float | None = None
    restored_version: int = 0

    version: int = 0
    listed: dict[str, Step] = field(default_factory=dict)
    plan_goal: str | None = None
    answer: Any = None
    # `[value]` once the planner has given the answer.
    conclusion: list[Any] = field(default_factory=list)

    tasks: dict[str, Task] = field(default_factory=dict)
    # The steps that the run still waits for.
    unfinished: dict[str, Task] = field(default_factory=dict)
    # By pool, so that a tool whose window is full holds up no other.
    ready: dict[str, OrderedDict[Task, None]] = field(default_factory=dict)
    # Waiting for the review of the whole plan.
    blocked: dict[Task, None] = field(default_factory=dict)
    # Pools whose ready tasks wait for an unknown outcome to be settled.
    barred: set[str] = field(default_factory=set)
    # For each redefined step, the items of its earlier definitions whose work a later one may keep.
    spares: dict[str, list[Task]] = field(default_factory=dict)
    sleepers: list[tuple[float, str]] = field(default_factory=list)
    flights: dict[str, InFlightCall] = field(default_factory=dict)
    flying: Counter[str] = field(default_factory=Counter)
    withdrawing: int = 0
    unknown: dict[Task, None] = field(default_factory=dict)
    # The tasks that have `doubts`.
    doubting: dict[Task, None] = field(default_factory=dict)
    # Calls that were given up on, and why, whose true result may yet come.
    late: dict[str, tuple[Task, Dispatched, Failure]] = field(default_factory=dict)
    # What a failure would undo, oldest first.
    effects: list[Task] = field(default_factory=list)
    undos: list[Task] = field(default_factory=list)
    # By task and pool: what is known of a call that counts as failed and may have taken effect.
    strays: dict[tuple[Task, str], str] = field(default_factory=dict)

    # By task and pool: calls with side effects that broke off, such as to ask, and may have done a part.
    begun: dict[tuple[Task, str], None] = field(default_factory=dict)

    # By request, until the reply has come. Only those in `filling` are still wanted.
    fills: dict[str, Fill] = field(default_factory=dict)
    filling: dict[Task, Fill] = field(default_factory=dict)
    fills_asked: int = 0

    # By id: every child run, those that are in flight, and those of these that wait for a person.
    children: dict[str, Child] = field(default_factory=dict)
    awaited: dict[str, Child] = field(default_factory=dict)
    parked: dict[str, None] = field(default_factory=dict)
    # The questions whose word is on its way to a child.
    passed: dict[str, None] = field(default_factory=dict)
    # What this run last reported to its own parent.
    told: Standing = field(default_factory=Standing)
    #: How often a command has changed what hosts it.
    hostings: int = 0

    # What only a step with `again` may repeat: this run's calls, by task and route and by fingerprint,
    # and by fingerprint those of the runs that it follows.
    made: dict[tuple[Task, int], Made] = field(default_factory=dict)
    made_by_fingerprint: dict[str, list[Made]] = field(default_factory=dict)
    followed: dict[str, SideEffect] = field(default_factory=dict)

    forked: Forked | None = None
    # What came before a fork, by step and by digest. It is not repeated without an approval.
    repeats: dict[str, SideEffect] = field(default_factory=dict)
    # For each `for_each` step of the first plan, the items that the source had done.
    inherited: dict[str, dict[int, Kept]] = field(default_factory=dict)

    # By key of the world: the tasks that assume it, and the fact that those which wait were last held to.
    watchers: dict[str, dict[Task, None]] = field(default_factory=dict)
    facts: dict[str, Fact | None] = field(default_factory=dict)
    # Waiting for a read of the world, each with a place in the window of this queue.
    looking: dict[Task, str] = field(default_factory=dict)

    questions: dict[str, Question] = field(default_factory=dict)
    closed: dict[str, QuestionClosed] = field(default_factory=dict)
    askers: dict[str, Task] = field(default_factory=dict)
    expiries: list[tuple[float, str]] = field(default_factory=list)
    planner_question: str | None = None
    plan_question: str | None = None
    questions_asked: int = 0

    triggers: list[Trigger] = field(default_factory=list)
    # How many of the triggers the planner was last told of.
    seen: int = 0
    held: list[Task] = field(default_factory=list)
    consult: Consulted | None = None
    consulted_at: float = 0.0
    consult_failures: int = 0
    consult_retry_at: float = 0.0
    consults: int = 0
    planned: bool = False
    # `[plan]` while one waits for its tools or its checks.
    proposal: list[Any] = field(default_factory=list)
    proposed_at: float = 0.0
    rejections: int = 0
    # The messages of all failures and rejections so far, none of which is for the end user.
    errors: dict[str, None] = field(default_factory=dict)
    rejected: dict[str, Any] | None = None
    answers: list[Any] = field(default_factory=list)
    answered_by: str | None = None
    conversation: list[Message] = field(default_factory=list)

    dispatches: int = 0
    calls_used: int = 0
    steps_used: int = 0
    spent: Cost = field(default_factory=Cost)
    # The calls in flight, by pool and by their estimate of usd and tokens.
    calling: Counter[tuple[str, float, int]] = field(default_factory=Counter)
    # Every call and request by id, what each has cost, and what that says of its pool.
    requests: dict[str, Dispatched | Consulted | Filling] = field(default_factory=dict)
    paid: dict[str, Cost] = field(default_factory=dict)
    prices: dict[str, Price] = field(default_factory=dict)
    # What its parent lets it use. None at the top of a tree, where the limits themselves say.
    allowance: Allowance | None = None
    # What its child runs hold, those that wait for more, and those that have an overdraft.
    lent: Amounts = field(default_factory=Amounts)
    demanding: dict[str, Child] = field(default_factory=dict)
    overdrawing: dict[str, Child] = field(default_factory=dict)
    succeeded_pools: set[str] = field(default_factory=set)
    # For each call that failed, the plan versions that had offered it.
    failed_calls: dict[str, set[int]] = field(default_factory=dict)

    @property
    def app(self) -> str:
        return self.submission.app

    @property
    def goal(self) -> str | None:
        return self.submission.goal or self.plan_goal

    @property
    def next_call(self) -> str:
        """The id that the next dispatch takes."""
        return f"{self.nonce}-{self.dispatches + 1}"

    @property
    def history_lost(self) -> bool:
        """Whether it may have had steps and side effects that this state does not show."""
        return self.stop is not None and self.stop.rule == UNREPLAYABLE

    @property
    def depth(self) -> int:
        return self.submission.parent.depth if self.submission.parent else 0

    @property
    def home(self) -> str:
        """The app that the submission's grant is about."""
        return self.submission.parent.home if self.submission.parent else self.app

    @property
    def status(self) -> RunStatus:
        return self.status_when(demanding=bool(self.told.account.demands))

    def status_when(self, *, demanding: bool) -> RunStatus:
        """A child run that waits for budget will go on without a person."""
        if self.end:
            return self.end.status
        retrying_planner = self.consult_failures and not self.planner_question
        calling = len(self.flights) > len(self.parked) or self.passed or self.filling or demanding
        if self.questions and not (
            calling or self.sleepers or self.looking or self.consult or self.proposal or retrying_planner
        ):
            return RunStatus.WAITING
        return RunStatus.PLANNING if self.phase in (Phase.NEW, Phase.PLANNING) else RunStatus.RUNNING

    @property
    def plan(self) -> Plan | None:
        return Plan(list(self.listed.values()), self.plan_goal, self.answer) if self.version else None

    @property
    def fact_scope(self) -> str | None:
        """The run whose own keys this one sees."""
        return self.submission.dispute.scope if self.submission.dispute else self.id

    def __del__(self) -> None:
        """Tasks refer to each other, so their values would wait for the garbage collector."""
        for task in self.tasks.values():
            task.dependents.clear()
            task.fan_out = task.in_flight = task.child = None

    def cares_about(self, key: str) -> bool:
        """Whether a change of the key could make any difference now."""
        dispute = self.submission.dispute
        return not self.end and bool(self.watchers.get(key) or (dispute and dispute.key == key))

    def assumed(self) -> list[str]:
        """The keys that the run has looked at, and those that its plan names outright."""
        return [
            *self.watchers,
            *(key for step in self.listed.values() for key in step.assumes if "${" not in key),
        ]

    def pools(self, step: Step) -> list[str]:
        """By route."""
        return [pool_of(self.app, tool) for tool in (tool_of(step), *(each.tool for each in step.fallbacks))]

    def pool(self, task: Task) -> str:
        return pool_of(self.submission.app, task.tool)

    def queue(self, task: Task) -> str:
        """Where a ready task waits. Beginning a delay or an expansion needs no pool, so waits for none."""
        step = task.step
        no_call = step.for_each is not None or (step.delay and not task.delay_served)
        return "" if no_call and not task.parent else self.pool(task)

    def resolve(self, template: Any, task: Task | None = None) -> Any:
        """Raises BadReference."""
        return resolve(template, self.scope(task))

    def args(self, task: Task, route: int | None = None) -> dict[str, Any]:
        """The arguments of the task's present call, or of another of its routes. Raises BadReference."""
        route = task.fallback_index if route is None else route
        args: dict[str, Any] = self.resolve(task.template(route), task)
        # Joined after resolving, so that nothing a model wrote is read as a reference.
        return args | task.filled if task.filled and not route else args

    def scope(self, task: Task | None) -> Callable[[str], Any]:
        """What the roots of references stand for, as `task` sees them, or as the answer does."""
        sources = task.inputs if task else self.tasks

        def lookup(root: str) -> Any:
            if root == "input":
                return self.submission.input
            if root == "item" and task:
                return task.item
            return sources[root].value

        return lookup
