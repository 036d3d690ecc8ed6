"""What must be sent once a record is stored. Commands follow from events, and can be repeated."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, assert_never

import msgspec

from planbus.common.json_values import digest
from planbus.router.core import parent_link
from planbus.runs.fact_waits import FactWait
from planbus.runs.fills import Fill
from planbus.runs.private import is_private
from planbus.runs.questions import OpenQuestion
from planbus.runs.state import Run
from planbus.runs.tasks import InFlightCall, Task
from planbus.runs.views import outcome_of
from planbus_schemas import events as e
from planbus_schemas.budgets import Quota
from planbus_schemas.codes import Reason, RunStatus, StepStatus
from planbus_schemas.facts import Dispute
from planbus_schemas.messages import (
    Call,
    Cancel,
    ChildAllowance,
    Consult,
    Delete,
    Host,
    Inbound,
    Interrupt,
    Reply,
    Verdict,
)
from planbus_schemas.outcomes import LISTED_GOAL_LENGTH, Outcome, Question, Summary
from planbus_schemas.plans import Limits


@dataclass(slots=True)
class Send:
    pool: str
    request: Call | Consult
    concurrency: int | None = None
    quotas: tuple[Quota, ...] = ()


@dataclass(slots=True)
class SendDirectly:
    """The one command that is not idempotent. Only the record's writer executes it, and only once."""

    pool: str
    call: Call
    executor: str


@dataclass(slots=True)
class Probe:
    """Ask the executors of these direct calls, and report those that never started or are lost."""

    calls: list[InFlightCall]


@dataclass(slots=True)
class Withdraw:
    """Keep these calls from starting, and report which already had."""

    calls: list[InFlightCall]


@dataclass(slots=True)
class SetTimer:
    at: float


@dataclass(slots=True)
class UnindexQuestion:
    question: str


@dataclass(slots=True)
class Watch:
    """Have changes of these keys reach the run, and then have them read. In that order, none is missed."""

    keys: list[str]


@dataclass(slots=True)
class Unwatch:
    """Have changes of these keys, or with None of any key, reach the run no more."""

    keys: list[str] | None = None


@dataclass(slots=True)
class ResolveDispute:
    dispute: Dispute
    value: Any
    reason: str


@dataclass(slots=True)
class Purge:
    """Remove all that the run has stored, but for its tombstone and the claims of its calls."""


@dataclass(slots=True)
class SendToRun:
    """A message for this run's parent, or for one of its children. Repeats have the same `name`."""

    run_id: str
    name: str
    payload: Inbound


@dataclass(slots=True)
class PollChild:
    """Read a child's log. If it has ended or is gone, report that to this run."""

    child: str


@dataclass(slots=True)
class CopyKeys:
    """Give a fork its source's own keys of the world, before any of its calls or reads."""

    source: str
    reused: set[str]


@dataclass(slots=True)
class SyncThread:
    """Append what the run's conversation has gained to its thread's transcript."""


@dataclass(slots=True)
class AdvanceThread:
    """Start the thread's next run, if a message waits."""


_WorldCommand = CopyKeys | Watch | Unwatch | ResolveDispute
_IndexCommand = Summary | Question | UnindexQuestion | Outcome | Purge
_OtherRunCommand = SendToRun | PollChild | SyncThread | AdvanceThread
_CallCommand = Send | SendDirectly | Probe | Withdraw | Interrupt
Command = _CallCommand | SetTimer | _OtherRunCommand | _WorldCommand | _IndexCommand

_FINISHED = (StepStatus.SUCCEEDED, StepStatus.UNDONE, StepStatus.FAILED)
_CANCEL_SECONDS = 86_400
_READING = {e.Retrying, e.Looking, e.WaitBegan, e.WaitDue, e.WaitChecked}
_SPEAKING = {e.RunStarted, e.MessageReceived, e.QuestionAsked, e.QuestionClosed, e.Continued, e.RunEnded}
# After a restore, the commands of these are sent again for whatever the run still waits for.
# A child's report to its parent says how its questions were closed, so it needs those events too.
_RESENT_AFTER_RESTORE = (
    e.RunStarted,
    e.Consulted,
    e.WordPassed,
    e.StepDropped,
    e.AllowanceGiven,
    e.RunEnded,
    e.QuestionClosed,
)


