"""`apply`: how each event changes a run. It decides nothing, so no policy can alter the past."""

from bisect import bisect_left, insort
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from planbus.runs import (
    approvals,
    assumptions,
    children,
    doubts,
    fills,
    repeats,
    revisions,
    schedule,
    strays,
    usage,
)
from planbus.runs.forks import reuse
from planbus.runs.state import InFlightCall, Run, Task
from planbus.runs.transitions import IllegalMove, Move, Phase, next_phase
from planbus_schemas import events as e
from planbus_schemas.codes import Code, QuestionKind, Reason, RunStatus, StepStatus
from planbus_schemas.intents import Message, Trigger
from planbus_schemas.plans import Step

E = TypeVar("E")
_HANDLERS: dict[type, Callable[[Run, Any, float], None]] = {}


def apply(run: Run, event: e.Event, at: float) -> None:
    run.phase = next_phase(run.phase, type(event))
    _HANDLERS[type(event)](run, event, at)


def replay(run: Run, record: e.Record) -> None:
    run.trace_id = record.trace_id
    for event in record.events:
        apply(run, event, record.at)


def _on(kind: type[E]) -> Callable[[Callable[[Run, E, float], None]], None]:
    return lambda handler: _HANDLERS.__setitem__(kind, handler)


def _move(run: Run, key: str, move: Move) -> Task:
    task = run.tasks[key]
    schedule.lift(run, task)
    if task.status is StepStatus.UNKNOWN:
        task.cleared = task.attempts
        doubts.on_settled(run, task)
    task.move(move)
    if move in (Move.SUCCEED, Move.FAIL):
        schedule.unwatch(run, task)
    return task


_on(e.Filling)(fills.begin)
_on(e.Filled)(fills.succeed)
_on(e.FillFailed)(fills.fail)
_on(e.ChildHeard)(children.hear)
_on(e.ChildrenSought)(children.seek)
_on(e.WordPassed)(children.pass_word)
_on(e.ParentTold)(children.tell_parent)
_on(e.AllowanceGiven)(usage.give)
_on(e.AllowanceReceived)(usage.receive)
_on(e.Forked)(reuse.begin)
_on(e.StepReused)(reuse.take)

# The run.


@_on(e.RunStarted)
def _started(run: Run, event: e.RunStarted, at: float) -> None:
    run.restored_from = event.submission.restored_from
    run.nonce, run.submission, run.traceparent = event.nonce, event.submission, event.traceparent
    run.started_at = at
    run.followed = {
        mark: effect
        for effect in event.submission.effects
        if effect.needs_again
        for mark in effect.fingerprints
    }
    if (parent := event.submission.parent) and parent.allowance:
        usage.receive(run, e.AllowanceReceived(allowance=parent.allowance), at)
    run.conversation = list(event.submission.messages)
    if event.submission.goal:
        run.conversation.append(Message("user", event.submission.goal))


@_on(e.RunStopping)
def _stopping(run: Run, event: e.RunStopping, at: float) -> None:
    run.stop = event
    children.told_to_stop(run)
    _heard(run)
    schedule.cancel_unstarted(run)


@_on(e.RunEnded)
def _ended(run: Run, event: e.RunEnded, at: float) -> None:
    run.end = event


@_on(e.RunDeleted)
def _deleted(run: Run, event: e.RunDeleted, at: float) -> None:
    run.deleted_by = event.by
    run.consult = None
    run.late.clear()
    run.questions.clear()
    # Replayed by itself, the tombstone has no earlier ending to go by.
    run.end = run.end or e.RunEnded(status=RunStatus.CANCELLED)


@_on(e.RunRestored)
def _restored(run: Run, event: e.RunRestored, at: float) -> None:
    if not run.restored_from:
        run.restored_version = run.version
    run.restored_from = event.taken_at
    for task in run.tasks.values():
        task.doubted_route = None


@_on(e.RunHosted)
def _hosted(run: Run, event: e.RunHosted, at: float) -> None:
    run.submission = msgspec.structs.replace(run.submission, private=event.private, policy=event.policy)
    run.hostings += 1


