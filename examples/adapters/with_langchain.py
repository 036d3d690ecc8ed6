from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from shop import INSTRUCTIONS, MODEL, Shop

import planbus


@tool
def look_up(order: int, runtime: ToolRuntime[Shop]) -> str:
    """Look an order up."""
    return runtime.context.describe(order)


@tool
def refund(order: int, runtime: ToolRuntime[Shop]) -> str:
    """Refund an order."""
    return runtime.context.refund(order)


agent = create_agent(f"openai:{MODEL}", [look_up, refund], system_prompt=INSTRUCTIONS, context_schema=Shop)

app = planbus.App("shop")
app.agent(agent, effects={"look_up": "read"}, deps=lambda principal: Shop(principal["tenant"]))
