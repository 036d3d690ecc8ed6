"""A quick call skips the queues, and goes back to them whenever anything is out of the ordinary."""

import asyncio
import json

import pytest

from planbus import App, Context, ToolError
from planbus.executor.invocation import failed
from planbus.hosting.roles import Roles, host
from planbus_bus.encoding.codec import decode_inline
from planbus_bus.messaging.direct_calls import DirectCaller
from planbus_bus.messaging.direct_receiver import CallMemory
from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.tools import Presence
from support.direct_calls import STREAK, chain, ever_stored, unhurried  # noqa: F401
from support.services import eventually, plan, step

pytestmark = pytest.mark.usefixtures("unhurried")


@pytest.fixture
def app():
    app = App()
    app.ran, app.at_once, app.most, app.go = [], 0, 0, asyncio.Event()

    async def add(ctx: Context, n: int, how: str = "", pad: str = "") -> int | str:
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
    app.tool(name="note", effect="write")(add)
    return app


async def answer(client, plan):
    outcome = await (await client.submit(plan=plan)).result(60)
    return outcome.answer if outcome.status == "succeeded" else outcome.error.code


def one(tool="note", **args):
    return plan(step("a", tool, **{"n": 0, **args}), answer="${a}")


async def events(client, run, kind):
    records = [record async for _, record in client._bus.log.read(run.id)]
    return [event for record in records for event in record.events if isinstance(event, kind)]


@pytest.mark.parametrize("tool", ["add", "note"])
async def test_a_quick_call_stores_only_its_record(client, app, tool):
    async with app.serve():
        assert await answer(client, chain(tool, STREAK)) == STREAK
        areas = "call", "claim", "inbox", "timer", "log"
        before = {area: await ever_stored(client, area) for area in areas}
        assert await answer(client, chain(tool, 20)) == 20
    more = {area: await ever_stored(client, area) - count for area, count in before.items()}
    assert more == {"call": 0, "claim": 0, "inbox": 1, "timer": 0, "log": 21}
    assert len(app.ran) == STREAK + 20


@pytest.mark.parametrize("policy", [{"concurrency": 4}, {"rate": 1000}])
async def test_a_call_with_a_limit_is_always_queued(client, app, policy):
    async with app.serve(policy=policy):
        assert await answer(client, chain("note", STREAK + 3)) == STREAK + 3
    assert await ever_stored(client, "call") == STREAK + 3


@pytest.mark.parametrize(
    ("how", "expected", "usd", "stored"),
    [("fail", "tool_error", 0, 0), ("spend", 1, 2, 0), ("large", "x" * 300_000, 0, 1)],
    ids=["a failure", "a cost", "a large value"],
)
async def test_only_a_large_result_goes_through_the_inbox(client, app, how, expected, usd, stored):
    async with app.serve():
        await answer(client, chain("note", STREAK))
        run = await client.submit(plan=one(how=how))
        outcome = await run.result(60)
    assert (outcome.error.code if outcome.error else outcome.answer) == expected
    assert sum(each.cost.usd for each in await events(client, run, e.Spent)) == usd
    assert app.ran.count(how) == 1
    assert await ever_stored(client, "inbox") == STREAK + 2 + stored


async def test_a_call_with_large_arguments_is_queued_at_once(client, app):
    async with app.serve():
        await answer(client, chain("note", STREAK))
        run = await client.submit(plan=one(pad="x" * 20_000))
        assert (await run.result(60)).answer == 1
    assert [each.executor for each in await events(client, run, e.Dispatched)] == [None]


@pytest.mark.parametrize(("tool", "end"), [("note", "succeeded"), ("add", "succeeded"), ("add", "cancelled")])
async def test_a_direct_call_that_turns_out_slow_is_probed_and_runs_once(client, app, monkeypatch, tool, end):
    async with app.serve():
        await answer(client, chain(tool, STREAK))
        monkeypatch.setattr("planbus.executor.pool._DIRECT_SECONDS", 0.01)
        monkeypatch.setattr("planbus.router.core.watchdog._FIRST_PROBE_SECONDS", 0)
        monkeypatch.setattr("planbus.router.core.watchdog._MIN_PROBE_SECONDS", 0.05)
        run = await client.submit(plan=one(tool, how="slow"))
        await eventually(lambda: "slow" in app.ran)
        await eventually(lambda: events(client, run, e.Probing))
        if end == "cancelled":
            await run.cancel()
        else:
            app.go.set()
        assert (await run.result(60)).status == end
    assert (app.ran.count("slow"), await ever_stored(client, "call")) == (1, STREAK)


