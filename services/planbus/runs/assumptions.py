"""The bookkeeping behind `assumes`: who waits for a read of the world, and who is to hear of a change."""

from planbus.runs import schedule
from planbus.runs.state import Run, Task
from planbus_schemas.codes import StepStatus
from planbus_schemas.events import FactsSeen, Looking


def begin(run: Run, event: Looking) -> None:
    watchers = [run.watchers.setdefault(key, {}) for key in event.keys]
    if event.step is not None:
        schedule.lift(run, task := run.tasks[event.step])
        run.looking[task] = run.queue(task)
        run.flying[run.looking[task]] += 1
        task.relied = dict.fromkeys(event.keys) | task.relied
        for each in watchers:
            each[task] = None


def see(run: Run, event: FactsSeen) -> None:
    run.facts |= event.facts
    for key in reversed(event.steps):
        schedule.lift(run, task := run.tasks[key])
        task.relied, task.has_looked = {each: run.facts[each] for each in task.relied}, True
        schedule.make_ready(run, task, first=True)


def back_in_reach(run: Run, task: Task) -> None:
    """A call that could not be called back was passed over by every change, so its keys are read anew."""
    flight = task.in_flight
    if task.status is StepStatus.UNKNOWN or (flight and (flight.started or flight.withdrawing)):
        for key in task.relied:
            run.facts.pop(key, None)
