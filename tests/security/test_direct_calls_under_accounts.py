"""Direct calls cross from the routers' account to an executor's, and only to one that has the pool."""

import asyncio
from contextlib import AsyncExitStack

import pytest

import planbus
from planbus.hosting.roles import Roles, host
from planbus_schemas.errors import NotGranted
from support.direct_calls import STREAK, chain, ever_stored, unhurried  # noqa: F401
from support.secured import secured

USERS = {
    "router": {"role": "router"},
    "adder": {"role": "executor", "tools": ["default:add"]},
    "other": {"role": "executor", "tools": ["default:other"]},
    "client": {"role": "client"},
}


@pytest.fixture
def place(tmp_path):
    with secured(tmp_path, USERS) as place:
        yield place


@pytest.mark.usefixtures("unhurried")
async def test_only_a_pools_own_executors_get_its_direct_calls_and_answer_them(place):
    app = planbus.App()

    @app.tool(effect="write")
    async def add(n: int) -> int:
        return n + 1

    async with AsyncExitStack() as stack:

        async def enter(user, manager):
            return await stack.enter_async_context(place.login(user, manager))

        await enter("router", host(Roles(router="service"), None, None))
        await enter("adder", app.serve(router=False))
        client, other = await enter("client", planbus.connect()), await enter("other", planbus.connect())
        assert (await (await client.submit(plan=chain("add", 20))).result(60)).answer == 20
        assert await ever_stored(client, "call") == STREAK
        for connection in client._bus.connection, other._bus.connection:
            for subject in "offer.default:add", "taken.default:add.a.0":
                with pytest.raises(NotGranted):
                    await connection.request(f"planbus.default.{subject}")
            with pytest.raises(NotGranted):
                await connection.subscribe("planbus.default.offer.default:add", asyncio.sleep)
