"""The apps of the recorded stores. Their waiting runs call these tools, so keep each one as it is."""

import asyncio

from planbus import Answer, App, Context, GiveUp, Plan, Step, ToolError
from support.agents import agent_for

LARGE = "large " * 50_000
# The paths of its large parts are so long that their list is a blob too.
FOLDERS = {"folder " * 2500: ["page " * 3300] * 4}
POLICY = {"rules": [{"tool": "wire", "review": "ask"}]}


def office():
    """`app.did` lists the side effects."""
    app = App()
    app.did = []
    app.declare("stock/*", schema={"type": "integer"}, rule="confidence")
    app.declare("owner", rule="person")

    @app.tool(effect="read")
    async def echo(text: str) -> str:
        return text

    @app.tool(effect="read")
    async def large() -> str:
        return LARGE

    @app.tool(effect="read")
    async def size(text: str) -> int:
        return len(text)

    @app.tool(effect="read")
    async def refuse() -> str:
        raise ToolError("it is closed")

    @app.tool(effect="write")
    async def charge(name: str) -> str:
        app.did.append(name)
        return name

    @app.tool
    async def wire(name: str) -> str:
        app.did.append(name)
        return name

    @app.tool
    async def file(text: str, folders: dict[str, list[str]]) -> bool:
        return (text, folders) == (LARGE, FOLDERS)

    @app.tool(effect="write")
    async def pause(seconds: float) -> None:
        await asyncio.sleep(seconds)

    @app.tool(effect="write")
    async def crash() -> str:
        raise OSError("the line went dead")

    @app.tool(effect="write")
    async def book(ctx: Context) -> str:
        ticket = await ctx.once("ticket", lambda: app.did.append("ticket") or "T7")
        await ctx.run_world.put("ticket", ticket)
        booked = await ctx.world.update("booked", lambda n: n + 1, default=0)
        return f"{ticket} {booked.value} {await ctx.ask('Which seat?')}"

    @app.planner
    async def plan(state):
        """The goal is a tool and its argument."""
        if "only" in state.results:
            return Answer(state.results["only"])
        if state.reason != "start":
            return GiveUp(str(state.reason))
        tool, name = state.goal.split()
        return Plan([Step("only", tool, {"name": name})])

    say = {"id": "say", "tool": "echo", "args": {"text": "${input.trigger.key}"}}
    app.trigger("restock", fact="low/*", plan={"steps": [say], "answer": "${say}"})
    return app


def shop(framework, url):
    """An agent of that framework, in an app of that name."""

    def lookup(order: int) -> str:
        """Look an order up."""
        return f"order {order} is shipped"

    def refund(order: int) -> str:
        """Refund an order."""
        return f"refunded {order}"

    app = App(framework)
    app.agent(agent_for(framework, url, lookup, refund), effects={"lookup": "read"})
    return app


def market():
    """For what tenants store: spending, a correction, a retry and a paused call."""
    app = App("market")

    @app.tool(effect="write")
    async def buy(usd: float, ctx: Context) -> float:
        if usd < 0:
            raise ToolError("it is not for sale")
        ctx.spend(usd=usd)
        return usd

    return app
