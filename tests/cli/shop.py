"""The app that the command's tests run. Each call with an effect leaves a line in ./calls."""

import asyncio
import os
import subprocess
import time
from pathlib import Path
from typing import Any

from planbus import Answer, App, Context, GiveUp, Plan, Retry, Step, SyncContext, ToolError

app = App()


def mark(text):
    with open("calls", "a", encoding="utf-8") as calls:
        calls.write(f"{text}\n")


@app.tool(effect="write")
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    mark(f"add {a}")
    return a + b


@app.tool(effect="read")
async def echo(value: Any = None) -> Any:
    if value == "bad":
        raise ToolError("[bold]no[/bold] \x1b[2J\u202e good")
    return value


@app.tool(effect="read")
def noisy() -> str:
    print("printed by the tool")
    subprocess.run(["echo", "printed by its child"], check=True)
    return "quiet"


@app.tool(effect="read")
def busy() -> None:
    raise Retry("try later", after=0)


@app.tool
def send(text: str) -> str:
    mark(f"send {text}")
    return "sent"


@app.tool(effect="read")
def ask(kind: str, ctx: SyncContext) -> Any:
    return ctx.ask("Which one?", {"type": kind})


@app.tool(effect="write")
def hold() -> str:
    mark("hold")
    while not os.path.exists("go"):
        time.sleep(0.02)
    return "held"


@app.tool(effect="write")
def crash() -> None:
    raise RuntimeError("half done")


@app.tool(effect="read")
async def tick(ctx: Context) -> None:
    while not Path("go").exists():
        await ctx.progress("chewing", done=3, total=7)
        await asyncio.sleep(0.02)
    mark("ticked")


@app.check
def no_spam(plan):
    if any(step.args.get("text") == "spam" for step in plan.steps):
        return "spam is not sent"


@app.planner
def plan(state):
    if not state.goal:
        return GiveUp("there is no goal to plan for")
    if "fetch" in state.results:
        return Answer({"text": state.results["fetch"], "goal": state.goal})
    return Plan([Step("fetch", "echo", {"value": state.goal if state.failures else "bad"})])
