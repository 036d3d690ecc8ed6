"""How a new plan version changes a run: finished work stays, and what has not started is replaced."""

from planbus.plans.references import dependencies
from planbus.runs import reuse, schedule
from planbus.runs.state import Run
from planbus.runs.tasks import UNSTARTED, FanOut, Task
from planbus.runs.transitions import Move
from planbus_schemas.codes import StepStatus
from planbus_schemas.events import Concluded, PlanAccepted, StepExpanded
from planbus_schemas.plans import Step


def on_accepted(run: Run, event: PlanAccepted) -> None:
    run.planning.on_accepted(run, event)
    run.version, run.plan_goal, run.answer = event.version, event.goal, event.answer
    run.planning.conclusion = []
    for step_id in event.dropped:
        del run.listed[step_id]
    run.listed.update({step_id: run.tasks[step_id].step for step_id in event.kept})
    run.listed.update({step.id: step for step in event.steps})
    fresh = [_define(run, step) for step in event.steps]
    for task in list(run.unfinished.values()):
        if task.key not in run.listed:
            _drop(run, task)
    for task in fresh:
        for step_id in dependencies(task.step):
            source = task.inputs[step_id] = run.tasks[step_id]
            source.dependents.append(task)
            task.unmet += not source.released
        if not task.unmet:
            schedule.make_ready(run, task)
    schedule.unblock(run)


def on_concluded(run: Run, event: Concluded) -> None:
    run.planning.finish(run)
    run.planning.conclusion = [event.answer]
    for task in list(run.unfinished.values()):
        _drop(run, task, forget=False)


def _drop(run: Run, task: Task, *, forget: bool = True) -> None:
    """Stop waiting for whatever of a step is not under way."""
    failed = task.status is StepStatus.FAILED
    if task.fan_out:
        schedule.halt(run, task, spare_started=not failed and task.started)
    elif task.status in UNSTARTED and not task.started:
        schedule.cancel(run, task)
        if forget and not task.attempts:
            del run.tasks[task.key]
    if failed:
        run.unfinished.pop(task.key, None)


def _define(run: Run, step: Step) -> Task:
    task = Task(step.id, step, run.version, f"{run.version}:{step.id}", {})
    if old := run.tasks.get(step.id):
        _drop(run, old)
        if old.fan_out:
            run.reusable_items.setdefault(step.id, []).extend(old.fan_out.items)
        # An approval is used up by the call that ran under it.
        task.review.approvals = {
            digest: approval
            for digest, approval in old.review.approvals.items()
            if (owner := run.tasks.get(approval.step)) is None or not owner.attempts
        }
        if not old.released:
            task.dependents = [each for each in old.dependents if each.status is StepStatus.PENDING]
            for dependent in task.dependents:
                dependent.inputs[step.id] = task
        for each in (old, *(old.fan_out.items if old.fan_out else ())):
            _retire(run, each)
    run.tasks[step.id] = run.unfinished[step.id] = task
    return task


def _retire(run: Run, task: Task) -> None:
    """Free a task's key. One that took effect stays in `run.tasks`, as `key@version`."""
    run.tasks.pop(task.key, None)
    task.retired = True
    if task.took_effect:
        task.key = f"{task.key}@{task.root.version}"
        run.tasks[task.key] = task


def on_expanded(run: Run, event: StepExpanded) -> None:
    schedule.move(run, parent := run.tasks[event.step], Move.START)
    run.assumptions.unwatch(parent)
    earlier = run.reusable_items.pop(parent.key, [])
    inherited = run.fork.items.pop(parent.key, {}) if parent.version == 1 else {}
    items = []
    for index, value in enumerate(run.resolve(parent.step.for_each, parent)):
        key = f"{parent.key}[{index}]"
        item = Task(key, parent.step, parent.version, f"{parent.version}:{key}", parent.inputs, parent, value)
        item.position = index
        if index in inherited:
            reuse.adopt(run, item, inherited[index])
        elif (place := event.reused.get(index)) is not None:
            old = earlier[place]
            if old.status is StepStatus.SUCCEEDED:
                del run.tasks[old.key]
                item = old
                item.key, item.parent, item.retired = key, parent, False
            else:
                item.seed, item.answers, item.filled.args = old.seed, old.answers, old.filled.args
                item.corrections = old.corrections
                item.attempts, item.uncertain.cleared = old.attempts, old.uncertain.cleared
        run.tasks[key] = item
        items.append(item)
    taken = set(event.reused.values())
    left = [old for place, old in enumerate(earlier) if (old.attempts or old.reused) and place not in taken]
    if left:
        run.reusable_items[parent.key] = left
    parent.fan_out = FanOut(items)
    schedule.admit(run, parent)
