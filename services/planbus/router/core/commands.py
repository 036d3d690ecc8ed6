"""What must be sent once a record is stored. Commands follow from events, and all bear repeating."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from planbus.common.json_values import digest
from planbus.router.core import parent_link
from planbus.runs.private import is_private
from planbus.runs.state import InFlightCall, Run
from planbus.runs.views import outcome_of
from planbus_schemas import events as e
from planbus_schemas.codes import RunStatus
from planbus_schemas.facts import Dispute
from planbus_schemas.messages import Call, Cancel, ChildAllowance, Consult, Delete, Host, Inbound, Interrupt
from planbus_schemas.outcomes import Outcome, Question, Summary
from planbus_schemas.plans import Limits


@dataclass(slots=True)
class Send:
    pool: str
    request: Call | Consult
    concurrency: int | None = None


@dataclass(slots=True)
class Withdraw:
    """Claim these (pool, call) pairs first, and report who won."""

    calls: list[tuple[str, str]]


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
    pass


@dataclass(slots=True)
class ResolveDispute:
    dispute: Dispute
    value: Any
    reason: str


@dataclass(slots=True)
class Erase:
    """Remove all that the run has stored, but for its tombstone and the claims of its calls."""


@dataclass(slots=True)
class SendToRun:
    """A message for this run's parent, or for one of its children. Repeats have the same `name`."""

    run_id: str
    name: str
    payload: Inbound


@dataclass(slots=True)
class PollChild:
    """Look for a child's log. If it has ended or is gone, report that to this run."""

    child: str


@dataclass(slots=True)
class CopyKeys:
    """Give a fork its source's own keys of the world, before any of its calls or reads."""

    source: str
    reused: set[str]


Command = (
    CopyKeys
    | Watch
    | Unwatch
    | ResolveDispute
    | Erase
    | SendToRun
    | PollChild
    | Send
    | Withdraw
    | Interrupt
    | SetTimer
    | Summary
    | Question
    | UnindexQuestion
    | Outcome
)

_READING = {e.Retrying, e.Looking}
# Two of the three events of a plain step, which would otherwise go through every test below.
_SENDING_NOTHING = {e.Worked, e.StepSucceeded}


def commands(run: Run, events: Sequence[e.Event], limits: Limits) -> Iterator[Command]:
    """`run` is as it stands after the events, so what they have already taken back is not sent."""
    if run.deleted_by is not None:
        # First, since nothing names the children once the log is erased.
        yield from (SendToRun(child, f"{child}-delete", Delete(by=run.deleted_by)) for child in run.children)
        yield Erase()
        return
    if run.forked and run.submission.fork and any(event is run.forked for event in events):
        reused = [event for event in events if isinstance(event, e.StepReused)]
        items = {f"{event.step}[{index}]" for event in reused for index in event.items}
        yield CopyKeys(run.submission.fork.run_id, items | {event.step for event in reused})
    if keys := [key for event in events if type(event) in _READING for key in _to_read(run, event)]:
        yield Watch(list(dict.fromkeys(keys)))
    for event in events:
        if type(event) in _SENDING_NOTHING:
            continue
        if isinstance(event, e.Dispatched):
            if event.child:
                yield SendToRun(
                    event.child, event.call, parent_link.submission_of(run, run.children[event.child])
                )
            elif (flight := run.flights.get(event.call)) and not flight.withdrawing:
                yield Send(event.pool, _call(run, flight, limits), event.concurrency)
        elif isinstance(event, e.Consulted):
            if run.consult is event:
                yield Send(event.pool, Consult(id=event.request))
        elif isinstance(event, e.Filling):
            if (fill := run.fills.get(event.request)) and fill.task in run.filling:
                yield Send(event.pool, Consult(id=event.request))
        elif isinstance(event, e.RunHosted):
            yield from _rehost(run, event, limits)
        elif isinstance(event, e.Withdrawing):
            yield from _withdraw(run, event)
        elif isinstance(event, e.TimerSet):
            if event.at is not None:
                yield SetTimer(event.at)
        elif isinstance(event, e.QuestionAsked):
            # A child's questions are listed by their copies in the run that a client submitted.
            if event.question.id in run.questions and not run.submission.parent:
                yield event.question
        elif isinstance(event, e.QuestionClosed):
            yield UnindexQuestion(event.question)
        elif isinstance(event, e.RunStarted):
            yield summary_of(run)
        elif isinstance(event, e.RunEnded):
            if run.submission.dispute and event.status is RunStatus.SUCCEEDED:
                who = run.answered_by if run.submission.dispute.rule == "person" else f'app "{run.app}"'
                yield ResolveDispute(
                    run.submission.dispute, event.answer, f"{run.submission.dispute.rule}: {who} chose it"
                )
            if run.watchers:
                yield Unwatch()
            yield outcome_of(run)
        else:
            yield from _to_family(run, event, events)


