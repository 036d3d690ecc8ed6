"""How a run ends: with its answer, or after it has stopped and undone what it can."""

from planbus.plans.references import BadReference
from planbus.router.core import budget, dispatch, disputes, unknown_outcomes
from planbus.router.core.interrupts import reconsider, stop
from planbus.router.core.turn import Turn, failure_of
from planbus.runs.state import Run
from planbus.runs.tasks import UNSTARTED, InFlightCall
from planbus_schemas import events as e
from planbus_schemas.codes import Code, Reason, RunStatus, StepStatus
from planbus_schemas.intents import Trigger
from planbus_schemas.outcomes import RunError


def finish(turn: Turn) -> None:
    """End a run whose steps are all done, or ask its planner for the answer."""
    run = turn.run
    if not run.planning.conclusion and run.answer is None and turn.has_planner:
        reconsider(turn, Trigger(Reason.FINISHED), "the plan has no answer")
        return
    try:
        answer = run.planning.conclusion[0] if run.planning.conclusion else turn.resolve(run.answer)
    except BadReference as error:
        message = f"The plan's answer cannot be filled in: {error}"
        stop(turn, failure_of(error).code, message, "answer")
        return
    if unfit := disputes.answer_error(run, answer):
        reconsider(turn, Trigger(Reason.FINISHED, message=unfit), "the answer does not fit the fact")
    else:
        turn.emit(e.RunEnded(status=RunStatus.SUCCEEDED, answer=answer))


def stop_and_undo(turn: Turn) -> None:
    run = turn.run
    assert run.stop
    # Even a cancel waits for child runs: their undos may need a person, who is reached through this run.
    while not (run.calls.withdrawing or run.awaited):
        undoing = _has_undos(run)
        in_flight = run.calls.in_flight.values()
        effects_under_way = any(_has_effect(sent) and not sent.call.settle for sent in in_flight)
        if effects_under_way and (undoing or not run.stop.interrupt):
            return
        if budget.awaits_costs(turn):
            return
        if not undoing:
            _end(turn, "")
            return
        if run.calls.unknown:
            idle = next((task for task in run.calls.unknown if not (task.in_flight or task.question)), None)
            if idle is None:
                return
            if not unknown_outcomes.resolve(turn, idle):
                _end(turn, f' Undoing stopped short, because the outcome of "{idle.key}" is unknown.')
                return
        elif run.ready:
            made = len(turn.events)
            dispatch.start_ready(turn)
            if len(turn.events) == made:
                return
        elif _undo_under_way(run):
            return
        elif turn.now < (until := max(run.effects.undoable[-1].uncertain.overruns.values(), default=0.0)):
            # An earlier attempt that is still running could make the effect again after the undo.
            turn.check_at(until)
            return
        else:
            # One at a time, latest first: a step finishes after all that it depends on.
            turn.emit(e.UndoBegan(step=f"undo:{run.effects.undoable[-1].key}"))


def _has_effect(sent: InFlightCall) -> bool:
    """A read that the plan gives an undo, such as taking a lease, counts as well."""
    return sent.call.effect != "read" or sent.task.step.undo is not None


def _undo_under_way(run: Run) -> bool:
    undos = run.effects.undos
    return bool(undos) and undos[-1].status in (*UNSTARTED, StepStatus.RUNNING, StepStatus.UNKNOWN)


def _has_undos(run: Run) -> bool:
    """Whether there is something to undo, or may be once calls end and unknown outcomes are resolved."""
    undecided = [sent.task for sent in run.calls.in_flight.values() if _has_effect(sent)]
    undecided += run.calls.unknown
    return bool(run.effects.undoable) or _undo_under_way(run) or any(task.step.undo for task in undecided)


def close_waits(turn: Turn) -> None:
    """An ended run has no open question, and no undo that is yet to start."""
    turn.cancel_waits(ending=True)
    if (undos := turn.run.effects.undos) and undos[-1].status in UNSTARTED:
        turn.emit(e.StepCancelled(step=undos[-1].key))


def _end(turn: Turn, note: str) -> None:
    run = turn.run
    assert run.stop
    close_waits(turn)
    left = [task for task in run.effects.undos if task.status is StepStatus.FAILED]
    for task in left[:5]:
        assert task.undoes and task.failure
        note += f' "{task.undoes.key}" could not be undone: {task.failure.message.rstrip(".")}.'
    if len(left) > 5:
        note += f" Nor could {len(left) - 5} more."
    note += run.effects.warning()
    error = budget.with_final_usage(run, run.stop.error)
    if note:
        error = RunError(error.code, error.layer, f"{error.message.rstrip('.')}.{note}", error.step)
    turn.emit(e.RunEnded(status=status_after(error), error=error))


def status_after(error: RunError) -> RunStatus:
    return RunStatus.CANCELLED if error.code is Code.CANCELLED else RunStatus.FAILED
