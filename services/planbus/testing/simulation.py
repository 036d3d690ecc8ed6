"""A whole run of an app through the router's own core, with no server and no waiting."""

import math
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from planbus.client.submission import json_mapping, json_value, make_submission
from planbus.client.threads import checked_text
from planbus.common.documents import read_document
from planbus.history.follow_ups import children_with_effects, inherited_effects
from planbus.hosting.app import App
from planbus.policy.files import Document, load_grant, load_policy
from planbus.router.core.messages import ThreadMessage
from planbus.runs.conversation import recalled, said_in, thread_entries
from planbus.runs.questions import response_error
from planbus.runs.views import messages_of, outcome_of, report_of, state_of
from planbus.testing.fact_store import seeded_world
from planbus.testing.stubs import Apps, definitions_of, fill_stubs
from planbus.testing.workers import RecordedCall, SimulatedWorkers
from planbus_schemas import messages as m
from planbus_schemas.codes import QuestionKind, RunStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Message
from planbus_schemas.names import checked
from planbus_schemas.outcomes import Cost, Outcome, Question, RunError, StepReport
from planbus_schemas.plans import Plan
from planbus_schemas.stored import ThreadEntry

_TESTER = "test"


def checked_seconds(seconds: float) -> float:
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise BadInput(f"Give the time to pass as a number of seconds, 0 or more, not {seconds!r}.")
    return seconds


class Simulation:
    """A run that has ended, or waits for a person or a fact. Each method runs it on to the next such point.

    The app's lifespan is exited when the run ends. To close a waiting run or a thread, use `with` or `close`.
    In a thread, the fields are those of the latest run.
    """

    status: RunStatus
    answer: Any
    error: RunError | None
    steps: dict[str, StepReport]
    questions: list[Question]
    plan_version: int
    cost: Cost

    def __init__(
        self, workers: SimulatedWorkers, submission: m.Submit, facts: Mapping[str, Any] | None
    ) -> None:
        self._workers, self._submission = workers, submission
        # What was said in the thread's earlier runs, and how many messages it has been sent.
        self._said: list[ThreadEntry] = []
        self._sent = 1
        self._harness = workers.harness
        #: After a write to it, `advance(0)` lets the run react.
        self.world = seeded_world(workers.harness.fact_store, facts)
        workers.close_with(self)
        self._resume(submission)

    @property
    def outcome(self) -> Outcome:
        """What a client's `result()` gives, including `reply`, the text for the end user."""
        return outcome_of(self._harness.run)

    @property
    def results(self) -> dict[str, Any]:
        """The values of the steps and items that have succeeded, as a planner sees them."""
        return state_of(self._harness.run, {}).results

    @property
    def streamed(self) -> dict[str, str]:
        """By step, what its last attempt gave to `ctx.stream`."""
        own = {step: it for (run, step), it in self._workers.backends.items() if run == self._harness.run.id}
        return {step: backend.streamed for step, backend in own.items() if backend.streamed}

    @property
    def messages(self) -> list[Message]:
        """What `thread.messages()` gives."""
        waiting = [Message("user", each.text) for each in self._harness.waiting]
        return [*messages_of(self._said), *said_in(self._harness.run, self._harness.mask()), *waiting]

    @property
    def calls(self) -> list[RecordedCall]:
        return list(self._workers.calls)

    @property
    def elapsed(self) -> float:
        """Virtual seconds since the submission."""
        return self._harness.now

    @property
    def transcript(self) -> str:
        return self._harness.mask().text("\n".join(self._harness.transcript.lines))

    def __repr__(self) -> str:
        return f"<simulation, {self.status}>\n{self.transcript}"

    def send(self, text: str) -> Self:
        """Send the thread another message."""
        if self._submission.thread is None:
            raise BadInput('This run is in no thread. Start one with simulate(app, "Hi", thread="chat").')
        self._workers.require_open()
        self._sent += 1
        self._harness.waiting.append(ThreadMessage(f"m{self._sent}", checked_text(text)))
        return self._resume(m.Tick(at=-1))

    def approve(
        self,
        question: Question | str | None = None,
        *,
        by: str = _TESTER,
        reason: str = "",
        args: Mapping[str, Any] | None = None,
    ) -> Self:
        """`question` is a question, its id or its step. It may be left out where one approval is pending."""
        asked, questions = self._id_of(question), self._harness.run.questions
        corrected = json_mapping("args", args) or None
        self._respond(m.Verdict(question=asked, approved=True, by=by, reason=reason, args=corrected))
        if (closed := questions.closed.get(asked)) and closed.how == "void" and closed.by:
            raise BadInput(f'Question "{asked}" is not approved: {closed.reason}.')
        return self

    def deny(self, question: Question | str | None = None, *, by: str = _TESTER, reason: str = "") -> Self:
        return self._respond(m.Verdict(question=self._id_of(question), approved=False, by=by, reason=reason))

    def reply(self, value: Any, question: Question | str | None = None, *, by: str = _TESTER) -> Self:
        """Answer a clarification or an unknown outcome."""
        asked = self._id_of(question, approval=False)
        return self._respond(m.Reply(question=asked, value=json_value("answer", value), by=by))

    def cancel(self, *, by: str = _TESTER, reason: str = "") -> Self:
        return self._resume(m.Cancel(by=by, reason=reason))

    def advance(self, seconds: float) -> Self:
        """Let time pass with the questions unanswered. The run sees what was written to `world`."""
        return self._resume(None, checked_seconds(seconds))

    def close(self) -> None:
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _id_of(self, question: Question | str | None, *, approval: bool = True) -> str:
        if not self.questions:
            raise BadInput(f"The run has no open question. It is {self.status}:\n{self.transcript}")
        if question is None:
            of_kind = [q for q in self.questions if (q.kind is QuestionKind.APPROVAL) == approval]
            found = of_kind or self.questions
        else:
            name = question.id if isinstance(question, Question) else question
            by_id = [q for q in self.questions if q.id == name]
            found = by_id or [q for q in self.questions if q.step == name]
        if len(found) != 1:
            listing = ", ".join(f"{q.id} ({q.step or q.kind})" for q in self.questions[:10])
            raise BadInput(f"Name one of the open questions, by its id or its step: {listing}.")
        return found[0].id

    def _respond(self, payload: m.Verdict | m.Reply) -> Self:
        if why := response_error(self._harness.run.questions[payload.question], payload):
            raise BadInput(why.replace("`answer`", "`reply`"))
        return self._resume(payload)

    def _resume(self, payload: m.Inbound | None, seconds: float = 0.0) -> Self:
        if not self._harness.run.end:
            self._workers.require_open()
            if payload is not None:
                by_router = self._submission.thread and isinstance(payload, m.Submit | m.Tick)
                self._workers.send(self._harness, "router" if by_router else "client", payload)
            self._workers.run_until(self._harness.now + seconds)
        if self._harness.run.end and self._harness.waiting:
            return self._resume(self._next_submission())
        self._report()
        if (run := self._harness.run).end and not run.submission.thread:
            self.close()
        return self

    def _report(self) -> None:
        report = report_of(self._harness.run)
        self.status, self.answer, self.error = report.status, report.answer, report.error
        self.steps, self.questions = report.steps, report.questions
        self.plan_version, self.cost = report.plan_version, report.cost

    def _next_submission(self) -> m.Submit:
        """Moves on to the thread's next run, as a router would."""
        last, link = self._harness, self._submission.thread
        assert link
        family, (first, *rest), mask = [last.run], last.waiting, last.mask()
        for run in family:
            family += [last.runs[child].run for child in children_with_effects(run)]
        self._said += thread_entries(last.run, mask)
        self._harness = self._workers.harness = harness = last.for_run(f"simulated-{first.id}")
        harness.transcript.lines = last.transcript.lines
        harness.waiting, harness.earlier = rest, recalled(self._said)
        remembered = {entry.run_id for entry in harness.earlier}
        harness.earlier_runs = [run for run in (*last.earlier_runs, last.run) if run.id in remembered]
        link = replace(link, offset=len(self._said), message_id=first.id)
        return replace(
            self._submission, goal=first.text, effects=inherited_effects(family, mask), thread=link
        )


