"""What follows a step's success or failure: retry, fall back, tolerate, replan, or stop."""

from typing import Any, Literal

from planbus.common.json_values import digest
from planbus.common.jsonschema.tighten import tight_violations
from planbus.plans.references import BadReference
from planbus.policy.settings import Retries
from planbus.router.core.interrupts import reconsider, record_unknown, stop, stop_for_step
from planbus.router.core.turn import Turn
from planbus.runs.tasks import Task
from planbus_schemas import events as e
from planbus_schemas.codes import Code, Reason, StepStatus
from planbus_schemas.facts import Change
from planbus_schemas.intents import Trigger
from planbus_schemas.outcomes import Failure
from planbus_schemas.tools import tool_of

_CORRECTED = "an approver changed its arguments"
_MAX_PAUSE = 7 * 86_400
_REFUSALS = (Code.DENIED, Code.APPROVAL_EXPIRED)


def may_call_again(turn: Turn, task: Task) -> bool:
    """Whether a task may still get another call."""
    return (turn.run.stop is None and not task.dropped) or (task.undoes is not None and turn.run.end is None)


def succeed(turn: Turn, task: Task, value: Any, replan: str | None = None) -> None:
    if task.step.expect is not None and (broken := tight_violations(task.step.expect, value)):
        failure = Failure(Code.CONTRADICTION, f"the result breaks `expect`: {'; '.join(broken)}")
        escalate(turn, task, failure, "expect", took_effect=True, value=value)
        return
    rule = None
    if turn.run.stop is None and turn.has_planner:
        rule = _observe_rule(turn, task) if replan is None else "ctx.replan"
    turn.emit(e.StepSucceeded(step=task.key, value=value, held=rule is not None))
    if rule and replan is not None:
        reconsider(turn, Trigger(Reason.REPLAN, task.key, replan), rule)
    elif rule:
        reconsider(turn, Trigger(Reason.OBSERVATION, task.key, _CORRECTED if task.correction else ""), rule)


def _observe_rule(turn: Turn, task: Task) -> str | None:
    """The rule under which the planner is to see the task's outcome, if any."""
    # A planner that has had no part in the run, whose plan was submitted, has no plan of its own to revise.
    if task.correction and turn.run.planning.planned:
        return "a corrected call"
    observe, rule = turn.setting_for("observe", task)
    return "observe" if task.step.observe else rule if observe == "always" else None


def succeeded_late(turn: Turn, task: Task) -> bool:
    """An uncertain attempt may have reported its success while a later one was under way."""
    if result := task.uncertain.late_success:
        succeed(turn, task, result.value, result.replan)
    return result is not None


def _becomes_unknown(turn: Turn, task: Task, failure: Failure) -> bool:
    """The retries are over. If an earlier attempt may have taken effect, the outcome is unknown."""
    if not task.uncertain.attempts or task.status is StepStatus.UNKNOWN:
        return False
    if not succeeded_late(turn, task):
        message = f"an earlier attempt may have taken effect, and the retry failed: {failure.message}"
        record_unknown(turn, task, Failure(failure.code, message, failure.layer), earlier=True)
    return True


def cancel(turn: Turn, task: Task) -> None:
    if not _becomes_unknown(turn, task, Failure(Code.CANCELLED, "it was no longer wanted")):
        turn.emit(e.StepCancelled(step=task.key))


def may_retry(turn: Turn, task: Task) -> bool:
    retries: Retries = turn.setting_for("retries", task)[0]
    return may_call_again(turn, task) and task.retries + 1 < retries.attempts


