"""An app whose `ship` fails until the test mends it, for tests of listings and bulk actions."""

import planbus
from support.story import plan, step

ORDER = plan(step("pay", "charge", {"usd": 5}), step("send", "ship", after=["pay"]), answer="${send}")
LOOKUP = plan(step("look", "look"), answer="${look}")


def refund(usd, to="01234"):
    return plan(step("back", "refund", {"usd": usd, "to": to}), answer="${back}")


def billing(name="default"):
    app = planbus.App(name)
    app.did, app.broken = [], True

    @app.tool(effect="write")
    async def charge(usd: int) -> str:
        app.did.append(f"charge {usd}")
        return "paid"

    @app.tool(effect="read")
    async def ship() -> str:
        if app.broken:
            raise planbus.ToolError("the depot is down")
        return "shipped"

    @app.tool(effect="read")
    async def look() -> str:
        return "seen"

    @app.tool(effect="irreversible")
    async def refund(usd: int, to: str) -> str:
        app.did.append(f"refund {usd} to {to}")
        return "refunded"

    return app


async def ended(client, run_id, plan, tenant="acme", **more):
    run = await client.submit(plan=plan, run_id=run_id, **{"principal": {"tenant": tenant}, **more})
    await run.result(30)
    return run


async def asking(client, run_id, plan, tenant="acme"):
    run = await client.submit(plan=plan, run_id=run_id, principal={"tenant": tenant})
    async for question in client.questions():
        if question.run_id == run_id:
            return run


def ids(runs):
    return [run.run_id for run in runs]
