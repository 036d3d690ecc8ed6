"""How a tree of runs shares one budget: a child run uses only the allowance that its parent gave it.

Steps and calls are given ahead, so that most children never ask, and recalled when another run lacks them.
Money is given for calls that are ready, and what they do not use goes back at once.
"""

from collections import Counter

from msgspec.structs import replace

from planbus.router.core import budget
from planbus.router.core.turn import Turn
from planbus.runs.children import Child
from planbus.runs.usage import at_least_zero, minus, plus
from planbus_schemas import events as e
from planbus_schemas.budgets import Account, Allowance, Amounts, Demand

#: The most kinds of call that one report asks for. The others follow as those are met.
_MAX_DEMANDS = 32


def initial(turn: Turn, starting: int) -> Allowance:
    """The allowance of one of `starting` child runs that start now. Each start takes a step and a call."""
    return _allowance(turn, 0, _advance_share(turn, minus(budget.free(turn), Amounts(1, 1)), starting))


def _recalled(turn: Turn) -> bool:
    return bool(turn.run.usage.allowance and turn.run.usage.allowance.recall)


def _advance_share(turn: Turn, left: Amounts, starting: int = 0) -> Amounts:
    """An even share of half of the free steps and calls. The rest is for runs that ask for more."""
    if _recalled(turn):
        return Amounts()
    shares = 2 * (len(turn.run.awaited) + starting)
    return Amounts(max(left.steps, 0) // shares, max(left.calls, 0) // shares)


def _allowance(turn: Turn, number: int, given: Amounts) -> Allowance:
    top = turn.run.usage.allowance or turn.limits
    known = dict(turn.run.usage.prices) if budget.bounds(turn) else {}
    recall = _recalled(turn)
    return Allowance(number=number, given=given, recall=recall, usd=top.usd, tokens=top.tokens, prices=known)


def _give(
    turn: Turn, child: Child, more: Amounts, overdraft: str | None = None, recall: bool = False
) -> None:
    assert child.allowance
    new = _allowance(turn, child.allowance.number + 1, plus(child.allowance.given, more))
    new = replace(new, overdraft=overdraft, recall=new.recall or recall)
    turn.emit(e.AllowanceGiven(child=child.id, allowance=new))


def on_allowance(turn: Turn, allowance: Allowance) -> None:
    if (held := turn.run.usage.allowance) and allowance.number > held.number and not turn.run.end:
        turn.emit(e.AllowanceReceived(allowance=allowance))
        turn.overdraft = allowance.overdraft


def serve(turn: Turn) -> None:
    """Meet the demands of child runs, oldest first, as far as the budget goes."""
    run = turn.run
    if not run.usage.allowance:
        budget.stop_if_over(turn)
    # Hundreds may have the same demands, and once those cannot be met for one, the others are skipped.
    unmet: set[tuple[tuple[Demand, ...], bool]] = set()
    for child in list(run.children.demanding.values()):
        account = child.reported.account
        if any(budget.refuses(turn, demand, child.call.step) for demand in account.demands) or run.stop:
            return
        wanted = account.demands, account.short
        if (wanted not in unmet or child.id in run.children.overdrawing) and not _meet(turn, child):
            unmet.add(wanted)
    if not run.stop and (_recalled(turn) or (not run.usage.allowance and _lacks_counts(turn))):
        for child in run.awaited.values():
            if child.allowance and not child.allowance.recall and (child.held.steps or child.held.calls):
                _give(turn, child, Amounts(), recall=True)


def _meet(turn: Turn, child: Child) -> bool:
    account, left = child.reported.account, budget.free(turn)
    more, overdraft, met = Amounts(), None, False
    for demand in account.demands:
        counts = Amounts(demand.steps, 1) if account.short else Amounts()
        cost, priced = budget.expected(turn, demand)
        if priced and (calls := budget.covered(plus(counts, cost), minus(left, more), demand.count)):
            more, met = plus(more, plus(counts, cost), calls), True
        elif (
            not met
            and budget.covered(counts, left, 1)
            # An overdraft for a priced call spends all that is left, so only one child may have one.
            and not (priced and turn.run.children.overdrawing)
            and budget.take_overdraft(turn, demand, child)
        ):
            more, overdraft, met = counts, demand.pool, True
            break
    if met:
        ahead = _advance_share(turn, minus(left, more)) if account.short else Amounts()
        _give(turn, child, plus(more, ahead), overdraft)
    return met


def _waiting(turn: Turn) -> list[tuple[Demand, Child | None]]:
    children = turn.run.children.demanding.values()
    theirs = [(demand, child) for child in children for demand in child.reported.account.demands]
    return [*((demand, None) for demand in turn.awaiting_budget.values()), *theirs]


def _lacks_counts(turn: Turn) -> bool:
    """Whether a call waits because no steps or no calls are free."""
    if not (turn.awaiting_budget or turn.run.children.demanding):
        return False
    left = budget.free(turn)
    return any(
        left.calls < 1 or left.steps < demand.steps
        for demand, child in _waiting(turn)
        if child is None or child.reported.account.short
    )


def account(turn: Turn) -> Account:
    """What a child run reports of its allowance at the end of a turn."""
    run, last = turn.run, turn.run.reported.account
    if run.usage.allowance is None:
        return last
    metered = budget.bounds(turn)
    known = dict(run.usage.prices) if metered else {}
    if run.end:
        return Account(prices=known)
    left = budget.free(turn)
    keep = 0 if run.usage.allowance.recall else 1
    kept = Amounts(keep * max(left.steps, 0), keep * max(left.calls, 0))
    unspent = plus(left, plus(run.children.lent, budget.reserved(turn).cost))
    overdrawn = minus(at_least_zero(minus(Amounts(), left)), at_least_zero(minus(Amounts(), unspent)))
    back = minus(plus(left, overdrawn), kept)
    # A unit with no limit is not lent, so none of it is returned.
    back = Amounts(back.steps, back.calls, back.usd * ("usd" in metered), back.tokens * ("tokens" in metered))
    demands = () if run.stop else _demands(turn)
    return Account(
        heard=run.usage.allowance.number,
        returned=plus(last.returned, back),
        overdrawn=overdrawn,
        unpriced=bool(metered and (run.children.overdrawing or budget.reserved(turn).unpriced)),
        demands=demands,
        short=kept.calls < sum(d.count for d in demands)
        or kept.steps < sum(d.steps * d.count for d in demands),
        prices=known,
    )


def _demands(turn: Turn) -> tuple[Demand, ...]:
    """The run's and its children's demands, except unpriced ones for which an overdraft would be no use."""
    counts = Counter[Demand]()
    for demand, child in _waiting(turn):
        unpriced = not budget.expected(turn, demand).priced
        if not unpriced or budget.alone_in_overdraft(turn, demand.pool, child):
            counts[replace(demand, count=1)] += demand.count
    return tuple(replace(demand, count=count) for demand, count in list(counts.items())[:_MAX_DEMANDS])
