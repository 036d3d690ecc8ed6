"""Tools that make whatever calls to the world a plan lists, in each of the ways that a tool can run."""

import inspect
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from planbus import App, Context, PlanbusError, SyncContext

KINDS = ["async", "plain", "isolated", "isolated_async"]


def call(method, *args, **options):
    """`own` picks the run's keys, `take` ends a watch, and `catch` gives an error as the result."""
    return {"method": method, "args": args, "options": options}


def calling(id, kind, *calls, after=()):
    return {"id": id, "tool": kind, "args": {"calls": list(calls)}, "after": list(after)}


async def finished(client, *steps):
    """The report of a run of these steps. Its answer is the last one's result."""
    run = await client.submit(plan={"steps": list(steps), "answer": f"${{{steps[-1]['id']}}}"})
    await run.result(30)
    return await run.status()


async def results(client, kind, *calls):
    report = await finished(client, calling("a", kind, *calls))
    assert report.status == "succeeded", report.error
    return report.answer


def _begin(ctx, method, args, options):
    world = ctx.run_world if options.get("own") else ctx.world
    args = [*args, lambda n: n + 1] if method == "update" else args
    return getattr(world, method)(
        *args, **{k: v for k, v in options.items() if k not in ("own", "take", "catch")}
    )


def _caught(each, error):
    if not each["options"].get("catch"):
        raise error
    return {"error": type(error).__name__, "message": str(error)}


def plain(calls: list[dict[str, Any]], ctx: SyncContext) -> list[Any]:
    replies = []
    for each in calls:
        try:
            reply = _begin(ctx, **each)
            if isinstance(reply, Iterator):
                reply = list(islice(reply, each["options"].get("take")))
        except PlanbusError as error:
            reply = _caught(each, error)
        replies.append(reply)
    return msgspec.to_builtins(replies)


async def awaited(calls: list[dict[str, Any]], ctx: Context) -> list[Any]:
    replies = []
    for each in calls:
        try:
            reply = _begin(ctx, **each)
            reply = await (_taken(reply, each["options"].get("take")) if inspect.isasyncgen(reply) else reply)
        except PlanbusError as error:
            reply = _caught(each, error)
        replies.append(reply)
    return msgspec.to_builtins(replies)


async def _taken(facts, count):
    taken = []
    async for fact in facts:
        taken.append(fact)
        if len(taken) == count:
            break
    return taken


def hoard(ctx: SyncContext) -> None:
    ctx.world.put_many(dict.fromkeys("abc", "x" * (22 << 20)))


def new_app():
    app = App()
    app.tool(effect="write", idempotent=True, isolated=True)(hoard)
    for kind in KINDS:
        register = app.tool(name=kind, effect="write", idempotent=True, isolated=kind.startswith("isolated"))
        register(awaited if kind.endswith("async") else plain)
    return app


# An isolated call finds its tool here, whichever copy of the app is served.
app = new_app()
