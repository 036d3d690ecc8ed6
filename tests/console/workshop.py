"""An app that a model plans for, whose calls a test can keep open, and that has a trigger."""

import asyncio
from typing import Any

from planbus import App, Context, Plan, Step, ToolError

app = App("workshop")


@app.tool(effect="read")
async def echo(value: Any = None) -> Any:
    """Gives its value back."""
    return value


@app.tool(effect="read")
async def quote(part: str, ctx: Context) -> int:
    """Gives the price of a part."""
    if part != "bolt":
        raise ToolError(f"there is no {part}")
    ctx.spend(usd=0.25)
    return 7


@app.tool(effect="write", idempotent=True)
async def build(number: int, stops_at: int, ctx: Context) -> int:
    """From the number `stops_at` on, it works until its run is cancelled."""
    if number >= stops_at:
        while not ctx.cancelled:
            await ctx.progress("building")
            await asyncio.sleep(0.1)
        raise ToolError("it was stopped")
    return number


@app.tool(effect="write", idempotent=True)
async def scrap(number: int) -> None:
    """Takes a build back, but not those numbered 3 and 4."""
    if number in (3, 4):
        raise ToolError("it is welded on")


@app.tool(effect="read")
async def polish(number: int, ctx: Context) -> None:
    """The policy lets one call run at a time, and that one works until its run is cancelled."""
    while not ctx.cancelled:
        await ctx.progress("polishing")
        await asyncio.sleep(0.1)


@app.tool
async def refund_the_whole_order(usd: int, order: int = 17) -> int:
    """Pays money back."""
    return usd


COUNT = Plan([Step("count", "echo")], answer="counted")
app.trigger("restock", fact="stock/*", plan=COUNT, principal={"tenant": "stockist"})
