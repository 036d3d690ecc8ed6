"""Whether a call may start, must wait for budget, or stops the run.

A call starts once what it is expected to cost is reserved. One that cannot be covered, because its price
is unknown or the money is nearly gone, is an overdraft, and only one run of a tree has those at a time.
Undos are exempt: cleaning up is bounded by what was done.
"""

import re

from msgspec.structs import replace

from planbus.router.core import prices
from planbus.router.core.interrupts import stop
from planbus.router.core.turn import Turn
from planbus.runs.children import Child
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus.runs.usage import minus, plus
from planbus_schemas.budgets import Amounts, Demand
from planbus_schemas.codes import Code
from planbus_schemas.outcomes import RunError
from planbus_schemas.tools import CHECK, PLANNER, RULE, RUN

#: So many calls of a pool may start before one has reported its cost, so that a small plan waits for none.
_MAX_UNPRICED = 4
_USE = re.compile(r"^The run (?:has|and its child runs have) used \S+ (steps|calls|usd|tokens)\b")


def exceed(turn: Turn, limit: str, facts: str, step: str | None = None) -> None:
    bound = getattr(turn.limits, limit)
    message = f"{facts}, and limits.{limit} is {bound:.10g}. Raise that limit in the policy, or plan less."
    stop(turn, Code.BUDGET_EXCEEDED, message, f"limits.{limit}", step=step, interrupt=limit == "seconds")


def used(run: Run) -> Amounts:
    return Amounts(run.usage.steps, run.usage.calls, run.usage.spent.usd, run.usage.spent.tokens)


def _use(run: Run, unit: str) -> str:
    who = "The run and its child runs have" if run.children else "The run has"
    return f"{who} used {getattr(used(run), unit):.10g} {unit}"


def with_final_usage(run: Run, error: RunError) -> RunError:
    """The error with the run's final figure, since calls under way and undos add to the one it stopped at."""
    if error.code is not Code.BUDGET_EXCEEDED:
        return error
    return replace(error, message=_USE.sub(lambda found: _use(run, found[1]), error.message))


def awaits_costs(turn: Turn) -> bool:
    """Whether a stopping run is to hear from its costly reads first, for that figure to be the final one."""
    run = turn.run
    assert run.stop
    if run.stop.interrupt or not (run.stop.error.code is Code.BUDGET_EXCEEDED or run.usage.allowance):
        return False
    own = prices.reserved(turn)
    return bool(own.cost.usd or own.cost.tokens or own.unpriced)


def stop_if_over(turn: Turn) -> None:
    """An overdraft may have passed a limit, and a child run asks for nothing while its allowance lasts."""
    so_far = used(turn.run)
    for unit in Amounts.__struct_fields__:
        if (bound := getattr(turn.limits, unit)) is not None and getattr(so_far, unit) > bound:
            exceed(turn, unit, _use(turn.run, unit))


def refuses(turn: Turn, demand: Demand, step: str | None, *, own: bool = False) -> bool:
    """Stop the run if no wait could make room for the call. Only the top of a tree can tell."""
    run, limits = turn.run, turn.limits
    if run.usage.allowance:
        return False
    if run.usage.calls >= limits.calls:
        exceed(turn, "calls", _use(run, "calls"), step)
    elif demand.steps and run.usage.steps >= limits.steps:
        exceed(turn, "steps", _use(run, "steps"), step)
    # A run that has spent exactly its budget may still be told that it is done.
    planning = demand.pool.endswith((PLANNER, CHECK, RULE))
    for unit, bound in prices.bounds(turn).items():
        spent, estimate = getattr(run.usage.spent, unit), getattr(demand, unit)
        if own and estimate:
            kinds = ((Demand(*kind), count) for kind, count in run.calls.estimates.items())
            estimate += sum(getattr(d, unit) * count for d, count in kinds if not d.pool.endswith(RUN))
        if (0 < bound <= spent and not planning) or round(spent + estimate, 9) > bound:
            more = f", with estimates of {estimate:.10g} more" if estimate else ""
            exceed(turn, unit, _use(run, unit) + more, step)
    return run.stop is not None


def free(turn: Turn) -> Amounts:
    """What is neither used, reserved, nor held by a child run. Money means nothing where it has no limit."""
    run, limits = turn.run, turn.limits
    if run.usage.allowance:
        whole = minus(run.usage.allowance.given, run.reported.account.returned)
    else:
        whole = Amounts(limits.steps, limits.calls, limits.usd or 0.0, limits.tokens or 0)
    return minus(whole, plus(plus(used(run), run.children.lent), prices.reserved(turn).cost))


def covered(cost: Amounts, left: Amounts, most: int) -> int:
    """How many calls of this cost fit, up to `most`."""
    for unit in Amounts.__struct_fields__:
        if each := getattr(cost, unit):
            most = min(most, int(round(getattr(left, unit) / each, 9)))
    return max(most, 0)


def alone_in_overdraft(turn: Turn, pool: str, child: Child | None) -> bool:
    """Whether no run but this one, or but `child`, has an overdraft, and the pool has room for one."""
    own, others = prices.reserved(turn).unpriced, turn.run.children.overdrawing
    if child:
        return not own and len(others) == (child.id in others)
    return not others and own[pool] < _MAX_UNPRICED


def take_overdraft(turn: Turn, demand: Demand, child: Child | None = None) -> bool:
    run = turn.run
    if not alone_in_overdraft(turn, demand.pool, child):
        return False
    if run.usage.allowance:
        if allowed := turn.overdraft == demand.pool:
            turn.overdraft = None
        return allowed
    left = free(turn)
    return all(
        getattr(left, unit) >= getattr(demand, unit)
        and (getattr(left, unit) > 0 or getattr(run.usage.spent, unit) == bound)
        for unit, bound in prices.bounds(turn).items()
    )


def affords(turn: Turn, what: Task | str) -> bool:
    """Whether a task's call, or a request to that consultant, may start. Else it waits, or the run stops."""
    run, task = turn.run, what if isinstance(what, Task) else None
    demand = prices.demand_of(run, task) if task else Demand(f"{run.app}:{what}")
    if refuses(turn, demand, task.key if task else None, own=True):
        return False
    if not (run.usage.allowance or run.awaited or prices.bounds(turn)):
        return True
    left, (cost, priced) = free(turn), prices.expected(turn, demand)
    if covered(Amounts(demand.steps, 1), left, 1):
        if priced and covered(cost, left, 1):
            return True
        # It had its overdraft when it went to read the world.
        account = run.reported.account
        looked = task in turn.read_facts and (account.unpriced or account.overdrawn != Amounts())
        if (looked and alone_in_overdraft(turn, demand.pool, None)) or take_overdraft(turn, demand):
            return True
    queue = run.queue(task) if task else demand.pool
    turn.awaiting_budget[queue] = replace(demand, count=len(run.ready.get(queue, ())) or 1)
    return False
