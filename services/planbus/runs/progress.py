"""What a planner sees of a run's steps, kept from one consultation to the next.

A step that has succeeded is read once. Otherwise a run that is revised often would take quadratic time.
"""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import msgspec

from planbus.common.json_values import json_copy
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus_schemas.codes import Code, StepStatus
from planbus_schemas.intents import State
from planbus_schemas.outcomes import Failure
from planbus_schemas.plans import Step

_IMMUTABLE = (str, int, bool, type(None))
_decode_steps = msgspec.json.Decoder(list[Step]).decode


class Progress:
    def __init__(self) -> None:
        self._begin(None)

    def _begin(self, run: Run | None) -> None:
        self._run = run
        # In the order of the run's tasks, which prompts follow. An open task only holds its place.
        self._statuses: dict[str, StepStatus] = {}
        self._results: dict[str, Any] = {}
        self._steps: dict[str, Step] = {}
        # The results that are mutable, and so are copied for each planner request.
        self._mutable: dict[str, Any] = {}
        # Unfinished tasks with their parents, since a revision that reuses an item gives it a new parent.
        self._open: dict[str, tuple[Task, Task | None]] = {}

    def fill_in(self, run: Run, state: State) -> None:
        """Fill in the fields about steps, with nothing that an edit could carry back to the run."""
        # Only a run that is stopping undoes what has succeeded.
        if run is not self._run or run.stop:
            self._begin(run)
        self._follow(run)
        statuses, results, steps = self._statuses.copy(), self._results.copy(), self._steps.copy()
        mutable, failures, unexpected = self._mutable.copy(), {}, {}
        for key, (task, _) in self._open.items():
            statuses[key] = task.status
            if task.retired:
                del statuses[key], results[key]
                steps.pop(key, None)
            elif task.status is StepStatus.SUCCEEDED:
                mutable[key] = task.value
            elif task.fan_out and task.status is StepStatus.RUNNING and task.fan_out.complete:
                # The step is complete as soon as the planner has seen its last items.
                mutable[key] = task.fan_out.values
                statuses[key] = StepStatus.SUCCEEDED
            else:
                del results[key]
                is_moot = task.dropped and task.tolerated
                if task.failure and task.status in (StepStatus.FAILED, StepStatus.UNKNOWN) and not is_moot:
                    failures[key] = task.failure
                    if task.failure.code is Code.CONTRADICTION and task.took_effect:
                        unexpected[key] = task.value
                elif task.status not in (StepStatus.RUNNING, StepStatus.SKIPPED):
                    steps.pop(key, None)
        for key in run.listed:
            steps.pop(key, None)
        # Copies, since users' code may edit what it is given.
        results.update(json_copy(mutable))
        state.statuses, state.results, state.unexpected = statuses, results, json_copy(unexpected)
        state.failures = json_copy(failures, dict[str, Failure])
        corrected = (task for task in run.corrected if run.tasks.get(task.key) is task)
        state.corrections = json_copy({task.key: task.correction for task in corrected if task.correction})
        state.earlier = CopiedOnUse.of(steps.values())

    def _follow(self, run: Run) -> None:
        for key, (task, parent) in list(self._open.items()):
            if run.tasks.get(key) is not task or task.parent is not parent:
                del self._open[key], self._statuses[key], self._results[key]
                self._steps.pop(key, None)
        # A key is only ever added at the end, so all that is left comes before what is new.
        new = list(islice(reversed(run.tasks), len(run.tasks) - len(self._statuses)))
        for key in reversed(new):
            task = run.tasks[key]
            self._open[key] = task, task.parent
            self._statuses[key], self._results[key] = task.status, None
            if key == task.step.id:
                self._steps[key] = task.step
        for key, (task, _) in list(self._open.items()):
            if _is_final(task):
                del self._open[key]
                self._statuses[key] = task.status
                (self._results if type(task.value) in _IMMUTABLE else self._mutable)[key] = task.value


def _is_final(task: Task) -> bool:
    """A revision may yet replace the items of an unfinished step."""
    return task.status is task.root.status is StepStatus.SUCCEEDED and not task.retired


class CopiedOnUse(list[Step]):
    """Steps that are copied when one is first reached or the list is changed. Most planners do neither.

    Until then it holds the originals, so it is encoded, compared and printed as any list is.
    """

    _shared = False

    @classmethod
    def of(cls, steps: Iterable[Step]) -> list[Step]:
        self = cls(steps)
        self._shared = True
        return self

    def _own(self) -> None:
        if self._shared:
            list.__setitem__(self, slice(None), _decode_steps(msgspec.json.encode(self)))
            self._shared = False

    def __radd__(self, other: list[Step]) -> list[Step]:
        # A plain list on the left would take the originals. Once they are copied, it may go on.
        self._own()
        return NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _owning(name: str) -> Callable[..., Any]:
    def method(self: CopiedOnUse, *args: Any, **options: Any) -> Any:
        for each in (self, *args):
            if isinstance(each, CopiedOnUse):
                each._own()
        return getattr(list, name)(self, *args, **options)

    return method


_REACHING = ("__getitem__", "__iter__", "__reversed__", "__add__", "__mul__", "__rmul__", "copy", "pop")
_CHANGING = ("__setitem__", "__iadd__", "__imul__", "append", "extend", "insert", "sort")
for _name in (*_REACHING, *_CHANGING):
    setattr(CopiedOnUse, _name, _owning(_name))