def commands(run: Run, events: Sequence[e.Event], limits: Limits) -> Iterator[Command]:
    """`run` is as it stands after the events, so what they have already taken back is not sent."""
    if run.deleted_by is not None:
        # First, since nothing names the children once the log is erased.
        yield from (SendToRun(child, f"{child}-delete", Delete(by=run.deleted_by)) for child in run.children)
        yield Purge()
        return
    if run.fork.event and run.submission.fork and any(event is run.fork.event for event in events):
        reused = [event for event in events if isinstance(event, e.StepReused)]
        items = {f"{event.step}[{index}]" for event in reused for index in event.items}
        yield CopyKeys(run.submission.fork.run_id, items | {event.step for event in reused})
    if run.submission.thread and not _SPEAKING.isdisjoint(map(type, events)):
        yield from (SyncThread(), AdvanceThread()) if run.end else (SyncThread(),)
    if keys := [key for event in events if type(event) in _READING for key in _to_read(run, event)]:
        yield Watch(list(dict.fromkeys(keys)))
    for event in events:
        # Cases are tried in order, so the most frequent events come first.
        match event:
            case e.Worked() | e.StepSucceeded():
                pass
            case e.Dispatched():
                if event.child:
                    child = run.children[event.child]
                    yield SendToRun(child.id, event.call, parent_link.submission_of(run, child))
                elif (sent := run.calls.in_flight.get(event.call)) and not sent.withdrawing:
                    if event.executor:
                        yield SendDirectly(event.pool, _call(run, sent, limits), event.executor)
                    else:
                        yield Send(event.pool, _call(run, sent, limits), event.concurrency, event.quotas)
            case e.TimerSet():
                if event.at is not None:
                    yield SetTimer(event.at)
            case e.RunStarted():
                yield summary_of(run)
            case e.RunEnded():
                if (dispute := run.submission.dispute) and event.status is RunStatus.SUCCEEDED:
                    who = run.planning.answered_by if dispute.rule == "person" else f'app "{run.app}"'
                    yield ResolveDispute(dispute, event.answer, f"{dispute.rule}: {who} chose it")
                if run.watched or run.fact_waits.idle or run.fact_waits.generation:
                    yield Unwatch()
                left = (task for task in run.tasks.values() if task.status not in _FINISHED)
                yield from _cancel_calls(run, left, limits)
                if event.status is not RunStatus.SUCCEEDED:
                    code = event.error and event.error.code
                    yield msgspec.structs.replace(summary_of(run), status=event.status, error=code)
                yield outcome_of(run)
            case e.StepCancelled() | e.StepFailed():
                yield from _cancel_calls(run, [run.tasks.get(event.step)], limits)
            case e.Spent() | e.AwaitingBudget() | e.Reconsidering() | e.Checkpointed() | e.Concluded():
                pass
            case e.PlanAccepted() | e.Continued():
                for wait in run.waits.of(OpenQuestion).values() if run.submission.thread else ():
                    yield from _forward(run, wait.response) if wait.response else ()
            case e.Consulted():
                if run.planning.consult is event:
                    yield Send(event.pool, Consult(id=event.request))
            case e.Filling():
                if (fill := run.fills.get(event.request)) and fill.active:
                    yield _ask_model(event)
            case e.Unwatched():
                if keys := [key for key in event.keys if key not in run.assumptions.watchers]:
                    yield Unwatch(keys)
            case e.RunHosted():
                yield from _rehost(run, event, limits)
            case e.Probing():
                yield Probe([run.calls.in_flight[call] for call in event.calls if call in run.calls.direct])
            case e.Withdrawing():
                yield from _withdraw(run, event)
            case e.QuestionAsked():
                # A child's questions are listed by their copies in the run that a client submitted.
                if event.question.id in run.questions and not run.submission.parent:
                    yield event.question
            case e.QuestionClosed():
                yield UnindexQuestion(event.question)
            case e.RunStopping():
                cancel = Cancel(by=f"its parent, run {run.id}", interrupt=event.interrupt)
                yield from (SendToRun(id, f"{id}-cancel-{event.interrupt:d}", cancel) for id in run.awaited)
                yield from map(PollChild, run.awaited)
            case e.ChildrenSought():
                yield from (PollChild(child) for child in event.children if child in run.awaited)
            case e.AllowanceGiven(allowance=given):
                if event.child in run.awaited and run.children[event.child].allowance is given:
                    name = f"{event.child}-allowance-{given.number}"
                    yield SendToRun(event.child, name, ChildAllowance(allowance=given))
            case e.WordPassed():
                yield from _forward(run, event.word)
            case e.StepDropped():
                if (task := run.tasks.get(event.step)) and task.dropped and task.child_id in run.awaited:
                    cancel = Cancel(by=f"its parent, run {run.id}", interrupt=False)
                    yield SendToRun(task.child_id or "", f"{task.child_id}-cancel-0", cancel)
            case e.ParentTold():
                if parent := run.submission.parent:
                    name = f"{run.nonce}-told-{event.standing.number}"
                    yield SendToRun(parent.run_id, name, parent_link.report(run, events))
            case e.RunDeleted() | e.Forked() | e.StepReused() | e.Looking() | e.Retrying():
                pass  # Their commands come before all others, above.
            case e.WaitBegan() | e.WaitChecked() | e.WaitDue() | e.StepSkipped():
                pass
            case e.ConsultFailed() | e.IntentOutdated() | e.PlanProposed() | e.PlanRejected() | e.Filled():
                pass
            case e.StepDelayed() | e.StepWoke() | e.StepHeld() | e.StepExpanded():
                pass
            case e.FellBack() | e.OutcomeUnknown() | e.SettleFailed() | e.LateResult():
                pass
            case e.Withdrawn() | e.FoundStarted() | e.UndoBegan() | e.FactsSeen() | e.FillFailed():
                pass
            case e.ChildHeard() | e.AllowanceReceived() | e.RunRestored() | e.MessageReceived():
                pass
            case _:
                assert_never(event)


