"""The app under faults: a tool for each effect, and a planner that revises its plan."""

import asyncio
import os
import random
import secrets
from typing import Any

from chaos.ledger import Ledger
from chaos.orders import answer_of, steps_of
from chaos.triggered import PLAN, SOURCES
from planbus import App, Context, Continue, GiveUp, Plan, Retry, Step
from planbus.executor.admission import Admission

app = App("chaos")
ledger = Ledger(os.environ["CHAOS_LEDGER"])
# Every other release renames the steps, and has one more argument to `charge`.
SUFFIX = "_v2" * (int(os.environ["CHAOS_RELEASE"]) % 2)
for trigger, source in SOURCES.items():
    app.trigger(trigger, plan=PLAN, **source)


def _introduce(gate, bus, holder, *more, init=Admission.__init__, **named):
    """Whoever settles an unknown outcome has to know which process held the call."""
    ledger.note("executor", holder)
    init(gate, bus, holder, *more, **named)


Admission.__init__ = _introduce


async def dawdle(scale=1):
    await asyncio.sleep(random.uniform(0, 0.15) * scale)


@app.tool(effect="read")
async def look(name: str, size: int, busy: bool) -> str:
    ledger.note("look", name)
    if busy and len(ledger.find("look", name)) == 1:
        raise Retry("busy", after=0.5)
    await dawdle()
    return "x" * size


@app.tool(effect="write", idempotent=True)
async def count(name: str, counter: str, seen: str, ctx: Context) -> int:
    fact = await ctx.world.update(counter, lambda old: {"n": old["n"] + 1, "by": name}, default={"n": 0})
    ledger.note("wrote", name, key=counter, version=fact.version)
    await dawdle()
    pair = await ctx.world.put_many({f"{side}/{name}": {"n": 1, "by": name} for side in ("left", "right")})
    for key, fact in pair.items():
        ledger.note("wrote", name, key=key, version=fact.version)
    if None in (await ctx.world.get_many(pair)).values():
        ledger.note("stale", name)
    return len(seen)


async def act(tool, name, usd):
    """Nearly all charges are quick, so they are direct calls. The other effects go through the queue."""
    ledger.note("start", name, tool=tool, usd=usd)
    scale = 0.03 if tool == "charge" and random.random() < 0.97 else 1
    await dawdle(scale)
    ledger.note("effect", name, tool=tool, usd=usd, receipt=(receipt := secrets.token_hex(6)))
    await dawdle(scale)
    return receipt


if SUFFIX:

    @app.tool(effect="write")
    async def charge(name: str, usd: int, memo: str = "") -> str:
        return await act("charge", name, usd)

else:

    @app.tool(effect="write")
    async def charge(name: str, usd: int) -> str:
        return await act("charge", name, usd)


@app.tool(effect="read")
async def echo(x: Any = None) -> Any:
    return x


@app.tool(effect="irreversible")
async def mail(name: str, usd: int, body: str) -> str:
    return await act("mail", name, usd)


@app.tool(effect="irreversible")
async def wire(name: str, usd: int) -> str:
    return await act("wire", name, usd)


@app.planner
async def plan(state):
    await dawdle()
    if state.failures:
        return GiveUp(", ".join(f"{step}: {failure.code}" for step, failure in state.failures.items()))
    first, *rest = [Step(**step) for step in steps_of(state.input, SUFFIX)]
    if first.id not in state.results:
        return Plan([Step(first.id, first.tool, first.args, observe=True)])
    return Continue() if rest[0].id in state.results else Plan(rest, answer=answer_of(state.input, SUFFIX))
