"""What a dry run shows of a fork: what it reuses, what it runs, and which side effects that would repeat."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from planbus.plans.context import ValidationContext
from planbus.plans.references import BadReference
from planbus.plans.validate import validate
from planbus.runs.apply import apply
from planbus.runs.forks.cut import Cut
from planbus.runs.past import PastSteps
from planbus.runs.side_effects import call_digest, name_of
from planbus.runs.state import Run
from planbus.runs.tasks import Task, step_id_of
from planbus_schemas import events as e
from planbus_schemas.messages import Submit
from planbus_schemas.outcomes import ForkPreview, SideEffect
from planbus_schemas.plans import Limits, Problem, Step
from planbus_schemas.tools import ToolSpec


def _begun(made: Cut, submission: Submit) -> Run:
    """The fork as it will be when the router considers its plan."""
    run = Run("preview")
    apply(run, e.RunStarted(nonce="", submission=submission), 0.0)
    for event in made.reused:
        apply(run, event, 0.0)
    return run


def problems_of(
    made: Cut, submission: Submit, tools: Mapping[str, ToolSpec], limits: Limits
) -> list[Problem]:
    """What validation finds in the fork's plan. The policy and the app's checks may still refuse it."""
    if made.plan is None:
        return []
    run = _begun(made, submission)
    context = ValidationContext(
        run.app,
        tools,
        submission.input,
        limits,
        past=PastSteps(run),
        succeeded_pools=run.calls.succeeded_pools,
    )
    return validate(made.plan, context)


def preview_of(made: Cut, submission: Submit) -> ForkPreview:
    assert submission.fork
    run = _begun(made, submission)
    partial = [f"{key}[{index}]" for key, items in run.fork.items.items() for index in items]
    to_run = [step for step in made.plan.steps if step.id not in run.tasks] if made.plan else []
    names, reused = {step.id for step in to_run}, {*run.tasks, *partial}
    marks = {each for step in to_run for each in _marks(run, step)}

    def repeated(effect: SideEffect) -> bool:
        by_name = made.open_ended or step_id_of(effect.step) in names or effect.pool in marks
        same_call = not marks.isdisjoint((effect.digest, *effect.within))
        return same_call or (by_name and effect.step not in reused)

    return ForkPreview(
        source=submission.fork.run_id,
        plan_version=made.version,
        reused=[key for key, task in run.tasks.items() if not task.parent] + partial,
        to_run=[step.id for step in to_run],
        repeats=[effect for effect in made.forked.effects if repeated(effect)],
    )


def _marks(run: Run, step: Step) -> Iterator[str]:
    """The digest and name of each call that the step may make, or its pool where arguments are unknown."""
    task, done = Task(step.id, step, 1, "", run.tasks), run.fork.items.get(step.id, {})
    for fallback_index, pool in enumerate(run.pools(step)):
        try:
            items = [None] if step.for_each is None else run.resolve(step.for_each, task)
            if not isinstance(items, list) or (step.fill and not fallback_index):
                raise BadReference
            for index, item in enumerate(items):
                if index not in done:
                    args = run.args(replace(task, item=item, position=index), fallback_index)
                    yield from (call_digest(pool, args), name_of(pool, args))
        except BadReference:
            yield pool
