"""A run's decisions in order, with the routine ones left out and the repeated ones counted."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from planbus.common.text import preview
from planbus.insight.narration import narrate
from planbus.plans.diff import diff, diff_lines
from planbus.runs.apply import apply
from planbus.runs.state import Run
from planbus.runs.tasks import step_id_of
from planbus_schemas import events as e
from planbus_schemas.codes import Reason
from planbus_schemas.plans import Plan, Step

# How many decisions of one kind are listed for the items of one step.
_MAX_ALIKE = 3


class Entry(Struct, kw_only=True):
    """`changes` are those of a plan version, and `repeats` how many more like it are left out."""

    at: float
    event: str
    text: str
    step: str | None = None
    rule: str | None = None
    changes: list[str] = []
    repeats: int = 0


def story_of(run_id: str, records: Iterable[e.Record], *, everything: bool) -> list[Entry]:
    run, entries = Run(run_id), []
    counts: Counter[tuple[object, ...]] = Counter()
    last: dict[tuple[object, ...], Entry] = {}
    troubled: set[str] = set()
    for record in records:
        for event in record.events:
            step, rule = getattr(event, "step", None), getattr(event, "rule", None)
            if isinstance(event, e.QuestionAsked):
                step = event.question.step
            elif isinstance(event, e.QuestionClosed):
                step = run.questions[event.question].step
            changes = _changes(run, event) if isinstance(event, e.PlanAccepted) else []
            apply(run, event, record.at)
            if isinstance(event, e.Retrying | e.FellBack | e.OutcomeUnknown | e.UndoBegan | e.WaitBegan):
                troubled.add(event.step)
            if not everything and _is_routine(event, troubled):
                continue
            root, how = step and step_id_of(step), getattr(event, "how", None)
            group = type(event), root, rule, how, run.version
            if isinstance(event, e.StepReused):
                group = type(event), None, None, None, 0
            counts[group] += 1
            if step and not everything and counts[group] > _MAX_ALIKE and group in last:
                last[group].repeats += 1
            elif text := _text(run, event, record.at):
                kind = str(event.__struct_config__.tag)
                entry = Entry(at=record.at, event=kind, text=text, step=step, rule=rule, changes=changes)
                last[group] = entry
                entries.append(entry)
    return entries


def _text(run: Run, event: e.Event, at: float) -> str | None:
    """The entry's text. It leaves out what the neighbouring entries already show."""
    match event:
        case e.PlanAccepted() if event.version > 1:
            return f"plan v{event.version}"
        case e.Reconsidering(trigger=trigger) if trigger.reason in (Reason.FAILURE, Reason.CONTRADICTION):
            event = replace(event, trigger=replace(trigger, message=""))
        case e.Concluded():
            return f"planner answers {preview(event.answer, 80)}"
        case e.RunEnded():
            return f"run {event.status}"
    return narrate(run, event, at)


def _is_routine(event: e.Event, troubled: set[str]) -> bool:
    if isinstance(event, e.Dispatched):
        by_default = event.rule.startswith("default") or event.rule == "approval"
        return by_default and not (event.settle or event.child or event.step.startswith("undo:"))
    if isinstance(event, e.StepSucceeded):
        return event.step not in troubled
    return isinstance(event, e.Filling) or (isinstance(event, e.QuestionClosed) and event.how == "void")


def _changes(run: Run, event: e.PlanAccepted) -> list[str]:
    """Only the steps that the event names are compared, so that many versions of a long plan stay cheap."""
    named = [*(step.id for step in event.steps), *event.dropped]
    before: list[Step] = [run.listed[step_id] for step_id in named if step_id in run.listed]
    # Leaving out what has succeeded changes nothing.
    done = {key for key in event.dropped if (task := run.tasks.get(key)) and task.released}
    steps = diff(Plan([step for step in before if step.id not in done]), Plan(event.steps))
    return diff_lines(steps) + diff_lines(diff(Plan([], answer=run.answer), Plan([], answer=event.answer)))
