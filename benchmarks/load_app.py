"""The app of the benchmarks of overload and growth. With TOOLS set, it has that many more tools."""

import os
from typing import Any

from planbus import Answer, App, Intent, State

app = App(os.environ.get("APP", "default"))


@app.tool(effect="read")
async def echo(x: Any = None) -> Any:
    return x


@app.tool(effect="read")
def text(size: int, seed: int = 0) -> str:
    return f"{seed:10}" * (size // 10)


@app.tool(effect="irreversible")
async def mail(to: int, body: str = "") -> int:
    """Waits for an approval."""
    return len(body)


@app.planner
def plan(state: State) -> Intent:
    return Answer(state.goal)


async def numbered(x: int) -> int:
    return x


for number in range(int(os.environ.get("TOOLS", 0))):
    app.tool(name=f"t{number}", effect="read")(numbered)
