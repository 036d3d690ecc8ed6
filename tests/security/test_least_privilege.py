"""Everything works when each role has only the rights that `planbus accounts` gives it."""

import asyncio
import logging
import re
from contextlib import AsyncExitStack, nullcontext

import pytest

import planbus
from planbus.hosting.app import definition_of
from planbus.hosting.loading import load_app
from planbus.hosting.roles import Roles, host
from planbus.policy.files import load_grant
from planbus.policy.policy import Policy
from planbus_bus.admin.stats import collect_stats
from planbus_bus.bus import open_bus
from planbus_schemas.errors import NotGranted, Unreachable
from planbus_schemas.tools import Presence
from support.secured import APP, USERS, secured
from support.services import asked, eventually, plan, step

LARGE = 600_000


@pytest.fixture
def place(tmp_path):
    with secured(tmp_path) as place:
        yield place


def bus():
    return open_bus(None, None, name="test", retry_timeout=20)


def router(**policy):
    return host(Roles(router="service", policy=Policy.parse(policy)), None, None)


async def test_a_whole_run_with_approval_world_writes_and_large_values(place, caplog):
    app = load_app(APP)
    paid = definition_of(app).tools["pay"].function.fn.__globals__["paid"]
    async with AsyncExitStack() as stack:

        async def enter(user, manager):
            return await stack.enter_async_context(place.login(user, manager))

        await enter("router", router(rules=[{"tool": "pay", "rate": 100}]))
        await enter("planner", host(Roles(app=definition_of(app), planner=True), None, None))
        await enter("reader", app.serve(grant={"tools": {"statement": {}, "linger": {}}}))
        await enter("payer", app.serve(grant={"tools": {"pay": {}}}))
        client, approver, observer, agent = [
            await enter(user, planbus.connect()) for user in ("client", "approver", "observer", "agent")
        ]
        progress = []
        await observer._bus.notifications.on_progress(None, progress.append)
        events = await stack.enter_async_context(observer.subscribe(kinds="run_ended"))
        kept = await stack.enter_async_context(agent.subscribe(kinds="run_ended", durable="audit"))

        run = await client.submit("pay", app="bank", run_id="r1", input={"note": "n" * LARGE})
        await asked(run)
        with pytest.raises(NotGranted, match=r"inbox\.approval\.client\.r1\. That is for the approver role"):
            await run.approve()
        assert not paid
        await approver.run("r1").approve()
        [question] = await asked(run)
        await run.answer(question, "Ada's")
        outcome = await run.result(30)
        assert outcome.answer == [2 * LARGE + 1, "s" * LARGE]
        assert paid == [LARGE]
        assert (await observer.world.get("papers/ada")).value == "p" * LARGE
        assert (await anext(events)).run_id == (await anext(kept)).run_id == "r1"
        assert [each.payload.message for each in progress] == ["reading"]

        twice = plan(step("a", "pay", statement=""), step("b", "pay", statement=""))
        assert "pays twice" in (await (await client.submit(plan=twice, app="bank")).result(30)).error.message

        lingering = await client.submit(plan=plan(step("a", "linger")), app="bank")
        await eventually(lambda: client.world.get("lingering"))
        census = await collect_stats(observer._bus)
        assert {"bank:linger": (1, 1), "bank:pay": (1, 0)}.items() <= {
            each.name: (each.alive, each.running) for each in census.pools
        }.items()
        await lingering.cancel()
        assert (await lingering.result(30)).status == "cancelled"
        assert len(await observer.runs()) == 3

        async with agent.serve("double", double):
            assert (await client.request("double", {"n": 2})).value == 4
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    logs = "".join(log.read_text() for log in place.folder.glob("*.log"))
    assert re.findall(r'Violation.*Subject "(.*?)"', logs) == ["planbus.default.inbox.approval.client.r1"]


def double(n: int) -> int:
    return 2 * n


@pytest.mark.slow
async def test_an_executor_may_start_first_and_waits_for_its_checks_to_bind(place, caplog, monkeypatch):
    monkeypatch.setattr("planbus_bus.provisioning.streams._AWAITED_TRIES", 1)
    monkeypatch.setattr("planbus.hosting.roles._QUIET_TRIES", 1)
    app = load_app(APP)
    async with AsyncExitStack() as stack:
        first = place.login("reader", app.serve(grant={"tools": {"statement": {}}}))
        starting = asyncio.create_task(stack.enter_async_context(first))
        await eventually(lambda: "Waiting for a router" in caplog.text)
        await stack.enter_async_context(place.login("router", router()))
        client = await stack.enter_async_context(place.login("admin", planbus.connect()))
        await eventually(lambda: "Waiting for `planbus planner`" in caplog.text)
        assert await client.tools() == []
        await stack.enter_async_context(
            place.login("planner", host(Roles(app=definition_of(app), planner=True), None, None))
        )
        await starting

        await client._bus.calls.limit("bank:statement", None)
        await client._bus.js.store("planbus.default.call.bank:statement", b"junk")
        [entry] = await eventually(lambda: client._bus.dead_letters.newest(5))
        assert (entry.subject, entry.data) == ("planbus.default.call.bank:statement", "junk")
        run = await client.submit(plan=plan(step("a", "statement")), app="bank")
        assert (await run.result(30)).status == "succeeded"


