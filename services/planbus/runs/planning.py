"""A run's exchange with its planner: why it is consulted, the open request, and the conversation so far."""

from dataclasses import dataclass, field
from typing import Any

from planbus.common.json_values import as_text
from planbus.runs import schedule
from planbus.runs.base import BaseRun
from planbus.runs.tasks import Task
from planbus_schemas import events as e
from planbus_schemas.codes import Reason
from planbus_schemas.intents import Checkpoint, Message, Trigger, Version
from planbus_schemas.outcomes import Question


@dataclass(slots=True, eq=False)
class Planning:
    triggers: list[Trigger] = field(default_factory=list)
    #: How many of the triggers were in the planner's last request.
    seen: int = 0
    #: Finished tasks whose dependents wait until the planner has seen their results.
    held: list[Task] = field(default_factory=list)
    #: The open request to the planner, the checks or a dispute's rule.
    consult: e.Consulted | None = None
    consulted_at: float = 0.0
    consults: int = 0
    #: Whether the planner has ever been consulted.
    planned: bool = False
    failures: int = 0
    retry_at: float = 0.0
    #: `[plan]` while one waits for its tools or its checks.
    proposal: list[Any] = field(default_factory=list)
    proposed_at: float = 0.0
    rejections: int = 0
    rejected: dict[str, Any] | None = None
    #: `[value]` once the planner has given the run's answer.
    conclusion: list[Any] = field(default_factory=list)
    #: The id of the planner's open question.
    question: str | None = None
    answers: list[Any] = field(default_factory=list)
    answered_by: str | None = None
    #: The input of the thread's message that is about to close the question.
    answer_input: dict[str, Any] | None = None
    conversation: list[Message] = field(default_factory=list)
    #: The ids of a thread's messages, by their places in the conversation.
    message_ids: dict[int, str] = field(default_factory=dict)
    versions: list[Version] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    #: How many of them had been made when the current version was accepted.
    checkpoints_accepted: int = 0
    contexts: dict[str, Any] = field(default_factory=dict)

    @property
    def busy(self) -> bool:
        """Whether planning will go on without a person."""
        return bool(self.consult or self.proposal or (self.failures and not self.question))

    @property
    def outdated(self) -> bool:
        """Whether something has happened since the planner's last request."""
        return len(self.triggers) > self.seen

    @property
    def missed_message(self) -> bool:
        """Whether the user has written since the planner's last request."""
        return any(trigger.reason is Reason.MESSAGE for trigger in self.triggers[self.seen :])

    def has_trigger(self, reason: Reason) -> bool:
        return any(trigger.reason is reason for trigger in self.triggers)

    def on_consulted(self, run: BaseRun, event: e.Consulted, at: float) -> None:
        run.usage.count_request(event, at)
        self.consult, self.consulted_at = event, at
        self.consults += 1
        if not self.proposal:
            self.seen, self.planned = len(self.triggers), True

    def on_consult_failed(self, event: e.ConsultFailed) -> None:
        self.consult, self.retry_at = None, event.retry_at
        self.failures += 1

    def close_request(self) -> None:
        self.consult, self.proposal, self.failures = None, [], 0

    def finish(self, run: BaseRun) -> None:
        """The triggers are dealt with, so the tasks that were held for the planner are released."""
        self.close_request()
        self.triggers, self.seen, self.rejections, self.rejected = [], 0, 0, None
        held, self.held = self.held, []
        for task in held:
            schedule.release(run, task)

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.checkpoints.append(checkpoint)
        self.contexts |= checkpoint.contexts

    def on_accepted(self, run: BaseRun, event: e.PlanAccepted) -> None:
        self.finish(run)
        self.checkpoints_accepted = len(self.checkpoints)
        self.versions.append(Version(tuple(step.id for step in event.steps), len(self.conversation)))

    def on_continued(self, run: BaseRun, event: e.Continued) -> None:
        self.finish(run)
        if event.reply:
            self.conversation.append(Message("assistant", event.reply))

    def on_message(self, event: e.MessageReceived) -> None:
        self.message_ids[len(self.conversation)] = event.id
        if event.question is None:
            self.conversation.append(Message("user", event.text, event.input or None))
        else:
            self.answer_input = event.input or None

    def on_proposed(self, event: e.PlanProposed, at: float) -> None:
        self.close_request()
        self.proposal, self.proposed_at = [event.plan], at

    def on_rejected(self, run: BaseRun, event: e.PlanRejected) -> None:
        self.close_request()
        run.errors |= dict.fromkeys(problem.message for problem in event.problems)
        self.rejections, self.rejected = self.rejections + 1, event.intent
        self.triggers = [trigger for trigger in self.triggers if trigger.reason is not Reason.REJECTED]
        self.triggers += [Trigger(Reason.REJECTED, each.step, each.message) for each in event.problems]

    def on_asked(self, question: Question) -> None:
        self.close_request()
        self.question = question.id
        self.conversation.append(Message("assistant", question.text))

    def on_closed(self, question: Question, event: e.QuestionClosed) -> None:
        self.question = None
        if event.how == "answered":
            self.answers.append(event.value)
            self.answered_by = event.by
            self.conversation.append(Message("user", as_text(event.value), self.answer_input))
            self.answer_input = None
            self.triggers.append(Trigger(Reason.ANSWERED, message=question.text))
