"""Closes questions: by a verdict, by a reply, or by expiry."""

from functools import partial

from planbus.router.core import review, unknown_outcomes
from planbus.router.core.turn import Turn
from planbus.runs.questions import OpenQuestion, response_error
from planbus_schemas import events as e
from planbus_schemas.codes import QuestionKind
from planbus_schemas.messages import Reply, Verdict


def on_response(turn: Turn, response: Verdict | Reply) -> None:
    """The first valid response closes a question. Any other changes nothing."""
    expire(turn)
    question = turn.run.questions.get(response.question)
    if question is None or response_error(question, response):
        return
    if question.child:
        if turn.run.waits.of(OpenQuestion)[question.id].external:
            turn.emit(e.WordPassed(word=response))
        return
    task = turn.run.asker(question.id)
    closed = partial(e.QuestionClosed, question=question.id, by=response.by)
    if isinstance(response, Reply):
        turn.emit(closed(how="answered", value=response.value))
        if task and question.kind is QuestionKind.UNKNOWN_OUTCOME:
            unknown_outcomes.on_answer(turn, task, response.value, response.by)
    elif response.approved:
        seconds, _ = turn.setting_for("approval_expires", task) if task else turn.setting("approval_expires")
        turn.emit(closed(how="approved", reason=response.reason, until=review.expiry(turn, seconds)))
    else:
        review.refuse(turn, question, closed(how="denied", reason=response.reason))


def expire(turn: Turn) -> None:
    while wait := turn.run.waits.due(OpenQuestion, turn.now):
        review.refuse(turn, wait.event.question, e.QuestionClosed(question=wait.name, how="expired"))
