"""When the planner is consulted, and what each of its intents leads to."""

from planbus.common.jsonschema.validate import schema_error
from planbus.router.core import budget, disputes, plan_acceptance
from planbus.router.core.interrupts import abandon_retries, stop, stop_for_step
from planbus.router.core.turn import Turn
from planbus.runs.fills import Fill
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus.runs.views import quotes_an_error
from planbus_schemas import events as e
from planbus_schemas.codes import Code, QuestionKind, Reason, StepStatus
from planbus_schemas.intents import Answer, Ask, GiveUp, Propose, Unusable, WireIntent
from planbus_schemas.messages import Checked, ConsultResult, Decided, Stumbled
from planbus_schemas.plans import Problem
from planbus_schemas.tools import CHECK, PLANNER


def advance(turn: Turn) -> None:
    run, planning = turn.run, turn.run.planning
    if planning.consult or planning.question or run.calls.withdrawing:
        return
    if planning.failures and turn.now < planning.retry_at:
        turn.check_at(planning.retry_at)
    elif planning.proposal and planning.outdated:
        turn.emit(e.IntentOutdated())
    elif planning.proposal:
        plan_acceptance.consider(turn, planning.proposal[0])
    elif run.submission.dispute and disputes.advance(turn, run.submission.dispute):
        return
    elif not (turn.has_planner or run.submission.dispute):
        _await_planner(turn)
    elif abandoned := [task for task in run.effects.awaiting_retry() if _of_failed_step(task)]:
        # A revision would cancel their retries.
        abandon_retries(turn, abandoned)
    elif any(map(_of_failed_step, _under_way(run))):
        # A failed `for_each` may be redefined, so the planner is consulted only once its last calls end.
        return
    elif budget.affords(turn, PLANNER):
        plan_acceptance.consult(turn, PLANNER)


def _await_planner(turn: Turn) -> None:
    if turn.now < turn.run.started_at + plan_acceptance.GRACE_SECONDS:
        turn.check_at(turn.now + plan_acceptance.RECHECK_SECONDS)
        return
    message = (
        f'App "{turn.run.app}" has no planner to make a plan of the goal. Give the app an @app.planner and '
        "serve it (--app FILE, or `planbus planner --app FILE`), or submit a plan with --plan FILE."
    )
    stop(turn, Code.NO_PLANNER, message, "no planner")


def _under_way(run: Run) -> list[Task]:
    prompts = (fill.task for fill in run.waits.of(Fill).values() if fill.event.prompt)
    return [*(sent.task for sent in run.calls.in_flight.values()), *run.calls.unknown, *prompts]


def _of_failed_step(task: Task) -> bool:
    return task.parent is not None and task.parent.status is StepStatus.FAILED


def on_reply(turn: Turn, reply: ConsultResult, sender: str) -> None:
    planning, consult = turn.run.planning, turn.run.planning.consult
    if not consult or (consult.request, consult.pool) != (reply.request, sender):
        return
    turn.record_work(reply.request, reply.work)
    if isinstance(reply, Stumbled):
        fail_consult(turn, reply.message, final=reply.final, after=reply.retry_after)
    elif isinstance(reply, Checked) != sender.endswith(CHECK):
        fail_consult(turn, f"it replied with a {type(reply).__name__} message")
    elif isinstance(reply, Decided):
        if reply.checkpoint and not planning.outdated:
            turn.emit(e.Checkpointed(checkpoint=reply.checkpoint))
        _on_intent(turn, reply.intent)
    elif planning.outdated:
        turn.emit(e.IntentOutdated())
    elif reply.objections:
        problems = [Problem("check", objection) for objection in reply.objections]
        plan_acceptance.reject(turn, problems, Propose(planning.proposal[0]))
    else:
        plan_acceptance.consider(turn, planning.proposal[0], checked=True)


def fail_consult(turn: Turn, message: str, *, final: bool = False, after: float | None = None) -> None:
    planning = turn.run.planning
    assert planning.consult
    retry = turn.request_retry(planning.failures, planning.consult.request, final, after)
    if isinstance(retry, str):
        who = "A check" if planning.proposal else "The planner"
        stop(turn, Code.PLANNER_ERROR, f'{who} of app "{turn.run.app}" failed: {message}', retry)
    else:
        turn.emit(e.ConsultFailed(message=message, retry_at=retry))


def _on_intent(turn: Turn, intent: WireIntent) -> None:
    run, planning = turn.run, turn.run.planning
    if planning.missed_message:
        turn.emit(e.IntentOutdated())
    elif isinstance(intent, GiveUp):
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
    elif planning.outdated:
        turn.emit(e.IntentOutdated())
    elif isinstance(intent, Propose):
        # A revision that the user has asked for is no sign of a planner that goes round in circles.
        if run.version > turn.limits.replans + max(len(planning.message_ids) - 1, 0):
            last = next((f" ({t.step}: {t.message})" for t in planning.triggers if t.step and t.message), "")
            budget.exceed(turn, "replans", f"The planner wants revision {run.version}{last}")
        else:
            plan_acceptance.consider(turn, intent.plan)
    elif isinstance(intent, Answer):
        _conclude(turn, intent)
    else:
        _continue(turn, intent.reply)


def _conclude(turn: Turn, answer: Answer) -> None:
    tasks = turn.run.tasks
    unfounded = [
        Problem("unfounded", f'the answer rests on "{key}", which has not succeeded')
        for key in answer.based_on
        if not (task := tasks.get(key))
        or not (task.status is StepStatus.SUCCEEDED or (task.fan_out and task.fan_out.complete))
    ]
    if unfit := disputes.answer_error(turn.run, answer.value):
        unfounded.append(Problem("bad_value", unfit))
    if unfounded:
        plan_acceptance.reject(turn, unfounded, answer)
    else:
        for_message = turn.run.planning.has_trigger(Reason.MESSAGE)
        turn.emit(e.Concluded(answer=answer.value))
        plan_acceptance.cancel_dropped(turn, for_message=for_message)


def _continue(turn: Turn, reply: str | None) -> None:
    run, finished = turn.run, turn.run.planning.has_trigger(Reason.FINISHED)
    for trigger in run.planning.triggers:
        if trigger.reason in (Reason.FAILURE, Reason.CONTRADICTION) and trigger.step:
            stop_for_step(turn, run.tasks[trigger.step], "Continue cannot clear a failure")
            return
    returned = "The planner returned Continue"
    if run.submission.dispute and finished:
        stop(turn, Code.NO_PROGRESS, f"{returned}, and a dispute needs an Answer.", "no answer")
    elif not run.version:
        stop(turn, Code.NO_PROGRESS, f"{returned}, and there is no plan to go on with.", "no plan")
    elif finished:
        turn.emit(e.Concluded(answer=reply))
    else:
        turn.emit(e.Continued(reply=None if quotes_an_error(run.errors, reply or "") else reply))
