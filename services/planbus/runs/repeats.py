"""The calls that must not be repeated by accident: side effects that are not idempotent, by fingerprint."""

import re
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from planbus.common.json_values import digest
from planbus.common.jsonschema.defaults import effective_args
from planbus.common.jsonschema.validate import SchemaCache
from planbus.runs.state import Child, Made, Run, Task
from planbus_schemas.codes import StepStatus
from planbus_schemas.events import Dispatched
from planbus_schemas.outcomes import SideEffect
from planbus_schemas.tools import ToolSpec

#: The most fingerprints that a child run reports to its parent, or inherits from it.
MOST_PASSED = 400

_WHOLE_FLOATS = re.compile(rb"\.0[,\]}]"), re.compile(rb"e\+?\d+[,\]}]")
_has_defaults = SchemaCache(lambda schema: b'"default"' in msgspec.json.encode(schema))


def is_repeatable(call: ToolSpec | Dispatched) -> bool:
    return call.idempotent or call.effect == "read"


def fingerprints(pool: str, args: dict[str, Any], schema: dict[str, Any] | None = None) -> tuple[str, ...]:
    """Two calls are the same if they share one: of the arguments as given, or with the tool's defaults.

    The first still matches after a deploy has changed the defaults.
    """
    given = _fingerprint(pool, args)
    if not (schema and _has_defaults.get(schema)):
        return (given,)
    filled = effective_args(schema, args).args
    completed = given if filled == args else _fingerprint(pool, filled)
    return (given,) if completed == given else (given, completed)


def _fingerprint(pool: str, args: dict[str, Any]) -> str:
    # A walk in Python holds a router up on a large value, and few values hold a float such as 20.0.
    text = msgspec.json.encode(args)
    return digest([pool, _whole(args) if any(each.search(text) for each in _WHOLE_FLOATS) else args])


def _whole(value: Any) -> Any:
    """20.0 is 20."""
    if isinstance(value, dict):
        return {key: _whole(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_whole(member) for member in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def record(run: Run, task: Task, call: Dispatched) -> None:
    """Before the attempt is counted. A call belongs to the version of the plan under which it began."""
    if is_repeatable(call):
        return
    made = run.made.setdefault(
        (task, task.fallback_index), Made(task, task.fallback_index, call.pool, run.version)
    )
    if not task.attempts:
        made.version = run.version
    # The start of a child run has none in its event, nor has any call that the first release logged.
    _index(run, made, call.fingerprints or fingerprints(call.pool, run.args(task)))


def record_child(run: Run, child: Child) -> None:
    """The calls of a child run that has ended count as its step's."""
    _index(run, run.made[child.task, 0], child.reported.fingerprints)


def _index(run: Run, made: Made, marks: Iterable[str]) -> None:
    for mark in marks:
        if mark not in made.fingerprints:
            made.fingerprints[mark] = None
            run.made_by_fingerprint.setdefault(mark, []).append(made)


def fate(run: Run, made: Made) -> Literal["took_effect", "unknown"] | None:
    """None if the call left no effect: it failed, was declared to have failed, or was undone."""
    task = made.task
    if (task, made.pool) in run.strays:
        return "took_effect"
    if task.fallback_index != made.route or task.status is StepStatus.UNDONE:
        return None
    if task.child and not made.route and task.child.reported.effects == "none":
        return None
    if task.took_effect:
        return "took_effect"
    broke_off = (task, made.pool) in run.begun and task.status is not StepStatus.FAILED
    return "unknown" if task.in_flight or task.status is StepStatus.UNKNOWN or broke_off else None


def is_earlier(made: Made, task: Task) -> bool:
    """An item that a redefined step has taken over, finished or not, is of that step's version."""
    return made.version < task.version and made.task.root is not task.root and made.task.seed != task.seed


def left_by(run: Run, task: Task, pool: str) -> tuple[str, ...]:
    """The fingerprints of the task's calls to the pool that left an effect, or may have."""
    calls = (run.made.get((task, route)) for route in range(task.fallback_index + 1))
    return tuple(
        m for made in calls if made and made.pool == pool and fate(run, made) for m in made.fingerprints
    )


def for_parent(run: Run) -> tuple[str, ...]:
    marks = [mark for made in run.made.values() if fate(run, made) for mark in made.fingerprints]
    return tuple(marks[-MOST_PASSED:])


def inherited(run: Run, task: Task) -> list[SideEffect]:
    """What the step itself may not repeat, its child run may not either, however its goal is worded."""
    if task.step.again:
        return []
    latest: list[SideEffect] = []
    room = MOST_PASSED
    for made in reversed(run.made.values()) if task.version > 1 else ():
        if room > 0 and is_earlier(made, task) and (how := fate(run, made)):
            marks = tuple(made.fingerprints)[-room:]
            room -= len(marks)
            latest.append(
                SideEffect(
                    run_id=run.id,
                    step=made.task.key,
                    pool=made.pool,
                    args="",
                    digest="",
                    fate=how,
                    needs_again=True,
                    fingerprints=marks,
                )
            )
    for effect in reversed(run.submission.effects):
        if room > 0 and effect.needs_again:
            room -= len(effect.fingerprints)
            latest.append(effect)
    return latest[::-1]
