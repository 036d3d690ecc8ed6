"""What a fork keeps of its source. What it reuses is finished work, and never its own to undo."""

from dataclasses import dataclass, field

from planbus.plans.references import dependencies
from planbus.runs.base import BaseRun
from planbus.runs.planning import Planning
from planbus.runs.tasks import FanOut, Task
from planbus.runs.transitions import Move
from planbus_schemas.events import Forked, Kept, StepReused
from planbus_schemas.outcomes import SideEffect


@dataclass(slots=True, eq=False)
class Inheritance:
    event: Forked | None = None
    #: The side effects from before the fork, by step and by digest. None is repeated without an approval.
    effects: dict[str, SideEffect] = field(default_factory=dict)
    #: For each `for_each` step of the first plan, the items that the source had done.
    items: dict[str, dict[int, Kept]] = field(default_factory=dict)

    def on_forked(self, planning: Planning, event: Forked) -> None:
        self.event = event
        planning.conversation, planning.answers = list(event.conversation), list(event.answers)
        for checkpoint in event.checkpoints:
            planning.add_checkpoint(checkpoint)
        for effect in reversed(event.effects):
            self.effects |= dict.fromkeys((effect.step, effect.digest, *effect.within), effect)

    def on_step_reused(self, run: BaseRun, event: StepReused) -> None:
        step = event.definition
        if not event.whole:
            self.items[step.id] = event.items
            return
        inputs = {name: run.tasks[name] for name in dependencies(step)}
        task = run.tasks[step.id] = Task(step.id, step, 1, f"1:{step.id}", inputs)
        if event.result:
            adopt(run, task, event.result)
            return
        items = []
        for index, value in enumerate(run.resolve(step.for_each, task)):
            key = f"{step.id}[{index}]"
            items.append(item := Task(key, step, 1, f"1:{key}", inputs, task, value, index))
            run.tasks[key] = item
            adopt(run, item, event.items[index])
        task.fan_out = FanOut(items, admitted=len(items), released=len(items))
        task.move(Move.SUCCEED)
        task.value, task.released, task.reused = task.fan_out.values, True, True


def adopt(run: BaseRun, task: Task, kept: Kept) -> None:
    task.released = task.reused = True
    if kept.skipped:
        task.move(Move.SKIP)
        task.skipped, run.has_skipped = kept.skipped, True
        return
    task.move(Move.FAIL if kept.failure else Move.SUCCEED)
    task.value, task.failure, task.fallback_index = kept.value, kept.failure, kept.route
    task.tolerated, task.took_effect = kept.failure is not None, kept.failure is None
    if kept.correction:
        task.corrections = {kept.route: kept.correction}
        run.corrected.append(task)
    if not kept.failure:
        run.calls.succeeded_pools.add(run.pool(task))
