"""Reads the ledger: what was spent by tenant, app and model, and how much of each budget is used."""

import asyncio
import time

from planbus.client.filters import When, run_filter
from planbus.policy.ledger import Ledger, group_for, window_at
from planbus.policy.policy import Policy
from planbus.runs.usage import add_use
from planbus_bus.bus import Bus
from planbus_schemas.budgets import BudgetUse, Spend, Usage, Use
from planbus_schemas.names import TENANT

# An entry is stored by one router's clock, and its `spending` may be timed by another's.
_SKEW_SECONDS = 3600
# A console reads this for one caller while it serves the others.
_ENTRIES_AT_ONCE = 256


async def read_usage(
    bus: Bus,
    *,
    tenant: str | int | None = None,
    app: str | None = None,
    since: When | None = None,
    until: When | None = None,
) -> Usage:
    """With no `since`, it is of this month. With `tenant`, it shows nothing of any other."""
    only = run_filter(
        principal=None if tenant is None else {TENANT: tenant}, app=app, since=since, until=until
    )
    return await _read(bus, only.principal.get(TENANT), only.app, only.since, only.until)


async def _read(
    bus: Bus, tenant: str | None, app: str | None, since: float | None, until: float | None
) -> Usage:
    await bus.registry.refresh()
    policies = {
        owner: Policy.parse(stored.policy)
        for owner, stored in bus.registry.policies.items()
        if not (stored.policy is None or stored.lapsed or (app and owner not in (None, app)))
    }
    now, ledger = time.time(), Ledger(each.window for policy in policies.values() for each in policy.budgets)
    since = window_at("month", now)[0] if since is None else since
    earliest = min([since, *(window_at(each, now)[0] for each in ledger.windows)])
    position = await bus.usage.position_at(earliest - _SKEW_SECONDS)
    async for _, nonce, entry in bus.usage.read(position):
        if tenant in (None, entry.tenant):
            ledger.put(nonce, entry)
            if len(ledger.entries) % _ENTRIES_AT_ONCE == 0:
                await asyncio.sleep(0)
    totals: dict[tuple[str, str, str], Use] = {}
    for entry in ledger.entries.values():
        for each in entry.spending if app in (None, entry.app) else ():
            # `at` is the start of the minute.
            if (
                each.at + 60 > since
                and (until is None or each.at < until)
                and (each.used.usd or each.used.tokens)
            ):
                key = entry.tenant, entry.app, each.model
                totals[key] = add_use(totals.get(key, Use()), each.used)
    spending = [
        Spend(tenant=name or None, app=spender, model=model or None, usd=use.usd, tokens=use.tokens)
        for (name, spender, model), use in sorted(totals.items())
    ]
    return Usage(since=since, until=until, spending=spending, budgets=_budgets(policies, ledger, tenant, now))


def _budgets(
    policies: dict[str | None, Policy], ledger: Ledger, tenant: str | None, now: float
) -> list[BudgetUse]:
    """The budgets of a principal with only a tenant, since the ledger has only digests of other keys."""
    found: dict[object, BudgetUse] = {}
    tenants = (
        [tenant] if tenant is not None else sorted({each.tenant for each in ledger.entries.values()}) or [""]
    )
    for owner, policy in policies.items():
        for name in tenants:
            principal = {TENANT: name} if name else {}
            for cap in policy.caps(principal):
                if cap.per == TENANT or (cap.per is None and tenant is None):
                    balance = ledger.balance(cap, group := group_for(cap, principal), now)
                    found[group, cap] = BudgetUse(
                        rule=cap.rule,
                        app=owner,
                        per=cap.per,
                        tenant=group[1] or None,
                        window=cap.window,
                        unit=cap.unit,
                        limit=cap.limit,
                        used=balance.used,
                        reserved=balance.reserved,
                        resets_at=window_at(cap.window, now)[1],
                    )
    return list(found.values())
