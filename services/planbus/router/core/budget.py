"""Stops for budget. Undos are exempt: cleaning up is bounded by what was done."""

from planbus.router.core.interrupts import stop
from planbus.router.core.turn import Turn
from planbus.runs.state import Task
from planbus_schemas.codes import Code


def exceed(turn: Turn, limit: str, facts: str, step: str | None = None) -> None:
    bound = getattr(turn.limits, limit)
    message = f"{facts}, and limits.{limit} is {bound:g}. Raise that limit in the policy, or plan less."
    stop(turn, Code.BUDGET_EXCEEDED, message, f"limits.{limit}", step=step, interrupt=limit == "seconds")


def hold_children(turn: Turn, step: str) -> None:
    """Each child run keeps to what was left when it began, so only their parent sees what they use in all."""
    run = turn.run
    used = {
        "usd": run.spent.usd,
        "tokens": run.spent.tokens,
        "steps": run.steps_used,
        "calls": run.calls_used,
    }
    for unit, amount in used.items():
        if (bound := getattr(turn.limits, unit)) is not None and amount > bound:
            exceed(turn, unit, f"The run and its child runs have used {amount:g} {unit}", step)


def affords(turn: Turn, task: Task | None) -> bool:
    """Whether one more call, of `task` or of the planner, may start. If not, the run is stopping."""
    run, limits = turn.run, turn.limits
    key = task.key if task else None
    if run.calls_used >= limits.calls:
        exceed(turn, "calls", f"The run has made {run.calls_used} calls", key)
    elif task and not task.attempts and run.steps_used >= limits.steps:
        exceed(turn, "steps", f"The run has started {run.steps_used} steps and needs more", key)
    elif limits.usd is not None or limits.tokens is not None:
        for unit in ("usd", "tokens"):
            bound, spent = getattr(limits, unit), getattr(run.spent, unit)
            if bound is None:
                continue
            expected = getattr(task.step.estimate, unit) if task and task.step.estimate else 0
            expected += getattr(run.reserved, unit) if task else 0
            # A run that has spent exactly its budget may still be told that it is done.
            used_up = task is not None and 0 < bound <= spent
            if used_up or round(spent + expected, 9) > bound:
                more = f" and expects {expected:g} more" if expected else ""
                exceed(turn, unit, f"The run has spent {spent:g} {unit}{more}", key)
    return run.stop is None