def simulate(
    app: App,
    goal: str | None = None,
    *,
    plan: Plan | Mapping[str, Any] | str | PathLike[str] | None = None,
    input: Mapping[str, Any] | None = None,
    principal: Mapping[str, Any] | None = None,
    limits: Mapping[str, float] | None = None,
    tools: Sequence[str] | None = None,
    policy: Document | None = None,
    grant: Document | None = None,
    stubs: Mapping[str, Any] | None = None,
    facts: Mapping[str, Any] | None = None,
    apps: Apps | None = None,
    fills: Mapping[str, Any] | None = None,
    prompts: Mapping[str, Any] | None = None,
    thread: str | None = None,
    world: Mapping[str, Sequence[str]] | None = None,
) -> Simulation:
    """Run a goal or a plan until it ends, or waits for a person or a fact. Documents may be files.

    A stub takes the place of a tool's function: a result, a function, an exception, `TimedOut()`,
    `Lost()`, or a tuple of those for successive calls, the last of which repeats.

    `apps` are the other apps that steps may use, or a mapping from an app's name to its child run's answer.
    `fills` stands in for the model that fills arguments, and `prompts` for its replies to prompts, by step.
    With `thread`, the goal is the first message of a thread by that name, and `send` adds more.
    `world` names the shared keys that the run may use, as for `client.submit`.
    """
    if not isinstance(app, App):
        raise BadInput(f"simulate takes the App first, not a {type(app).__name__}.")
    data = read_document(Path(plan), "plan") if isinstance(plan, str | PathLike) else plan
    submission = make_submission(goal, data, input, app.name, principal, limits, tools, world=world)
    if thread is not None:
        if plan is not None or input:
            raise BadInput("A thread takes only messages. Leave out `plan` and `input`.")
        checked_text(goal)
        submission.thread = m.ThreadLink(id=checked("thread id", thread), owner="", offset=0, message_id="m1")
    loaded_policy = load_policy({} if policy is None else policy)
    definitions, loaded_grant = definitions_of(app, apps), None if grant is None else load_grant(grant)
    filler = fill_stubs(fills, prompts)
    workers = SimulatedWorkers(definitions, loaded_policy, loaded_grant, stubs or {}, filler)
    simulation = Simulation(workers, submission, facts)
    # Not logged, since pytest hides the log of a test that passes.
    for warning in workers.warnings:
        warnings.warn(warning, stacklevel=2)
    return simulation
