"""When the planner is consulted, and what each of its intents leads to."""

from planbus.common.jsonschema.validate import schema_error
from planbus.router.core import budget, disputes, plan_acceptance
from planbus.router.core.interrupts import record_unknown, stop
from planbus.router.core.turn import Turn
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus_schemas import events as e
from planbus_schemas.codes import Code, QuestionKind, Reason, StepStatus
from planbus_schemas.intents import Answer, Ask, GiveUp, Propose, Unusable, WireIntent
from planbus_schemas.messages import Checked, ConsultResult, Decided, Stumbled
from planbus_schemas.plans import Problem
from planbus_schemas.tools import CHECK, PLANNER


def advance(turn: Turn) -> None:
    run = turn.run
    if run.planning.consult or run.planning.question or run.calls.withdrawing:
        return
    if run.planning.failures and turn.now < run.planning.retry_at:
        turn.check_at(run.planning.retry_at)
    elif run.planning.proposal and run.planning.outdated:
        turn.emit(e.IntentOutdated())
    elif run.planning.proposal:
        plan_acceptance.consider(turn, run.planning.proposal[0])
    elif run.submission.dispute and disputes.advance(turn, run.submission.dispute):
        return
    elif not (turn.has_planner or run.submission.dispute):
        _await_planner(turn)
    elif abandoned := [task for task in run.effects.awaiting_retry() if _of_failed_step(task)]:
        # A revision would cancel their retries.
        for task in abandoned:
            assert task.failure
            record_unknown(turn, task, task.failure, earlier=True)
    elif not _items_under_way(run) and budget.affords(turn, PLANNER):
        plan_acceptance.consult(turn, PLANNER)


def _await_planner(turn: Turn) -> None:
    run = turn.run
    if turn.now < run.started_at + plan_acceptance.GRACE_SECONDS:
        turn.check_at(turn.now + plan_acceptance.RECHECK_SECONDS)
        return
    message = (
        f'App "{run.app}" has no planner to make a plan of the goal. Give the app an @app.planner and '
        "serve it (--app FILE, or `planbus planner --app FILE`), or submit a plan with --plan FILE."
    )
    stop(turn, Code.NO_PLANNER, message, "no planner")


def _items_under_way(run: Run) -> bool:
    """A failed `for_each` may be redefined, so the planner waits to hear how its last calls went."""
    tasks = [*(sent.task for sent in run.calls.in_flight.values()), *run.calls.unknown]
    return any(map(_of_failed_step, tasks))


def _of_failed_step(task: Task) -> bool:
    return task.parent is not None and task.parent.status is StepStatus.FAILED


def on_reply(turn: Turn, reply: ConsultResult, sender: str) -> None:
    run = turn.run
    if not run.planning.consult or (run.planning.consult.request, run.planning.consult.pool) != (
        reply.request,
        sender,
    ):
        return
    turn.record_work(reply.request, reply.work)
    if isinstance(reply, Stumbled):
        fail_consult(turn, reply.message, final=reply.final, after=reply.retry_after)
    elif isinstance(reply, Checked) != sender.endswith(CHECK):
        fail_consult(turn, f"it replied with a {type(reply).__name__} message")
    elif isinstance(reply, Decided):
        _on_intent(turn, reply.intent)
    elif run.planning.outdated:
        turn.emit(e.IntentOutdated())
    elif reply.objections:
        problems = [Problem("check", objection) for objection in reply.objections]
        plan_acceptance.reject(turn, problems, Propose(run.planning.proposal[0]))
    else:
        plan_acceptance.consider(turn, run.planning.proposal[0], checked=True)


def fail_consult(turn: Turn, message: str, *, final: bool = False, after: float | None = None) -> None:
    run = turn.run
    assert run.planning.consult
    retries, rule = turn.setting("retries")
    if not final and run.planning.failures + 1 < retries.attempts:
        pause = turn.backoff(retries, run.planning.failures, run.planning.consult.request)
        pause = max(pause, min(after or 0.0, turn.limits.seconds))
        turn.emit(e.ConsultFailed(message=message, retry_at=turn.now + pause))
    else:
        who = "A check" if run.planning.proposal else "The planner"
        stop(
            turn,
            Code.PLANNER_ERROR,
            f'{who} of app "{run.app}" failed: {message}',
            "not retried" if final else f"{rule}: attempts used up",
        )


def _on_intent(turn: Turn, intent: WireIntent) -> None:
    run = turn.run
    if isinstance(intent, GiveUp):
        reply = intent.reason if intent.reply is None else intent.reply
        stop(turn, Code.GAVE_UP, f"The planner gave up: {intent.reason}", "planner", reply=reply)
    elif isinstance(intent, Ask):
        if intent.schema is not None and (why := schema_error(intent.schema)):
            problem = Problem("bad_schema", f"the schema of the question is unusable: {why}")
            plan_acceptance.reject(turn, [problem], intent)
        else:
            turn.ask(QuestionKind.CLARIFICATION, intent.text, "planner", schema=intent.schema)
    elif isinstance(intent, Unusable):
        faults = intent.problems[:100] or ["the reply is no plan, answer or question"]
        plan_acceptance.reject(turn, [Problem("unusable", fault) for fault in faults], intent)
    elif run.planning.outdated:
        turn.emit(e.IntentOutdated())
    elif isinstance(intent, Propose):
        if run.version > turn.limits.replans:
            last = next(
                (f" ({t.step}: {t.message})" for t in run.planning.triggers if t.step and t.message), ""
            )
            budget.exceed(turn, "replans", f"The planner wants revision {run.version}{last}")
        else:
            plan_acceptance.consider(turn, intent.plan)
    elif isinstance(intent, Answer):
        _conclude(turn, intent)
    else:
        _continue(turn)


def _conclude(turn: Turn, answer: Answer) -> None:
    tasks = turn.run.tasks
    unfounded = [
        Problem("unfounded", f'the answer rests on "{key}", which has not succeeded')
        for key in answer.based_on
        if not (key in tasks and _has_result(tasks[key]))
    ]
    if unfit := disputes.answer_error(turn.run, answer.value):
        unfounded.append(Problem("bad_value", unfit))
    if unfounded:
        plan_acceptance.reject(turn, unfounded, answer)
    else:
        turn.emit(e.Concluded(answer=answer.value))
        plan_acceptance.cancel_dropped(turn)


def _has_result(task: Task) -> bool:
    return task.status is StepStatus.SUCCEEDED or (task.fan_out is not None and task.fan_out.complete)


def _continue(turn: Turn) -> None:
    run = turn.run
    for trigger in run.planning.triggers:
        if trigger.reason in (Reason.FAILURE, Reason.CONTRADICTION) and trigger.step:
            task = run.tasks[trigger.step]
            assert task.failure
            message = f'Step "{task.key}" ({task.tool}) failed: {task.failure.message}'
            rule = "Continue cannot clear a failure"
            stop(turn, task.failure.code, message, rule, step=task.key, layer=task.failure.layer)
            return
    if run.submission.dispute and run.planning.has_trigger(Reason.FINISHED):
        stop(
            turn,
            Code.NO_PROGRESS,
            "The planner returned Continue, and a dispute needs an Answer.",
            "no answer",
        )
    elif not run.version:
        stop(
            turn,
            Code.NO_PROGRESS,
            "The planner returned Continue, and there is no plan to go on with.",
            "no plan",
        )
    elif run.planning.has_trigger(Reason.FINISHED):
        turn.emit(e.Concluded())
    else:
        turn.emit(e.Continued())
