"""Many checks that are each affordable are spread over turns, between which other runs are served."""

import pytest

import planbus
from planbus import App
from planbus.client.client import Client
from planbus.router.service import Router
from planbus_schemas.messages import Returned
from planbus_schemas.tools import ToolSpec
from support.direct_calls import STREAK, chain, ever_stored, unhurried  # noqa: F401
from support.hostile import AFFORDABLE
from support.parts import a_bus, envelope
from support.services import events, eventually, plan, step

NUMBERS, ITEMS = [*range(2_000)], 30


@pytest.fixture
async def bus(nats):
    async with a_bus() as bus:
        costly = {"type": "object", "properties": {"x": AFFORDABLE}}
        await bus.registry.register(
            [ToolSpec(name="echo", effect="read"), ToolSpec(name="picky", effect="read", args=costly)]
        )
        yield bus


async def per_record(run, kind):
    records = [record async for _, record in run._bus.log.read(run.id)]
    return [sum(event.__struct_config__.tag == kind for event in record.events) for record in records]


async def all_dispatched(run):
    async def enough():
        return len(calls := await events(run, "dispatched")) == ITEMS and calls

    return await eventually(enough)


async def test_results_that_wait_together_are_all_read_in_several_turns(bus):
    each = step("a", "echo", for_each=[*range(ITEMS)]) | {"expect": AFFORDABLE}
    async with Router(bus).running():
        run = await Client(bus).submit(plan=plan(each, answer="${a}"), run_id="r")
        calls = await all_dispatched(run)
    for call in calls:
        await bus.inbox.send(envelope(Returned(call=call.call, value=NUMBERS), sender=call.pool))
    async with Router(bus).running():
        assert (await run.result(60)).answer == [NUMBERS] * ITEMS
    assert 0 < max(await per_record(run, "step_succeeded")) <= ITEMS / 2


async def test_calls_with_costly_arguments_are_all_sent_in_several_turns(bus):
    each = step("a", "picky", for_each=[*range(ITEMS)], x="${input.numbers}")
    async with Router(bus).running():
        run = await Client(bus).submit(plan=plan(each), input={"numbers": NUMBERS})
        await all_dispatched(run)
    assert max(await per_record(run, "dispatched")) <= ITEMS / 2


@pytest.mark.usefixtures("nats", "unhurried")
async def test_direct_results_are_read_in_several_turns_too():
    app = App()

    @app.tool(effect="write")
    async def count(n: int) -> list[int]:
        return NUMBERS

    costly = step("a", "count", for_each=[*range(ITEMS)], n="${item}") | {"expect": AFFORDABLE}
    async with app.serve(), planbus.connect() as client:
        for each in step("a", "count", for_each=[*range(STREAK)], n="${item}"), costly:
            outcome = await (run := await client.submit(plan=plan(each, answer="${a}"))).result(60)
        assert (outcome.answer, await ever_stored(client, "call")) == ([NUMBERS] * ITEMS, STREAK)
        assert 0 < max(await per_record(run, "step_succeeded")) <= ITEMS / 2