async def test_a_record_has_no_more_direct_calls_than_their_executors_have_slots(client, app):
    each = plan(step("a", "note", n="${item}") | {"for_each": list(range(40))}, answer="${a}")
    async with app.serve(concurrency=3):
        await answer(client, chain("note", STREAK))
        run = await client.submit(plan=each)
        assert (await run.result(60)).answer == list(range(1, 41))
    records = [record.events async for _, record in client._bus.log.read(run.id)]
    assert max(sum(isinstance(event, e.Dispatched) for event in events) for events in records) == 3
    assert (app.most, await ever_stored(client, "call")) == (3, STREAK)


async def test_direct_calls_are_shared_with_an_executor_that_joins(client, app):
    async def executors():
        run = await client.submit(plan=chain("note", 4))
        await run.result(60)
        return len({each.executor for each in await events(client, run, e.Dispatched)} - {None}) == 2

    async with app.serve():
        await answer(client, chain("note", STREAK))
        async with app.serve(router=False):
            await eventually(executors)


async def test_a_direct_call_that_finds_no_slot_is_queued_as_the_same_attempt(client, app, monkeypatch):
    async def queued():
        return await ever_stored(client, "call") > STREAK + 1

    async with app.serve(concurrency=1, policy={"retries": {"attempts": 1}}):
        await answer(client, chain("note", STREAK))
        monkeypatch.setattr("planbus.executor.fast_path._SLOT_WAIT_SECONDS", 0.01)
        slow = await client.submit(plan=one(how="slow", pad="x" * 20_000))
        await eventually(lambda: "slow" in app.ran)
        waiting = await client.submit(plan=one())
        await eventually(queued)
        app.go.set()
        assert [(await run.result(60)).answer for run in (slow, waiting)] == [1, 1]
    assert (app.most, len(app.ran)) == (1, STREAK + 2)
    assert [each.why for each in await events(client, waiting, e.Withdrawing)] == ["declined"]


async def test_a_result_that_no_router_confirms_is_stored_and_counts_once(client, app, monkeypatch):
    async def stored():
        return await ever_stored(client, "inbox") == STREAK + 3

    async with app.serve():
        await answer(client, chain("note", STREAK))
        monkeypatch.setattr(DirectCaller, "confirm", lambda *_: None)
        monkeypatch.setattr("planbus_bus.messaging.direct_receiver._HOLD_SECONDS", 0.01)
        run = await client.submit(plan=one(how="spend"))
        await eventually(stored)
        assert (await run.result(60)).answer == 1
    assert [each.cost.usd for each in await events(client, run, e.Spent)] == [2]


@pytest.fixture
async def stranger(client, app, monkeypatch):
    """The heartbeat of the only executor of pools that a router knows to be quick."""
    async with host(Roles(router="service"), None, None):
        async with app.serve(router=False):
            for tool in "add", "note":
                await answer(client, chain(tool, STREAK))
        serves = ["default:add", "default:note"]
        beat = client._bus.heartbeat(Presence(id="x", role="executor", serves=serves, slots=4, direct="x"))
        await beat.start()
        monkeypatch.setattr("planbus_bus.messaging.direct_calls._SILENCE_SECONDS", 0.05)
        monkeypatch.setattr("planbus_bus.messaging.direct_calls._ABSENT_SECONDS", {"gone": 0, "silent": 0})
        monkeypatch.setattr("planbus.router.core.watchdog._FIRST_PROBE_SECONDS", 0)
        monkeypatch.setattr("planbus.router.core.watchdog._MIN_PROBE_SECONDS", 0.05)
        yield beat
        await beat.stop()


