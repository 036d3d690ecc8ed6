"""An app whose tools use all that an executor can do. Two users serve it between them."""

import asyncio

from planbus import Answer, App, Context, Intent, Plan, State, Step

LARGE = 600_000

app = App("bank")
app.declare("balance/*", schema={"type": "integer"})
paid = []


@app.tool(effect="read")
async def statement(ctx: Context) -> str:
    """A value that travels in blobs."""
    ctx.progress("reading")
    return "s" * LARGE


@app.tool(effect="irreversible")
async def pay(ctx: Context, statement: str) -> int:
    """Pay once, and then ask."""
    receipt = await ctx.once("receipt", lambda: paid.append(len(statement)) or "r" * LARGE)
    await ctx.ask("Whose is it?")
    await ctx.world.put_many({"balance/ada": 5, "papers/ada": "p" * LARGE})
    return (
        len(receipt) + len((await ctx.world.get("papers/ada")).value) + len(await ctx.world.list("balance/"))
    )


@app.tool(effect="read")
async def linger(ctx: Context) -> None:
    """Run until interrupted."""
    await ctx.world.put("lingering", True)
    await asyncio.Event().wait()


@app.check
def never_twice(plan: Plan) -> str | None:
    return "it pays twice" if sum(step.tool == "pay" for step in plan.steps) > 1 else None


@app.planner
def plan(state: State) -> Intent:
    if "pay" in state.results:
        return Answer([state.results["pay"], state.results["read"]])
    return Plan(
        steps=[Step(id="read", tool="statement"), Step(id="pay", tool="pay", args={"statement": "${read}"})]
    )
