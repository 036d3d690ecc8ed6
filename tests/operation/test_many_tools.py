"""Many tools take few subscriptions, and those that are retired leave no consumer."""

# ruff: noqa: F811
import asyncio
import subprocess
import sys
from contextlib import nullcontext

import pytest

import planbus
from planbus.hosting.app import definition_of
from planbus.hosting.roles import Roles, host
from planbus_bus.transport.consumer_api import consumer_config, ensure_consumer
from planbus_bus.transport.dialer import MIN_PAYLOAD
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import Presence, ToolSpec
from support.calls import eventually, one_step, outcome_of
from support.direct_calls import STREAK, chain, ever_stored, unhurried  # noqa: F401
from support.limited import limited  # noqa: F401
from support.parts import a_bus


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr("planbus.router.maintenance._CLEANUP_SECONDS", 0.1)
    monkeypatch.setattr("planbus.router.maintenance._POLL_SECONDS", 0.02)
    monkeypatch.setattr("planbus.router.maintenance._IDLE_FACTOR", 1)


def app_with(count, name="default"):
    app = planbus.App(name)
    for number in range(count):

        async def add(n: int = 0) -> int:
            return n + 1

        app.tool(name=f"t{number}", effect="read")(add)
    return app


def router(**more):
    return host(Roles(router="service", **more), None, None)


async def consumers(bus):
    return set((await bus.js.api(f"CONSUMER.NAMES.{bus.subjects.stream('call')}"))["consumers"] or ())


async def until_left(bus, names):
    async def left():
        return await consumers(bus) == names

    await eventually(left, f"only {names}")


@pytest.mark.slow
async def test_an_executor_and_a_client_take_under_ten_subscriptions(nats, unhurried):
    buses, app, gate = [], app_with(120), asyncio.Event()

    @app.tool(effect="read")
    async def wait() -> None:
        await gate.wait()

    roles = Roles(
        app=definition_of(app),
        executor=True,
        planner=True,
        bus_context=lambda bus: nullcontext(buses.append(bus)),
    )
    async with router(), host(roles, None, None), planbus.connect() as client:
        for count, tool in enumerate(["t0", "t119"], 1):
            assert (await (await client.submit(plan=chain(tool, 20))).result(60)).answer == 20
            assert await ever_stored(client, "call") == count * STREAK
        runs = [await client.submit(plan=one_step("wait")) for _ in range(20)]
        results = asyncio.gather(*(run.result(60) for run in runs))
        shared = client._bus.listeners._shared
        await eventually(lambda: sum(len(each.listeners) for each in shared.values()) == len(runs))
        assert len(client._bus.connection._subscriptions) < 10
        assert len(buses[0].connection._subscriptions) < 10
        gate.set()
        assert [outcome.run_id for outcome in await results] == [run.id for run in runs]
        assert not shared


async def test_listeners_that_share_a_wildcard_receive_only_their_own(nats):
    async with a_bus() as bus:
        heard, subjects = [], [f"a.{number}" for number in range(8)]
        for subject in subjects:
            await bus.notifications.signal(subject, lambda subject=subject: heard.append(subject))
        for subject in "a.other", *subjects:
            await bus.connection.publish(subject)
        await eventually(lambda: len(heard) >= len(subjects))
        assert sorted(heard) == subjects


async def test_an_agent_with_more_pools_than_a_message_holds_is_received_in_full(nats):
    pools = [f"{'a' * 64}:{number:0128}" for number in range(10_000)]
    assert len("".join(pools)) > 2 * MIN_PAYLOAD
    async with a_bus() as bus:
        await (roster := bus.roster()).start()
        await (heartbeat := bus.heartbeat(Presence(id="e", role="executor", serves=pools))).start()
        await eventually(lambda: sorted(pool for each in roster.alive() for pool in each.serves) == pools)
        await heartbeat.stop()
        await eventually(lambda: not roster.alive())


async def test_an_app_with_too_many_tools_is_refused_before_it_makes_a_consumer(nats, monkeypatch):
    monkeypatch.setattr("planbus.executor.pools.MAX_TOOLS", 3)
    with pytest.raises(BadInput, match='App "big" has 4 tools, and the most is 3'):
        await app_with(4, "big").serve().__aenter__()
    async with a_bus() as bus:
        assert not await consumers(bus)


async def test_only_the_consumers_of_retired_pools_are_removed(nats):
    async with a_bus() as bus:
        stream, config = bus.subjects.stream("call"), bus.calls._config
        await bus.registry.register([ToolSpec(name="at_zero", effect="read")])
        await (
            heartbeat := bus.heartbeat(Presence(id="e", role="executor", serves=["default:live#h"]))
        ).start()
        for pool in "at_zero", "live#h", "dropped", "killed#h", "backlog", "backlog#h":
            await ensure_consumer(bus.js, stream, config(f"default:{pool}"))
        await ensure_consumer(bus.js, stream, consumer_config("operators", bus.subjects.queue("default:x")))
        for pool in "backlog", "backlog#h":
            await bus.js.store(bus.subjects.queue(f"default:{pool}"), b"{}")
        kept = {"operators", "default~at_zero", "default~backlog", "default~backlog%23h"}
        async with router():
            await until_left(bus, kept | {"default~at_zero~@held", "default~live%23h"})
            await bus.registry.unregister(["default:at_zero"])
            await until_left(bus, kept - {"default~at_zero"} | {"default~live%23h"})
        await heartbeat.stop()


@pytest.mark.slow
async def test_a_forgotten_app_leaves_no_consumer_and_can_come_back(nats):
    forget = [sys.executable, "-m", "planbus", "tools", "--forget", "default:*"]
    async with router(), planbus.connect() as client, app_with(1, "other").serve(router=False):
        await until_left(client._bus, others := {"other~@fill", "other~t0", "other~t0~@held"})
        async with app_with(40).serve(router=False):
            assert (await outcome_of(client, "t39")).answer == 1
            refused = await asyncio.to_thread(subprocess.run, forget, capture_output=True, text=True)
            assert "is still served" in refused.stderr
        await asyncio.to_thread(subprocess.run, forget, check=True)
        assert [spec.pool for spec in await client.tools()] == ["other:t0"]
        await until_left(client._bus, others)
        # As an executor in another language does, which makes no consumer.
        await client._bus.registry.register([ToolSpec(name="t39", effect="read")])
        await client.submit(plan=one_step("t39"))
        await until_left(client._bus, others | {"default~t39", "default~t39~@held"})


@pytest.mark.slow
async def test_a_namespace_that_left_over_consumers_have_locked_recovers(limited):
    limited(account="max_consumers: 12")
    async with a_bus() as bus:
        await bus.calls.ensure_consumers({f"big:t{number}" for number in range(12)})
    async with app_with(1).serve(), planbus.connect() as client:
        assert (await outcome_of(client, "t0")).answer == 1
