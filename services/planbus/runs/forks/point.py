"""The point in its source's log from which a fork goes on.

A planner writes what it has seen into its steps, where no reference shows it. So once a result or an input
is invalid, so is everything that the planner decided after it.
"""

from collections.abc import Collection, Sequence

from planbus.plans.fields import templates
from planbus.plans.references import INPUT, Reference, scan
from planbus.runs.apply import apply
from planbus.runs.state import Run
from planbus_schemas import events as e
from planbus_schemas.codes import QuestionKind, Reason
from planbus_schemas.intents import Trigger
from planbus_schemas.plans import Step
from planbus_schemas.tools import PLANNER


def state_at(
    records: Sequence[e.Record], *, version: int | None = None, events: int | None = None
) -> tuple[Run, list[Trigger]]:
    """The source at that version or after that many events, and results that its planner had not seen."""
    run = Run(records[0].run_id)
    unseen: list[Trigger] = []
    for event, at in [(event, record.at) for record in records for event in record.events][:events]:
        if isinstance(event, e.RunStopping):
            unseen += _about_results(run)
        elif isinstance(event, e.StepSucceeded) and run.stop and run.tasks[event.step].step.observe:
            unseen.append(Trigger(Reason.OBSERVATION, event.step))
        apply(run, event, at)
        if run.version == version:
            return run, []
    return run, unseen + _about_results(run)


def _about_results(run: Run) -> list[Trigger]:
    return [each for each in run.planning.triggers if each.reason in (Reason.OBSERVATION, Reason.REPLAN)]


def inputs_of(step: Step) -> set[object]:
    """The keys of the input that a step's calls refer to. None stands for the whole of it."""
    return _inputs_in(templates(step))


def _inputs_in(template: object) -> set[object]:
    parts = (part for part in scan(template) if isinstance(part, Reference) and part.root == INPUT)
    return {part.path[0] if part.path else None for part in parts}


def only_the_planner_read(source: Run, inputs: set[str]) -> bool:
    """Whether the source had one of these inputs, and no reference to it."""
    named = _inputs_in(source.answer).union(*(inputs_of(task.step) for task in source.tasks.values()))
    return None not in named and bool(inputs & source.submission.input.keys() - named)


def before_planning_from(records: Sequence[e.Record], results: Collection[str] | None) -> int | None:
    """How many events came before the planner planned or asked with one of these results in sight, if it did.

    With None for `results`, before it planned or asked at all.
    """
    known = 1 if results is None else 0
    consulted = 0
    for number, event in enumerate(event for record in records for event in record.events):
        if isinstance(event, e.Consulted) and event.pool.endswith(PLANNER):
            consulted = number
        elif known and consulted and _is_decision(event):
            return max(known, consulted)
        elif not known and _gives_result(event, results or ()):
            known = number + 1
    return None


def _is_decision(event: e.Event) -> bool:
    if isinstance(event, e.QuestionAsked):
        return event.question.step is None and event.question.kind is QuestionKind.CLARIFICATION
    return isinstance(event, e.PlanAccepted)


def _gives_result(event: e.Event, steps: Collection[str]) -> bool:
    if isinstance(event, e.StepFailed):
        return event.tolerated and event.step in steps
    return isinstance(event, e.StepSucceeded | e.StepReused) and event.step in steps