def commands_after_restore(
    run: Run, events: Sequence[e.Event], lost: set[str], *, report_to_parent: bool
) -> Iterator[Command]:
    """The commands for all that a run waits for, except `lost` calls. `run` was replayed from `events`."""
    latest = {type(event): event for event in events}
    wanted = [latest.get(e.RunStopping), report_to_parent and latest.get(e.ParentTold)]
    wanted += [wait.event for wait in run.waits]
    wanted += [sent.call for call, sent in run.calls.in_flight.items() if call not in lost]
    withdrawing = {call for call, sent in run.calls.in_flight.items() if sent.withdrawing} - lost
    identities, again = set(map(id, wanted)), list[e.Event]()
    for event in events:
        if isinstance(event, e.Withdrawing):
            again.append(e.Withdrawing(calls=[c for c in event.calls if c in withdrawing], why=event.why))
        elif isinstance(event, _RESENT_AFTER_RESTORE) or id(event) in identities:
            again.append(event)
    limits = next((event.limits for event in again if isinstance(event, e.RunStarted)), None) or Limits()
    # Routers get all of a restored thread's messages again.
    skipped = Watch | PollChild | Outcome | UnindexQuestion | AdvanceThread
    yield from (command for command in commands(run, again, limits) if not isinstance(command, skipped))
    if run.watched and not run.end:
        yield Watch(run.watched)
    yield from current_timer(run)


def current_timer(run: Run) -> Iterator[SetTimer]:
    """The command that sets the run's timer again, if it still needs one."""
    if run.timer_at is not None and (run.calls.in_flight or not run.end):
        yield SetTimer(run.timer_at)


def _forward(run: Run, response: Verdict | Reply) -> Iterator[Command]:
    """A response to a child's question waits until the planner has dealt with the user's message."""
    question = run.questions.get(response.question)
    if question and question.child and not run.planning.has_trigger(Reason.MESSAGE):
        theirs = msgspec.structs.replace(response, question=question.child.question)
        yield SendToRun(question.child.run_id, f"{run.nonce}-{question.id}-word", theirs)


