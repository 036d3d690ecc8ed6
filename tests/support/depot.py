"""An app that leaves every kind of data in a store, and notes what its tools did."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

from planbus import Answer, App, Context, Plan, Step, StorageFull
from support.parts import stored
from support.services import eventually

LARGE = "0123456789" * 30_000


def depot():
    """`app.did` lists the side effects. `hold` returns once `app.gate` is set."""
    app = App()
    app.did, app.gate = [], asyncio.Event()

    @app.tool(effect="read")
    async def echo(text: str) -> str:
        return text

    @app.tool(effect="read")
    async def large() -> str:
        return LARGE

    @app.tool(effect="write")
    async def charge(name: str) -> str:
        app.did.append(name)
        return name

    @app.tool(effect="write")
    async def hold(name: str) -> str:
        app.did.append(name)
        await app.gate.wait()
        return name

    @app.tool(effect="read")
    async def wait() -> str:
        await app.gate.wait()
        return "waited"

    @app.tool
    async def wire(name: str) -> str:
        app.did.append(name)
        return name

    @app.tool(effect="write")
    async def scribble(ctx: Context) -> int:
        await ctx.once("ticket", lambda: 7)
        await ctx.run_world.put("scratch", 1)
        return (await ctx.world.update("scribbles", lambda n: n + 1, default=0)).version

    @app.planner
    async def plan(state):
        """The goal is a tool, and its argument if it has one."""
        if state.reason != "start":
            return Answer("gave up")
        tool, _, name = state.goal.partition(" ")
        return Plan([Step("only", tool, {"name": name} if name else {})], answer="${only}")

    return app


def chain(*steps):
    """Each step is a tool and its name, as in "charge a", or a dict. Each waits for the one before."""
    listed = []
    for number, step in enumerate(steps):
        if isinstance(step, str):
            tool, _, name = step.partition(" ")
            step = {"tool": tool, "args": {"text" if tool == "echo" else "name": name} if name else {}}
        listed.append({"id": f"s{number}", "after": [f"s{number - 1}"] if number else [], **step})
    return {"steps": listed, "answer": f"${{s{len(steps) - 1}}}"}


AREAS = ("log", "run", "claim", "blob", "timer", "question", "world", "inbox", "call")


async def subjects_in(bus):
    """All that the namespace stores of runs and facts, without the prefix."""
    return [each.subject.split(".", 2)[2] for area in AREAS for each in await stored(bus, area)]


async def fill_up(client):
    """Store junk until not a byte more fits."""
    for size in 50_000, 500, 1:
        with contextlib.suppress(StorageFull):
            for _ in range(2000):
                await client._bus.js.store(
                    client._bus.subjects.of("blob", "ballast", str(time.time())), b"x" * size
                )


async def purge_keys(bus, run_id):
    """What deleting a run does to the world, for a run that has no log."""
    await bus.purger._purge(await bus.purger._find(bus.purger._bulk(run_id)))


def wind_on(monkeypatch, seconds):
    """Set retention's clock ahead, and no other."""
    monkeypatch.setattr("planbus.router.retention.time", SimpleNamespace(time=lambda: time.time() + seconds))


async def question_of(run, kind):
    async def find():
        return next((each for each in (await run.status()).questions if each.kind == kind), None)

    return await eventually(find)
