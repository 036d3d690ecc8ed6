"""Tools that note each start and end in a ledger, and that wait at gates which a test opens."""

import json
import os
import time
from pathlib import Path

from planbus import Answer, App, Context, Plan, Retry, Step, SyncContext

app = App()
FOLDER = Path(os.environ.get("LEDGER", "."))


def note(event, name, ctx=None):
    entry = {"event": event, "name": name, "pid": os.getpid(), "at": time.time()}
    with (FOLDER / "ledger.jsonl").open("a") as ledger:
        ledger.write(json.dumps(entry | {"key": ctx and ctx.idempotency_key}) + "\n")


def work(name, seconds, gated, ctx):
    note("start", name, ctx)
    time.sleep(seconds)
    deadline = time.time() + 60
    while gated and not (FOLDER / f"gate-{name}").exists() and time.time() < deadline:
        time.sleep(0.01)
    note("end", name, ctx)
    return name


def register(tool, **options):
    @app.tool(name=tool, **options)
    def plain(name: str, ctx: SyncContext, seconds: float = 0, gated: bool = False) -> str:
        return work(name, seconds, gated, ctx)


register("read", effect="read")
register("upsert", effect="write", idempotent=True)
register("charge", effect="write")
register("hasty", effect="write", timeout=0.3)
register("wire", effect=os.environ.get("WIRE_EFFECT", "irreversible"))


@app.tool(effect="write")
async def blocking(name: str, ctx: Context, seconds: float = 0) -> str:
    return work(name, seconds, False, ctx)


@app.tool(effect="read")
async def add(a: int, b: int = 1) -> int:
    return a + b


@app.tool(effect="write")
def interview(name: str, ctx: SyncContext) -> list[str]:
    def reserve():
        note("effect", name, ctx)
        return f"ticket-{os.getpid()}"

    ticket = ctx.once("reserve", reserve)
    return [ticket, ctx.ask(f"first for {name}?"), ctx.ask(f"second for {name}?")]


@app.tool(effect="write")
def one_question(name: str, ctx: SyncContext) -> str:
    note("start", name, ctx)
    return ctx.ask(f"what for {name}?", {"type": "string"})


@app.tool(effect="read")
def api(name: str, busy_for: float = 0) -> str:
    """Answers "429, Retry-After" the first time, if `busy_for` is set."""
    note("start", name)
    if busy_for and not (mark := FOLDER / f"told-{name}").exists():
        mark.touch()
        raise Retry("429 Too Many Requests", after=busy_for)
    return name


if os.environ.get("WITH_PLANNER"):

    @app.planner
    def plan(state):
        if state.reason == "start":
            return Plan([Step("pay", "wire", {"name": "pay"})])
        note("planner", state.reason)
        if (FOLDER / "planner-is-broken").exists():
            raise RuntimeError("the planner is broken")
        return Answer(state.results["pay"])