@_on(e.TimerSet)
def _timer(run: Run, event: e.TimerSet, at: float) -> None:
    run.timer_at = event.at


@_on(e.Spent)
def _spent(run: Run, event: e.Spent, at: float) -> None:
    run.spent = schedule.add_cost(run.spent, event.cost.usd, event.cost.tokens)
    if event.request:
        usage.pay(run, event.request, event.cost)


@_on(e.Worked)
def _worked(run: Run, event: e.Worked, at: float) -> None:
    """Only for those who read the log."""


# Planning.


@_on(e.Reconsidering)
def _reconsidering(run: Run, event: e.Reconsidering, at: float) -> None:
    run.triggers.append(event.trigger)


@_on(e.Consulted)
def _consulted(run: Run, event: e.Consulted, at: float) -> None:
    run.consult, run.consulted_at = event, at
    run.requests[event.request] = event
    run.consults += 1
    run.calls_used += 1
    if not run.proposal:
        run.seen, run.planned = len(run.triggers), True


@_on(e.ConsultFailed)
def _consult_failed(run: Run, event: e.ConsultFailed, at: float) -> None:
    run.consult, run.consult_retry_at = None, event.retry_at
    run.consult_failures += 1


def _replied(run: Run) -> None:
    run.consult, run.proposal, run.consult_failures = None, [], 0


def _heard(run: Run) -> None:
    """The planner has had its say on all that it was told."""
    _replied(run)
    run.triggers, run.seen, run.rejections, run.rejected = [], 0, 0, None
    held, run.held = run.held, []
    for task in held:
        schedule.release(run, task)


@_on(e.IntentOutdated)
def _outdated(run: Run, event: e.IntentOutdated, at: float) -> None:
    _replied(run)


@_on(e.PlanProposed)
def _proposed(run: Run, event: e.PlanProposed, at: float) -> None:
    _replied(run)
    run.proposal, run.proposed_at = [event.plan], at


@_on(e.PlanRejected)
def _rejected(run: Run, event: e.PlanRejected, at: float) -> None:
    _replied(run)
    run.rejections += 1
    run.errors |= dict.fromkeys(problem.message for problem in event.problems)
    run.rejected = event.intent
    run.triggers = [trigger for trigger in run.triggers if trigger.reason is not Reason.REJECTED]
    run.triggers += [Trigger(Reason.REJECTED, problem.step, problem.message) for problem in event.problems]


@_on(e.PlanAccepted)
def _accepted(run: Run, event: e.PlanAccepted, at: float) -> None:
    _heard(run)
    revisions.revise(run, event)


@_on(e.Continued)
def _continued(run: Run, event: e.Continued, at: float) -> None:
    _heard(run)


@_on(e.Concluded)
def _concluded(run: Run, event: e.Concluded, at: float) -> None:
    _heard(run)
    run.conclusion = [event.answer]
    for task in list(run.unfinished.values()):
        revisions.drop(run, task, forget=False)


# Steps.


@_on(e.StepDelayed)
def _delayed(run: Run, event: e.StepDelayed, at: float) -> None:
    task = _move(run, event.step, Move.DELAY)
    task.delay_served = True
    schedule.sleep(run, task, event.until)


@_on(e.StepWoke)
def _woke(run: Run, event: e.StepWoke, at: float) -> None:
    schedule.make_ready(run, _move(run, event.step, Move.WAKE))


@_on(e.StepHeld)
def _held(run: Run, event: e.StepHeld, at: float) -> None:
    task = run.tasks[event.step]
    if event.until == "outcome_settled":
        # One event holds the whole queue, or each unknown outcome would cost one for every step in it.
        run.barred.add(run.pool(task))
    else:
        schedule.lift(run, task)
        run.blocked[task] = None


@_on(e.Looking)
def _looking(run: Run, event: e.Looking, at: float) -> None:
    assumptions.begin(run, event)


@_on(e.FactsSeen)
def _facts_seen(run: Run, event: e.FactsSeen, at: float) -> None:
    assumptions.see(run, event)


@_on(e.StepExpanded)
def _expanded(run: Run, event: e.StepExpanded, at: float) -> None:
    revisions.expand(run, run.tasks[event.step], event)


