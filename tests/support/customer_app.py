"""An app that leaves a customer's words in every place that planbus stores anything."""

import asyncio
import os
import time
from pathlib import Path

from planbus import Answer, App, Context, Plan, Step, SyncContext


def customer_app():
    app = App("crm")
    app.declare("opinions/*", rule="person")
    app.trigger("welcome", fact="customers/*/profile", plan={"steps": [], "answer": "${input.trigger.value}"})

    @app.tool(effect="write")
    async def record(text: str, ctx: Context) -> str:
        large, tenant = f"{text} " * 60_000, ctx.principal["tenant"]
        ctx.stream(text)
        await ctx.once("small", lambda: text)
        await ctx.once("large", lambda: large + "once")
        await ctx.run_world.put("notes", large)
        await ctx.world.put(f"customers/{tenant}/profile", {"said": text})
        await ctx.world.put(f"customers/{tenant}/{text}", large)
        await ctx.world.update("visits", lambda count: count + 1, default=0)
        return large

    @app.tool(effect="write")
    async def differ(text: str, ctx: Context) -> None:
        for world in ctx.world, ctx.run_world:
            for author in "ab":
                await world.propose(f"opinions/{ctx.principal['tenant']}/mood", text + author, author=author)

    @app.tool(effect="irreversible")
    async def mail(text: str) -> str:
        return text

    @app.tool(effect="write")
    async def reserve(text: str) -> str:
        return text

    @app.tool(effect="write")
    def linger(text: str, folder: str, ctx: SyncContext) -> str:
        """Ignores a cancel, and stores all that it can afterwards."""
        Path(folder, "started").touch()
        deadline = time.monotonic() + 120
        while not Path(folder, "go").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        ctx.run_world.put("late", text)
        ctx.world.put(f"customers/{ctx.principal['tenant']}/late", text)
        ctx.once("late", lambda: text)
        Path(folder, "wrote").write_text(str(os.getpid()))
        return f"{text} " * 60_000

    @app.tool(effect="read", timeout=600)
    async def sleep(text: str) -> None:
        await asyncio.sleep(600)

    @app.planner
    async def plan(state):
        tool, _, text = state.goal.partition(" ")
        if tool == "say":
            return Answer(f"You said {text}")
        return Plan([Step("s", tool, {"text": text})], answer="${s}")

    return app


app = customer_app()
