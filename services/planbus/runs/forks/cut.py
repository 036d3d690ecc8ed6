"""Where a fork cuts its source: what it reuses, what it runs, and which side effects it must know of.

The router decides by this, and a dry run shows it. A planner writes what it has seen into its steps, where no
reference shows it. So once a result or an input is invalid, so is all that the planner decided after it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from planbus.common.json_values import same
from planbus.common.text import listing, preview, suggest
from planbus.plans.fields import templates, unchanged
from planbus.plans.graph import in_order
from planbus.plans.references import INPUT, dependencies, references_in
from planbus.runs.apply import apply, replay
from planbus.runs.side_effects import side_effects
from planbus.runs.state import Run
from planbus.runs.tasks import Task, step_id_of
from planbus.runs.transitions import Phase
from planbus_schemas import events as e
from planbus_schemas.codes import QuestionKind, Reason, StepStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Trigger
from planbus_schemas.messages import Fork, Submit
from planbus_schemas.outcomes import SideEffect
from planbus_schemas.plans import Plan, Step
from planbus_schemas.tools import PLANNER

_FINISHED = (StepStatus.SUCCEEDED, StepStatus.UNDONE, StepStatus.SKIPPED)
_STARTED = (*_FINISHED, StepStatus.RUNNING, StepStatus.UNKNOWN)


@dataclass(frozen=True)
class Cut:
    #: The version of the source's plan that the fork goes on from.
    version: int
    forked: e.Forked
    reused: list[e.StepReused]
    #: None where the source had no plan yet, or none that still holds.
    plan: Plan | None
    #: The planner has yet to make the source's later plans, so any of their side effects may come again.
    open_ended: bool


def source_of(run_id: str, records: Sequence[e.Record]) -> Run:
    """Raises BadInput if no fork can be made of it."""
    source = Run(run_id)
    for record in records:
        replay(source, record)
    if source.deleted_by is not None:
        raise BadInput(f'Run "{run_id}" was deleted by {source.deleted_by}, so it cannot be forked.')
    if source.phase is Phase.NEW:
        raise BadInput(f'There is no run "{run_id}" to fork, or no router has seen it yet.')
    if source.history_lost:
        raise BadInput(f'What run "{run_id}" did is not known, so a fork could repeat it. Submit a new run.')
    if source.submission.dispute:
        raise BadInput(f'Run "{run_id}" settles a dispute, which no fork can. Propose a belief instead.')
    return source


def cut(
    records: Sequence[e.Record], submission: Submit, edited: Plan | None, others: Sequence[SideEffect] = ()
) -> Cut:
    """`others` is what the other forks of the source's family have done. Raises BadInput."""
    fork = submission.fork
    assert fork
    source = source_of(fork.run_id, records)
    if submission.app != source.app or not same(submission.principal, source.submission.principal):
        raise BadInput(f'A fork has the app and the principal of its source, run "{source.id}".')
    if fork.version is not None and not 1 <= fork.version <= source.version:
        has = f"Choose one from 1 to {source.version}." if source.version else "It never had a plan."
        raise BadInput(f'Run "{source.id}" has no version {fork.version} of its plan. {has}')
    then, unseen = _state_at(records, version=fork.version)
    _check_before(fork, _implied(then, edited or then.plan) | _listed(edited or then.plan), then)
    made = _cut_at(source, then, unseen, submission, edited)
    if edited is None and fork.version is None and (events := _valid_events(records, then, submission, made)):
        made = _cut_at(source, *_state_at(records, events=events), submission, None)
    own = side_effects(source)
    # A run's own record of a call is newer than the copy that another fork holds.
    calls: dict[object, SideEffect] = {}
    for each in (*(each for each in own if each.run_id == source.id), *others, *own):
        calls.setdefault((each.run_id, each.step, each.digest), each)
    made.forked.effects, made.forked.family = list(calls.values()), first_source(records)
    made.forked.source_live = not (source.end or source.stop)
    return made


