"""The calls that must not be repeated by accident: side effects that are not idempotent, by fingerprint."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from planbus.plans.values import digest, same
from planbus.runs.state import Child, Made, Run, Task
from planbus_schemas.codes import StepStatus
from planbus_schemas.events import Dispatched
from planbus_schemas.outcomes import SideEffect
from planbus_schemas.tools import RUN

#: Each child run stores those that it inherits.
MOST_INHERITED = 200


def fingerprint(pool: str, args: Mapping[str, Any], schema: Mapping[str, Any] | None = None) -> str:
    """The same for calls that the tool cannot tell apart: 20 is 20.0, and a default need not be given."""
    properties = (schema or {}).get("properties")
    known = properties if isinstance(properties, dict) else {}

    def is_default(name: str) -> bool:
        about = known.get(name)
        return isinstance(about, dict) and "default" in about and same(about["default"], args[name])

    return digest([pool, {name: _whole(value) for name, value in args.items() if not is_default(name)}])


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_whole(member) for member in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def record(run: Run, task: Task, call: Dispatched) -> None:
    """Before the attempt is counted. A call belongs to the version of the plan under which it began."""
    if call.idempotent or call.effect == "read":
        return
    # A child run has no fingerprint of its own, nor has any call in a log of format 1.
    equal = run.made.setdefault(call.fingerprint or fingerprint(call.pool, run.args(task)), {})
    if not task.attempts or (task, task.route) not in equal:
        equal[task, task.route] = Made(task, task.route, call.pool, run.version)


def record_named(run: Run, child: Child) -> None:
    """A child run that has ended names the first few of its calls."""
    for name in child.standing.named:
        run.made_by_children.setdefault(name, Made(child.task, 0, child.call.pool, child.version))


def fate(run: Run, made: Made) -> Literal["took_effect", "unknown"] | None:
    """None if the call left no effect: it failed, was declared to have failed, or was undone."""
    task = made.task
    if (task, made.pool) in run.strays:
        return "took_effect"
    if task.route != made.route or task.status is StepStatus.UNDONE:
        return None
    if task.child and not made.route and task.child.standing.effects == "none":
        return None
    if task.took_effect:
        return "took_effect"
    broke_off = (task, made.pool) in run.begun and task.status is not StepStatus.FAILED
    return "unknown" if task.flight or task.status is StepStatus.UNKNOWN or broke_off else None


def inherited(run: Run, task: Task, app: str) -> list[SideEffect]:
    """What the step itself may not repeat, its child run may not either, however its goal is worded."""
    if task.step.again:
        return []

    def is_of_app(pool: str) -> bool:
        return pool.startswith(f"{app}:") and not pool.endswith(RUN)

    effects = [effect for effect in run.followed.values() if is_of_app(effect.pool)]
    if task.version > 1:
        calls = [(mark, made.pool, made) for mark, made in all_made(run)]
        calls += [(digest(name), name.partition(" ")[0], made) for name, made in run.made_by_children.items()]
        effects += [
            SideEffect(
                run_id=run.id, step=made.task.key, pool=pool, args="", digest=mark, fate=how, needs_again=True
            )
            for mark, pool, made in calls
            if is_of_app(pool) and is_earlier(made, task) and (how := fate(run, made))
        ]
    return effects[-MOST_INHERITED:]


def is_earlier(made: Made, task: Task) -> bool:
    """An item that a redefined step has taken over, finished or not, is of that step's version."""
    return made.version < task.version and made.task.root is not task.root and made.task.seed != task.seed


def all_made(run: Run) -> Iterator[tuple[str, Made]]:
    return ((mark, made) for mark, equal in run.made.items() for made in equal.values())