@_on(e.Dispatched)
def _dispatched(run: Run, event: e.Dispatched, at: float) -> None:
    task = run.tasks[event.step]
    run.requests[event.call] = event
    run.dispatches += 1
    run.not_after = max(run.not_after, event.not_after)
    if event.settle:
        task.settle_tried = True
    elif run.phase is not (Phase.STOPPING if task.undoes else Phase.RUNNING):
        raise IllegalMove(f'step "{task.key}" cannot start while its run is {run.phase}')
    else:
        _move(run, event.step, Move.START)
        repeats.record(run, task, event)
        run.steps_used += not task.attempts
        run.calls_used += 1
        task.attempts += 1
        task.last_call = event
    schedule.take_off(run, flight := InFlightCall(event, task, at))
    if event.child:
        children.begin(run, flight)


@_on(e.Withdrawing)
def _withdrawing(run: Run, event: e.Withdrawing, at: float) -> None:
    for call in event.calls:
        flight = run.flights[call]
        run.withdrawing += flight.withdrawing is None
        flight.withdrawing = event.why


@_on(e.Withdrawn)
def _withdrawn(run: Run, event: e.Withdrawn, at: float) -> None:
    flight = run.flights[event.call]
    task = _move(run, flight.task.key, Move.WITHDRAW)
    if flight.withdrawing == "assumption":
        approvals.void(task)
    task.attempts -= 1
    run.calls_used -= 1
    run.steps_used -= not task.attempts
    schedule.make_ready(run, task, first=True)


@_on(e.FoundStarted)
def _found_started(run: Run, event: e.FoundStarted, at: float) -> None:
    flight = run.flights[event.call]
    flight.withdrawing, flight.started = None, True
    run.withdrawing -= 1


def _took_effect(run: Run, task: Task, value: Any) -> None:
    task.value, task.took_effect = value, True
    strays.accounted_for(run, task)
    if task.doubts:
        doubts.on_effect(run, task)
    if task.step.undo:
        run.effects.append(task)


@_on(e.StepSucceeded)
def _succeeded(run: Run, event: e.StepSucceeded, at: float) -> None:
    task = _move(run, event.step, Move.SUCCEED)
    task.failure = None
    _took_effect(run, task, event.value)
    assert task.last_call
    run.succeeded_pools.add(task.last_call.pool)
    if task.undoes:
        schedule.undone(task.undoes)
    elif event.held:
        run.held.append(task)
    else:
        schedule.release(run, task)


@_on(e.Retrying)
def _retrying(run: Run, event: e.Retrying, at: float) -> None:
    strays.call_failed(run, run.tasks[event.step], event.failure)
    assumptions.back_in_reach(run, run.tasks[event.step])
    task = _move(run, event.step, Move.RETRY)
    run.errors[event.failure.message] = None
    task.failure = event.failure
    task.retries += 1
    doubts.add(run, task, event, at)
    schedule.sleep(run, task, event.at)


@_on(e.FellBack)
def _fell_back(run: Run, event: e.FellBack, at: float) -> None:
    strays.call_failed(run, run.tasks[event.step], event.failure)
    task = _move(run, event.step, Move.FALL_BACK)
    run.errors[event.failure.message] = None
    task.failure, task.retries, task.answers = event.failure, 0, []
    task.fallback_index += 1
    schedule.make_ready(run, task, first=True)


@_on(e.StepFailed)
def _failed(run: Run, event: e.StepFailed, at: float) -> None:
    strays.call_failed(run, run.tasks[event.step], event.failure)
    task = _move(run, event.step, Move.FAIL)
    run.errors[event.failure.message] = None
    task.failure, task.tolerated = event.failure, event.tolerated
    if event.took_effect:
        _took_effect(run, task, event.value)
    elif event.failure.code is Code.CONTRADICTION:
        approvals.void(task)
    if event.fingerprint:
        run.failed_calls.setdefault(event.fingerprint, set()).add(task.version)
    if event.tolerated:
        schedule.release(run, task)
    elif (parent := task.parent) and parent.fan_out:
        parent.fan_out.halted = True
        if parent.status is StepStatus.RUNNING:
            parent.move(Move.FAIL)
            parent.failure = msgspec.structs.replace(
                event.failure, message=f"{task.key}: {event.failure.message}"
            )
        schedule.item_over(run, parent)


