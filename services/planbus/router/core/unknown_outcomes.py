"""Unknown outcomes: a call that will not be retried, and that may or may not have taken effect."""

from typing import Any

from planbus.policy.rule import RuleInput
from planbus.router.core import review, step_outcomes
from planbus.router.core.interrupts import record_unknown, stop
from planbus.router.core.turn import Turn
from planbus.runs.tasks import Task
from planbus.runs.verdicts import Approvers
from planbus_schemas import events as e
from planbus_schemas.codes import Code, QuestionKind
from planbus_schemas.messages import CallResult, Failed, Returned
from planbus_schemas.outcomes import Failure


def mark_unknown(turn: Turn, task: Task, failure: Failure, *, still_running: bool = False) -> None:
    record_unknown(turn, task, failure, still_running=still_running)
    _resolve_unless_stopping(turn, task)


def _resolve_unless_stopping(turn: Turn, task: Task) -> None:
    """A stopping run resolves an unknown outcome only when it has something to undo."""
    if turn.run.stop is None:
        resolve(turn, task)


def resolve_idle(turn: Turn) -> None:
    """Resolve the outcomes that became unknown because a retry could not go on."""
    run = turn.run
    for task in [task for task in run.effects.uncertain if task in run.calls.unknown]:
        if task in run.calls.unknown and not (task.in_flight or task.question):
            _resolve_unless_stopping(turn, task)


def resolve(turn: Turn, task: Task) -> bool:
    """Try the tool's `settle`, and then the policy. False if that leaves the outcome unknown for good."""
    run, call, failure = turn.run, task.last_call, task.failure
    assert call and failure
    if step_outcomes.succeeded_late(turn, task):
        return True
    spec = turn.env.pools.get(call.pool)
    # A step that the backup lacked may have run under another idempotency key, which no check would find.
    same_key = not run.restored_from or task.version <= run.restored_version
    if spec and spec.settles and same_key and not task.uncertain.settle_tried:
        turn.emit(
            e.Dispatched(
                step=task.key,
                call=run.next_call,
                pool=call.pool,
                effect=spec.effect,
                idempotent=spec.idempotent,
                timeout=spec.timeout,
                not_after=turn.now + turn.setting("queue_seconds", call.pool)[0],
                rule="the tool's settle",
                rate=call.rate,
                concurrency=call.concurrency,
                quotas=call.quotas,
                settle=True,
            )
        )
        turn.check_at(turn.now + turn.setting("unavailable_after", call.pool)[0])
        return True
    choice, rule = turn.setting_for("on_unknown", task)
    text = f'Nobody knows whether step "{task.key}" ({task.tool}) took effect: {failure.message}'
    if choice == "fail":
        stop(turn, Code.UNKNOWN_OUTCOME, text, rule, step=task.key, layer=failure.layer)
        return False
    if choice == "assume_failed":
        step_outcomes.fall_back(turn, task, failure, rule)
    elif choice == "retry" and step_outcomes.may_retry(turn, task):
        at = turn.now + turn.backoff(turn.setting_for("retries", task)[0], task.retries, task.seed)
        turn.emit(e.Retrying(step=task.key, failure=failure, at=at, rule=rule))
    else:
        text = f"{text.rstrip('.')}. Find out, and answer succeeded, failed or retry."
        schema = _answer_schema(spec.result if spec else {})
        who = Approvers(None, None)
        if call.rule == "approval":
            # A retry uses that approval again.
            who = review.approvers(turn, RuleInput(run.submission.principal, spec, turn.args_of(task)))
        kind, details = QuestionKind.UNKNOWN_OUTCOME, {"approvers": who.names, "requester": who.requester}
        turn.ask_about_call(task, kind, text, rule, schema, **details)
    return True


def _answer_schema(result: dict[str, Any]) -> dict[str, Any]:
    outcomes = {"enum": ["succeeded", "failed", "retry"]}
    # The result's own references point at the root, so its definitions move there.
    definitions = {key: part for key, part in result.items() if key in ("$defs", "definitions")}
    value = {key: part for key, part in result.items() if key not in definitions}
    fields = {"outcome": outcomes, "value": value}
    full = {"type": "object", "properties": fields, "required": ["outcome"], "additionalProperties": False}
    return {"anyOf": [outcomes, full], **definitions}


def on_settle_result(turn: Turn, task: Task, result: CallResult) -> None:
    """A tool's `settle` gives a result, or a ToolError for "nothing happened". Nothing else settles it."""
    assert task.failure
    if isinstance(result, Returned):
        step_outcomes.succeed(turn, task, result.value, result.replan)
    elif not isinstance(result, Failed):
        on_settle_failed(turn, task, "it asked a question")
    elif result.failure.code is not Code.TOOL_ERROR:
        on_settle_failed(turn, task, result.failure.message)
    elif task.uncertain.still_running or any(attempt.running for attempt in task.uncertain.attempts.values()):
        on_settle_failed(turn, task, "nothing has happened yet, but the call is still running")
    else:
        step_outcomes.retry(turn, task, task.failure)


def on_settle_failed(turn: Turn, task: Task, message: str, *, again: bool = False) -> None:
    turn.emit(e.SettleFailed(step=task.key, message=message, again=again))
    _resolve_unless_stopping(turn, task)


def on_answer(turn: Turn, task: Task, answer: Any, by: str) -> None:
    assert task.failure
    given = answer if isinstance(answer, dict) else {"outcome": answer}
    if given["outcome"] == "succeeded":
        step_outcomes.succeed(turn, task, given.get("value"))
    elif given["outcome"] == "retry" and step_outcomes.may_call_again(turn, task):
        turn.emit(e.Retrying(step=task.key, failure=task.failure, at=turn.now, rule=f"the word of {by}"))
    else:
        step_outcomes.fall_back(turn, task, task.failure, f"the word of {by}")
