"""What a run has used of its budget, and what its calls have cost."""

from dataclasses import dataclass, field

from msgspec.structs import astuple

from planbus_schemas import events as e
from planbus_schemas.budgets import Allowance, Amounts, Price, Use
from planbus_schemas.outcomes import Cost

#: After this many calls, a pool's highest cost so far is taken as the cost of its next call.
SAMPLE = 5
NO_USE = Use()


@dataclass(slots=True, eq=False)
class Usage:
    # These three include the run's descendants.
    calls: int = 0
    steps: int = 0
    spent: Cost = field(default_factory=Cost)
    # Every call and request by id, what each has cost, and the price of each pool that follows from that.
    requests: dict[str, e.Dispatched | e.Consulted | e.Filling] = field(default_factory=dict)
    paid: dict[str, Cost] = field(default_factory=dict)
    prices: dict[str, Price] = field(default_factory=dict)
    #: What its parent lets it use. None at the top of a tree, where the limits apply directly.
    allowance: Allowance | None = None

    # For the ledger, in which each child run has an entry of its own.
    #: By minute and model, what the run itself has used. A run that is no child counts at its first request.
    own: dict[tuple[int, str], Use] = field(default_factory=dict)
    own_prices: dict[str, Use] = field(default_factory=dict)
    #: By pool, the time of its last request, and since when the next has waited for a shared budget.
    requested_at: dict[str, float] = field(default_factory=dict)
    waiting_since: dict[str, float] = field(default_factory=dict)

    def add_request(self, name: str, event: e.Dispatched | e.Consulted | e.Filling, at: float) -> None:
        if not (self.requests or self.allowance):
            self._use(at, "", Use(runs=1))
        self.requests[name], self.requested_at[event.pool] = event, at
        if self.waiting_since:
            self.waiting_since.pop(event.pool, None)

    def _use(self, at: float, model: str, use: Use) -> None:
        key = int(at - at % 60), model
        self.own[key] = add_use(self.own[key], use) if key in self.own else use

    def count_request(self, event: e.Consulted | e.Filling, at: float) -> None:
        self.add_request(event.request, event, at)
        self.calls += 1

    def on_awaiting(self, event: e.AwaitingBudget, at: float) -> None:
        self.waiting_since[event.pool] = at

    def on_spent(self, event: e.Spent, at: float) -> None:
        self.spent = add_cost(self.spent, event.cost.usd, event.cost.tokens)
        if request := event.request:
            pool, before = self.requests[request].pool, self.paid.get(request, Cost())
            calls = self.prices.get(pool, Price()).calls + (request not in self.paid)
            paid = self.paid[request] = add_cost(before, event.cost.usd, event.cost.tokens)
            self.learn({pool: Price(min(calls, SAMPLE), paid.usd, paid.tokens)})
            self.own_prices[pool] = most_of(Use(paid.usd, paid.tokens), self.own_prices.get(pool, Use()))
            if event.cost.usd or event.cost.tokens:
                self._use(at, event.model or "", Use(event.cost.usd, event.cost.tokens))

    def receive(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self.learn(allowance.prices)

    def learn(self, prices: dict[str, Price]) -> None:
        for pool, new in prices.items():
            old = self.prices.get(pool, new)
            highest = max(old.calls, new.calls), max(old.usd, new.usd), max(old.tokens, new.tokens)
            self.prices[pool] = Price(*highest)


def add_cost(cost: Cost, usd: float, tokens: int) -> Cost:
    # Money is rounded everywhere, so that ten times 0.1 is not more than a limit of 1.
    return Cost(round(cost.usd + usd, 9), cost.tokens + tokens)


def add_use(a: Use, b: Use, times: int = 1) -> Use:
    # Rounding is slow, and most calls are free.
    usd = a.usd + times * b.usd
    return Use(usd and round(usd, 9), a.tokens + times * b.tokens, a.runs + times * b.runs)


def most_of(*uses: Use) -> Use:
    return uses[0] if _are_equal(uses) else Use(*map(max, *map(astuple, uses)))


def least_of(*uses: Use) -> Use:
    return uses[0] if _are_equal(uses) else Use(*map(min, *map(astuple, uses)))


def _are_equal(uses: tuple[Use, ...]) -> bool:
    return uses.count(uses[0]) == len(uses)


def plus(a: Amounts, b: Amounts, times: int = 1) -> Amounts:
    usd = round(a.usd + times * b.usd, 9)
    return Amounts(a.steps + times * b.steps, a.calls + times * b.calls, usd, a.tokens + times * b.tokens)


def minus(a: Amounts, b: Amounts) -> Amounts:
    return plus(a, b, -1)


def at_least_zero(a: Amounts) -> Amounts:
    return Amounts(max(a.steps, 0), max(a.calls, 0), max(a.usd, 0.0), max(a.tokens, 0))
