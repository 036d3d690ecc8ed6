"""The bookkeeping behind a fork's start. What it reuses is finished work, and never its own to undo."""

from planbus.plans.references import dependencies
from planbus.runs.state import FanOut, Run, Task
from planbus.runs.transitions import Move
from planbus_schemas.events import Forked, Kept, StepReused


def begin(run: Run, event: Forked, at: float) -> None:
    run.forked = event
    run.conversation, run.answers = list(event.conversation), list(event.answers)
    for effect in reversed(event.effects):
        run.repeats |= dict.fromkeys((effect.step, effect.digest, *effect.within), effect)


def take(run: Run, event: StepReused, at: float) -> None:
    step = event.definition
    if not event.whole:
        run.inherited[step.id] = event.items
        return
    inputs = {name: run.tasks[name] for name in dependencies(step)}
    task = run.tasks[step.id] = Task(step.id, step, 1, f"1:{step.id}", inputs)
    if event.result:
        adopt(run, task, event.result)
        return
    items = []
    for index, value in enumerate(run.resolve(step.for_each, task)):
        key = f"{step.id}[{index}]"
        items.append(item := Task(key, step, 1, f"1:{key}", inputs, task, value))
        run.tasks[key] = item
        adopt(run, item, event.items[index])
    task.fan_out = FanOut(items, admitted=len(items), released=len(items))
    task.move(Move.SUCCEED)
    task.value, task.released, task.reused = [item.value for item in items], True, True


def adopt(run: Run, task: Task, kept: Kept) -> None:
    task.move(Move.FAIL if kept.failure else Move.SUCCEED)
    task.value, task.failure, task.fallback_index = kept.value, kept.failure, kept.route
    task.tolerated, task.took_effect = kept.failure is not None, kept.failure is None
    task.released = task.reused = True
    if not kept.failure:
        run.succeeded_pools.add(run.pool(task))
