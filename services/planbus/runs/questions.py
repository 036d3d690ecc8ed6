"""A run's questions to people, and which responses may close them."""

from dataclasses import dataclass, field

from planbus.common.jsonschema.validate import violations
from planbus.runs import schedule
from planbus.runs.base import BaseRun
from planbus.runs.children import Child
from planbus.runs.planning import Planning
from planbus.runs.tasks import Task, step_id_of
from planbus.runs.transitions import Move
from planbus.runs.verdicts import Approvers
from planbus.runs.waits import Wait
from planbus_schemas import events as e
from planbus_schemas.codes import QuestionKind, StepStatus
from planbus_schemas.messages import Reply, Verdict
from planbus_schemas.outcomes import Question


@dataclass(slots=True, eq=False)
class OpenQuestion(Wait):
    """It expires at its deadline. It stops needing a person once a response is on its way to `child`."""

    event: e.QuestionAsked
    # Who asks: a task, a child run whose question this repeats, or with neither the run itself.
    task: Task | None = None
    child: Child | None = None
    response: Verdict | Reply | None = None
    asked_at: float = 0.0

    def cancel(self, *, ending: bool) -> e.Event | None:
        # Undos go on after a stop. They need the unknown outcomes resolved, and a child asks about its own.
        for_undo = self.event.question.kind is QuestionKind.UNKNOWN_OUTCOME
        if not ending and (for_undo or (self.child and self.child.reported.stopping)):
            return None
        return e.QuestionClosed(question=self.name, how="void")


@dataclass(slots=True, eq=False)
class Questions(dict[str, Question]):
    """The open questions by id. Each is an `OpenQuestion` among the run's waits."""

    asked: int = 0
    closed: dict[str, e.QuestionClosed] = field(default_factory=dict)
    #: The id of the open approval of the whole plan.
    plan_review: str | None = None

    def on_asked(self, run: BaseRun, planning: Planning, event: e.QuestionAsked, at: float) -> None:
        question = self[event.question.id] = event.question
        self.asked += 1
        wait = OpenQuestion(question.id, event, deadline=question.expires_at, external=True, asked_at=at)
        if question.child:
            # Only the child run closes it, also when it expires.
            wait.child, wait.deadline = run.children[question.child.run_id], None
            wait.child.questions[question.child.question] = question.id
        elif question.step is not None:
            task = wait.task = run.tasks[question.step]
            task.question = question
            if question.kind is QuestionKind.CLARIFICATION:
                run.effects.on_broke_off(task, task.last_call)
            if question.kind is not QuestionKind.UNKNOWN_OUTCOME:
                schedule.move(run, task, Move.ASK)
        elif question.kind is QuestionKind.APPROVAL:
            self.plan_review = question.id
        else:
            planning.on_asked(question)
        run.waits.add(wait)

    def on_forwarded(self, run: BaseRun, event: e.WordPassed) -> None:
        wait = run.waits.of(OpenQuestion)[event.word.question]
        wait.response = event.word
        run.waits.set_external(wait, False)

    def on_closed(self, run: BaseRun, planning: Planning, event: e.QuestionClosed) -> None:
        question, wait = self.pop(event.question), run.waits.of(OpenQuestion)[event.question]
        self.closed[question.id] = event
        run.waits.remove(wait)
        if question.child:
            del run.children[question.child.run_id].questions[question.child.question]
        elif task := wait.task:
            calls = question.calls if event.how == "approved" else []
            if event.args:
                task.corrections = task.corrections | {task.fallback_index: task.correction | event.args}
                run.corrected.append(task)
                calls = [event.corrected] if event.corrected else []
            for call in calls:
                run.tasks[call.step].root.review.approve(call, event.until, with_plan=False)
            task.question = None
            if task.status is StepStatus.WAITING:
                task.move(Move.RESUME)
                if event.how == "answered":
                    task.answers.append(event.value)
                schedule.make_ready(run, task)
        elif question.id == self.plan_review:
            self.plan_review = None
            for call in question.calls:
                if event.how == "approved":
                    run.tasks[step_id_of(call.step)].review.approve(call, event.until, with_plan=True)
                elif event.how in ("denied", "expired"):
                    run.tasks[step_id_of(call.step)].review.refusal = event
            schedule.unblock(run)
        else:
            planning.on_closed(question, event)


def response_error(question: Question, response: Verdict | Reply) -> str | None:
    """Why the response cannot close the question. Clients check first, and the router checks again."""
    is_approval = question.kind is QuestionKind.APPROVAL
    if isinstance(response, Verdict):
        if response.args and not response.approved:
            return "A denial takes no arguments. Approve the call to correct it."
        if response.args and is_approval and question.args is None:
            return f'Question "{question.id}" is about a whole plan, so it has no arguments to correct.'
        message = f'Question "{question.id}" is no approval. Use `answer`, or cancel the run.'
        return None if is_approval else message
    if is_approval:
        return f'Question "{question.id}" is an approval, so it takes no answer. Use `approve` or `deny`.'
    outcome = response.value.get("outcome") if isinstance(response.value, dict) else response.value
    is_retry = question.kind is QuestionKind.UNKNOWN_OUTCOME and outcome == "retry"
    if is_retry and (why := Approvers(question.approvers, question.requester).refusal(response.by)):
        return (
            f'A retry may make the call twice, so it takes an approver\'s answer to "{question.id}": {why}.'
        )
    if question.schema is None or not (found := violations(question.schema, response.value)):
        return None
    if question.kind is QuestionKind.UNKNOWN_OUTCOME:
        return (
            f'Answer question "{question.id}" with succeeded, failed, retry, or '
            '{"outcome": "succeeded", "value": RESULT} with a result that fits the tool.'
        )
    return f'That answer does not fit question "{question.id}": {"; ".join(found)}.'
