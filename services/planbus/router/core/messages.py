"""What a message does to the live run of its thread. It never approves anything."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from planbus.common.json_values import check_json
from planbus.common.jsonschema.validate import violations
from planbus.plans.references import dependencies, roots
from planbus.router.core import step_outcomes
from planbus.router.core.interrupts import reconsider
from planbus.router.core.turn import Turn
from planbus.runs.state import Run
from planbus.runs.tasks import UNSTARTED
from planbus_schemas import events as e
from planbus_schemas.codes import Reason, StepStatus
from planbus_schemas.intents import Trigger
from planbus_schemas.outcomes import Question
from planbus_schemas.plans import Plan, Problem, Step


class ThreadMessage(NamedTuple):
    id: str
    text: str
    input: dict[str, Any] | None = None


def on_message(turn: Turn, message: ThreadMessage) -> None:
    """A run that is stopping leaves it to the next."""
    run = turn.run
    if run.stop or run.end or not run.submission.thread:
        return
    question = run.questions.get(run.planning.question or "")
    if question and (answers := _answers(turn, question, message.text)):
        turn.emit(
            e.MessageReceived(
                id=message.id, text=message.text, input=message.input or {}, question=question.id
            )
        )
        turn.emit(e.QuestionClosed(question=question.id, how="answered", by="the user", value=answers[0]))
        return
    turn.void(question)
    turn.emit(e.MessageReceived(id=message.id, text=message.text, input=message.input or {}))
    reconsider(turn, Trigger(Reason.MESSAGE, message=message.text), "the user wrote")


def _answers(turn: Turn, question: Question, text: str) -> list[Any]:
    """Of the text and the JSON that it may be, what fits the question."""
    values: list[Any] = [text]
    with suppress(msgspec.DecodeError, RecursionError):
        if not check_json(value := msgspec.json.decode(text), nesting=turn.limits.nesting):
            values.append(value)
    return [each for each in values if question.schema is None or not violations(question.schema, each)]


def _needed_by(steps: Iterable[Step], answer: Any) -> set[str]:
    return {*roots(answer), *(key for step in steps for key in (step.id, *dependencies(step)))}


def drop_unwanted(turn: Turn) -> None:
    """Any other revision lets a started step finish, with its retries and fallbacks, or its child run."""
    run = turn.run
    wanted = set() if run.planning.conclusion else _needed_by(run.listed.values(), run.answer)
    for step in [task for key, task in run.unfinished.items() if key not in wanted]:
        for task in step.fan_out.items if step.fan_out else [step]:
            if task.dropped or task.status not in (*UNSTARTED, StepStatus.RUNNING, StepStatus.UNKNOWN):
                continue
            turn.emit(e.StepDropped(step=task.key))
            if (child := run.awaited.get(task.child_id or "")) and not child.reported.stopping:
                for question in list(child.questions.values()):
                    turn.void(question)
            elif task.status in UNSTARTED:
                turn.void(task.question)
                step_outcomes.cancel(turn, task)


def problems_with_dropped(run: Run, plan: Plan) -> list[Problem]:
    if not (dropped := [key for key, task in run.unfinished.items() if task.dropped]):
        return []
    needed = _needed_by(plan.steps, plan.answer)
    message = "it was dropped after a message, and is still ending. Leave it out, or use a new id."
    return [Problem("cut_short", message, key) for key in dropped if key in needed]
