"""The app that the executors serve. Its tools write to the ledger, which is their `ctx.deps`."""

import asyncio
import contextlib
from functools import cache

from planbus import App, Context, Retry, ToolError
from planbus.app.context import Asking
from planbus.hosting.app import definition_of
from simulator.ledger import work_of
from simulator.scripts import APP, MAX_ATTEMPTS, check, planner

TIMEOUT = 5.0
#: The process that hosts the app for one run, as `run --app` does.
COMMAND = "executor-command"
#: By executor, the most that its grant lets `pay` pay. Policy denies what is above `DENIED_USD`.
GRANTED_USD = {"executor-a": 100, "executor-b": 500, COMMAND: 500}
DENIED_USD = 800
#: What each call with a side effect reports with `ctx.spend`.
PRICE = 0.1
TALLIES = ("tally/0", "tally/1")
PAIR = ("pair/left", "pair/right")


def grant_of(executor):
    bound = {"args": {"properties": {"usd": {"maximum": GRANTED_USD[executor]}}}}
    return {"tools": {name: {} for name in definition_of(shop(False)).tools} | {"pay": bound}}


@contextlib.contextmanager
def _entry(ctx, tool, args, effect, idempotent):
    # Tools are not told their call's id. The ledger uses it only to name the attempt.
    call = ctx._scope.backend._call.id
    start = ctx.deps.begin(asyncio.get_running_loop(), tool, args, effect, idempotent, call)
    end = "broke off"
    try:
        yield start
        end = "returned"
    except (Retry, ToolError, Asking):
        end = "nothing happened"
        raise
    finally:
        ctx.deps.finish(start, end)


async def _misbehave(ctx, start, flaw):
    attempt = len(ctx.deps.of(start.work, start.tool))
    first = attempt == 1
    if flaw == "retry, then crash":
        flaw = "retry always" if attempt < MAX_ATTEMPTS else "crash always"
    if flaw == "retry always" or (flaw == "retry" and first):
        raise Retry("busy")
    if flaw == "error" or (flaw == "crash, then error" and not first):
        raise ToolError("refused")
    if flaw == "ask":
        await ctx.ask("Really?")
    elif flaw == "replan":
        ctx.replan("look at this")
    elif flaw == "crash always" or (flaw.startswith("crash") and first):
        start.took_effect = True
        raise RuntimeError("crashed after its effect")
    elif flaw == "overrun" and first:
        # Like a thread, it goes on when it is told to stop.
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(TIMEOUT + 1)
        await asyncio.sleep(1)


async def _note(ctx, start):
    ledger, token = ctx.deps, start.work
    ledger.writes[token] = f"{APP}:note", start.tag.partition("/")[0]
    await ctx.world.update(TALLIES[sum(token.encode()) % 2], lambda tokens: [*tokens, token], default=[])
    ledger.confirmed.add(token)
    await ctx.world.put_many(dict.fromkeys(PAIR, token))


async def _book(ctx, start):
    async def reserve():
        with _entry(ctx, "once", start.args, "write", False) as inner:
            inner.took_effect = True
            await asyncio.sleep(start.args.get("seconds", 0))

    await ctx.once("reserve", reserve)
    await ctx.ask("Window or aisle?")


async def _find_payment(ctx: Context, tag: str, take: int) -> str:
    work = work_of({"tag": tag, "take": take})
    for start in ctx.deps.of(work, "pay"):
        if start.took_effect:
            return start.receipt
    ctx.deps.releases[work] += 1
    raise ToolError("nothing was paid")


async def _echo(text: str) -> str:
    return text


def _add(app, name, effect, idempotent, body=None, **options):
    async def tool(
        ctx: Context, tag: str, take: int, seconds: float = 0, flaw: str = "", usd: int = 0
    ) -> str:
        args = {"tag": tag, "take": take, "seconds": seconds, "flaw": flaw, "usd": usd}
        with _entry(ctx, name, args, effect, idempotent) as start:
            if effect != "read":
                ctx.spend(usd=PRICE)
            await _misbehave(ctx, start, flaw)
            await asyncio.sleep(seconds / 2)
            if body:
                await body(ctx, start)
            start.took_effect = True
            await asyncio.sleep(seconds / 2)
            return start.receipt

    app.tool(name=name, effect=effect, idempotent=idempotent, timeout=TIMEOUT, **options)(tool)


@cache
def shop(upgraded):
    """In the upgraded app, `migrate` has become irreversible. Both run side by side."""
    app = App(APP)
    app.planner(planner)
    app.check(check)
    _add(app, "look", "read", True)
    app.tool(name="echo", effect="read")(_echo)
    _add(app, "put", "write", True)
    _add(app, "note", "write", True, _note)
    _add(app, "book", "write", True, _book)
    _add(app, "append", "write", False)
    _add(app, "pay", "write", False, settle=_find_payment)
    _add(app, "send", "irreversible", False)
    _add(app, "migrate", *(("irreversible", False) if upgraded else ("write", True)))
    return app
