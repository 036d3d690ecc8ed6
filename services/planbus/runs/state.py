"""A run's state. Only `apply` changes it, through the handlers that lie beside each group of fields."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from planbus.runs import schedule
from planbus.runs.base import BaseRun
from planbus.runs.fills import Fills
from planbus.runs.planning import Planning
from planbus.runs.questions import OpenQuestion, Questions
from planbus.runs.repeats import Repeats
from planbus.runs.reuse import Inheritance
from planbus.runs.tasks import Task
from planbus.runs.transitions import Phase
from planbus_schemas import events as e
from planbus_schemas.codes import RunStatus
from planbus_schemas.intents import Message
from planbus_schemas.outcomes import Standing
from planbus_schemas.plans import Plan, Step

#: The `rule` of the stop of a run that was ended without a replay of its log.
UNREPLAYABLE = "its log cannot be replayed"


@dataclass(slots=True, eq=False)
class Run(BaseRun):
    nonce: str = ""
    traceparent: str | None = None
    started_at: float = 0.0
    timer_at: float | None = None
    deleted_by: str | None = None
    # The time of the backup that it was restored from, and its plan's version in the first such backup.
    restored_from: float | None = None
    restored_version: int = 0
    #: How many `RunHosted` events it has had.
    hostings: int = 0
    #: What it last reported to its parent.
    reported: Standing = field(default_factory=Standing)

    # The present plan (revisions.py).
    listed: dict[str, Step] = field(default_factory=dict)
    plan_goal: str | None = None
    answer: Any = None
    #: For each redefined step, the items of its earlier definitions whose work a later one may keep.
    reusable_items: dict[str, list[Task]] = field(default_factory=dict)

    planning: Planning = field(default_factory=Planning)
    questions: Questions = field(default_factory=Questions)
    fills: Fills = field(default_factory=Fills)
    repeats: Repeats = field(default_factory=Repeats)
    fork: Inheritance = field(default_factory=Inheritance)

    @property
    def goal(self) -> str | None:
        return self.submission.goal or self.plan_goal

    @property
    def plan(self) -> Plan | None:
        return Plan(list(self.listed.values()), self.plan_goal, self.answer) if self.version else None

    @property
    def next_call(self) -> str:
        """The id that the next dispatch takes."""
        return f"{self.nonce}-{self.calls.dispatched + 1}"

    @property
    def history_lost(self) -> bool:
        """Whether it may have had steps and side effects that this state does not show."""
        return self.stop is not None and self.stop.rule == UNREPLAYABLE

    @property
    def depth(self) -> int:
        return self.submission.parent.depth if self.submission.parent else 0

    @property
    def root_app(self) -> str:
        """The app that the submission's grant is about."""
        return self.submission.parent.home if self.submission.parent else self.app

    @property
    def status(self) -> RunStatus:
        return self.status_when(demanding=bool(self.reported.account.demands))

    def status_when(self, *, demanding: bool) -> RunStatus:
        """`demanding` is for a child run that waits for budget, which will come without a person."""
        if self.end:
            return self.end.status
        # Each awaited child run is also a call in flight, and counts only as a wait.
        busy = self.waits.automatic or len(self.calls.in_flight) > len(self.awaited) or demanding
        if self.waits.count and not (busy or self.planning.busy):
            return RunStatus.WAITING
        return RunStatus.PLANNING if self.phase in (Phase.NEW, Phase.PLANNING) else RunStatus.RUNNING

    @property
    def fact_scope(self) -> str | None:
        """The run whose own keys this one sees."""
        return self.submission.dispute.scope if self.submission.dispute else self.id

    def cares_about(self, key: str) -> bool:
        """Whether a change of the key could make any difference now."""
        dispute = self.submission.dispute
        watchers = self.assumptions.watchers.get(key) or self.fact_waits.by_key.get(key)
        return not self.end and bool(watchers or (dispute and dispute.key == key))

    @property
    def watched(self) -> list[str]:
        """The keys whose changes are to reach the run."""
        return list({**self.assumptions.watchers, **self.fact_waits.by_key})

    def assumed(self) -> list[str]:
        """The keys that the run has read, and those that its plan names without a reference."""
        named = (key for step in self.listed.values() for key in step.assumes if "${" not in key)
        return [*self.assumptions.watchers, *named]

    def asker(self, question: str) -> Task | None:
        """The task that has that question open, if any."""
        wait = self.waits.of(OpenQuestion).get(question)
        return wait.task if wait else None

    def on_started(self, event: e.RunStarted, at: float) -> None:
        self.submission = submission = event.submission
        self.nonce, self.traceparent, self.started_at = event.nonce, event.traceparent, at
        self.restored_from = submission.restored_from
        self.repeats.followed = {
            fingerprint: each
            for each in submission.effects
            if each.needs_again
            for fingerprint in each.fingerprints
        }
        if submission.parent and submission.parent.allowance:
            self.usage.receive(submission.parent.allowance)
        self.planning.conversation = list(submission.messages)
        if submission.thread:
            self.planning.message_ids[0] = submission.thread.message_id
        if submission.goal or submission.thread:
            given = submission.input if submission.thread and submission.input else None
            self.planning.conversation.append(Message("user", submission.goal or "", given))

    def on_timer_set(self, event: e.TimerSet) -> None:
        self.timer_at = event.at

    def on_reported(self, event: e.ParentTold) -> None:
        self.reported = event.standing

    def on_ended(self, event: e.RunEnded) -> None:
        self.end = event

    def on_stopping(self, event: e.RunStopping) -> None:
        self.stop = event
        self.children.on_stopping(self.waits)
        self.planning.finish(self)
        schedule.cancel_unstarted(self)

    def on_deleted(self, event: e.RunDeleted) -> None:
        self.deleted_by, self.planning.consult = event.by, None
        self.effects.late.clear()
        while self.questions:
            self.waits.remove(self.waits.of(OpenQuestion)[self.questions.popitem()[0]])
        # Replayed by itself, the tombstone has no earlier ending to go by.
        self.end = self.end or e.RunEnded(status=RunStatus.CANCELLED)

    def on_restored(self, event: e.RunRestored) -> None:
        if not self.restored_from:
            self.restored_version = self.version
        self.restored_from = event.taken_at
        for task in self.tasks.values():
            task.uncertain.fallback_index = None

    def on_hosted(self, event: e.RunHosted) -> None:
        self.submission = msgspec.structs.replace(self.submission, private=event.private, policy=event.policy)
        self.hostings += 1
