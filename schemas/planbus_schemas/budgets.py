"""How runs share budgets and pools."""

from msgspec import Struct


class Quota(Struct, frozen=True, omit_defaults=True):
    """Limits on one pool, for all the runs whose principal has this `value` under the key `per`."""

    per: str
    value: str
    concurrency: int | None = None
    rate: float | None = None


class Amounts(Struct, frozen=True, omit_defaults=True):
    """An amount of each of the limits that a run shares with its child runs."""

    steps: int = 0
    calls: int = 0
    usd: float = 0.0
    tokens: int = 0


class Price(Struct, frozen=True, omit_defaults=True):
    """The most that one call of a pool has cost, among this many `calls`."""

    calls: int = 0
    usd: float = 0.0
    tokens: int = 0


class Demand(Struct, frozen=True, omit_defaults=True):
    """Calls of one pool that wait for budget. `usd` and `tokens` are the plan's estimate for each."""

    pool: str
    usd: float = 0.0
    tokens: int = 0
    # 1 if each call begins a step, and 0 for retries and requests to a planner.
    steps: int = 0
    count: int = 1


class Allowance(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a parent lets a child run use. `given` is a total, so only the highest `number` counts."""

    number: int = 0
    given: Amounts = Amounts()
    # Steps and calls are scarce: the child is to give back those that it is not using.
    recall: bool = False
    # The pool of one call that may start now, though `given` does not cover it.
    overdraft: str | None = None
    # The limits of the run that a client submitted, and what the calls of its whole tree have cost.
    usd: float | None = None
    tokens: int | None = None
    prices: dict[str, Price] = {}


class Account(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A child run's use of its allowance. `heard` is the number of the last allowance that it received."""

    heard: int = 0
    # A total. It goes down by what the child has used beyond its allowance.
    returned: Amounts = Amounts()
    # What it has reserved beyond its allowance. No other call may use that when it comes free.
    overdrawn: Amounts = Amounts()
    # A call whose price nobody knows is under way, in the child or below it.
    unpriced: bool = False
    demands: tuple[Demand, ...] = ()
    # The demands lack steps or calls, and not only money.
    short: bool = False
    prices: dict[str, Price] = {}


class Use(Struct, frozen=True, omit_defaults=True):
    """An amount of each unit that a policy's budget may have."""

    usd: float = 0.0
    tokens: int = 0
    runs: int = 0


class Spending(Struct, frozen=True, omit_defaults=True):
    """What a run used from the time `at` on, within that minute or, if it is long past, that hour."""

    at: int
    used: Use
    # Empty for what its tools reported.
    model: str = ""


class RunUsage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One run's entry in the namespace's ledger: its totals, without those of its child runs."""

    # Its writer's time, and how many records of the run's log it accounts for.
    at: float = 0.0
    records: int = 0
    app: str = ""
    tenant: str = ""
    # For each other key that a budget is `per`, a digest of the principal's value.
    groups: dict[str, str] = {}
    spending: tuple[Spending, ...] = ()
    # By pool, the most that one of its calls has cost.
    prices: dict[str, Use] = {}
    # For its calls under way. Only with a reservation or a probe does the entry name its run, for audits.
    reserved: Use = Use()
    # By pool, when it started a call whose price nobody knew.
    probes: dict[str, float] = {}
    run_id: str | None = None


class Spend(Struct, frozen=True, kw_only=True):
    """`model` is None for what tools reported."""

    tenant: str | None
    app: str
    model: str | None
    usd: float
    tokens: int


class BudgetUse(Struct, frozen=True, kw_only=True):
    """One unit of a budget in its present window. `app` has it in its policy, or else the namespace."""

    rule: str
    app: str | None
    per: str | None
    tenant: str | None
    window: str
    unit: str
    limit: float
    used: float
    reserved: float
    resets_at: float


class Usage(Struct, frozen=True, kw_only=True):
    since: float
    until: float | None
    spending: list[Spend]
    budgets: list[BudgetUse]
