"""Prints spending and budgets as two tables."""

from planbus.cli import output
from planbus.cli.render.pages import emit_table
from planbus.common.cost import dollars
from planbus.policy.budgets import amount_text
from planbus.policy.ledger import utc_text
from planbus_schemas.budgets import BudgetUse, Usage


def show(usage: Usage, *, json: bool) -> None:
    if json:
        return output.emit_json(usage)
    period = f"since {utc_text(usage.since)}" + (f", until {utc_text(usage.until)}" if usage.until else "")
    if spending := usage.spending:
        rows = [(it.tenant or "-", it.app, it.model or "(tools)", it.usd, it.tokens) for it in spending]
        rows.append(("total", "", "", sum(it.usd for it in spending), sum(it.tokens for it in spending)))
        lines = ([*names, dollars(usd), f"{tokens:,}"] for *names, usd, tokens in rows)
        output.note(f"Spending {period}:")
        emit_table(["TENANT", "APP", "MODEL", "USD", "TOKENS"], lines)
    else:
        output.note(f"Nothing was spent {period}.")
    if usage.budgets:
        output.emit("")
        emit_table(["TENANT", "BUDGET", "USED", "RESERVED", "RESETS", "POLICY"], map(_row, usage.budgets))


def _row(each: BudgetUse) -> list[str]:
    limit, used, reserved = (
        amount_text(each.unit, value) for value in (each.limit, each.used, each.reserved)
    )
    tenant = each.tenant or ("-" if each.per else "(all)")
    rule = f"{each.rule} of app {each.app}" if each.app else each.rule
    return [tenant, f"{limit} per {each.window}", used, reserved, utc_text(each.resets_at), rule]
