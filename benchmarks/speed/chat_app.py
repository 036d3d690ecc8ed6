"""The app that chat.py talks to: a shop's assistant, with a model for its planner."""

import asyncio
import os

from planbus import App, ModelPlanner

TOOL_S = 0.05
#: The variable that holds the provider's address.
PROVIDER = "BENCH_PROVIDER_URL"

app = App("shop")


@app.tool(effect="read")
async def track_order(order: str) -> dict[str, str]:
    """Say where an order is."""
    await asyncio.sleep(TOOL_S)
    return {"order": order, "status": "shipped"}


@app.tool(effect="write")
async def cancel_order(order: str) -> dict[str, str]:
    """Cancel an order that has not been shipped."""
    await asyncio.sleep(TOOL_S)
    return {"order": order, "status": "cancelled"}


if url := os.environ.get(PROVIDER):
    instructions = "You are a shop's assistant. Look an order up before you say anything about it."
    app.planner(ModelPlanner(f"openai:bench,url={url},price=1/4", instructions=instructions))
