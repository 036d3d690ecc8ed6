"""A router's log lines for the events that it writes: names, codes and rules, but no free text."""

from planbus.runs.state import Run
from planbus_schemas import events as e


def line_for(run: Run, event: e.Event) -> str | None:
    match event:
        case e.RunStarted():
            return f"Started a run of app {run.app!r:.200}."
        case e.PlanAccepted():
            return f"Accepted version {event.version} of the plan."
        case e.PlanRejected():
            return f"Rejected a plan: {', '.join(dict.fromkeys(each.kind for each in event.problems))}."
        case e.Reconsidering():
            return f"Consulting the planner: {event.trigger.reason} [{event.rule}]"
        case e.Retrying():
            return f"Retrying step {event.step} after {event.failure.code} [{event.rule}]"
        case e.FellBack():
            return f"Step {event.step} falls back to {event.tool} after {event.failure.code} [{event.rule}]"
        case e.StepFailed():
            return f"Step {event.step} failed: {event.failure.code} [{event.rule}]"
        case e.OutcomeUnknown():
            return f"The outcome of step {event.step} is unknown: {event.failure.code}."
        case e.QuestionAsked():
            return f"Asked {event.question.id}: {event.question.kind} [{event.rule}]"
        case e.QuestionClosed():
            return f"Closed {event.question}: {event.how}."
        case e.RunEnded(error=error) if error:
            return f"The run ended: {event.status} ({error.code}, in the {error.layer} layer)."
        case e.RunEnded():
            return f"The run ended: {event.status}."
    return None