def first_source(records: Sequence[e.Record]) -> str:
    """The run that a fork and all its siblings stem from."""
    forked = (event.family for event in records[0].events if isinstance(event, e.Forked))
    return next(forked, "") or records[0].run_id


def _valid_events(records: Sequence[e.Record], then: Run, submission: Submit, made: Cut) -> int | None:
    """How many of the source's events the fork may rest on. None for all."""
    if _only_the_planner_read(then, _changed_inputs(then, submission)):
        # If the source is itself a fork, its first plan was made before its log begins.
        return 1 if then.fork.event and then.submission.goal else _before_planning_from(records, None)
    kept = {event.step for event in made.reused if event.whole}
    kept |= {f"{event.step}[{index}]" for event in made.reused for index in event.items}
    steps = _listed(made.plan)
    had = {key for key, task in then.tasks.items() if task.tolerated or task.status in _FINISHED}
    return _before_planning_from(records, {key for key in had - kept if step_id_of(key) in steps})


def _listed(plan: Plan | None) -> dict[str, Step]:
    return {step.id: step for step in plan.steps} if plan else {}


def _implied(then: Run, plan: Plan | None) -> dict[str, Step]:
    """The started steps that the plan need not list. A step that an edit drops is not among them."""
    listed = _listed(plan)
    return {
        key: task.step
        for key, task in then.tasks.items()
        if not (task.parent or task.undoes or task.retired or key in listed or key in then.listed)
        if task.tolerated or task.status in _STARTED
    }


def _cut_at(source: Run, then: Run, unseen: list[Trigger], submission: Submit, edited: Plan | None) -> Cut:
    assert submission.fork
    plan = edited or then.plan
    implied = _implied(then, plan)
    undone = {t.undoes.seed for t in source.effects.undos if t.undoes and _may_have_undone(source, t)}
    if source.stop and not source.end:
        undone |= {task.seed for task in source.effects.undoable}
    steps, changed = implied | _listed(plan), _changed_inputs(then, submission)
    reused = list(_reused(then, steps, submission.fork.before, undone, changed))
    whole = {event.step for event in reused if event.whole}
    if plan and (again := [step for key, step in implied.items() if key not in whole]):
        plan = msgspec.structs.replace(plan, steps=[*again, *plan.steps])
    forked = e.Forked(
        # A thread's run has only its own part of the conversation, so the fork brings the rest.
        conversation=[*(submission.messages if then.submission.thread else ()), *then.planning.conversation],
        answers=then.planning.answers,
        checkpoints=then.planning.checkpoints[: then.planning.checkpoints_accepted],
        unseen=[trigger for trigger in unseen if step_id_of(trigger.step or "") in whole],
    )
    open_ended = plan is None or (edited is None and then.version < source.version)
    return Cut(then.version, forked, reused, plan, open_ended)


def _check_before(fork: Fork, steps: Mapping[str, Step], then: Run) -> None:
    if fork.before is None or fork.before in steps or fork.before in then.listed:
        return
    if not (fork.before in then.tasks and step_id_of(fork.before) in steps):
        fix = suggest(fork.before, steps) or (f" Its steps are {listing(steps)}." if steps else "")
        raise BadInput(f'Run "{fork.run_id}" has no step {preview(fork.before)} to fork before.{fix}')


def _may_have_undone(source: Run, undo: Task) -> bool:
    calls = (*source.effects.uncompensated, *source.effects.partial, *source.effects.late.values())
    uncertain = undo.in_flight or any(task is undo for task, *_ in calls)
    # While the source goes on, an undo that waits for its approval may yet run.
    return bool(undo.took_effect or uncertain or not (source.end or undo.status is StepStatus.FAILED))


def _changed_inputs(then: Run, submission: Submit) -> set[str]:
    old, new = then.submission.input, submission.input
    return (old.keys() ^ new.keys()) | {key for key in old if key in new and not same(old[key], new[key])}


