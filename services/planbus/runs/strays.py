"""Calls that count as failed and yet took effect, or may have. No undo covers them, so they are named."""

import msgspec

from planbus.runs.state import Run, Task
from planbus_schemas.codes import Code, StepStatus
from planbus_schemas.events import Dispatched
from planbus_schemas.messages import CallResult, Failed, Returned
from planbus_schemas.outcomes import Failure

_CUT_OFF = (Code.CRASHED, Code.TIMEOUT, Code.LOST, Code.CANCELLED)
_MOST_NAMED = 5


def call_failed(run: Run, task: Task, failure: Failure) -> None:
    """An idempotent write that was cut off may have taken effect, until a retry or a decision settles it."""
    call = task.in_flight.call if task.in_flight else None
    if call and call.idempotent and call.effect != "read" and not call.settle and failure.code in _CUT_OFF:
        run.strays.setdefault((task, call.pool), "may have taken effect")


def came_late(run: Run, result: CallResult) -> None:
    task, call, _ = run.late[result.call]
    if call.idempotent and task.took_effect and task.last_call and task.last_call.pool == call.pool:
        return
    if not isinstance(result, Returned):
        if not isinstance(result, Failed) or result.took_effect != "no":
            broke_off(run, task, call)
        return
    run.strays[task, call.pool] = "took effect after all"
    if task.status is StepStatus.FAILED and task.failure:
        message = f"{task.failure.message.rstrip('.')}. A late result shows that it took effect after all"
        task.failure = msgspec.structs.replace(task.failure, message=message)


def accounted_for(run: Run, task: Task) -> None:
    if (run.strays or run.begun) and task.last_call:
        run.begun.pop((task, task.last_call.pool), None)
        # A second child run does not make up for what the first one left.
        if not task.last_call.child:
            run.strays.pop((task, task.last_call.pool), None)


def broke_off(run: Run, task: Task, call: Dispatched | None) -> None:
    if call and call.effect != "read" and not call.child:
        run.begun[task, call.pool] = None


def warning(run: Run) -> str:
    """Sentences to follow a run's error."""
    said = [
        f' "{task.key}" {fate}{", and was not undone" if task.step.undo else ""}.'
        for (task, _), fate in run.strays.items()
    ]
    more = f" So may {len(said) - _MOST_NAMED} more." if len(said) > _MOST_NAMED else ""
    return "".join(said[:_MOST_NAMED]) + more
