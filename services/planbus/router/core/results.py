"""Reads what executors report, and who won the claims of withdrawn calls."""

from planbus.common.jsonschema.validate import schema_error
from planbus.router.core import step_outcomes, unknown_outcomes
from planbus.router.core.turn import Turn
from planbus.runs.tasks import UNSTARTED, InFlightCall, Task
from planbus_schemas import events as e
from planbus_schemas.codes import Code, QuestionKind, StepStatus
from planbus_schemas.messages import CallResult, Clarify, Failed, Returned, Withdrawal
from planbus_schemas.outcomes import Failure

_RETRIED = (Code.RETRY, Code.CRASHED, Code.TIMEOUT, Code.LOST)

_PAUSED = "the tool was paused"
_NEVER_STARTED = "the word of its executor, that it never started"


def on_result(turn: Turn, result: CallResult, sender: str) -> None:
    """A result for no call in flight is a duplicate or superseded, unless a late result is awaited."""
    run = turn.run
    if (sent := run.calls.in_flight.get(result.call)) and sent.call.pool == sender:
        turn.record_work(result.call, result.work)
        declined = _was_declined(sent.call, result)
        expired = _has_expired(result) and _was_paused(turn, sent)
        if sent.call.settle and expired:
            unknown_outcomes.on_settle_failed(turn, sent.task, _PAUSED, again=True)
        elif sent.call.settle:
            unknown_outcomes.on_settle_result(turn, sent.task, result)
        elif declined or expired:
            turn.withdraw([] if sent.withdrawing else [result.call], "declined" if declined else "overdue")
            _withdrawn(turn, sent)
        else:
            _read(turn, sent.task, sent.call, result)
    elif (late := run.effects.late.get(result.call)) and late[1].pool == sender:
        _on_late_result(turn, *late, result)


def _has_expired(result: CallResult) -> bool:
    """Whether the call was turned down unstarted, as past its `not_after` or as a direct call."""
    return (
        isinstance(result, Failed) and result.failure.code is Code.UNAVAILABLE and result.took_effect == "no"
    )


def _was_declined(call: e.Dispatched, result: CallResult) -> bool:
    """A tool that says `unavailable` itself has `work`."""
    return bool(call.executor and _has_expired(result) and not result.work)


def _was_paused(turn: Turn, sent: InFlightCall) -> bool:
    """Such a call has not had its `queue_seconds`. If it expires it is made again, as the same attempt."""
    return turn.env.paused_at(sent.call.pool) > sent.at


def _read(turn: Turn, task: Task, call: e.Dispatched, result: CallResult) -> None:
    if isinstance(result, Returned):
        step_outcomes.succeed(turn, task, result.value, result.replan)
    elif isinstance(result, Clarify):
        _clarify(turn, task, result)
    elif result.took_effect == "yes" and call.effect != "read":
        # Neither a fallback nor `optional` may hide an effect whose result is unusable.
        # A child run that failed did only a part of its work, which the step's undo is not meant for.
        complete = not (call.child and result.failure.code is Code.CHILD_FAILED)
        step_outcomes.escalate(turn, task, result.failure, "the call took effect", took_effect=complete)
    elif _is_uncertain(result) and not _retry_is_safe(turn, task, call, result):
        running = result.took_effect == "running"
        unknown_outcomes.mark_unknown(turn, task, result.failure, still_running=running)
    elif result.failure.code is Code.CANCELLED and not step_outcomes.may_call_again(turn, task):
        step_outcomes.cancel(turn, task)
    elif result.failure.code is Code.DENIED:
        step_outcomes.tolerate(turn, task, result.failure, "denial")
    elif _is_retried(result):
        took_effect = "no" if call.effect == "read" or result.took_effect == "yes" else result.took_effect
        step_outcomes.retry(turn, task, result.failure, result.retry_after, took_effect)
    else:
        step_outcomes.fall_back(turn, task, result.failure)


def _is_retried(result: Failed) -> bool:
    return result.failure.code in _RETRIED or result.retry_after is not None


def _retry_is_safe(turn: Turn, task: Task, call: e.Dispatched, result: Failed) -> bool:
    """An idempotent read changes nothing, and a retry makes up for an idempotent write."""
    if not call.idempotent or result.failure.code is Code.UNKNOWN_OUTCOME:
        return False
    return call.effect == "read" or (_is_retried(result) and step_outcomes.may_retry(turn, task))


