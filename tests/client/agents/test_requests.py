import asyncio
import dataclasses
import json
import re
import runpy
from pathlib import Path

import pytest

import planbus
from manual.pages import snippets
from planbus import Context, SyncContext, ToolError
from planbus.cli.admin import listings
from planbus.cli.connection import ConnectionOptions
from planbus.client.requests import NotServed
from planbus_schemas.tools import ToolSpec
from support.parts import stored
from support.services import eventually

ROOT = Path(__file__).parents[3]


async def test_a_request_is_typed_and_gets_a_result_or_a_failure(client):
    @dataclasses.dataclass
    class Order:
        count: int

    def price(order: "Order", ctx: SyncContext) -> float:
        if order.count < 0:
            raise ToolError(f"{ctx.principal['from']} cannot order less than nothing")
        return {1: "cheap", 2: 5.0}[order.count]

    async def ask(count):
        return await client.request("the *.pricer", {"order": {"count": count}})

    async with client.serve("the *.pricer", price):
        assert (await ask(2)).value == 5.0
        codes = [(await ask(count)).failure.code for count in ("two", -1, 1, 3)]
        assert codes == ["invalid_arguments", "tool_error", "invalid_result", "crashed"]
        with pytest.raises(planbus.PlanbusError, match="ann cannot order less"):
            _ = (await ask(-1)).value
    assert await stored(client._bus, "request") == []


async def test_clarifications_are_answered_in_order_and_the_trace_goes_on_through_the_agent(client):
    keys = set()

    async def book(ctx: Context) -> str:
        keys.add(ctx.idempotency_key)
        seats, where = await ctx.ask("How many?", {"type": "integer"}), await ctx.ask("Where?")
        await client.broadcast("booked")
        await ctx.world.put("seats", seats)
        return f"{seats} to {where}"

    async with client.serve("booker", book), client.subscribe("booked") as notices:
        first = await client.request("booker")
        assert (first.question, first.schema) == ("How many?", {"type": "integer"})
        with pytest.raises(planbus.PlanbusError, match="does not fit"):
            await first.answer("two")
        last = await (await first.answer(2)).answer("Oslo")
        assert last.value == "2 to Oslo" and len(keys) == 1
        fact = await client.world.get("seats")
        assert (await anext(notices)).trace_id == fact.trace_id == last.trace_id == first.trace_id


async def test_a_pool_grows_with_its_servers_and_a_broken_one_hands_its_requests_on(client):
    started, release = [], asyncio.Event()

    def server(name):
        async def work() -> str:
            started.append(name)
            await release.wait()
            return name

        return client.serve("pool", work, concurrency=1, idempotent=True)

    async with server("stays"):
        with pytest.raises(KeyError):
            async with server("breaks"):
                requests = asyncio.gather(*(client.request("pool") for _ in range(3)))
                await eventually(lambda: len(started) == 2)
                assert sorted(started) == ["breaks", "stays"]
                raise KeyError
        release.set()
        assert [response.value for response in await requests] == ["stays"] * 3


async def test_a_request_that_may_have_acted_is_not_started_again(client):
    paid = []

    async def pay() -> None:
        paid.append(1)
        await asyncio.Event().wait()

    with pytest.raises(KeyError):
        async with client.serve("bank", pay):
            request = asyncio.create_task(client.request("bank"))
            await eventually(lambda: paid)
            raise KeyError
    async with client.serve("bank", pay):
        failure = (await request).failure
    assert (failure.code, paid) == ("lost", [1])
    assert "may have acted" in failure.message


async def test_a_server_that_leaves_under_load_loses_no_request(client):
    served = []

    async def echo(n: int) -> int:
        served.append(n)
        return n

    async with client.serve("echo", echo, concurrency=4):
        async with client.serve("echo", echo, concurrency=4):
            requests = asyncio.gather(*(client.request("echo", {"n": n}) for n in range(200)))
            while len(served) < 20:
                await asyncio.sleep(0)
        assert [response.value for response in await requests] == sorted(served) == list(range(200))


async def test_a_name_that_nobody_serves_is_an_error_unless_the_request_may_queue(client):
    with pytest.raises(NotServed, match="Nobody serves the agent 'late'"):
        await client.request("late", timeout=0.05)
    assert await stored(client._bus, "request") == []
    with pytest.raises(TimeoutError, match="no response"):
        await client.request("late", {"n": 1}, timeout=0.05, queue=True)
    waiting, served = asyncio.create_task(client.request("late", {"n": 2}, queue=True)), []
    async with client.serve("late", lambda n: served.append(n), concurrency=1):
        await waiting
    assert served == [2]


async def test_an_agent_is_cancelled_at_the_deadline(client):
    cancelled = asyncio.Event()

    async def stall() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async with client.serve("stall", stall):
        while not cancelled.is_set():
            # On a slow machine the time may be up before the agent has the request.
            with pytest.raises(TimeoutError):
                await client.request("stall", timeout=0.3, queue=True)


@pytest.mark.slow
async def test_the_listing_shows_who_is_alive_and_the_backlog_of_pools_with_nobody(client, echo, capfd):
    await client._bus.registry.register([ToolSpec(name="idle", effect="read")])
    await client.submit(plan={"steps": [{"id": name, "tool": "idle"} for name in "ab"]})
    started, release = asyncio.Event(), asyncio.Event()

    async def hold() -> None:
        started.set()
        await release.wait()

    async with client.serve("x\x1b[2J", hold, concurrency=1):
        requests = asyncio.gather(*(client.request("x\x1b[2J") for _ in range(3)))
        await started.wait()
        for as_json in True, False:
            await asyncio.to_thread(listings.agents, ConnectionOptions(None, None), json=as_json)
        release.set()
        await requests
    printed = capfd.readouterr().out
    census, end = json.JSONDecoder().raw_decode(printed)
    assert {agent["role"] for agent in census["agents"]} >= {"agent", "executor", "guest-router"}
    loads = {load["name"]: (load["alive"], load["waiting"], load["running"]) for load in census["pools"]}
    assert [loads[name] for name in ("default:echo", "default:idle", "x\x1b[2J")] == [
        (1, 0, 0),
        (0, 2, 0),
        (1, 2, 1),
    ]
    assert re.search(r"default:idle +0 +2 +0 +nobody serves it", printed[end:]) and "\x1b" not in printed


async def test_the_program_of_the_manual_runs(nats, capsys):
    (program,) = snippets("docs/agents.md", "python", "# Agents")
    await asyncio.to_thread(exec, program, {})
    assert capsys.readouterr().out == "{'usd': 7.0}\n"


async def test_the_example_agents_approve_and_audit(client, capsys):
    app, approver, auditor = (
        runpy.run_path(ROOT / f"examples/agents/{name}.py") for name in ("app", "approver", "auditor")
    )
    agents = [asyncio.create_task(each["main"]()) for each in (approver, auditor)]
    await eventually(client.subscriptions)
    async with app["app"].serve(), client.subscribe("refunds/refused") as refusals:
        small, large = [
            await (await client.submit("why", app="shop", input={"usd": usd}, run_id=f"r{usd}")).result(60)
            for usd in (20, 900)
        ]
        assert (small.answer, (await anext(refusals)).trace_id) == ("Refunded $20", large.trace_id)
    lines = []
    await eventually(lambda: lines.extend(capsys.readouterr().out.splitlines()) or len(lines) >= 4)
    for agent in agents:
        agent.cancel()
    await asyncio.wait(agents)
    assert lines == ["r20 approved by approver", "r20 succeeded", "r900 denied by approver", "r900 failed"]
