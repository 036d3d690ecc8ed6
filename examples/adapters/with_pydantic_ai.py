from pydantic_ai import Agent, RunContext
from shop import INSTRUCTIONS, MODEL, Shop

import planbus

agent = Agent(f"openai-chat:{MODEL}", instructions=INSTRUCTIONS, deps_type=Shop)


@agent.tool
def look_up(ctx: RunContext[Shop], order: int) -> str:
    """Look an order up."""
    return ctx.deps.describe(order)


@agent.tool
def refund(ctx: RunContext[Shop], order: int) -> str:
    """Refund an order."""
    return ctx.deps.refund(order)


app = planbus.App("shop")
app.agent(agent, effects={"look_up": "read"}, deps=lambda principal: Shop(principal["tenant"]))