def _is_uncertain(result: CallResult) -> bool:
    return isinstance(result, Failed) and result.took_effect in ("maybe", "running")


def _clarify(turn: Turn, task: Task, result: Clarify) -> None:
    if not step_outcomes.may_call_again(turn, task):
        step_outcomes.cancel(turn, task)
    elif result.schema is not None and (why := schema_error(result.schema)):
        failure = Failure(Code.INVALID_RESULT, f"its question has a bad schema: {why}")
        step_outcomes.fall_back(turn, task, failure)
    else:
        turn.ask_about_call(task, QuestionKind.CLARIFICATION, result.text, "ctx.ask", result.schema)


def _on_late_result(turn: Turn, task: Task, call: e.Dispatched, known: Failure, result: CallResult) -> None:
    failure = result.failure if isinstance(result, Failed) and _is_uncertain(result) else None
    if failure and (failure == known or failure.code in (Code.LOST, Code.TIMEOUT)):
        return
    uncertain = call.call in task.uncertain.attempts
    turn.emit(e.LateResult(step=task.key, result=result))
    if not (uncertain or task.last_call is call) or _is_uncertain(result):
        return
    if task.status is StepStatus.UNKNOWN:
        # Of several uncertain attempts, one success resolves all, and one failure only itself.
        failed, last = not isinstance(result, Returned), task.last_call
        if failed and (task.uncertain.attempts or (last and last.call in turn.run.effects.late)):
            return
        turn.void(task.question)
        if failed and last is not call:
            assert task.failure
            step_outcomes.fall_back(turn, task, task.failure, "no attempt took effect")
        elif _was_declined(call, result) and step_outcomes.may_call_again(turn, task):
            # The tool has not run, so the step is not held to its attempts.
            assert task.failure
            turn.emit(e.Retrying(step=task.key, failure=task.failure, at=turn.now, rule=_NEVER_STARTED))
        else:
            _read(turn, task, call, result)
    elif task.status in UNSTARTED and isinstance(result, Returned):
        # It was declared to have failed, but it had not: this saves the step from a second call.
        turn.void(task.question)
        step_outcomes.succeed(turn, task, result.value, result.replan)


def on_withdrawal(turn: Turn, withdrawal: Withdrawal) -> None:
    in_flight = turn.run.calls.in_flight
    # Backwards, because each goes back to the front of its queue.
    for call in reversed(withdrawal.withdrawn):
        if (sent := in_flight.get(call)) and sent.withdrawing:
            _withdrawn(turn, sent)
    for call in withdrawal.started:
        if (sent := in_flight.get(call)) and sent.withdrawing:
            _started(turn, sent)


def _withdrawn(turn: Turn, sent: InFlightCall) -> None:
    task, why = sent.task, sent.withdrawing
    if sent.call.settle:
        again = why == "overdue" and _was_paused(turn, sent)
        unknown_outcomes.on_settle_failed(
            turn, task, _PAUSED if again else "nobody serves the tool", again=again
        )
        return
    turn.emit(e.Withdrawn(call=sent.call.call))
    if why == "revised" or not step_outcomes.may_call_again(turn, task):
        step_outcomes.cancel(turn, task)
    elif why == "unserved" or (why == "overdue" and not _was_paused(turn, sent)):
        step_outcomes.fall_back(turn, task, unserved(turn, task, turn.now - sent.at))


def _started(turn: Turn, sent: InFlightCall) -> None:
    if sent.withdrawing in ("unserved", "overdue"):
        failure = Failure(Code.LOST, "an executor took the call, and no result came")
        call = sent.call
        # A silent executor may only be cut off, and keep running until the call's timeout.
        last_start = max(sent.at, turn.env.served_at(call.pool))
        running = sent.withdrawing == "unserved" and turn.now < last_start + call.timeout
        lost = Failed(call=call.call, failure=failure, took_effect="running" if running else "maybe")
        on_result(turn, lost, call.pool)
    else:
        turn.emit(e.FoundStarted(call=sent.call.call))


def unserved(turn: Turn, task: Task, waited: float) -> Failure:
    if turn.env.only_refused(turn.run.pool(task), 0):
        message = f'no executor has "{task.tool}" in its grant. Add it to one, or plan without it'
        return Failure(Code.NOT_GRANTED, message)
    message = f'no executor took the call to "{task.tool}" in {waited:.0f} s'
    return Failure(Code.UNAVAILABLE, f"{message}. Start one with `planbus executor --app FILE`")