async def test_idle_workers_are_ready_and_a_call_waits_for_another_users_pool_at_zero(place):
    app, buses = load_app(APP), []

    def worker(**roles):
        noting = lambda bus: nullcontext(buses.append(bus))  # noqa: E731
        return host(Roles(app=definition_of(app), bus_context=noting, **roles), None, None)

    def executor(user, tool):
        return place.login(user, worker(executor=True, grant=load_grant({"tools": {tool: {}}})))

    async with (
        place.login("router", router()),
        place.login("planner", worker(planner=True)),
        executor("payer", "pay"),
        place.login("admin", planbus.connect()) as client,
    ):
        async with executor("reader", "statement"):
            pass

        async def queues():
            names = (await client._bus.js.api("CONSUMER.NAMES.planbus_default_CALL"))["consumers"]
            return {"bank~pay", "bank~statement", "bank~@planner", "bank~@check", "bank~@fill"} <= {*names}

        await eventually(queues)
        await eventually(lambda: not any(bus.connection.problems.current() for bus in buses))
        # A router that has never seen the pool served, as after a long time at zero.
        await (roster := client._bus.roster()).start()
        await eventually(lambda: any("bank:pay" in each.serves for each in roster.alive()))
        assert not roster.only_refused("bank:statement", 30)
        await roster.stop()


async def test_executors_of_one_user_share_claims_and_find_each_other(place):
    async with (
        place.login("admin", bus()) as admin,
        place.login("payer", bus()) as one,
        place.login("payer", bus()) as other,
    ):
        assert await one.claims.start("bank:pay", "r", "c", 1, 1, "one") is None
        assert (await other.claims.start("bank:pay", "r", "c", 1, 2, "other")).holder == "one"
        assert await admin.claims.withdraw("bank:pay", "r", "d")
        assert (await one.claims.find("bank:pay", "r", "d")).state == "withdrawn"
        assert await one.claims.find("bank:pay", "r", "e") is None
        for value in range(20):
            version = (await other.claims.get("rate", "bank:pay", "1"))[0]
            written = await one.claims.swap("rate", "bank:pay", "1", value=value, version=version)
            assert await other.claims.get("rate", "bank:pay", "1") == (written, value)
        await one.claim_probe.answer("one", {"c"}.__contains__)
        await one.connection.flush()
        assert await other.claim_probe.ask("one", "c") == "held"


async def test_a_roll_call_cannot_make_an_executor_write_for_the_caller(place):
    async with (
        place.login("admin", bus()) as admin,
        place.login("payer", bus()) as payer,
        place.login("observer", bus()) as observer,
    ):
        await (heartbeat := payer.heartbeat(Presence(id="e", role="executor"))).start()
        heartbeat._task.cancel()
        heartbeats = []
        await observer.notifications.signal("planbus.default.presence.*", lambda: heartbeats.append(1))

        async def answered():
            await observer.connection.publish(
                "planbus.default.rollcall", reply="planbus.default.claim.call.bank:pay.r.c"
            )
            return len(heartbeats) > 1

        await eventually(answered)
        await payer.claims.start("bank:pay", "r", "later", 1, 1)
        assert await admin.claims.find("bank:pay", "r", "c") is None


async def test_a_pool_can_be_added_and_a_user_removed_while_the_servers_run(place, monkeypatch):
    monkeypatch.setattr("planbus_bus.transport.connection._REFUSED_SECONDS", 0.1)
    app = planbus.App("bank")
    app.tool(double, effect="read")
    async with place.login("admin", bus()):
        pass
    with pytest.raises(NotGranted, match='That is for the executor role with the pool "bank:double"'):
        async with place.login("blind", app.serve()):
            pass
    async with place.login("blind", bus()) as blind:
        await place.describe(USERS | {"blind": {"role": "executor", "tools": ["bank:double"]}})
        place.reload()

        async def allowed():
            await blind.connection._learn_rights()
            return blind.connection.may_publish("planbus.default.registry.bank:double")

        await eventually(allowed)
    with pytest.raises(Unreachable, match="refused the credentials in NATS_NKEY"):
        async with place.login("blind", app.serve()):
            await place.describe({name: user for name, user in USERS.items() if name != "blind"})
            place.reload()
            await asyncio.sleep(30)
