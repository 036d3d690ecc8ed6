"""Among services, the registry follows the definitions that are alive."""

from contextlib import AsyncExitStack

import pytest

from planbus import App
from planbus.hosting.app import definition_of
from planbus.hosting.roles import Roles, host
from support.services import eventually, plan

PAY = plan({"id": "a", "tool": "pay", "args": {"id": "abc"}})


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("planbus.app.registration._RECONCILE_SECONDS", 0.05)


def old():
    app = App()

    @app.tool(effect="write")
    def pay(id: str) -> str:
        return id

    return app


def new():
    app = App()

    @app.tool(effect="write")
    def pay(id: int) -> int:
        return id

    app.tool(name="refund", effect="write")(lambda: None)
    app.check(lambda plan: None)
    return app


async def registered(client):
    await (registry := client._bus.registry).refresh()
    return registry.pools["default:pay"].args["properties"]["id"]["type"], sorted(registry.pools)


OLD, NEW = ("string", ["default:pay"]), ("integer", ["default:@check", "default:pay", "default:refund"])


async def test_a_rollback_takes_the_newer_schema_tools_and_check_with_it(client):
    async with new().serve():
        pass
    assert await registered(client) == NEW
    async with old().serve():
        assert await registered(client) == OLD
        assert (await (await client.submit(plan=PAY)).result(30)).status == "succeeded"


@pytest.mark.slow
async def test_the_newer_definitions_stand_while_they_are_alive_and_no_longer(client, monkeypatch):
    async def is_old():
        return await registered(client) == OLD

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(old().serve())
        async with new().serve():
            version = await client._bus.js.last_seq(client._bus.subjects.stream("registry"))
            # As long as the older one takes to look twice.
            for _ in range(2):
                await client._bus.roll_call(1.5)
            assert await client._bus.js.last_seq(client._bus.subjects.stream("registry")) == version
            assert await registered(client) == NEW

        async def schema_is_back():
            return (await registered(client))[0] == OLD[0]

        # The newer one may only be restarting, so its other pools stay for now.
        await eventually(schema_is_back)
        assert (await registered(client))[1] == NEW[1]
        monkeypatch.setattr("planbus.app.registration._RESTART_SECONDS", 0)
        await eventually(is_old)
        assert (await (await client.submit(plan=PAY)).result(30)).status == "succeeded"


async def test_what_another_file_of_the_app_has_registered_stays_while_it_is_scaled_to_zero(client):
    other = App()
    other.tool(name="mail", effect="write")(lambda: None)
    other.check(lambda plan: None)
    async with other.serve():
        pass
    async with old().serve():
        assert (await registered(client))[1] == ["default:@check", "default:mail", "default:pay"]


async def test_another_file_that_shares_a_pool_is_no_release_of_this_one(client):
    for app, file in (new(), "billing.py"), (old(), "mail.py"):
        async with host(Roles(app=definition_of(app), file=file, executor=True), None, None):
            assert (await registered(client))[1] == NEW[1]


async def test_a_tool_that_was_only_registered_outlasts_the_release_before_it(client):
    async with host(Roles(app=definition_of(new()), executor=True, registers_only=True), None, None):
        pass
    async with old().serve():
        assert "default:refund" in (await registered(client))[1]
