"""A run's entry in the ledger, as a function of its state."""

from collections.abc import Sequence

from msgspec.structs import replace

from planbus.policy.budgets import Balances, Cap
from planbus.policy.ledger import group_for
from planbus.router.core.balances import reservations_of
from planbus.runs.state import Run
from planbus.runs.usage import NO_USE, add_use, most_of
from planbus_schemas.budgets import RunUsage, Spending, Use
from planbus_schemas.names import TENANT, principal_value

_HOUR = 3600


def entry_of(run: Run, caps: Sequence[Cap], balances: Balances) -> RunUsage:
    """It is empty for a run that no budget counts and that has cost nothing, so most runs store none."""
    under_way, usage, principal = reservations_of(run, balances), run.usage, run.submission.principal
    holds = bool(under_way.probes) or under_way.reserved != NO_USE
    if not (
        holds
        or (caps and usage.own_prices)
        or (usage.own and any(cap.unit == "runs" for cap in caps))
        or any(use.usd or use.tokens for use in usage.own.values())
    ):
        return RunUsage()
    return RunUsage(
        app=run.app,
        tenant=principal_value(principal, TENANT),
        groups=dict([group_for(cap, principal) for cap in caps if cap.per not in (None, TENANT)]),
        spending=_spending(run),
        prices=dict(usage.own_prices),
        reserved=under_way.reserved,
        probes=under_way.probes,
        run_id=run.id if holds else None,
    )


def _spending(run: Run) -> tuple[Spending, ...]:
    """Minutes before the last hour with any use are merged, which bounds the entry of a long run."""
    last, _ = max(run.usage.own, default=(0, ""))
    merged: dict[tuple[int, str], Use] = {}
    for (at, model), use in run.usage.own.items():
        key = at if at // _HOUR == last // _HOUR else at - at % _HOUR, model
        merged[key] = add_use(merged.get(key, NO_USE), use)
    return tuple([Spending(at, use, model) for (at, model), use in sorted(merged.items())])


def total_of(entry: RunUsage) -> Use:
    total = Use()
    for each in entry.spending:
        total = add_use(total, each.used)
    return total


def settled(stored: RunUsage, entry: RunUsage) -> RunUsage:
    """`entry`, but with any spending that only `stored` has: a log may be deleted, or restored."""
    had, has = total_of(stored), total_of(entry)
    if most_of(had, has) == has:
        return replace(entry, groups=stored.groups | entry.groups) if entry != RunUsage() else entry
    return replace(
        stored, at=0.0, records=0, reserved=entry.reserved, probes=entry.probes, run_id=entry.run_id
    )


def raised(stored: RunUsage, entry: RunUsage, run_id: str) -> RunUsage:
    """What to store before a turn that may yet be dropped: more is reserved, and nothing is settled."""
    more = add_use(add_use(total_of(entry), total_of(stored), -1), entry.reserved)
    return replace(
        entry,
        groups=stored.groups | entry.groups,
        spending=stored.spending,
        prices=stored.prices,
        reserved=most_of(stored.reserved, more),
        probes=stored.probes | entry.probes,
        run_id=run_id,
    )
