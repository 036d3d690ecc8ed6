"""One line of text for each event that is of interest to a person."""

from typing import assert_never

from planbus.common.text import abridged, preview
from planbus.insight.display import counted, one_line
from planbus.insight.formatting import format_duration
from planbus.runs.state import Run
from planbus_schemas import events as e
from planbus_schemas.codes import Code, Reason
from planbus_schemas.outcomes import Failure, WaitReport
from planbus_schemas.tools import name_in


def narrate(run: Run, event: e.Event, at: float) -> str | None:
    line = _line(run, event, at)
    return line and one_line(line, 600)


def failure_text(failure: Failure) -> str:
    if failure.code is Code.RETRY:
        return f'"{one_line(failure.message)}"'
    return f"{failure.code}: {one_line(failure.message)}"


def wait_text(wait: WaitReport, now: float) -> str:
    until = "" if wait.until is None else f" to fit {preview(wait.until, 100)}"
    left = (
        "" if wait.deadline is None else f", for at most {format_duration(max(wait.deadline - now, 0))} more"
    )
    return f"waits for the fact {preview(wait.fact)}{until}{left}"


def closing_text(event: e.QuestionClosed) -> str:
    if event.how == "void":
        return f"is asked again, since {event.reason}" if event.by else "is no longer asked"
    value = f" with {preview(event.value)}" if event.how == "answered" else ""
    value += f" with the corrections {preview(event.args, 200)}" if event.args else ""
    by, reason = f" by {event.by}" if event.by else "", f" ({event.reason})" if event.reason else ""
    return f"{event.how}{value}{by}{reason}"


def _line(run: Run, event: e.Event, at: float) -> str | None:
    match event:
        case e.Reconsidering(trigger=trigger) if trigger.reason is not Reason.START:
            about = f" of {trigger.step}" if trigger.step else ""
            message = f": {one_line(trigger.message)}" if trigger.message else ""
            return f"planner consulted on {trigger.reason}{about}{message} [{event.rule}]"
        case e.ConsultFailed():
            return f"planner failed, and is asked again: {event.message}"
        case e.PlanRejected() if run.planning.planned:
            more = f" (and {len(event.problems) - 1} more)" if len(event.problems) > 1 else ""
            return f"plan rejected: {event.problems[0] if event.problems else ''}{more}"
        case e.PlanAccepted(version=1):
            reused = f", and {len(event.kept):,} reused" if event.kept else ""
            return f"plan v1: {counted(len(event.steps), 'step')}{reused}"
        case e.PlanAccepted():
            changes = {"new": [step.id for step in event.steps], "left out": event.dropped}
            parts = [f"{what}: {abridged(ids, 6)}" for what, ids in changes.items() if ids]
            return f"plan revised to v{event.version}: {'; '.join(parts) or 'the same steps'}"
        case e.RunStarted() if thread := run.submission.thread:
            return f"started by a message in thread {thread.id}"
        case e.Forked() if fork := run.submission.fork:
            return f"forked from run {fork.run_id}"
        case e.Continued():
            return "planner goes on with the plan" + (
                f", and says {preview(event.reply)}" * bool(event.reply)
            )
        case e.RunStopping():
            return f"stopping: {event.error.code} [{event.rule}]"
        case e.QuestionAsked(question=question):
            asks = f"its child run of app {question.child.app} asks" if question.child else "asks"
            return f"{question.step or 'run'}: {asks} {question.id}: {one_line(question.text)} [{event.rule}]"
        case e.QuestionClosed():
            return f"question {event.question} {closing_text(event)}"
        case e.Dispatched(settle=True):
            return f"{event.step}: asks the tool whether the call took effect"
        case e.Dispatched(child=str(child)):
            return f"{event.step}: starts child run {child} of app {event.pool.partition(':')[0]}"
        case e.AwaitingBudget():
            return f"{event.step or 'the planner'}: waits for calls under way to settle ({event.rule})"
        case e.StepDropped():
            return f"{event.step}: no longer wanted, so it gets no further call"
        case e.Filling():
            model = f" {event.model.partition(',')[0]}" if event.model else ""
            return f"{event.step}: asks the model{model}" + " to fill its arguments" * (not event.prompt)
        case e.StepSkipped():
            return f"{event.step}: skipped, as {event.reason}"
        case e.WaitBegan():
            limit = "" if event.deadline is None else f", for at most {format_duration(event.deadline - at)}"
            return f"{event.step}: waits for the fact {preview(event.key)}{limit}"
        case e.Filled() if event.args:
            return f"{event.step}: filled {preview(event.args, 200)}"
        case e.FillFailed() if event.retry_at is not None:
            return f"{event.step}: filling failed, and is tried again: {event.message}"
        case e.StepReused():
            items = "" if event.result else f" {counted(len(event.items), 'item')}"
            return f"{event.step}: reused{items}"
        case e.Dispatched():
            rule = "" if event.rule.startswith("default") else f" [{event.rule}]"
            return f"{event.step}: calls {name_in(run.app, event.pool)}{rule}"
        case e.StepSucceeded():
            return f"{event.step}: succeeded"
        case e.StepExpanded():
            return f"{event.step}: {counted(event.items, 'item')}"
        case e.StepDelayed():
            return f"{event.step}: delayed for {event.until - at:.1f}s"
        case e.StepHeld(until="outcome_settled"):
            return f"{event.step}: held until an unknown outcome is settled"
        case e.Retrying():
            delay = max(event.at - at, 0)
            return f"{event.step}: retry in {delay:.1f}s after {failure_text(event.failure)} [{event.rule}]"
        case e.FellBack():
            cause = failure_text(event.failure)
            return f"{event.step}: fallback to {event.tool} after {cause} [{event.rule}]"
        case e.StepFailed():
            how = "failed, and the run goes on" if event.tolerated else "failed"
            return f"{event.step}: {how}: {failure_text(event.failure)} [{event.rule}]"
        case e.OutcomeUnknown():
            return f"{event.step}: outcome unknown: {failure_text(event.failure)}"
        case e.SettleFailed():
            return f"{event.step}: the tool cannot tell whether the call took effect: {event.message}"
        case e.LateResult():
            return f"{event.step}: its result came late"
        case e.StepCancelled():
            return f"{event.step}: cancelled"
        # These have a line only in the cases above.
        case e.Reconsidering() | e.PlanRejected() | e.Forked() | e.Filled() | e.FillFailed() | e.StepHeld():
            pass
        case e.WaitChecked() | e.WaitDue() | e.Unwatched():
            pass
        # The rest have none: they are bookkeeping, or a neighbouring event or the caller reports them.
        case e.RunStarted() | e.RunEnded() | e.RunDeleted() | e.RunRestored() | e.RunHosted() | e.TimerSet():
            pass
        case e.Consulted() | e.IntentOutdated() | e.PlanProposed() | e.Concluded() | e.Spent() | e.Worked():
            pass
        case (
            e.MessageReceived()
            | e.Checkpointed()
            | e.StepWoke()
            | e.Looking()
            | e.FactsSeen()
            | e.UndoBegan()
        ):
            pass
        case e.Withdrawing() | e.Withdrawn() | e.FoundStarted() | e.AllowanceGiven() | e.AllowanceReceived():
            pass
        case e.ChildHeard() | e.ChildrenSought() | e.WordPassed() | e.ParentTold() | e.Probing():
            pass
        case _:
            assert_never(event)
    return None
