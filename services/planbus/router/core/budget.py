"""Whether a call may start, must wait for budget, or stops the run.

A call starts once what it is expected to cost is reserved. One that cannot be covered, because its price
is unknown or the money is nearly gone, is an overdraft, and only one run of a tree has those at a time.
Undos are exempt: cleaning up is bounded by what was done.
"""

import re
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from planbus.router.core import balances
from planbus.router.core.interrupts import stop
from planbus.router.core.turn import Turn
from planbus.runs.assumptions import FactRead
from planbus.runs.children import Child
from planbus.runs.fills import Fill
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus.runs.usage import SAMPLE, Usage, minus, plus
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.budgets import Amounts, Demand, Price
from planbus_schemas.codes import Code
from planbus_schemas.outcomes import Cost, RunError
from planbus_schemas.tools import CHECK, FILL, PLANNER, RULE, RUN

#: How many calls of a pool may start before one has reported its cost, so that a small plan does not wait.
_MAX_UNPRICED = 4
_USE = re.compile(r"^The run (?:has|and its child runs have) used \S+ (steps|calls|usd|tokens)\b")
# Costs vary, and a planner's grow with its run.
_MARGIN = 2
# A pool's first calls may be its cheapest, so each result lets only this many times more calls start.
_RAMP = 4


class Expected(NamedTuple):
    cost: Amounts
    #: False if the call has no estimate, and no call of its pool has reported yet.
    priced: bool = True


class Reserved(NamedTuple):
    cost: Amounts
    #: By pool, the calls under way whose price is unknown.
    unpriced: Counter[str]


def bounds(turn: Turn) -> dict[str, float]:
    """The limits on money that hold for the run and its descendants together."""
    source = turn.run.usage.allowance or turn.limits
    usd, tokens = source.usd, source.tokens
    found = {} if usd is None else {"usd": usd}
    return found if tokens is None else found | {"tokens": tokens}


def charge(turn: Turn, reply: m.CallResult | m.ConsultResult, sender: str) -> None:
    """Count a reply's cost, also when nothing waits for it. Each reply to one request gives the total."""
    run = turn.run
    if type(reply) is m.Returned and not (reply.cost or turn.balances.each or bounds(turn)):
        return
    request = reply.call if isinstance(reply, m.CallResult) else reply.request
    asked = run.usage.requests.get(request)
    if isinstance(reply, m.Checked) or asked is None or asked.pool != sender:
        return
    more = Cost()
    if reply.cost:
        paid = run.usage.paid.get(request, more)
        more = Cost(max(round(reply.cost.usd - paid.usd, 9), 0.0), max(reply.cost.tokens - paid.tokens, 0))
    wants_price = bounds(turn) or (turn.balances.each and sender not in turn.balances.prices)
    if more.usd or more.tokens or (wants_price and _shows_it_is_free(run.usage, reply, request)):
        model = reply.model[:200] if isinstance(reply, m.Decided | m.Stumbled) and reply.model else None
        turn.emit(e.Spent(cost=more, step=_step_of(run, request), request=request, model=model))


def _shows_it_is_free(usage: Usage, reply: m.CallResult | m.ConsultResult, request: str) -> bool:
    asked = usage.requests[request]
    complete = isinstance(reply, m.Returned | m.Decided) and not getattr(asked, "settle", False)
    return complete and request not in usage.paid and usage.prices.get(asked.pool, Price()).calls < SAMPLE


def _step_of(run: Run, request: str) -> str | None:
    """A revision may have given the task another key since."""
    if sent := run.calls.in_flight.get(request):
        return sent.task.key
    late = run.effects.late.get(request)
    return late[0].key if late else getattr(run.usage.requests[request], "step", None)


def demand_of(run: Run, task: Task) -> Demand:
    steps, estimate = int(not task.attempts), task.step.estimate
    if task.unfilled:
        return Demand(f"{run.app}:{FILL}", steps=steps)
    pool = f"{run.app}:{FILL}" if task.kind == "prompt" else run.pool(task)
    return Demand(pool, *((estimate.usd, estimate.tokens) if estimate else (0.0, 0)), steps)


def expected(turn: Turn, demand: Demand) -> Expected:
    """What to reserve for one call. A child run asks for the money of each of its own calls."""
    if demand.pool.endswith((RUN, CHECK)):
        return Expected(Amounts())
    price, priced, cost = turn.run.usage.prices.get(demand.pool), True, {"usd": 0.0, "tokens": 0.0}
    for unit, bound in bounds(turn).items():
        if estimate := getattr(demand, unit):
            cost[unit] = max(estimate, getattr(price, unit, 0))
        elif price:
            least = bound / _RAMP**price.calls if price.calls < SAMPLE else 0
            cost[unit] = max(_MARGIN * getattr(price, unit), least)
        else:
            priced = False
    return Expected(Amounts(usd=round(cost["usd"], 9), tokens=int(cost["tokens"])), priced)


