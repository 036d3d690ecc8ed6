"""What a message does to the live run of its thread. It never approves anything."""

from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from planbus.common.json_values import check_json
from planbus.common.jsonschema.validate import violations
from planbus.router.core.interrupts import reconsider
from planbus.router.core.turn import Turn
from planbus_schemas import events as e
from planbus_schemas.codes import Reason
from planbus_schemas.intents import Trigger
from planbus_schemas.outcomes import Question


class ThreadMessage(NamedTuple):
    id: str
    text: str


def on_message(turn: Turn, message: ThreadMessage) -> None:
    """A run that is stopping leaves it to the next."""
    run = turn.run
    if run.stop or run.end or not run.submission.thread:
        return
    question = run.questions.get(run.planning.question or "")
    if question and (answers := _answers(turn, question, message.text)):
        turn.emit(e.MessageReceived(id=message.id, text=message.text, question=question.id))
        turn.emit(e.QuestionClosed(question=question.id, how="answered", by="the user", value=answers[0]))
        return
    turn.void(question)
    turn.emit(e.MessageReceived(id=message.id, text=message.text))
    reconsider(turn, Trigger(Reason.MESSAGE, message=message.text), "the user wrote")


def _answers(turn: Turn, question: Question, text: str) -> list[Any]:
    """Of the text and the JSON that it may be, what fits the question."""
    values: list[Any] = [text]
    with suppress(msgspec.DecodeError, RecursionError):
        if not check_json(value := msgspec.json.decode(text), nesting=turn.limits.nesting):
            values.append(value)
    return [each for each in values if question.schema is None or not violations(question.schema, each)]
