"""The state behind `assumes`: the facts that a run has read, and the tasks that a change of each affects."""

from dataclasses import dataclass, field

from planbus.runs.tasks import StepWait, Task
from planbus_schemas.codes import StepStatus
from planbus_schemas.facts import Fact


class FactRead(StepWait):
    """The task waits for the shell to read the facts that it assumes."""

    __slots__ = ()


@dataclass(slots=True, eq=False)
class Assumptions:
    # By key of the world: the tasks that assume it, and the fact that they were last checked against.
    watchers: dict[str, dict[Task, None]] = field(default_factory=dict)
    facts: dict[str, Fact | None] = field(default_factory=dict)

    def watch(self, keys: list[str], task: Task | None) -> None:
        for key in keys:
            watchers = self.watchers.setdefault(key, {})
            if task:
                watchers[task] = None
        if task:
            task.assumed.add(keys)

    def unwatch(self, task: Task) -> None:
        for key in task.assumed.facts:
            self.watchers[key].pop(task, None)

    def on_retrying(self, task: Task) -> None:
        """Changes were not checked against a call that could not be withdrawn, so its keys are read anew."""
        sent = task.in_flight
        if (
            task.kind == "prompt"
            or task.status is StepStatus.UNKNOWN
            or (sent and (sent.started or sent.withdrawing))
        ):
            for key in task.assumed.facts:
                self.facts.pop(key, None)
