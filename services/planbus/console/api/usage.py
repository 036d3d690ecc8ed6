"""What was spent, and how much of each budget is used."""

from msgspec.structs import replace

from planbus.client.filters import run_filter
from planbus.client.usage import read_usage
from planbus.console.access import READER
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, Routes
from planbus_schemas.budgets import BudgetUse, Usage

routes = Routes()


@routes.get(f"{STABLE}/usage", READER)
async def get_usage(
    backend: Backend,
    tenant: str | None = None,
    app: str | None = None,
    since: str | None = None,
    until: str | None = None,
) -> Usage:
    """Get spending by tenant, app and model, and the budgets: what `planbus usage --json` prints.

    With no `since`, it is of this month.
    """
    asked = run_filter(principal=None if tenant is None else {"tenant": tenant}, app=app)
    tenant, identity = backend.caller.narrowed(asked).principal.get("tenant"), backend.caller.identity
    usage = await read_usage(backend.bus, tenant=tenant, app=app, since=since, until=until)

    def is_shown(budget: BudgetUse) -> bool:
        # One of the namespace counts every app. A tenant may still see its own.
        if budget.app is None:
            return identity.apps is None or identity.tenant is not None
        return identity.reaches_app(budget.app)

    spending = [each for each in usage.spending if identity.reaches_app(each.app)]
    return replace(usage, spending=spending, budgets=list(filter(is_shown, usage.budgets)))