def retry(
    turn: Turn,
    task: Task,
    failure: Failure,
    after: float | None = None,
    took_effect: Literal["no", "maybe", "running"] = "no",
) -> None:
    """The first resort, for failures after which the same call is safe and might go better."""
    retries, rule = turn.setting_for("retries", task)
    if may_retry(turn, task):
        pause = turn.backoff(retries, task.retries, task.seed)
        # A lost executor says nothing about the tool, and its lease has already been waited out.
        if failure.code is Code.LOST and not task.retries:
            pause = 0
        at = turn.now + max(pause, min(after or 0, _MAX_PAUSE))
        turn.emit(e.Retrying(step=task.key, failure=failure, at=at, rule=rule, took_effect=took_effect))
    else:
        fall_back(turn, task, failure, f"{rule}: attempts used up")


def fall_back(turn: Turn, task: Task, failure: Failure, why: str = "not retried") -> None:
    if _becomes_unknown(turn, task, failure):
        return
    # A retry that was refused comes here once the outcome of the earlier attempts is resolved.
    if failure.code is Code.CONTRADICTION and task.uncertain.attempts:
        escalate(turn, task, failure, why)
    elif failure.code in _REFUSALS and task.uncertain.attempts:
        tolerate(turn, task, failure, why)
    elif may_call_again(turn, task) and (index := task.fallback_index) < len(task.step.fallbacks):
        tool = task.step.fallbacks[index].tool
        turn.emit(e.FellBack(step=task.key, failure=failure, tool=tool, rule=f"fallbacks[{index}] ({why})"))
    else:
        tolerate(turn, task, failure, why)


def tolerate(turn: Turn, task: Task, failure: Failure, why: str) -> None:
    if _becomes_unknown(turn, task, failure):
        return
    if task.dropped:
        turn.emit(e.StepFailed(step=task.key, failure=failure, rule="no longer wanted", tolerated=True))
        return
    if not task.step.optional:
        escalate(turn, task, failure, why)
        return
    turn.emit(e.StepFailed(step=task.key, failure=failure, rule=f"optional ({why})", tolerated=True))
    if turn.run.stop is None and turn.has_planner and (rule := _observe_rule(turn, task)):
        reconsider(turn, Trigger(Reason.OBSERVATION, task.key, failure.message), rule)


def escalate(
    turn: Turn,
    task: Task,
    failure: Failure,
    why: str,
    *,
    took_effect: bool = False,
    value: Any = None,
    change: Change | None = None,
) -> None:
    """The last resort: consult the planner if there is one, and else stop the run."""
    if not took_effect and _becomes_unknown(turn, task, failure):
        return
    run = turn.run
    replanning = run.stop is None and turn.has_planner
    call = (first_call_digest(turn, task) or _call_digest(task, task.template(0))) if replanning else None
    turn.emit(
        e.StepFailed(
            step=task.key, failure=failure, rule=why, took_effect=took_effect, value=value, fingerprint=call
        )
    )
    if call is None:
        stop_for_step(turn, task, "no planner")
        return
    repeats, rule = turn.setting("repeats")
    if (times := len(run.calls.failed[call])) >= repeats:
        message = (
            f"No progress: the planner offered the same call {times} times, and each time it failed. "
            f'Step "{task.key}" ({task.tool}): {failure.message}'
        )
        stop(turn, Code.NO_PROGRESS, message, rule, step=task.key)
    else:
        reason = Reason.CONTRADICTION if failure.code is Code.CONTRADICTION else Reason.FAILURE
        reconsider(turn, Trigger(reason, task.key, failure.message, change), "planner")


def first_call_digest(turn: Turn, task: Task) -> str | None:
    """The same for any two tasks that would make the same first call. None if that is not known yet."""
    if task.unmet or (task.step.for_each is not None and task.parent is None):
        return None
    try:
        return _call_digest(task, turn.resolve(task.template(0), task))
    except BadReference:
        return None


def _call_digest(task: Task, args: dict[str, Any]) -> str:
    """Arguments that are left to `fill` are represented by everything that the model is given for them."""
    step = task.step
    if step.wait or step.prompt is not None:
        return digest([tool_of(step), args, step.wait.until if step.wait else step.expect])
    return digest([tool_of(step), args, *([step.fill, step.why, task.item] if step.fill else ())])
