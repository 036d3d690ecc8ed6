"""Held calls and pauses under restricted logins, on a cluster, and with executors in other languages."""

from contextlib import AsyncExitStack

import pytest

import planbus
from planbus import App
from planbus.hosting.app import definition_of
from planbus.hosting.roles import Roles, host
from planbus.policy.policy import Policy
from planbus_bus.stores.pauses import ConsumerPauses
from planbus_schemas.errors import NotGranted
from planbus_schemas.tools import Presence, ToolSpec
from support.parts import pulling
from support.queues import submit_calls, until_waiting
from support.secured import secured
from support.services import eventually

USERS = {
    "router": {"role": "router"},
    "admin": {"role": "admin"},
    "worker": {"role": "executor", "tools": ["default:work", "default:add"]},
    "client": {"role": "client"},
}


@pytest.fixture(params=["one server", "a cluster"])
def place(tmp_path, request, monkeypatch):
    monkeypatch.setenv("PLANBUS_TEST_CLUSTER", "1" * (request.param == "a cluster"))
    with secured(tmp_path, USERS) as place:
        yield place


@pytest.mark.slow
async def test_limits_and_pauses_hold_under_accounts(place, app, monkeypatch):
    policy = Policy.parse({"rules": [{"tool": "work", "per": "tenant", "concurrency": 2}]})
    # As for a login that may write the registry and not pause consumers.
    monkeypatch.setattr(ConsumerPauses, "may_apply", False)
    async with AsyncExitStack() as stack:

        async def enter(user, manager):
            return await stack.enter_async_context(place.login(user, manager))

        await enter("router", host(Roles(router="service", policy=policy), None, None))
        await enter("worker", host(Roles(app=definition_of(app), executor=True, concurrency=3), None, None))
        stack.callback(app.allow)
        client, admin = await enter("client", planbus.connect()), await enter("admin", planbus.connect())
        runs = [await submit_calls(client, "a", 8)]
        await eventually(lambda: len(app.started) == 2)
        runs.append(await submit_calls(client, "b", 8))
        await until_waiting(client, 16)
        await eventually(lambda: len(app.started) == 3)
        with pytest.raises(NotGranted):
            await client.pause("work")
        await admin.pause("work")
        app.allow()
        await until_waiting(client, 13)
        assert app.started == ["a", "a", "b"]
        await admin.resume("work")
        assert [(await run.result(60)).answer for run in runs] == [[1] * 8] * 2


async def test_an_executor_that_does_not_say_how_many_slots_it_has_gets_them_all_filled(client):
    bus = client._bus
    await bus.registry.register([ToolSpec(name="work", effect="write", args={"type": "object"})])
    heartbeat = bus.heartbeat(Presence(id="foreign", role="executor", serves=["default:work"]))
    async with (
        App("other").serve(),
        pulling(lambda deliver: bus.calls.queue("default:work", 40, deliver)) as take,
    ):
        await heartbeat.start()
        await submit_calls(client, "a", 100)
        taken = [await take() for _ in range(40)]
        depth = await bus.calls.held.live_depth("default:work")
        await heartbeat.stop()
    assert {each.subject for each in taken} == {bus.subjects.queue("default:work")}
    assert depth.running == 40 and depth.waiting < 40