def _is_unchanged(task: Task, step: Step, changed_inputs: set[str]) -> bool:
    if not unchanged(task.step, step) or (step.fill and (step.why != task.step.why or changed_inputs)):
        return False
    return not changed_inputs or _inputs_in(templates(step)).isdisjoint({None, *changed_inputs})


def _reused(
    then: Run, steps: Mapping[str, Step], before: str | None, undone: set[str], changed_inputs: set[str]
) -> Iterator[e.StepReused]:
    def kept(task: Task) -> e.Kept | None:
        if task.key == before or task.seed in undone or (index := _fallback_index(task)) is None:
            return None
        if task.skipped:
            return e.Kept(skipped=task.skipped)
        correction = task.correction or None
        if task.status is StepStatus.SUCCEEDED:
            return e.Kept(value=task.value, route=index, correction=correction)
        return e.Kept(failure=task.failure, route=index, correction=correction) if task.tolerated else None

    whole: dict[str, Task] = {}
    for key in in_order({key: dependencies(step) for key, step in steps.items()}):
        task, step = then.tasks.get(key), steps[key]
        if task is None or key == before or not _is_unchanged(task, step, changed_inputs):
            continue
        if any(whole.get(name) is not source for name, source in task.inputs.items()):
            continue
        if task.fan_out:
            items = {index: one for index, item in enumerate(task.fan_out.items) if (one := kept(item))}
            if len(items) == len(task.fan_out.items):
                whole[key] = task
            if items or key in whole:
                yield e.StepReused(step=key, definition=step, items=items, whole=key in whole)
        elif result := kept(task):
            whole[key] = task
            yield e.StepReused(step=key, definition=step, result=result)


def _fallback_index(task: Task) -> int | None:
    """An item that a revision kept ran under other fallbacks. None if its step no longer has that tool."""
    if not task.fallback_index or task.step is task.root.step:
        return task.fallback_index
    tools = [fallback.tool for fallback in task.root.step.fallbacks]
    return tools.index(task.tool) + 1 if task.tool in tools else None


def _state_at(
    records: Sequence[e.Record], *, version: int | None = None, events: int | None = None
) -> tuple[Run, list[Trigger]]:
    """The source at that version or after that many events, and results that its planner had not seen."""
    run = Run(records[0].run_id)
    unseen: list[Trigger] = []
    for event, at in [(event, record.at) for record in records for event in record.events][:events]:
        if isinstance(event, e.RunStopping):
            unseen += _about_results(run)
        elif isinstance(event, e.StepSucceeded) and run.stop:
            task = run.tasks[event.step]
            if task.step.observe or (task.correction and run.planning.planned):
                unseen.append(Trigger(Reason.OBSERVATION, event.step))
        apply(run, event, at)
        if run.version == version:
            return run, []
    return run, unseen + _about_results(run)


def _about_results(run: Run) -> list[Trigger]:
    return [each for each in run.planning.triggers if each.reason in (Reason.OBSERVATION, Reason.REPLAN)]


def _inputs_in(template: object) -> set[object]:
    """The keys of the input that a template refers to. None stands for the whole of it."""
    parts = (part for part in references_in(template) if part.root == INPUT)
    return {part.path[0] if part.path else None for part in parts}


def _only_the_planner_read(source: Run, inputs: set[str]) -> bool:
    """Whether the source had one of these inputs, and no reference to it."""
    named = _inputs_in([source.answer, *(templates(task.step) for task in source.tasks.values())])
    return None not in named and bool(inputs & source.submission.input.keys() - named)


def _before_planning_from(records: Sequence[e.Record], results: Collection[str] | None) -> int | None:
    """How many events came before the planner saw one of these results and planned or asked, if it did.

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
    return isinstance(event, e.StepSucceeded | e.StepSkipped | e.StepReused) and event.step in steps
