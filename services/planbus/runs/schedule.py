"""Moves tasks between ready, waiting and finished, and starts what a finished task held back."""

from collections import OrderedDict

from planbus.runs.base import BaseRun
from planbus.runs.calls import decrement
from planbus.runs.children import Child
from planbus.runs.fact_waits import FactWait
from planbus.runs.tasks import UNSTARTED, StepWait, Task
from planbus.runs.transitions import Move
from planbus_schemas.codes import StepStatus


def make_ready(run: BaseRun, task: Task, *, first: bool = False) -> None:
    if task.status is StepStatus.PENDING and (run.stop is None or task.undoes):
        if (queue := run.ready.get(name := run.queue(task))) is None:
            queue = run.ready[name] = OrderedDict()
        queue[task] = None
        if first:
            queue.move_to_end(task, last=False)


def begin_wait(run: BaseRun, wait: StepWait) -> None:
    dequeue(run, wait.task)
    wait.task.wait = wait
    run.waits.add(wait)
    if wait.queue is not None:
        run.calls.window[wait.queue] += 1


def dequeue(run: BaseRun, task: Task) -> None:
    """Take a task out of its queue, and end its wait and its call. This comes before every move."""
    if run.ready and not task.in_flight and (queue := run.ready.get(pool := run.queue(task))) is not None:
        queue.pop(task, None)
        if not queue:
            del run.ready[pool]
    if run.blocked:
        run.blocked.pop(task, None)
    if wait := task.wait:
        task.wait = None
        run.waits.remove(wait)
        if wait.queue is not None:
            decrement(run.calls.window, wait.queue)
        if isinstance(wait, Child):
            run.children.rebalance(wait)
        elif isinstance(wait, FactWait):
            run.fact_waits.remove(wait)
    if task.in_flight:
        run.calls.remove_in_flight(task.in_flight)
    if task.status is StepStatus.UNKNOWN:
        del run.calls.unknown[task]
        if not run.has_unknown_outcome(pool := run.pool(task)):
            run.blocked_pools.discard(pool)


def move(run: BaseRun, task: Task, how: Move) -> None:
    dequeue(run, task)
    if task.status is StepStatus.UNKNOWN:
        run.effects.on_resolved(task, run.pool(task))
    task.move(how)
    if task.assumed.facts and how in (Move.SUCCEED, Move.FAIL, Move.SKIP):
        run.assumptions.unwatch(task)


def unblock(run: BaseRun) -> None:
    for task in reversed(run.blocked):
        make_ready(run, task, first=True)
    run.blocked.clear()


def release(run: BaseRun, task: Task) -> None:
    """Let what depends on a finished task go on."""
    task.released = True
    if task.parent and task.parent.fan_out:
        task.parent.fan_out.released += 1
        finish_item(run, task.parent)
        return
    run.unfinished.pop(task.key, None)
    for dependent in task.dependents:
        dependent.unmet -= 1
        if not dependent.unmet:
            make_ready(run, dependent)


def finish_item(run: BaseRun, parent: Task) -> None:
    assert parent.fan_out
    parent.fan_out.active -= 1
    admit(run, parent)


def admit(run: BaseRun, parent: Task) -> None:
    """Start as many items as the step's concurrency allows, or finish the step if none is left."""
    fan = parent.fan_out
    assert fan
    concurrency = parent.step.concurrency or len(fan.items)
    while not fan.halted and fan.admitted < len(fan.items) and fan.active < concurrency:
        item = fan.items[fan.admitted]
        fan.admitted += 1
        if item.released:
            fan.released += 1
        else:
            fan.active += 1
            make_ready(run, item)
    if parent.status is not StepStatus.RUNNING or fan.active:
        return
    if fan.released == len(fan.items):
        parent.move(Move.SUCCEED)
        parent.value = fan.values
        release(run, parent)
    elif fan.halted:
        parent.move(Move.CANCEL)
        run.unfinished.pop(parent.key, None)


def _mark_cancelled(run: BaseRun, task: Task) -> None:
    dequeue(run, task)
    run.assumptions.unwatch(task)
    task.move(Move.CANCEL)


def cancel(run: BaseRun, task: Task) -> None:
    _mark_cancelled(run, task)
    if task.parent:
        finish_item(run, task.parent)
    else:
        run.unfinished.pop(task.key, None)


def halt(run: BaseRun, parent: Task, *, spare_started: bool) -> None:
    """Cancel the items that are not under way."""
    fan = parent.fan_out
    assert fan
    fan.halted = True
    for index, item in enumerate(fan.items):
        if item.status in UNSTARTED and not (spare_started and item.attempts):
            _mark_cancelled(run, item)
            fan.active -= index < fan.admitted
    admit(run, parent)


def cancel_unstarted(run: BaseRun) -> None:
    for task in list(run.unfinished.values()):
        if task.fan_out:
            halt(run, task, spare_started=False)
        elif task.status in UNSTARTED:
            cancel(run, task)
