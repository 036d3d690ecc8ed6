"""The bookkeeping behind budgets: what calls have cost, and what each child run holds of its parent's."""

from planbus.runs.state import Child, Run
from planbus_schemas import events as e
from planbus_schemas.budgets import Amounts, Price
from planbus_schemas.outcomes import Cost

#: After this many calls, a pool's highest cost stands for its next call.
SAMPLE = 5


def plus(a: Amounts, b: Amounts, times: int = 1) -> Amounts:
    # Rounded, so that ten times 0.1 is not more than a limit of 1.
    return Amounts(
        a.steps + times * b.steps,
        a.calls + times * b.calls,
        round(a.usd + times * b.usd, 9),
        a.tokens + times * b.tokens,
    )


def minus(a: Amounts, b: Amounts) -> Amounts:
    return plus(a, b, -1)


def at_least_zero(a: Amounts) -> Amounts:
    return Amounts(max(a.steps, 0), max(a.calls, 0), max(a.usd, 0.0), max(a.tokens, 0))


def pay(run: Run, request: str, cost: Cost) -> None:
    pool, before = run.requests[request].pool, run.paid.get(request, Cost())
    calls = run.prices.get(pool, Price()).calls + (request not in run.paid)
    paid = run.paid[request] = Cost(round(before.usd + cost.usd, 9), before.tokens + cost.tokens)
    learn(run, {pool: Price(min(calls, SAMPLE), paid.usd, paid.tokens)})


def learn(run: Run, prices: dict[str, Price]) -> None:
    for pool, new in prices.items():
        old = run.prices.get(pool, new)
        run.prices[pool] = Price(
            max(old.calls, new.calls), max(old.usd, new.usd), max(old.tokens, new.tokens)
        )


def give(run: Run, event: e.AllowanceGiven, at: float) -> None:
    child = run.children[event.child]
    child.allowance = event.allowance
    if event.allowance.overdraft:
        child.overdraft = event.allowance.number
    # It is about to act on this, and will say so.
    run.parked.pop(child.id, None)
    update(run, child)


def receive(run: Run, event: e.AllowanceReceived, at: float) -> None:
    run.allowance = event.allowance
    learn(run, event.allowance.prices)


def update(run: Run, child: Child) -> None:
    """After any change to what a child was given or has reported. One that has ended holds nothing."""
    if child.allowance is None:
        return
    standing, account, live = child.reported, child.reported.account, child.id in run.awaited
    used = Amounts(standing.steps, standing.calls, standing.cost.usd, standing.cost.tokens)
    unused = minus(minus(child.allowance.given, account.returned), used)
    held = at_least_zero(plus(unused, account.overdrawn)) if live else Amounts()
    run.lent, child.held = plus(run.lent, minus(held, child.held)), held
    # Demands from before the latest allowance may have been met by it.
    asks = live and account.demands and account.heard >= child.allowance.number
    overdraws = live and (account.unpriced or account.heard < child.overdraft)
    for members, belongs in ((run.demanding, asks), (run.overdrawing, overdraws)):
        if belongs:
            members[child.id] = child
        else:
            members.pop(child.id, None)