def _to_family(run: Run, event: e.Event, events: Sequence[e.Event]) -> Iterator[Command]:
    if isinstance(event, e.RunStopping):
        cancel = Cancel(by=f"its parent, run {run.id}", interrupt=event.interrupt)
        yield from (SendToRun(child, f"{child}-cancel-{event.interrupt:d}", cancel) for child in run.awaited)
        yield from map(PollChild, run.awaited)
    elif isinstance(event, e.ChildrenSought):
        yield from (PollChild(child) for child in event.children if child in run.awaited)
    elif isinstance(event, e.AllowanceGiven):
        if (child := run.awaited.get(event.child)) and child.allowance is event.allowance:
            name = f"{child.id}-allowance-{event.allowance.number}"
            yield SendToRun(child.id, name, ChildAllowance(allowance=event.allowance))
    elif isinstance(event, e.WordPassed):
        if (question := run.questions.get(event.word.question)) and question.child:
            word = msgspec.structs.replace(event.word, question=question.child.question)
            yield SendToRun(question.child.run_id, f"{run.nonce}-{question.id}-word", word)
    elif isinstance(event, e.ParentTold) and (parent := run.submission.parent):
        yield SendToRun(
            parent.run_id, f"{run.nonce}-told-{event.standing.number}", parent_link.report(run, events)
        )


def _to_read(run: Run, event: e.Event) -> list[str]:
    if isinstance(event, e.Retrying) and (task := run.tasks.get(event.step)):
        return [key for key in task.relied if key not in run.facts]
    return event.keys if isinstance(event, e.Looking) else []


def summary_of(run: Run) -> Summary:
    return Summary(
        run_id=run.id,
        trace_id=run.trace_id,
        app=run.app,
        goal=run.goal and run.goal[:200],
        started_at=run.started_at,
        parent=run.submission.parent.run_id if run.submission.parent else None,
    )


def _rehost(run: Run, event: e.RunHosted, limits: Limits) -> Iterator[Command]:
    """A call that is now in two queues starts once, since both copies need the same claim."""
    host = Host(private=event.private, policy=event.policy)
    yield from (SendToRun(child, f"{child}-host-{run.hostings}", host) for child in run.awaited)
    if not event.moved:
        return
    for flight in run.flights.values():
        if not (flight.call.child or flight.withdrawing) and is_private(event.private, flight.call.pool):
            yield Send(flight.call.pool, _call(run, flight, limits), flight.call.concurrency)
    for asked in (run.consult, *(fill.event for fill in run.filling.values())):
        if asked and is_private(event.private, asked.pool):
            yield Send(asked.pool, Consult(id=asked.request))


def _call(run: Run, flight: InFlightCall, limits: Limits) -> Call:
    task, event = flight.task, flight.call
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
        sent_at=flight.at,
        not_after=event.not_after,
        principal=run.submission.principal,
        answers=task.answers,
        rate=event.rate,
        value_bytes=limits.value_bytes,
        nesting=limits.nesting,
        settle=event.settle,
        cleared=task.cleared,
        unmatched=event.unmatched,
        secrets=event.secrets,
        grant=run.submission.grant if event.pool.startswith(f"{run.home}:") else None,
    )


def _withdraw(run: Run, event: e.Withdrawing) -> Iterator[Command]:
    flights = [run.flights[call].call for call in event.calls if call in run.flights]
    if not flights:
        return
    stopping = event.why == "stopping"
    everything = stopping and run.stop is not None and run.stop.interrupt
    # A fresh read starts without a claim, so only this word can reach it in time.
    if told := [call.call for call in flights if everything or call.effect == "read"]:
        yield Interrupt(calls=told, running=stopping)
    yield Withdraw([(call.pool, call.call) for call in flights])
