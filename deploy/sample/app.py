"""An order is packed item by item, and shipped once someone approves. The goal lists the items."""

import asyncio

from planbus import App, Context, Intent, Plan, State, Step, literal

app = App("orders")


@app.tool(effect="write", idempotent=True, timeout=60)
async def pack(item: str) -> str:
    """Stands in for slow work, so that a long order makes a backlog."""
    await asyncio.sleep(1)
    return f"box of {item}"


@app.tool(effect="irreversible", timeout=60)
async def ship(boxes: list[str], ctx: Context) -> str:
    """Add the boxes to the count in the world model."""
    await ctx.world.update("shipped", lambda count: count + len(boxes), default=0)
    return f"Shipped {len(boxes)} boxes."


@app.planner
def plan(state: State) -> Intent:
    items = literal((state.goal or "").split())
    return Plan(
        steps=[
            Step(id="boxes", tool="pack", for_each=items, args={"item": "${item}"}),
            Step(id="ship", tool="ship", args={"boxes": "${boxes}"}),
        ],
        answer="${ship}",
    )
