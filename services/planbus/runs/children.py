"""A run's child runs: what each last reported, and what each holds of its parent's budget."""

from dataclasses import dataclass, field

from planbus.runs.tasks import StepWait, Task
from planbus.runs.usage import Usage, at_least_zero, minus, plus
from planbus.runs.waits import Waits
from planbus_schemas import events as e
from planbus_schemas.budgets import Allowance, Amounts
from planbus_schemas.codes import RunStatus
from planbus_schemas.outcomes import Standing

_FIRST_POLL_SECONDS = 60.0


@dataclass(slots=True, eq=False)
class Child(StepWait):
    """At its deadline the parent polls its log, so that a lost child run is not awaited for ever."""

    event: e.Dispatched
    started_at: float
    reported: Standing = field(default_factory=Standing)
    #: The ids of its open questions, each with the id of the parent's copy.
    questions: dict[str, str] = field(default_factory=dict)
    allowance: Allowance | None = None
    #: The part of its allowance that it has not used.
    held: Amounts = field(default_factory=Amounts)
    #: The sequence number of the last allowance that permitted an overdraft.
    overdraft: int = 0

    @property
    def id(self) -> str:
        return self.name

    @property
    def call(self) -> e.Dispatched:
        return self.event


@dataclass(slots=True, eq=False)
class Children(dict[str, Child]):
    """Every child run by id, including those that have ended."""

    # The sum of their unused allowances, the children that wait for more, and those with an overdraft.
    lent: Amounts = field(default_factory=Amounts)
    demanding: dict[str, Child] = field(default_factory=dict)
    overdrawing: dict[str, Child] = field(default_factory=dict)

    def start(self, waits: Waits, task: Task, call: e.Dispatched, at: float) -> None:
        assert call.child
        child = Child(call.child, call, task, at, deadline=at + _FIRST_POLL_SECONDS)
        self[child.id] = task.wait = child
        task.child_id, child.allowance = child.id, call.allowance
        waits.add(child)
        self.rebalance(child)

    def on_report(self, waits: Waits, usage: Usage, event: e.ChildHeard, *, stopping: bool) -> None:
        child, report = self[event.child], event.standing
        usage.steps += report.steps - child.reported.steps
        usage.calls += report.calls - child.reported.calls
        usage.learn(report.account.prices)
        child.reported = report
        self.rebalance(child)
        if child.active:
            current = not child.allowance or report.account.heard >= child.allowance.number
            waiting = report.status is RunStatus.WAITING and (
                report.stopping or not (stopping or child.task.dropped)
            )
            waits.set_external(child, current and waiting)

    def on_polled(self, waits: Waits, event: e.ChildrenSought, at: float) -> None:
        """Polls become rarer, so that a child that waits for weeks adds little to the log."""
        for child in map(self.__getitem__, event.children):
            waits.set_deadline(child, at + max(_FIRST_POLL_SECONDS, at - child.started_at))

    def on_allowance_given(self, waits: Waits, event: e.AllowanceGiven) -> None:
        child = self[event.child]
        child.allowance = event.allowance
        if event.allowance.overdraft:
            child.overdraft = event.allowance.number
        if child.active:
            # It is about to act on the allowance, and will report again.
            waits.set_external(child, False)
        self.rebalance(child)

    def on_stopping(self, waits: Waits) -> None:
        """A cancel is on its way to each, so only one that was stopping already may still need a person."""
        for child in waits.of(Child).values():
            waits.set_external(child, child.external and child.reported.stopping)

    def rebalance(self, child: Child) -> None:
        """After any change to what a child was given or has reported. One that has ended holds nothing."""
        if child.allowance is None:
            return
        report, account, live = child.reported, child.reported.account, child.active
        used = Amounts(report.steps, report.calls, report.cost.usd, report.cost.tokens)
        unused = minus(minus(child.allowance.given, account.returned), used)
        held = at_least_zero(plus(unused, account.overdrawn)) if live else Amounts()
        self.lent, child.held = plus(self.lent, minus(held, child.held)), held
        # Demands from before the latest allowance may have been met by it.
        asks = live and account.demands and account.heard >= child.allowance.number
        overdraws = live and (account.unpriced or account.heard < child.overdraft)
        for members, belongs in ((self.demanding, asks), (self.overdrawing, overdraws)):
            if belongs:
                members[child.id] = child
            else:
                members.pop(child.id, None)
