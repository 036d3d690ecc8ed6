"""The part of a run that handlers share: its identity, its tasks, and the groups that scheduling changes.

It is apart from `Run` so that a group whose handlers move tasks can take it without importing `Run`.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from planbus.plans.references import INPUT, ITEM, SKIPPED, resolve, step_at_item
from planbus.runs.assumptions import Assumptions
from planbus.runs.calls import Calls
from planbus.runs.children import Child, Children
from planbus.runs.effects import Effects
from planbus.runs.fact_waits import FactWaits
from planbus.runs.tasks import Task
from planbus.runs.transitions import Phase
from planbus.runs.usage import Usage
from planbus.runs.waits import Waits
from planbus_schemas.events import RunEnded, RunStopping
from planbus_schemas.messages import Submit
from planbus_schemas.plans import Step
from planbus_schemas.tools import pool_of, tool_of


@dataclass(slots=True, eq=False)
class BaseRun:
    id: str
    trace_id: str = ""
    submission: Submit = field(default_factory=Submit)
    phase: Phase = Phase.NEW
    stop: RunStopping | None = None
    end: RunEnded | None = None
    #: The present version of its plan.
    version: int = 0
    #: The messages of all failures and rejections so far, none of which is for the end user.
    errors: dict[str, None] = field(default_factory=dict)

    tasks: dict[str, Task] = field(default_factory=dict)
    #: The steps that the run still waits for.
    unfinished: dict[str, Task] = field(default_factory=dict)
    #: By pool, so that a tool whose window is full holds up no other.
    ready: dict[str, OrderedDict[Task, None]] = field(default_factory=dict)
    # Tasks that wait for the review of the whole plan, and pools that have an unknown outcome.
    blocked: dict[Task, None] = field(default_factory=dict)
    blocked_pools: set[str] = field(default_factory=set)
    #: Until something is skipped, only a step's own `when` can skip it.
    has_skipped: bool = False
    #: The tasks whose arguments an approver has changed.
    corrected: list[Task] = field(default_factory=list)

    waits: Waits = field(default_factory=Waits)
    calls: Calls = field(default_factory=Calls)
    children: Children = field(default_factory=Children)
    assumptions: Assumptions = field(default_factory=Assumptions)
    fact_waits: FactWaits = field(default_factory=FactWaits)
    effects: Effects = field(default_factory=Effects)
    usage: Usage = field(default_factory=Usage)

    def __del__(self) -> None:
        """Break the cycles among tasks, or their values would wait for the garbage collector."""
        for task in self.tasks.values():
            task.dependents.clear()
            task.fan_out = task.in_flight = task.wait = None

    @property
    def app(self) -> str:
        return self.submission.app

    @property
    def awaited(self) -> Mapping[str, Child]:
        """The child runs that are in flight, by id."""
        return self.waits.of(Child)

    def pools(self, step: Step) -> list[str]:
        """By fallback index."""
        return [pool_of(self.app, tool) for tool in (tool_of(step), *(each.tool for each in step.fallbacks))]

    def pool(self, task: Task) -> str:
        return pool_of(self.submission.app, task.tool)

    def queue(self, task: Task) -> str:
        """The queue of a ready task. The empty name is for a wait or an expansion, which needs no pool."""
        if task.step.wait and task.kind == "wait":
            return ""
        if not task.parent and (task.step.for_each is not None or task.next_wait):
            return ""
        return self.pool(task)

    def has_unknown_outcome(self, pool: str) -> bool:
        unknown = self.calls.unknown
        return pool in map(self.pool, unknown) if unknown else False

    def resolve(self, template: Any, task: Task | None = None) -> Any:
        """Raises BadReference."""
        return resolve(template, self.scope(task))

    def args(self, task: Task, fallback_index: int | None = None) -> dict[str, Any]:
        """The arguments of the task's present call, or of another of its calls. Raises BadReference."""
        index = task.fallback_index if fallback_index is None else fallback_index
        args: dict[str, Any] = self.resolve(task.template(index), task)
        # Joined after resolving, so that nothing a model wrote is read as a reference.
        args = args | task.filled.args if task.filled.args and not index else args
        return args | task.corrections[index] if index in task.corrections else args

    def scope(self, task: Task | None) -> Callable[[str], Any]:
        """Looks up the sources of references as `task` sees them, or with None as the answer does."""
        sources = task.inputs if task else self.tasks

        def lookup(root: str) -> Any:
            if root == INPUT:
                return self.submission.input
            if root == ITEM and task:
                return task.item
            if root in sources:
                source = sources[root]
            elif task and (step := step_at_item(root)):
                source = sources[step]
                if source.fan_out and task.position >= len(source.fan_out.items):
                    raise KeyError(root)
                source = source.fan_out.items[task.position] if source.fan_out else source
            else:
                raise KeyError(root)
            return SKIPPED if source.skipped else source.value

        return lookup
