"""The bookkeeping behind `apply`: what is ready, asleep or in flight, and what a finished task frees."""

from bisect import bisect_left, insort
from collections import OrderedDict

from planbus.runs import usage
from planbus.runs.state import UNSTARTED, InFlightCall, Run, Task
from planbus.runs.transitions import Move, Phase
from planbus_schemas.codes import StepStatus
from planbus_schemas.outcomes import Cost


def make_ready(run: Run, task: Task, *, first: bool = False) -> None:
    if task.status is StepStatus.PENDING and (run.stop is None or task.undoes):
        queue = run.ready.setdefault(run.queue(task), OrderedDict())
        queue[task] = None
        if first:
            queue.move_to_end(task, last=False)


def lift(run: Run, task: Task) -> None:
    """Take a task out of wherever it waits, before it moves."""
    if run.ready and (queue := run.ready.get(pool := run.queue(task))) is not None:
        queue.pop(task, None)
        if not queue:
            del run.ready[pool]
    if run.blocked:
        run.blocked.pop(task, None)
    if run.looking and task in run.looking:
        _free_slot(run, run.looking.pop(task))
    if run.filling and task in run.filling:
        _free_slot(run, run.filling.pop(task).queue)
    if task.wake_at is not None:
        del run.sleepers[bisect_left(run.sleepers, (task.wake_at, task.key))]
        task.wake_at = None
    land(run, task)
    if task.status is StepStatus.UNKNOWN:
        del run.unknown[task]
        if not in_doubt(run, pool := run.pool(task)):
            run.barred.discard(pool)


def _free_slot(run: Run, pool: str) -> None:
    """An idle pool has no entry, so that the entries count the busy ones."""
    run.flying[pool] -= 1
    if not run.flying[pool]:
        del run.flying[pool]


def unwatch(run: Run, task: Task) -> None:
    for key in task.relied:
        run.watchers[key].pop(task, None)


def in_doubt(run: Run, pool: str) -> bool:
    return any(run.pool(task) == pool for task in run.unknown)


def sleep(run: Run, task: Task, until: float) -> None:
    task.wake_at = until
    insort(run.sleepers, (until, task.key))


def unblock(run: Run) -> None:
    for task in reversed(run.blocked):
        make_ready(run, task, first=True)
    run.blocked.clear()


def take_off(run: Run, flight: InFlightCall) -> None:
    flight.task.in_flight = run.flights[flight.call.call] = flight
    run.flying[flight.call.pool] += 1
    _count(run, flight, 1)


def land(run: Run, task: Task) -> None:
    if flight := task.in_flight:
        del run.flights[flight.call.call]
        _free_slot(run, flight.call.pool)
        run.withdrawing -= flight.withdrawing is not None
        task.in_flight = None
        if child := flight.call.child:
            del run.awaited[child]
            run.parked.pop(child, None)
            usage.update(run, run.children[child])
        _count(run, flight, -1)


def _count(run: Run, flight: InFlightCall, sign: int) -> None:
    pool, estimate = flight.call.pool, flight.task.step.estimate
    kind = (pool, estimate.usd, estimate.tokens) if estimate else (pool, 0.0, 0)
    run.calling[kind] += sign
    if not run.calling[kind]:
        del run.calling[kind]


def add_cost(cost: Cost, usd: float, tokens: int) -> Cost:
    # Rounded, so that ten times 0.1 is not more than a limit of 1.
    return Cost(round(cost.usd + usd, 9), cost.tokens + tokens)


def release(run: Run, task: Task) -> None:
    """Let what depends on a finished task go on."""
    task.released = True
    if task.parent and task.parent.fan_out:
        task.parent.fan_out.released += 1
        item_over(run, task.parent)
        return
    run.unfinished.pop(task.key, None)
    for dependent in task.dependents:
        dependent.unmet -= 1
        if not dependent.unmet:
            make_ready(run, dependent)


def undone(task: Task) -> None:
    task.move(Move.UNDO)
    if (parent := task.parent) and parent.fan_out:
        parent.fan_out.undone += 1
        if parent.fan_out.undone == len(parent.fan_out.items) and parent.status is StepStatus.SUCCEEDED:
            parent.move(Move.UNDO)


def item_over(run: Run, parent: Task) -> None:
    assert parent.fan_out
    parent.fan_out.active -= 1
    admit(run, parent)


def admit(run: Run, parent: Task) -> None:
    """Start as many items as the step's concurrency allows, or finish the step if none is left."""
    fan = parent.fan_out
    assert fan
    room = parent.step.concurrency or len(fan.items)
    while not fan.halted and fan.admitted < len(fan.items) and fan.active < room:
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
        parent.value = [item.value for item in fan.items]
        release(run, parent)
    elif fan.halted:
        parent.move(Move.CANCEL)
        run.unfinished.pop(parent.key, None)


def cancel(run: Run, task: Task) -> None:
    lift(run, task)
    unwatch(run, task)
    task.move(Move.CANCEL)
    if task.parent:
        item_over(run, task.parent)
    else:
        run.unfinished.pop(task.key, None)


def halt(run: Run, parent: Task, *, spare_started: bool) -> None:
    """Cancel the items that are not under way."""
    fan = parent.fan_out
    assert fan
    fan.halted = True
    for index, item in enumerate(fan.items):
        if item.status in UNSTARTED and not (spare_started and item.attempts):
            lift(run, item)
            unwatch(run, item)
            item.move(Move.CANCEL)
            fan.active -= index < fan.admitted
    admit(run, parent)


def cancel_unstarted(run: Run) -> None:
    assert run.phase is Phase.STOPPING
    for task in list(run.unfinished.values()):
        if task.fan_out:
            halt(run, task, spare_started=False)
        elif task.status in UNSTARTED:
            cancel(run, task)
