"""The calls that must not be repeated by accident: side effects that are not idempotent, by fingerprint."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from planbus.common.json_values import digest
from planbus.common.jsonschema.defaults import effective_args
from planbus.common.jsonschema.validate import SchemaCache
from planbus.runs.base import BaseRun
from planbus.runs.tasks import Task
from planbus_schemas.codes import StepStatus
from planbus_schemas.events import Dispatched
from planbus_schemas.outcomes import SideEffect
from planbus_schemas.tools import ToolSpec

#: The most fingerprints that a child run reports to its parent, or inherits from it.
MAX_PASSED = 400

# The two ways in which a float such as 20.0 may be written. One pattern for both would search more slowly.
_POINT_ZERO, _EXPONENT = re.compile(rb"\.0[,\]}]").search, re.compile(rb"e\+?\d+[,\]}]").search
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
    return digest([pool, _normalized(args) if _POINT_ZERO(text) or _EXPONENT(text) else args])


def _normalized(value: Any) -> Any:
    """With floats such as 20.0 as integers."""
    if isinstance(value, dict):
        return {key: _normalized(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_normalized(member) for member in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(slots=True, eq=False)
class MadeCall:
    """A side effect that is not idempotent, and the version of the plan under which it began."""

    task: Task
    fallback_index: int
    pool: str
    version: int
    #: For a child run, those of its own calls too.
    fingerprints: dict[str, None] = field(default_factory=dict)

    def fate(self, run: BaseRun) -> Literal["took_effect", "unknown"] | None:
        """None if the call left no effect: it failed, was declared to have failed, or was undone."""
        task = self.task
        if (task, self.pool) in run.effects.uncompensated:
            return "took_effect"
        if task.fallback_index != self.fallback_index or task.status is StepStatus.UNDONE:
            return None
        child = run.children[task.child_id] if task.child_id and not self.fallback_index else None
        if child and child.reported.effects == "none":
            return None
        if task.took_effect:
            return "took_effect"
        broke_off = (task, self.pool) in run.effects.partial and task.status is not StepStatus.FAILED
        return "unknown" if task.in_flight or task.status is StepStatus.UNKNOWN or broke_off else None

    def precedes(self, task: Task) -> bool:
        """An item that a redefined step has taken over, finished or not, is of that step's version."""
        return self.version < task.version and self.task.root is not task.root and self.task.seed != task.seed


@dataclass(slots=True, eq=False)
class Repeats:
    """What only a step with `again` may repeat."""

    # This run's calls, by task and fallback index and by fingerprint.
    made: dict[tuple[Task, int], MadeCall] = field(default_factory=dict)
    by_fingerprint: dict[str, list[MadeCall]] = field(default_factory=dict)
    #: By fingerprint, the calls of the runs that it follows.
    followed: dict[str, SideEffect] = field(default_factory=dict)

    def record(self, run: BaseRun, task: Task, call: Dispatched) -> None:
        """Call it before the attempt is counted. A call belongs to the plan version under which it began."""
        if is_repeatable(call):
            return
        index = task.fallback_index
        made = self.made.setdefault((task, index), MadeCall(task, index, call.pool, run.version))
        if not task.attempts:
            made.version = run.version
        # The event has no fingerprints if it starts a child run, or comes from a log of format 1.
        self.index(made, call.fingerprints or fingerprints(call.pool, run.args(task)))

    def index(self, made: MadeCall, new: Iterable[str]) -> None:
        for fingerprint in new:
            if fingerprint not in made.fingerprints:
                made.fingerprints[fingerprint] = None
                self.by_fingerprint.setdefault(fingerprint, []).append(made)

    def left_by(self, run: BaseRun, task: Task, pool: str) -> tuple[str, ...]:
        """The fingerprints of the task's calls to the pool that left an effect, or may have."""
        calls = filter(None, (self.made.get((task, index)) for index in range(task.fallback_index + 1)))
        return tuple(m for made in calls if made.pool == pool and made.fate(run) for m in made.fingerprints)

    def for_parent(self, run: BaseRun) -> tuple[str, ...]:
        found = [each for made in self.made.values() if made.fate(run) for each in made.fingerprints]
        return tuple(found[-MAX_PASSED:])

    def for_child(self, run: BaseRun, task: Task) -> list[SideEffect]:
        """What the step itself may not repeat, its child run may not either, however its goal is worded."""
        if task.step.again:
            return []
        latest: list[SideEffect] = []
        left = MAX_PASSED
        for made in reversed(self.made.values()) if task.version > 1 else ():
            if left > 0 and made.precedes(task) and (fate := made.fate(run)):
                passed = tuple(made.fingerprints)[-left:]
                left -= len(passed)
                effect = SideEffect(
                    run_id=run.id,
                    step=made.task.key,
                    pool=made.pool,
                    args="",
                    digest="",
                    fate=fate,
                    needs_again=True,
                    fingerprints=passed,
                )
                latest.append(effect)
        for effect in reversed(run.submission.effects):
            if left > 0 and effect.needs_again:
                left -= len(effect.fingerprints)
                latest.append(effect)
        return latest[::-1]
