"""Attempts of an idempotent write that may have taken effect, and that no retry has yet made up for.

While a task has one, it can only be retried or succeed. Anything else makes its outcome unknown.
"""

from planbus.runs.state import Doubt, Run, Task
from planbus_schemas import events as e
from planbus_schemas.messages import CallResult, Failed, Returned

_SHORTEST_WAIT_SECONDS = 10.0


def add(run: Run, task: Task, event: e.Retrying, at: float) -> None:
    if event.took_effect != "no" and (call := task.last_call):
        task.doubts[call.call] = Doubt(running=event.took_effect == "running")
        run.late[call.call] = task, call, event.failure
        run.doubting[task] = None
        if event.took_effect == "running":
            add_overrun(task, call, at)


def add_overrun(task: Task, call: e.Dispatched, at: float) -> None:
    task.overruns[call.call] = at + max(call.timeout, _SHORTEST_WAIT_SECONDS)


def on_undo(run: Run, task: Task) -> None:
    if task.overruns:
        run.strays[task, run.pool(task)] = "may have taken effect again in an attempt that ran on"


def on_late_result(run: Run, result: CallResult) -> None:
    task, call, _ = run.late[result.call]
    task.overruns.pop(result.call, None)
    if result.call not in task.doubts:
        return
    if isinstance(result, Failed) and result.took_effect == "no":
        del task.doubts[result.call]
        if not task.doubts:
            del run.doubting[task]
            run.strays.pop((task, call.pool), None)
    else:
        task.doubts[result.call] = Doubt(result=result if isinstance(result, Returned) else None)


def on_effect(run: Run, task: Task) -> None:
    """The effect is there, so it no longer matters which attempt made it."""
    for call in task.doubts.keys() - task.overruns.keys():
        run.late.pop(call, None)
    _clear(run, task)


def on_settled(run: Run, task: Task) -> None:
    """A person, the policy or the tool's `settle` has decided. A late result is still recorded."""
    if task.doubts and not any(doubt.result for doubt in task.doubts.values()):
        run.strays.pop((task, run.pool(task)), None)
    _clear(run, task)


def _clear(run: Run, task: Task) -> None:
    task.doubts.clear()
    run.doubting.pop(task, None)


def unstarted(run: Run) -> list[Task]:
    """The tasks in doubt whose retry has not been dispatched."""
    return [task for task in run.doubting if not task.in_flight and task not in run.unknown]