async def test_a_write_that_finds_its_executor_gone_is_queued(client, app, stranger, monkeypatch):
    monkeypatch.setattr("planbus_bus.messaging.direct_calls._SILENCE_SECONDS", 60)
    run = await client.submit(plan=one(n=4))
    await eventually(lambda: events(client, run, e.Withdrawn))
    async with app.serve(router=False):
        assert (await run.result(60)).answer == 5
    assert [each.executor for each in await events(client, run, e.Dispatched)] == ["x", None]


@pytest.mark.parametrize("tool", ["add", "note"])
@pytest.mark.parametrize("word", ["silence", "junk", "another call", "another run", "another pool"])
async def test_with_no_valid_answer_a_read_is_queued_and_a_write_is_unknown(client, stranger, word, tool):
    connection = client._bus.connection

    async def misanswer(message):
        if word != "silence" and not message.headers:
            call = json.loads(message.data)
            reply = call | {"from": call["to"], "to": "router", "type": "result"}
            reply["payload"] = {"kind": "returned", "call": "c" if word == "another call" else call["id"]}
            reply |= {"another run": {"run_id": "r"}, "another pool": {"from": "default:x"}}.get(word, {})
            await connection.publish(
                message.reply, b"{\xff" if word == "junk" else json.dumps(reply).encode()
            )

    await connection.subscribe(client._bus.subjects.under("offer"), misanswer)
    await connection.flush()
    run = await client.submit(plan=one(tool))
    await eventually(lambda: events(client, run, e.Withdrawn if tool == "add" else e.OutcomeUnknown))
    assert [each.executor for each in await events(client, run, e.Dispatched)] == (
        ["x", None] if tool == "add" else ["x"]
    )


async def test_a_write_that_a_stalled_executor_declines_late_uses_up_no_attempt(client, app, stranger):
    bus, calls = client._bus, []

    async def stall(message):
        calls.append(message)

    await bus.policies.set(None, {"retries": {"attempts": 1}}, by="test", source="")
    await bus.connection.subscribe(bus.subjects.under("offer"), stall)
    await bus.connection.flush()
    run = await client.submit(plan=one(n=4))
    await eventually(lambda: events(client, run, e.OutcomeUnknown))
    request = decode_inline(calls[0].data)
    await bus.inbox.send(
        request.reply(failed(request.payload, Code.UNAVAILABLE, "late", "no", 0), "declined")
    )
    async with app.serve(router=False):
        assert (await run.result(60)).answer == 5


async def test_a_silent_executor_that_no_other_could_replace_is_waited_for(client, stranger, monkeypatch):
    monkeypatch.setattr("planbus_bus.messaging.direct_calls._SILENCE_SECONDS", 60)

    async def stall(message):
        if not message.headers:
            await stranger.stop()
            monkeypatch.setattr("planbus_bus.messaging.direct_calls._SILENCE_SECONDS", 0.05)
            await client._bus.connection.publish(message.reply, b"+WPI")

    async def probed_often():
        return len(await events(client, run, e.Probing)) > 2

    await client._bus.connection.subscribe(client._bus.subjects.under("offer"), stall)
    await client._bus.connection.flush()
    run = await client.submit(plan=one())
    await eventually(probed_often)
    assert not await events(client, run, e.OutcomeUnknown)


def test_an_executor_never_calls_unstarted_what_it_may_have_forgotten(monkeypatch):
    monkeypatch.setattr("planbus_bus.messaging.direct_receiver._MAX_REMEMBERED", 2)
    memory = CallMemory()
    for at in 1, 2, 3:
        memory.set(f"stored {at}", "started", at)
    assert [memory.withdraw(f"stored {at}", at) for at in (1, 2, 3)] == ["lost", "started", "started"]
    for at in 4, 5, 6:
        memory.set(f"recorded {at}", "started", at)
        memory.mark_recorded(f"recorded {at}")
    assert (memory.get("recorded 6", 6), memory.get("new", 4)) == ("started", None)
    memory.distrust_log()
    assert (memory.withdraw("recorded 4", 4), memory.withdraw("new", 5)) == ("lost", "unstarted")
    assert memory.get("new", 5) == "unstarted"