def reserved(turn: Turn) -> Reserved:
    """For the run's own calls under way, and for those that only wait for a read of the world."""
    run = turn.run
    reading = [read.task for read in run.waits.of(FactRead).values() if read.queue]
    cost, unpriced = Amounts(sum(not task.attempts for task in reading), len(reading)), Counter[str]()
    if not bounds(turn):
        return Reserved(cost, unpriced)
    calls = Counter(demand_of(run, task) for task in reading)
    calls.update({Demand(*kind): count for kind, count in run.calls.estimates.items()})
    calls.update(demand_of(run, fill.task) for fill in run.waits.of(Fill).values())
    if run.planning.consult:
        calls[Demand(run.planning.consult.pool)] += 1
    for demand, count in (+calls).items():
        each = expected(turn, demand)
        cost = plus(cost, each.cost, count)
        if not each.priced:
            unpriced[demand.pool] += count
    return Reserved(cost, unpriced)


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
    """Whether a stopping run must wait for its costly reads, so that the usage that it reports is final."""
    run = turn.run
    assert run.stop
    if run.stop.interrupt or not (run.stop.error.code is Code.BUDGET_EXCEEDED or run.usage.allowance):
        return False
    own = reserved(turn)
    return bool(own.cost.usd or own.cost.tokens or own.unpriced)


def stop_if_over(turn: Turn) -> None:
    """An overdraft may have passed a limit, and a child run asks for nothing while its allowance lasts."""
    so_far = used(turn.run)
    for unit in Amounts.__struct_fields__:
        if (bound := getattr(turn.limits, unit)) is not None and getattr(so_far, unit) > bound:
            exceed(turn, unit, _use(turn.run, unit))


def refuses(turn: Turn, demand: Demand, step: str | None, *, own: bool = False) -> bool:
    """Stop the run if the call could never be afforded. Only the top run of a tree can know that."""
    run, limits = turn.run, turn.limits
    if run.usage.allowance:
        return False
    if run.usage.calls >= limits.calls:
        exceed(turn, "calls", _use(run, "calls"), step)
    elif demand.steps and run.usage.steps >= limits.steps:
        exceed(turn, "steps", _use(run, "steps"), step)
    # A run that has spent exactly its budget may still ask its planner for the answer.
    planning = demand.pool.endswith((PLANNER, CHECK, RULE))
    for unit, bound in bounds(turn).items():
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
        total = minus(run.usage.allowance.given, run.reported.account.returned)
    else:
        total = Amounts(limits.steps, limits.calls, limits.usd or 0.0, limits.tokens or 0)
    return minus(total, plus(plus(used(run), run.children.lent), reserved(turn).cost))


def covered(cost: Amounts, left: Amounts, most: int) -> int:
    """How many calls of this cost fit, up to `most`."""
    for unit in Amounts.__struct_fields__:
        if each := getattr(cost, unit):
            most = min(most, int(round(getattr(left, unit) / each, 9)))
    return max(most, 0)


def alone_in_overdraft(turn: Turn, pool: str, child: Child | None) -> bool:
    """Whether only this run, or only `child` if given, has overdrafts, and the pool may have another."""
    own, others = reserved(turn).unpriced, turn.run.children.overdrawing
    if child:
        return not own and len(others) == (child.id in others)
    return not others and own[pool] < _MAX_UNPRICED


def take_overdraft(turn: Turn, demand: Demand, child: Child | None = None) -> bool:
    run = turn.run
    if not alone_in_overdraft(turn, demand.pool, child):
        return False
    if run.usage.allowance:
        # The parent decided without this price, so it must decide again.
        outdated = demand.pool in run.usage.prices and demand.pool not in run.usage.allowance.prices
        if allowed := turn.overdraft == demand.pool and not outdated:
            turn.overdraft = None
        return allowed
    left = free(turn)
    return all(
        getattr(left, unit) >= getattr(demand, unit)
        and (getattr(left, unit) > 0 or getattr(run.usage.spent, unit) == bound)
        for unit, bound in bounds(turn).items()
    )


def _is_far_from_limits(turn: Turn) -> bool:
    """Whether any call may start: nothing bounds money, and the run has steps and calls left."""
    usage, limits = turn.run.usage, turn.limits
    counts_fit = usage.calls < limits.calls and usage.steps < limits.steps
    is_alone = not (usage.allowance or turn.run.children or turn.balances.each)
    return counts_fit and is_alone and limits.usd is None and limits.tokens is None and not turn.run.stop


def affords(turn: Turn, what: Task | str) -> bool:
    """Whether a task's call, or a request to `@planner` or the like, may start. If not, it waits or stops."""
    run, task = turn.run, what if isinstance(what, Task) else None
    if _is_far_from_limits(turn):
        return True
    demand = demand_of(run, task) if task else Demand(f"{run.app}:{what}")
    if refuses(turn, demand, task.key if task else None, own=True):
        return False
    if not balances.admits(turn, demand, task.key if task else None):
        turn.awaiting_balance.add(run.queue(task) if task else demand.pool)
        return False
    if not (run.usage.allowance or run.awaited or bounds(turn)):
        return True
    left, (cost, priced) = free(turn), expected(turn, demand)
    if covered(Amounts(demand.steps, 1), left, 1):
        if priced and covered(cost, left, 1):
            return True
        # The task was given its overdraft before it read its facts.
        account = run.reported.account
        granted = task in turn.read_facts and (account.unpriced or account.overdrawn != Amounts())
        if (granted and alone_in_overdraft(turn, demand.pool, None)) or take_overdraft(turn, demand):
            return True
    queue = run.queue(task) if task else demand.pool
    turn.awaiting_budget[queue] = replace(demand, count=len(run.ready.get(queue, ())) or 1)
    return False
