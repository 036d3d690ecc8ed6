"""What withdraws queued calls: the planner reconsiders, an outcome is unknown, or the run stops."""

from planbus.router.core.turn import Turn
from planbus.runs.tasks import Task
from planbus.runs.transitions import Phase
from planbus_schemas import events as e
from planbus_schemas.codes import LAYERS, Code, Layer
from planbus_schemas.intents import Trigger
from planbus_schemas.messages import Cancel
from planbus_schemas.outcomes import Failure, RunError


def reconsider(turn: Turn, trigger: Trigger, rule: str) -> None:
    was_running = turn.run.phase is Phase.RUNNING
    turn.emit(e.Reconsidering(trigger=trigger, rule=rule))
    if was_running:
        # No side effect may start until the planner has replied. A queued read does no harm.
        turn.withdraw_queued(lambda sent: sent.call.effect != "read", "reconsidering")


def record_unknown(
    turn: Turn, task: Task, failure: Failure, *, still_running: bool = False, earlier: bool = False
) -> None:
    """Until the outcome is resolved, the run makes no new call to that tool."""
    pool = turn.run.pool(task)
    turn.void(task.question)
    turn.emit(e.OutcomeUnknown(step=task.key, failure=failure, still_running=still_running, earlier=earlier))
    turn.withdraw_queued(lambda sent: sent.call.pool == pool, "unknown_outcome")


def abandon_retries(turn: Turn, tasks: list[Task]) -> None:
    """An attempt of each may have taken effect, and with no retry its outcome is unknown."""
    for task in tasks:
        assert task.failure
        record_unknown(turn, task, task.failure, earlier=True)


def stop(
    turn: Turn,
    code: Code,
    message: str,
    rule: str,
    *,
    step: str | None = None,
    layer: Layer | None = None,
    interrupt: bool = False,
    reply: str | None = None,
) -> None:
    """Begin to end the run. The first reason to stop is the one that is kept."""
    run = turn.run
    if run.stop or run.end:
        return
    error = RunError(code, layer or LAYERS[code], message, step)
    abandon_retries(turn, run.effects.awaiting_retry())
    turn.emit(e.RunStopping(error=error, rule=rule, interrupt=interrupt, reply=reply))
    turn.cancel_waits(ending=False)
    _withdraw_calls(turn)


def stop_for_step(turn: Turn, task: Task, rule: str) -> None:
    assert task.failure
    message = f'Step "{task.key}" ({task.tool}) failed: {task.failure.message}'
    stop(turn, task.failure.code, message, rule, step=task.key, layer=task.failure.layer)


def cancel(turn: Turn, request: Cancel) -> None:
    """A run that is already failing keeps its reason, and stops waiting for the calls under way."""
    run = turn.run
    if run.stop is None:
        message = f"Cancelled by {request.by}" + (f": {request.reason}" if request.reason else ".")
        stop(turn, Code.CANCELLED, message, "cancel", interrupt=request.interrupt)
    elif request.interrupt and not (run.end or run.stop.interrupt):
        turn.emit(e.RunStopping(error=run.stop.error, rule="cancel", interrupt=True, reply=run.stop.reply))
        _withdraw_calls(turn)


def _withdraw_calls(turn: Turn) -> None:
    """Child runs are cancelled by a command that follows from the stop itself."""
    calls = [(call, each) for call, each in turn.run.calls.in_flight.items() if not each.call.child]
    turn.withdraw([call for call, each in calls if not (each.call.settle or each.task.undoes)], "stopping")
