"""`decide`: from a run and the messages that wait for it, to events."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, assert_never, cast

import msgspec

from planbus.common.config import parse_strict
from planbus.common.json_values import digest
from planbus.common.jsonschema.costs import CHECK_METER
from planbus.policy.budgets import NO_BALANCES, Balances
from planbus.policy.policy import Policy
from planbus.policy.rule import RuleInput
from planbus.policy.settings import Bounds
from planbus.router.core import (
    allowances,
    assumptions,
    budget,
    children,
    dispatch,
    disputes,
    ending,
    fact_waits,
    fills,
    messages,
    parent_link,
    plan_acceptance,
    planning,
    questions,
    results,
    unknown_outcomes,
    watchdog,
)
from planbus.router.core.interrupts import cancel, reconsider, stop
from planbus.router.core.turn import Environment, Slots, Turn
from planbus.runs.private import host_id, hosted, queue_layout
from planbus.runs.state import Run
from planbus.runs.transitions import Phase
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import Code, Reason
from planbus_schemas.errors import BadInput
from planbus_schemas.facts import Fact, KeyHistory
from planbus_schemas.intents import Trigger
from planbus_schemas.names import checked
from planbus_schemas.outcomes import Failure, RunError, SideEffect
from planbus_schemas.tools import RUN

_ROUTER = "router"


class Arrival(NamedTuple):
    envelope: m.Envelope
    traceparent: str | None = None
    #: For a `Look`: the last version of each of its keys, read just before this turn.
    facts: Mapping[str, Fact | None] = {}
    #: For the submission of a fork: the log of its source, and what the other forks of its family did.
    source: Sequence[e.Record] = ()
    others: Sequence[SideEffect] = ()
    others_live: bool = False
    #: For a `Look`: what has become of those of its keys that steps wait for.
    histories: Mapping[str, KeyHistory] = {}


class Decision(NamedTuple):
    at: float
    events: list[e.Event]
    #: The results that are left for the next turn.
    unread: Sequence[Arrival] = ()


def decide(
    run: Run,
    arrivals: Sequence[Arrival],
    now: float,
    policy: Policy,
    env: Environment,
    question_bytes: int = 0,
    *,
    in_parts: bool = False,
    waiting: Sequence[messages.ThreadMessage] = (),
    balances: Balances = NO_BALANCES,
    slots: Slots | None = None,
) -> Decision:
    """Read all the messages, and only then start what follows, so that a failure holds back its neighbours.

    The events are applied to `run` as they are made. A caller that cannot store them must drop the run.
    `question_bytes` is what the large values in its open questions take, which only their store can tell.
    With `in_parts`, results are left unread once the turn is exhausted, as if they had not come yet.
    `waiting` are the messages of the run's thread that it has not taken.
    With `slots`, calls may be direct. The caller must then follow the record with another turn.
    """
    if run.deleted_by is not None:
        return Decision(now, [])
    facts: dict[str, Fact | None] = {}
    for arrival in arrivals:
        facts.update(arrival.facts)
        if isinstance(tick := arrival.envelope.payload, m.Tick) and tick.at == run.timer_at:
            # The server's clock fires the timer, and may be ahead of ours.
            now = max(now, run.timer_at or now)
    turn = Turn(run, now, policy, env)
    turn.question_bytes, turn.balances, turn.slots = question_bytes, balances, slots
    metering = CHECK_METER.set(turn.meter)
    try:
        return _decide(turn, arrivals, waiting, facts, in_parts)
    finally:
        CHECK_METER.reset(metering)


def _decide(
    turn: Turn,
    arrivals: Sequence[Arrival],
    waiting: Sequence[messages.ThreadMessage],
    facts: Mapping[str, Fact | None],
    in_parts: bool,
) -> Decision:
    run, now, unread = turn.run, turn.now, []
    histories = {key: history for arrival in arrivals for key, history in arrival.histories.items()}
    if run.phase is Phase.NEW:
        # A cancel may have overtaken the submission.
        arrivals = sorted(arrivals, key=lambda arrival: not isinstance(arrival.envelope.payload, m.Submit))
    if waiting:
        # The user's messages make a planner's reply outdated. After a cancel they are for the next run.
        for arrival in arrivals:
            if isinstance(arrival.envelope.payload, m.Submit | m.Cancel):
                _read(turn, arrival)
        for message in waiting if run.phase is not Phase.NEW else ():
            messages.on_message(turn, message)
        arrivals = [each for each in arrivals if not isinstance(each.envelope.payload, m.Submit | m.Cancel)]
    for arrival in arrivals:
        if in_parts and turn.exhausted and isinstance(arrival.envelope.payload, m.CallResult):
            unread.append(arrival)
            turn.slots = None
            continue
        _read(turn, arrival)
        if run.deleted_by is not None:
            # The tombstone is all that stays of the log, so it must replay alone and hold no result.
            return Decision(now, turn.events[-1:])
    if run.phase is not Phase.NEW:
        # Facts come last and at once, so that a step sees its keys together, and after any approval.
        if facts:
            if run.submission.dispute:
                disputes.on_facts_read(turn, run.submission.dispute, facts)
            assumptions.on_facts_read(turn, facts)
            fact_waits.on_read(turn, histories)
        watchdog.run_due(turn)
        _advance(turn)
        fact_waits.unwatch_idle(turn)
        watchdog.arm(turn)
        parent_link.report_if_changed(turn)
    return Decision(now, turn.events, unread)


def _read(turn: Turn, arrival: Arrival) -> None:
    # The inbox dead-letters every other payload.
    payload, sender = cast(m.Inbound, arrival.envelope.payload), arrival.envelope.sender
    if turn.run.phase is Phase.NEW:
        if isinstance(payload, m.Submit):
            _begin(turn, arrival, payload)
        return
    match payload:
        case m.Returned() | m.Failed() | m.Clarify():
            if isinstance(payload, m.Failed) and payload.failure.layer:
                # The router attributes the failure to a layer, whatever the executor says.
                failure = Failure(payload.failure.code, payload.failure.message)
                payload = msgspec.structs.replace(payload, failure=failure)
            # Only a child run's own report completes its step.
            if not sender.endswith(RUN):
                budget.charge(turn, payload, sender)
                results.on_result(turn, payload, sender)
        case m.Decided() | m.Checked() | m.Stumbled():
            budget.charge(turn, payload, sender)
            (fills if payload.request in turn.run.fills else planning).on_reply(turn, payload, sender)
        case m.ChildReport():
            children.on_report(turn, payload)
        case m.ChildAllowance():
            allowances.on_allowance(turn, payload.allowance)
        case m.Withdrawal():
            results.on_withdrawal(turn, payload)
        case m.Verdict() | m.Reply():
            questions.on_response(turn, payload)
        case m.Cancel():
            cancel(turn, payload)
        case m.Host():
            _host(turn, payload, sender)
        case m.Delete():
            if turn.run.end and not turn.run.calls.in_flight:
                turn.emit(e.RunDeleted(by=payload.by, not_after=turn.run.calls.not_after))
        case m.Submit() | m.Tick() | m.Look():
            # A repeated submission joins the run. `decide` has taken the time and the facts from the others.
            pass
        case _:
            assert_never(payload)


def _host(turn: Turn, host: m.Host, sender: str) -> None:
    before = turn.run.submission
    after = hosted(before, turn.run.id, host, inherited=sender == _ROUTER)
    if turn.run.end or after.private is None or after == before:
        return
    moved = before.private is None or queue_layout(before.private) != queue_layout(after.private)
    turn.emit(e.RunHosted(private=after.private, policy=after.policy, moved=moved))


def _record_start(turn: Turn, arrival: Arrival, submission: m.Submit, *, valid: bool = False) -> None:
    turn.run.trace_id = arrival.envelope.trace_id
    nonce = digest([turn.run.id, arrival.envelope.id])[:16]
    thread = submission.thread if arrival.envelope.sender == _ROUTER else None
    stored = msgspec.structs.replace(submission, plan=None, thread=thread)
    limits = turn.policy.limits_for(stored.principal, stored.limits) if valid else None
    turn.emit(e.RunStarted(nonce=nonce, submission=stored, traceparent=arrival.traceparent, limits=limits))


def _begin(turn: Turn, arrival: Arrival, submission: m.Submit) -> None:
    try:
        if submission.parent and arrival.envelope.sender != _ROUTER:
            submission = msgspec.structs.replace(submission, parent=None)
            raise BadInput("Only a router starts a child run. Give a step of the parent `app` and `goal`.")
        if submission.thread and arrival.envelope.sender != _ROUTER:
            raise BadInput("Only a router starts a thread's run. Send the thread a message.")
        checked("app name", submission.app)
        if submission.limits:
            parse_strict(Bounds, submission.limits, "limits")
        if submission.plan is None and not (submission.goal or submission.fork):
            raise BadInput("A submission needs a goal or a plan.")
        if refusal := turn.policy.refusal(RuleInput(submission.principal), {}):
            raise BadInput(refusal.message)
        if submission.policy is not None:
            Policy.parse(submission.policy)
            # A child run's policy was accepted with its parent.
            if not submission.parent and (why := turn.env.policy_refusal(submission)):
                raise BadInput(why)
    except BadInput as error:
        _record_start(turn, arrival, msgspec.structs.replace(submission, limits={}, policy=None))
        stop(turn, Code.INVALID_SUBMISSION, str(error), "validation")
        return
    if submission.private and arrival.envelope.sender != _ROUTER:
        # No client may name another run's queues.
        private = msgspec.structs.replace(submission.private, id=host_id(turn.run.id))
        submission = msgspec.structs.replace(submission, private=private)
    _record_start(turn, arrival, submission, valid=True)
    if submission.dispute:
        turn.emit(e.Looking(keys=[submission.dispute.key]))
        reconsider(turn, Trigger(Reason.DISPUTE, message=submission.dispute.key), "the rule for the key")
    elif submission.fork:
        source, others = arrival.source, arrival.others
        plan_acceptance.begin_fork(turn, source, others, submission.plan, others_live=arrival.others_live)
    elif submission.plan is None:
        reconsider(turn, Trigger(Reason.START), "the submission has no plan")
    else:
        plan_acceptance.consider(turn, submission.plan)


def _advance(turn: Turn) -> None:
    """Go as far as the run can without a message. Each round but the last changes something."""
    run = turn.run
    while True:
        phase, made = run.phase, len(turn.events)
        if run.effects.uncertain:
            unknown_outcomes.resolve_idle(turn)
        if run.phase is not phase:
            continue
        turn.awaiting_budget.clear()
        turn.awaiting_balance.clear()
        if phase is Phase.PLANNING:
            planning.advance(turn)
        elif phase is Phase.RUNNING:
            dispatch.start_ready(turn)
            if run.phase is phase and not run.unfinished:
                ending.finish(turn)
        elif phase is Phase.STOPPING:
            ending.stop_and_undo(turn)
        if run.waits.count:
            if run.awaited:
                allowances.serve(turn)
            watchdog.wake(turn)
        if len(turn.events) == made:
            return


def abort(
    run: Run, arrival: Arrival, now: float, policy: Policy, env: Environment, error: RunError
) -> Decision:
    """Fail a run that `decide` cannot cope with, by the shortest way: nothing is undone."""
    turn = Turn(run, now, policy, env)
    if run.phase is Phase.NEW:
        # A thread cannot go on until its run has ended in it.
        _record_start(turn, arrival, m.Submit(thread=getattr(arrival.envelope.payload, "thread", None)))
    if not run.end:
        stop(turn, error.code, error.message, "internal error", interrupt=True)
        ending.close_waits(turn)
        turn.emit(e.RunEnded(status=ending.status_after(error), error=error))
        parent_link.report_if_changed(turn)
    return Decision(now, turn.events)