@_on(e.OutcomeUnknown)
def _unknown(run: Run, event: e.OutcomeUnknown, at: float) -> None:
    task = _move(run, event.step, Move.LOSE_TRACK)
    run.errors[event.failure.message] = None
    task.failure, task.still_running, task.settle_tried = event.failure, event.still_running, False
    assert task.last_call
    run.unknown[task], task.doubted_route = None, task.fallback_index
    if not event.earlier:
        run.late[task.last_call.call] = task, task.last_call, event.failure
        if event.still_running and task.last_call.idempotent:
            doubts.add_overrun(task, task.last_call, at)


@_on(e.SettleFailed)
def _settle_failed(run: Run, event: e.SettleFailed, at: float) -> None:
    schedule.land(run, run.tasks[event.step])


@_on(e.LateResult)
def _late(run: Run, event: e.LateResult, at: float) -> None:
    strays.came_late(run, event.result)
    doubts.on_late_result(run, event.result)
    del run.late[event.result.call]


@_on(e.StepCancelled)
def _cancelled(run: Run, event: e.StepCancelled, at: float) -> None:
    task = run.tasks[event.step]
    strays.broke_off(run, task, task.in_flight.call if task.in_flight else None)
    schedule.cancel(run, task)


@_on(e.UndoBegan)
def _undo_began(run: Run, event: e.UndoBegan, at: float) -> None:
    done = run.effects.pop()
    assert done.step.undo
    doubts.on_undo(run, done)
    step = Step(event.step, done.step.undo.tool, done.step.undo.args, why=f"undo {done.key}")
    inputs = {**done.inputs, done.step.id: done}
    task = Task(event.step, step, done.version, f"undo:{done.seed}", inputs, item=done.item, undoes=done)
    run.tasks[task.key] = task
    run.undos.append(task)
    schedule.make_ready(run, task)


# Questions.


@_on(e.QuestionAsked)
def _asked(run: Run, event: e.QuestionAsked, at: float) -> None:
    question = run.questions[event.question.id] = event.question
    run.questions_asked += 1
    if question.child:
        children.asked(run, question)
        return
    if question.expires_at is not None:
        insort(run.expiries, (question.expires_at, question.id))
    if question.step is not None:
        task = run.askers[question.id] = run.tasks[question.step]
        task.question = question
        if question.kind is QuestionKind.CLARIFICATION:
            strays.broke_off(run, task, task.last_call)
        if question.kind is not QuestionKind.UNKNOWN_OUTCOME:
            _move(run, task.key, Move.ASK)
    elif question.kind is QuestionKind.APPROVAL:
        run.plan_question = question.id
    else:
        _replied(run)
        run.planner_question = question.id
        run.conversation.append(Message("assistant", question.text))


@_on(e.QuestionClosed)
def _closed(run: Run, event: e.QuestionClosed, at: float) -> None:
    question = run.questions.pop(event.question)
    run.closed[event.question] = event
    if question.child:
        children.closed(run, question)
        return
    if question.expires_at is not None:
        del run.expiries[bisect_left(run.expiries, (question.expires_at, question.id))]
    if event.how == "approved":
        approvals.grant(run, question, event.until)
    if task := run.askers.pop(question.id, None):
        task.question = None
        if task.status is StepStatus.WAITING:
            task.move(Move.RESUME)
            if event.how == "answered":
                task.answers.append(event.value)
            schedule.make_ready(run, task)
    elif question.id == run.plan_question:
        run.plan_question = None
        if event.how in ("denied", "expired"):
            for call in question.calls:
                run.tasks[call.step.partition("[")[0]].refusal = event
        schedule.unblock(run)
    else:
        run.planner_question = None
        if event.how == "answered":
            text = event.value if isinstance(event.value, str) else msgspec.json.encode(event.value).decode()
            run.answers.append(event.value)
            run.answered_by = event.by
            run.conversation.append(Message("user", text))
            run.triggers.append(Trigger(Reason.ANSWERED, message=question.text))
