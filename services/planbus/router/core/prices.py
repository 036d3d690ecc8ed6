"""What calls have cost, and so how much to reserve for the next ones."""

from collections import Counter
from typing import NamedTuple

from planbus.router.core.turn import Turn
from planbus.runs.assumptions import FactRead
from planbus.runs.fills import Fill
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus.runs.usage import SAMPLE, plus
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.budgets import Amounts, Demand, Price
from planbus_schemas.outcomes import Cost
from planbus_schemas.tools import CHECK, FILL, RUN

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
    #: By pool, the calls under way whose price nobody knows.
    unpriced: Counter[str]


def bounds(turn: Turn) -> dict[str, float]:
    """The limits on money that hold for the run's whole tree."""
    source = turn.run.usage.allowance or turn.limits
    return {unit: bound for unit in ("usd", "tokens") if (bound := getattr(source, unit)) is not None}


def charge(turn: Turn, reply: m.CallResult | m.ConsultResult, sender: str) -> None:
    """Count a reply's cost, also when nothing waits for it. Each reply to one request gives the total."""
    run = turn.run
    request = reply.call if isinstance(reply, m.Returned | m.Failed | m.Clarify) else reply.request
    if (
        isinstance(reply, m.Checked)
        or (asked := run.usage.requests.get(request)) is None
        or asked.pool != sender
    ):
        return
    more = Cost()
    if reply.cost:
        paid = run.usage.paid.get(request, more)
        more = Cost(max(round(reply.cost.usd - paid.usd, 9), 0.0), max(reply.cost.tokens - paid.tokens, 0))
    if more.usd or more.tokens or (bounds(turn) and _shows_it_is_free(run, reply, request)):
        turn.emit(e.Spent(cost=more, step=_step_of(run, request), request=request))


def _shows_it_is_free(run: Run, reply: m.CallResult | m.ConsultResult, request: str) -> bool:
    asked = run.usage.requests[request]
    whole = isinstance(reply, m.Returned | m.Decided) and not getattr(asked, "settle", False)
    return (
        whole and request not in run.usage.paid and run.usage.prices.get(asked.pool, Price()).calls < SAMPLE
    )


def _step_of(run: Run, request: str) -> str | None:
    """A revision may have given the task another key since."""
    if sent := run.calls.in_flight.get(request):
        return sent.task.key
    return (
        run.effects.late[request][0].key
        if request in run.effects.late
        else getattr(run.usage.requests[request], "step", None)
    )


def demand_of(run: Run, task: Task) -> Demand:
    steps, estimate = int(not task.attempts), task.step.estimate
    if task.unfilled:
        return Demand(f"{run.app}:{FILL}", steps=steps)
    return Demand(run.pool(task), *((estimate.usd, estimate.tokens) if estimate else (0.0, 0)), steps)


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
    looking = [read.task for read in run.waits.of(FactRead).values() if read.queue]
    cost, unpriced = Amounts(sum(not task.attempts for task in looking), len(looking)), Counter[str]()
    if not bounds(turn):
        return Reserved(cost, unpriced)
    calls = Counter(demand_of(run, task) for task in looking)
    calls.update({Demand(*kind): count for kind, count in run.calls.estimates.items()})
    calls[Demand(f"{run.app}:{FILL}")] += len(run.waits.of(Fill))
    if run.planning.consult:
        calls[Demand(run.planning.consult.pool)] += 1
    for demand, count in (+calls).items():
        each = expected(turn, demand)
        cost = plus(cost, each.cost, count)
        if not each.priced:
            unpriced[demand.pool] += count
    return Reserved(cost, unpriced)
