"""No side effect is repeated by accident: a step that repeats one must say `again`.

A plan is rejected for it where the arguments are known already. Every call is checked again at dispatch.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from planbus.plans.references import INPUT, ITEM, BadReference, resolve
from planbus.policy.rule import RuleInput
from planbus.router.core.turn import Turn, require_size
from planbus.runs.repeats import MadeCall, fingerprints, is_repeatable
from planbus.runs.side_effects import FATES
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus_schemas.codes import Code, StepStatus
from planbus_schemas.outcomes import Failure
from planbus_schemas.plans import Problem, Step
from planbus_schemas.tools import ToolSpec

_MAX_PROBLEMS = 100
_MEANT = "If a second one is meant, set `again: true` on the step"


def fingerprints_of(spec: ToolSpec, args: dict[str, Any]) -> tuple[str, ...]:
    """A call that may safely be repeated has none."""
    return () if is_repeatable(spec) else fingerprints(spec.pool, args, spec.args)


def failure_for(turn: Turn, task: Task, call: RuleInput) -> Failure | None:
    assert call.tool and call.args is not None
    if task.step.again or task.undoes or not (task.version > 1 or turn.run.repeats.followed):
        return None
    why = _repeated(turn.run, call.tool, call.args, lambda made: made.precedes(task))
    return Failure(Code.REPEATS_EFFECT, why) if why else None


def problems(turn: Turn, fresh: Mapping[str, Step]) -> list[Problem]:
    """`fresh` are the steps that a valid plan adds or redefines."""
    run, found = turn.run, []
    for step in fresh.values():
        had_items = step.id in run.reusable_items or ((old := run.tasks.get(step.id)) and old.fan_out)
        # Its items keep the results of identical calls, and which those are is decided when it expands.
        takes_over = step.for_each is not None and had_items
        if not (step.again or step.fill or step.when or takes_over) and (
            why := _first_repeat(turn, step, fresh)
        ):
            found.append(Problem("repeats_effect", f"{why}.", step.id))
            if len(found) == _MAX_PROBLEMS:
                break
    return found


def _first_repeat(turn: Turn, step: Step, fresh: Mapping[str, Step]) -> str | None:
    run, task = turn.run, Task(step.id, step, 0, "", {})
    spec = turn.spec_of(task, run.pool(task))
    if spec is None or is_repeatable(spec):
        return None
    try:
        calls = _known_arguments(turn, task, fresh)
        return next(filter(None, (_repeated(run, spec, args, lambda _: True) for args in calls)), None)
    except BadReference:
        return None


def _known_arguments(turn: Turn, task: Task, fresh: Mapping[str, Step]) -> Iterator[dict[str, Any]]:
    """Raises BadReference where they depend on a result that is yet to come."""
    run, item = turn.run, None

    def lookup(root: str) -> Any:
        if root in (INPUT, ITEM):
            return run.submission.input if root == INPUT else item
        if root in fresh or root not in run.tasks or run.tasks[root].status is not StepStatus.SUCCEEDED:
            raise BadReference(root)
        return run.tasks[root].value

    def known(template: Any) -> Any:
        require_size(template, lookup, turn.limits.value_bytes)
        return resolve(template, lookup)

    items = [None] if task.step.for_each is None else known(task.step.for_each)
    for each in items if isinstance(items, list) else ():
        item = each
        yield known(task.template(0))


def _repeated(
    run: Run, spec: ToolSpec, args: dict[str, Any], counts: Callable[[MadeCall], bool]
) -> str | None:
    for fingerprint in fingerprints_of(spec, args):
        if effect := run.repeats.followed.get(fingerprint):
            what = f'step "{effect.step}" of run {effect.run_id}, which {FATES[effect.fate]}'
            return f"it repeats a call of {what}. Leave it out. {_MEANT}"
        for made in run.repeats.by_fingerprint.get(fingerprint, ()):
            if counts(made) and (how := made.fate(run)):
                done = made.task
                has_result = done.status is StepStatus.SUCCEEDED and not (done.retired or done.parent)
                instead = f"Refer to ${{{done.key}}} for its result" if has_result else "Leave it out"
                return f'it repeats a call of step "{done.key}", which {FATES[how]}. {instead}. {_MEANT}'
    return None
