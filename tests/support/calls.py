"""Calls a tool as an executor does: alone, or through a real server."""

import asyncio
import time
from contextlib import asynccontextmanager

import msgspec

import planbus
from planbus import App
from planbus.app.context import CallScope
from planbus.executor.invocation import Invocation, refusal
from planbus.hosting.app import definition_of
from planbus_schemas.messages import Call

QUICK = {"retries": {"backoff": 0}, "rules": [{"review": "allow"}]}


def tool_of(fn, **options):
    app = App()
    app.tool(**{"name": "it", **options})(fn)
    return definition_of(app).tools["it"]


def invoke(tool, args=None, *, grant=None, **fields):
    """The result as the router would read it."""
    tool = tool_of(tool) if callable(tool) else tool
    call = Call(
        **{"id": "c", "step": "s", "tool": tool.name, "args": args or {}, "attempt": 1, **fields},
        idempotency_key="key",
        effect=tool.effect,
        idempotent=tool.idempotent,
        sent_at=0,
        not_after=0,
    )
    result = refusal(tool, call, grant)
    if result is None:
        invocation = Invocation(tool, call, CallScope(None, "key"))
        result = asyncio.run(invocation.run_async()) if tool.function.is_async else invocation.run()
    return msgspec.json.decode(msgspec.json.encode(result), type=type(result))


def one_step(tool, args=None, **step):
    return {"steps": [{"id": "s", "tool": tool, "args": args or {}, **step}], "answer": "${s}"}


@asynccontextmanager
async def serving(app, **options):
    async with app.serve(**{"policy": QUICK, **options}), planbus.connect() as client:
        yield client


async def outcome_of(client, tool, args=None, **step):
    return await (await client.submit(plan=one_step(tool, args, **step))).result(60)


async def eventually(condition, what="the condition"):
    """Poll without blocking the loop that async tools run on."""
    deadline = time.monotonic() + 60
    while not (value := await found if asyncio.iscoroutine(found := condition()) else found):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        await asyncio.sleep(0.02)
    return value


async def question_of(run):
    async def pending():
        report = await run.status()
        assert not report.status.ended, report
        return report.questions

    return (await eventually(pending, "a question"))[0]
