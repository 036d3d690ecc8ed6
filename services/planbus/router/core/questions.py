"""Closes questions: by a verdict, by a reply, or by the clock."""

from planbus.router.core import review, unknown_outcomes
from planbus.router.core.turn import Turn
from planbus.runs.questions import OpenQuestion, response_error
from planbus_schemas import events as e
from planbus_schemas.codes import QuestionKind
from planbus_schemas.messages import Reply, Verdict


def on_word(turn: Turn, word: Verdict | Reply) -> None:
    """The first fitting word closes a question. Any other changes nothing."""
    expire(turn)
    question = turn.run.questions.get(word.question)
    if question is None or response_error(question, word):
        return
    if question.child:
        if turn.run.waits.of(OpenQuestion)[question.id].needs_person:
            turn.emit(e.WordPassed(word=word))
        return
    task = turn.run.asker(question.id)
    if isinstance(word, Reply):
        turn.emit(e.QuestionClosed(question=question.id, how="answered", by=word.by, value=word.value))
        if task and question.kind is QuestionKind.UNKNOWN_OUTCOME:
            unknown_outcomes.answered(turn, task, word.value, word.by)
    elif word.approved:
        seconds, _ = turn.setting_for("approval_expires", task) if task else turn.setting("approval_expires")
        until = review.lapse(turn, seconds)
        turn.emit(
            e.QuestionClosed(
                question=question.id, how="approved", by=word.by, reason=word.reason, until=until
            )
        )
    else:
        turn.emit(
            closed := e.QuestionClosed(question=question.id, how="denied", by=word.by, reason=word.reason)
        )
        review.refuse(turn, question, closed)


def expire(turn: Turn) -> None:
    while wait := turn.run.waits.due(OpenQuestion, turn.now):
        question = wait.event.question
        turn.emit(closed := e.QuestionClosed(question=question.id, how="expired"))
        review.refuse(turn, question, closed)
