"""The bookkeeping behind `fill`: which tasks wait for a model to complete their arguments."""

from planbus.runs import schedule
from planbus.runs.state import Fill, Run
from planbus.runs.transitions import Move
from planbus_schemas.events import Filled, FillFailed, Filling


def begin(run: Run, event: Filling, at: float) -> None:
    schedule.lift(run, task := run.tasks[event.step])
    fill = run.fills[event.request] = run.filling[task] = Fill(event, task, at, run.queue(task))
    run.flying[fill.queue] += 1
    run.requests[event.request] = event
    run.fills_asked += 1
    run.calls_used += 1


def succeed(run: Run, event: Filled, at: float) -> None:
    schedule.lift(run, task := run.fills.pop(event.request).task)
    task.filled, task.fill_faults = event.args, []
    schedule.make_ready(run, task)


def fail(run: Run, event: FillFailed, at: float) -> None:
    task = run.fills[event.request].task
    if not event.silent:
        del run.fills[event.request]
    if event.retry_at is not None:
        schedule.lift(run, task)
        task.fill_faults.append(event.message)
        task.move(Move.DELAY)
        schedule.sleep(run, task, event.retry_at)
