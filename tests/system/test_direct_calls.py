"""A quick read skips the queues, and goes back to them whenever anything is out of the ordinary."""

import asyncio
import json

import pytest

from planbus import App, Context, ToolError
from planbus.hosting.roles import Roles, host
from planbus_bus.admin.stats import stats_of
from planbus_schemas.tools import Presence
from support.direct_calls import STREAK, chain, ever_stored, unhurried  # noqa: F401
from support.parts import stored
from support.services import eventually, plan, step

pytestmark = pytest.mark.usefixtures("unhurried")


@pytest.fixture
def app():
    app = App()
    app.ran, app.at_once, app.most, app.go = [], 0, 0, asyncio.Event()

    async def add(ctx: Context, n: int, how: str = "") -> int | str:
        app.ran.append(how)
        app.most = max(app.most, at_once := app.at_once + 1)
        app.at_once = at_once
        try:
            await (app.go.wait() if how == "slow" else asyncio.sleep(0))
        finally:
            app.at_once -= 1
        if how == "fail":
            raise ToolError("no")
        if how == "spend":
            ctx.spend(usd=2)
        return "x" * 300_000 if how == "large" else n + 1

    app.tool(effect="read")(add)
    app.tool(name="note", effect="write", idempotent=True)(add)
    app.tool(name="pop", effect="read", idempotent=False)(add)
    return app


async def answer(client, plan):
    outcome = await (await client.submit(plan=plan)).result(60)
    return outcome.answer if outcome.status == "succeeded" else outcome.error.code


def one(**args):
    return plan(step("a", "add", **{"n": 0, **args}), answer="${a}")


async def test_a_quick_read_stores_only_its_record(client, app):
    async with app.serve():
        assert await answer(client, chain("add", STREAK)) == STREAK
        before = {area: await ever_stored(client, area) for area in ("call", "inbox", "timer", "log")}
        assert await answer(client, chain("add", 20)) == 20
        more = {area: await ever_stored(client, area) - count for area, count in before.items()}
    assert more == {"call": 0, "inbox": 1, "timer": 0, "log": 21}
    assert len(app.ran) == STREAK + 20


@pytest.mark.parametrize(
    ("tool", "policy"), [("note", {}), ("pop", {}), ("add", {"concurrency": 4}), ("add", {"rate": 1000})]
)
async def test_what_needs_a_claim_or_a_limit_is_always_queued(client, app, tool, policy):
    async with app.serve(policy=policy):
        assert await answer(client, chain(tool, STREAK + 3)) == STREAK + 3
    assert await ever_stored(client, "call") == STREAK + 3


@pytest.mark.parametrize(
    ("how", "expected"),
    [("fail", "tool_error"), ("spend", 1), ("large", "x" * 300_000)],
    ids=["a failure", "a cost", "a large value"],
)
async def test_any_result_but_a_small_and_free_one_is_stored(client, app, how, expected):
    async with app.serve():
        await answer(client, chain("add", STREAK))
        assert await answer(client, one(how=how)) == expected
    assert app.ran.count(how) == 1
    assert (await ever_stored(client, "call"), await ever_stored(client, "inbox")) == (STREAK, STREAK + 3)


@pytest.mark.parametrize("end", ["succeeded", "cancelled"])
async def test_a_direct_call_that_turns_out_slow_is_backlog_and_runs_once(client, app, monkeypatch, end):
    async def backlog():
        serving = Presence(id="e", role="executor", serves=["default:add"])
        loads = (await stats_of(client._bus, [serving])).pools
        return sum(load.waiting + load.running for load in loads)

    async with app.serve():
        await answer(client, chain("add", STREAK))
        monkeypatch.setattr("planbus.executor.fast_path._CLAIM_AFTER_SECONDS", 0.01)
        run = await client.submit(plan=one(how="slow"))
        await eventually(lambda: stored(client._bus, "timer"))
        await eventually(lambda: stored(client._bus, "claim"))
        await eventually(backlog)
        [claim] = [
            json.loads(each.data) for each in await stored(client._bus, "claim") if ".call." in each[0]
        ]
        assert not claim.get("seq")
        if end == "cancelled":
            await run.cancel()
        else:
            app.go.set()
        assert (await run.result(60)).status == end

        async def drained():
            return not await backlog()

        await eventually(drained)
    assert app.ran.count("slow") == 1


async def test_direct_calls_keep_to_the_executors_concurrency(client, app):
    each = plan(step("a", "add", n="${item}") | {"for_each": list(range(40))}, answer="${a}")
    async with app.serve(concurrency=3):
        await answer(client, chain("add", STREAK))
        assert await answer(client, each) == list(range(1, 41))
    assert (app.most, await ever_stored(client, "call")) == (3, STREAK)


async def test_a_direct_call_that_finds_no_slot_goes_to_the_queue(client, app, monkeypatch):
    async with app.serve(concurrency=1):
        await answer(client, chain("add", STREAK))
        slow = await client.submit(plan=one(how="slow"))
        await eventually(lambda: "slow" in app.ran)
        monkeypatch.setattr("planbus.executor.fast_path._SLOT_WAIT_SECONDS", 0.01)
        waiting = await client.submit(plan=one())

        async def queued():
            return await ever_stored(client, "call") > STREAK

        await eventually(queued)
        app.go.set()
        assert [(await run.result(60)).answer for run in (slow, waiting)] == [1, 1]
    assert app.most == 1


@pytest.mark.parametrize("word", ["nobody", "silence", "junk", "another call", "another run", "another pool"])
async def test_a_direct_call_that_brings_no_valid_result_is_queued(client, app, monkeypatch, word):
    connection = client._bus.connection

    async def misanswer(message):
        call = json.loads(message.data)
        reply = call | {"from": call["to"], "to": "router", "type": "result"}
        reply["payload"] = {"kind": "returned", "call": "c" if word == "another call" else call["id"]}
        reply |= {"another run": {"run_id": "r"}, "another pool": {"from": "default:pop"}}.get(word, {})
        if word != "silence":
            await connection.publish(
                message.reply, b"{\xff" if word == "junk" else json.dumps(reply).encode()
            )

    async def queued():
        return await ever_stored(client, "call") > STREAK

    async with host(Roles(router="service"), None, None):
        async with app.serve(router=False):
            await answer(client, chain("add", STREAK))
        if word == "silence":
            monkeypatch.setattr("planbus_bus.messaging.direct_calls._SILENCE_SECONDS", 0.05)
        if word != "nobody":
            await connection.subscribe(client._bus.subjects.under("offer"), misanswer)
            await connection.flush()
        run = await client.submit(plan=one(n=4))
        await eventually(queued)
        async with app.serve(router=False):
            assert (await run.result(60)).answer == 5
