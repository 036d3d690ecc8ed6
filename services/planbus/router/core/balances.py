"""Whether a call fits the budgets that its run shares with others, such as a tenant's for the day.

The core only reads `turn.balances`. The shell stores what `reservations_of` gives before it appends the turn,
and drops the turn if `still_fits` finds that another router has taken the money meanwhile.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from planbus.policy.budgets import Balance, Balances
from planbus.policy.settings import Retries
from planbus.router.core.interrupts import stop
from planbus.router.core.turn import Turn
from planbus.runs.fills import Fill
from planbus.runs.state import Run
from planbus.runs.usage import NO_USE, add_use, least_of, most_of
from planbus_schemas import events as e
from planbus_schemas.budgets import Demand, Use
from planbus_schemas.codes import Code
from planbus_schemas.tools import CHECK, FILL, RULE, RUN

#: A call whose price nobody knows is a probe. The next one of its pool and budget waits for it, or this long.
PROBE_SECONDS = 10.0
_POLL = Retries(backoff=0.1, max_backoff=5.0, jitter=0.5)
# A child run reserves for its own calls.
_FREE = (RUN, CHECK, RULE)


class Reservations(NamedTuple):
    """What a run's requests in flight have reserved of its budgets, and when each pool's probe began."""

    reserved: Use
    probes: dict[str, float]


def _known(run: Run, balances: Balances, demand: Demand) -> Use | None:
    """The most that is known of this call's cost from its plan, its run or its budgets' present windows."""
    found = [each.highest[demand.pool] for each in balances.each if demand.pool in each.highest]
    if own := run.usage.own_prices.get(demand.pool):
        found.append(own)
    if demand.usd or demand.tokens:
        found.append(Use(demand.usd, demand.tokens))
    return most_of(*found) if found else None


def _expected(run: Run, balances: Balances, demand: Demand) -> Use | None:
    """What to reserve for one call, or None for a probe. Prices outside its budgets are a last resort."""
    if demand.pool.endswith(_FREE) or {each.cap.unit for each in balances.each} <= {"runs"}:
        return NO_USE
    known, others = _known(run, balances, demand), balances.prices.get(demand.pool)
    if known is None or others is None:
        return known or others
    # An estimate may have one unit and not the other.
    return Use(known.usd or others.usd, known.tokens or others.tokens) if known != NO_USE else known


def _least(run: Run, balance: Balance, demand: Demand) -> Use:
    """The cost by which a call is refused. A costly earlier call may delay a cheap one, but not fail it."""
    if demand.usd or demand.tokens:
        return Use(demand.usd, demand.tokens)
    found = [each[demand.pool] for each in (balance.lowest, run.usage.own_prices) if demand.pool in each]
    return least_of(*found) if found else Use()


def _under_way(run: Run) -> dict[Demand, int]:
    calls: dict[Demand, int] = defaultdict(int)
    for kind, count in run.calls.estimates.items():
        calls[Demand(*kind)] = count
    for fill in run.waits.of(Fill).values():
        estimate = fill.task.step.estimate if fill.event.prompt else None
        calls[Demand(f"{run.app}:{FILL}", *((estimate.usd, estimate.tokens) if estimate else ()))] += 1
    if run.planning.consult:
        calls[Demand(run.planning.consult.pool)] += 1
    return calls


def reservations_of(run: Run, balances: Balances) -> Reservations:
    reserved, probes = NO_USE, {}
    for demand, count in _under_way(run).items() if balances.each else ():
        if (cost := _expected(run, balances, demand)) is None:
            probes[demand.pool] = run.usage.requested_at.get(demand.pool, 0.0)
        elif cost != NO_USE:
            reserved = add_use(reserved, cost, count)
    return Reservations(reserved, probes)


def _used(run: Run, balance: Balance) -> float:
    own = (use for (at, _), use in run.usage.own.items() if at >= balance.starts)
    return round(balance.used + sum(float(getattr(use, balance.cap.unit)) for use in own), 9)


def admits(turn: Turn, demand: Demand, step: str | None) -> bool:
    """Whether the call may start. If not, the run waits for other calls to end, or has been stopped."""
    run, balances = turn.run, turn.balances
    if not balances.each:
        return True
    expected = _expected(run, balances, demand)
    first = Use(runs=int(not (run.usage.requests or run.submission.parent)))
    if expected == first == NO_USE:
        return True
    under_way, need = reservations_of(run, balances), add_use(expected or Use(), first)
    blocked = None
    for each in balances.each:
        unit, limit = each.cap.unit, each.cap.limit
        probes = expected is None and unit != "runs"
        if not (getattr(need, unit) or probes):
            continue
        sure = add_use(_least(run, each, demand), first)
        used, held = _used(run, each), each.reserved + getattr(under_way.reserved, unit)
        if used >= limit or round(used + getattr(sure, unit), 9) > limit:
            _refuse(turn, each, used, getattr(sure, unit), step)
            return False
        probed_at = max(
            each.probes.get(demand.pool, -PROBE_SECONDS), under_way.probes.get(demand.pool, -PROBE_SECONDS)
        )
        if (held and round(used + held + getattr(need, unit), 9) > limit) or (
            probes and turn.now < probed_at + PROBE_SECONDS
        ):
            blocked = each
    if blocked:
        _wait(turn, blocked, demand.pool, step)
    return blocked is None


def _refuse(turn: Turn, balance: Balance, used: float, cost: float, step: str | None) -> None:
    cap = balance.cap
    more = f", and the next call is expected to take {cap.amount(cost)}" * (
        used < cap.limit and cap.unit != "runs"
    )
    message = (
        f"The budget of {cap.describe(turn.run.submission.principal)} is spent: "
        f"{cap.amount(used)} used{more}. It resets at {balance.resets}."
    )
    stop(turn, Code.BUDGET_EXCEEDED, message, cap.rule, step=step)


def _wait(turn: Turn, balance: Balance, pool: str, step: str | None) -> None:
    """A run is not notified when another frees its reservation, so it polls, with backoff."""
    waiting = turn.run.usage.waiting_since
    if pool not in waiting:
        turn.emit(e.AwaitingBudget(pool=pool, step=step, rule=balance.cap.rule))
    polls = int((turn.now - waiting[pool]) / _POLL.backoff / 2).bit_length()
    turn.check_at(turn.now + turn.backoff(_POLL, polls, repr(turn.now)))


def _overdrawn(run: Run, balances: Balances) -> Iterator[float]:
    """For each budget, by how much it is passed, and how many of the run's probes meet another's."""
    under_way = reservations_of(run, balances)
    for each in balances.each:
        unit = each.cap.unit
        yield max(
            round(_used(run, each) + each.reserved + getattr(under_way.reserved, unit) - each.cap.limit, 9), 0
        )
        yield sum(
            abs(at - each.probes[pool]) < PROBE_SECONDS
            for pool, at in under_way.probes.items()
            if pool in each.probes
        )


def still_fits(run: Run, decided_with: Balances, latest: Balances) -> bool:
    """Whether a turn's new requests fit no worse than they did when they were decided."""
    pairs = zip(_overdrawn(run, latest), _overdrawn(run, decided_with), strict=True)
    return all(now <= before for now, before in pairs)
