from agents import Agent, RunContextWrapper, function_tool, set_default_openai_api
from shop import INSTRUCTIONS, MODEL, Shop

import planbus

set_default_openai_api("chat_completions")


@function_tool
def look_up(ctx: RunContextWrapper[Shop], order: int) -> str:
    """Look an order up."""
    return ctx.context.describe(order)


@function_tool
def refund(ctx: RunContextWrapper[Shop], order: int) -> str:
    """Refund an order."""
    return ctx.context.refund(order)


agent = Agent(name="Support", instructions=INSTRUCTIONS, model=MODEL, tools=[look_up, refund])

app = planbus.App("shop")
app.agent(agent, effects={"look_up": "read"}, deps=lambda principal: Shop(principal["tenant"]))