def _to_read(run: Run, event: e.Event) -> list[str]:
    if isinstance(event, e.Retrying) and (task := run.tasks.get(event.step)):
        return [key for key in task.assumed.facts if key not in run.assumptions.facts]
    if isinstance(event, e.WaitBegan | e.WaitDue) and (wait := run.waits.of(FactWait).get(event.step)):
        return [wait.event.key]
    if isinstance(event, e.WaitChecked) and event.more:
        return [event.key]
    return event.keys if isinstance(event, e.Looking) else []


def summary_of(run: Run) -> Summary:
    return Summary(
        run_id=run.id,
        trace_id=run.trace_id,
        app=run.app,
        goal=run.goal and run.goal[:LISTED_GOAL_LENGTH],
        started_at=run.started_at,
        parent=run.submission.parent.run_id if run.submission.parent else None,
        principal=run.submission.principal,
        retry_of=run.submission.retry_of,
    )


def _rehost(run: Run, event: e.RunHosted, limits: Limits) -> Iterator[Command]:
    """A call that is now in two queues starts once, since both copies need the same claim."""
    host = Host(private=event.private, policy=event.policy)
    yield from (SendToRun(child, f"{child}-host-{run.hostings}", host) for child in run.awaited)
    if not event.moved:
        return
    for sent in run.calls.in_flight.values():
        is_queued = not (sent.call.child or sent.call.executor or sent.withdrawing)
        if is_queued and is_private(event.private, sent.call.pool):
            yield Send(sent.call.pool, _call(run, sent, limits), sent.call.concurrency, sent.call.quotas)
    if (asked := run.planning.consult) and is_private(event.private, asked.pool):
        yield Send(asked.pool, Consult(id=asked.request))
    fills = (fill.event for fill in run.waits.of(Fill).values())
    yield from (_ask_model(each) for each in fills if is_private(event.private, each.pool))


def _ask_model(event: e.Filling) -> Send:
    return Send(event.pool, Consult(id=event.request, rate=event.rate), event.concurrency, event.quotas)


def cancel_id(call: e.Dispatched) -> str:
    """The id of the call that stops what this one has left going."""
    return f"{call.call}-cancel"


def _cancel_calls(run: Run, tasks: Iterable[Task | None], limits: Limits) -> Iterator[Send]:
    for task in tasks:
        if task and (last := task.last_call) and last.cancels and last.pool == run.pool(task):
            # As a side effect, so that it is queued and claimed whatever the tool is.
            call = msgspec.structs.replace(
                _call(run, InFlightCall(last, task, run.started_at), limits),
                id=cancel_id(last),
                cancel=True,
                effect="irreversible",
                idempotent=False,
                not_after=run.started_at + limits.seconds + _CANCEL_SECONDS,
            )
            yield Send(last.pool, call)


def _call(run: Run, sent: InFlightCall, limits: Limits) -> Call:
    task, event = sent.task, sent.call
    return Call(
        id=event.call,
        step=task.key,
        tool=event.pool.partition(":")[2],
        args=run.args(task),
        attempt=task.attempts,
        # A fallback is another call, and an API that saw the first key would answer as it did then.
        idempotency_key=digest(f"{run.nonce}:{task.seed}:{task.fallback_index}"),
        effect=event.effect,
        idempotent=event.idempotent,
        sent_at=sent.at,
        not_after=event.not_after,
        principal=run.submission.principal,
        answers=task.answers,
        rate=event.rate,
        value_bytes=limits.value_bytes,
        nesting=limits.nesting,
        settle=event.settle,
        cleared=task.uncertain.cleared,
        unmatched=event.unmatched,
        secrets=event.secrets,
        grant=run.submission.grant if event.pool.startswith(f"{run.root_app}:") else None,
        context=run.planning.contexts.get(task.key),
        world=run.submission.world,
    )


def _withdraw(run: Run, event: e.Withdrawing) -> Iterator[Command]:
    calls = [run.calls.in_flight[call] for call in event.calls if call in run.calls.in_flight]
    if not calls:
        return
    stopping = event.why == "stopping"
    everything = stopping and run.stop is not None and run.stop.interrupt
    # A fresh read starts without a claim, so only an interrupt can reach it in time.
    if interrupted := [sent.call.call for sent in calls if everything or sent.call.effect == "read"]:
        yield Interrupt(calls=interrupted, running=stopping)
    yield Withdraw(calls)
