"""The app of the benchmarks of operation: parked runs, the soak, scaling and fairness."""

import asyncio
import os
import time

from planbus import Answer, App, Context, Intent, Plan, Retry, State, Step

app = App()


@app.tool(effect="read")
async def add(n: int) -> int:
    return n + 1


@app.tool(effect="irreversible")
async def sign(n: int) -> int:
    """Parks its run until someone approves."""
    return n + 1


@app.tool(effect="write")
async def nap(seconds: float) -> int:
    """Gives the id of the process that served it."""
    await asyncio.sleep(seconds)
    return os.getpid()


@app.tool(effect="write")
async def stamp(seconds: float) -> float:
    """Gives the time at which it started."""
    began = time.time()
    await asyncio.sleep(seconds)
    return began


@app.tool(effect="read")
def text(size: int) -> str:
    return "x" * size


@app.tool(effect="write")
async def note(ctx: Context, n: int) -> int:
    """Fails at first, and leaves a claim, a `once` and a key of its run."""
    await ctx.once("ticket", lambda: n)
    if await ctx.run_world.get("tried") is None:
        await ctx.run_world.put("tried", True)
        raise Retry("not yet", after=0.1)
    return n + 1


@app.planner
def plan(state: State) -> Intent:
    if "add" in state.results:
        return Answer(state.results["add"])
    return Plan([Step("add", "add", {"n": int(state.goal)})])
