"""Tenants share a pool fairly by default, and keep to the limits that rules give each of them."""

import asyncio
import itertools

import pytest

import planbus
from planbus import Answer, App, Overloaded
from planbus.router.releaser import Releaser
from planbus_bus.stores import admission
from planbus_bus.stores.placement import Request, Workers
from planbus_bus.transport.consumer_api import consumer_info
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas.budgets import Quota
from support.direct_calls import chain, ever_stored
from support.hosted import Hosted
from support.parts import a_bus, stored
from support.queues import held, submit_calls, until_waiting
from support.services import eventually

SLOTS = 4


async def finish_one_by_one(app, count):
    for _ in range(count):
        before = len(app.started)
        app.allow(1)
        await eventually(lambda before=before: len(app.started) > before)


@pytest.mark.parametrize("tenant", ["small", "large"], ids=["another tenant", "another run"])
async def test_a_call_behind_a_flood_starts_within_two_rounds(client, app, tenant):
    async with app.serve(concurrency=SLOTS):
        # Only another tenant's call passes many runs.
        runs = [await submit_calls(client, "large", 6) for _ in range(10 * (tenant == "small"))]
        runs = runs or [await submit_calls(client, "large", 60)]
        await until_waiting(client, 60)
        runs.append(await submit_calls(client, tenant, 1, name="late"))
        await until_waiting(client, 61)
        await eventually(lambda: len(app.started) == SLOTS)
        await finish_one_by_one(app, 2 * SLOTS)
        passed = "late" in app.started
        app.allow()
        assert {(await run.result(30)).status for run in runs} == {"succeeded"}
    assert passed and len(app.started) == 61


async def test_requests_to_a_planner_are_shared_too(client):
    app, asked, permits = App(), [], asyncio.Semaphore(0)

    @app.planner
    async def planner(state):
        asked.append(state.goal)
        await permits.acquire()
        return Answer("done")

    async with app.serve():
        runs = []
        for tenant, count in ("large", 90), ("small", 1):
            runs += [await client.submit(tenant, principal={"tenant": tenant}) for _ in range(count)]
            await until_waiting(client, len(runs), "default:@planner")
        for _ in runs:
            permits.release()
        assert {(await run.result(30)).answer for run in runs} == {"done"}
    assert asked.index("small") < 2 * 32


async def test_calls_that_need_not_wait_are_stored_once_and_ask_the_server_nothing(client, app, monkeypatch):
    async def refuse(*_):
        raise AssertionError("the queue was measured")

    monkeypatch.setattr("planbus_bus.stores.held_calls.HeldCalls.live_depth", refuse)
    monkeypatch.setattr("planbus.executor.fast_path._QUICK_SECONDS", 0)
    async with app.serve(concurrency=SLOTS):
        for _ in range(5):
            run = await submit_calls(client, "a", SLOTS, gated=False)
            assert (await run.result(10)).status == "succeeded"
    assert await ever_stored(client, "call") == 5 * SLOTS


async def test_a_tenant_at_its_concurrency_holds_up_no_other(client, app):
    async with app.serve(policy={"rules": [{"tool": "work", "per": "tenant", "concurrency": 2}]}):
        runs = [await submit_calls(client, "a", 10) for _ in range(3)]
        await until_waiting(client, 30)
        other = await submit_calls(client, "b", 5, gated=False)
        assert (await other.result(30)).status == "succeeded"
        running = app.started.count("a")
        await finish_one_by_one(app, 3)
        later = app.started.count("a")
        app.allow()
        assert {(await run.result(30)).status for run in runs} == {"succeeded"}
    assert (running, later) == (2, 5)


async def test_each_tenant_has_a_rate_of_its_own(client, app):
    async with app.serve(policy={"rules": [{"tool": "work", "per": "tenant", "rate": 10}]}):
        runs = [await submit_calls(client, tenant, 6, gated=False) for tenant in "ab"]
        assert {(await run.result(30)).status for run in runs} == {"succeeded"}
    for tenant in "ab":
        times = [at for name, at in zip(app.started, app.times, strict=True) if name == tenant]
        assert times[-1] - times[0] > 0.35
    assert app.started.index("b") < 6


async def test_a_cancelled_run_leaves_no_held_call_and_no_subject_names_a_tenant(client, app):
    async with app.serve(concurrency=1):
        kept = await submit_calls(client, "acme", 5, name="kept")
        gone = await submit_calls(client, "acme", 20, name="gone")
        await until_waiting(client, 25)
        assert not [each for each in await held(client) if "acme" in f"{each.subject}{each.headers}"]
        await gone.cancel()
        app.allow(1)
        await gone.result(30)
        left = [each for each in await held(client) if b"gone" in each.data]
        app.allow()
        assert (await kept.result(30)).status == "succeeded"
    assert not left


@pytest.mark.slow
async def test_two_consumers_count_the_whole_backlog_of_a_pool_with_no_executor(client, app):
    bus = client._bus

    async def lags():
        names, stream = ("default~work", "default~work~@held"), bus.subjects.stream("call")
        infos = [await consumer_info(bus.js, stream, name) for name in names]
        return all(infos) and [info["num_pending"] + info["num_ack_pending"] for info in infos]

    async def are(wanted):
        return await lags() == wanted

    async with app.serve():
        pass
    async with App("other").serve():
        run = await submit_calls(client, "a", 40, gated=False)
        await until_waiting(client, 40)
        live, waiting = await eventually(lags)
        assert live > 0 and live + waiting == 40
        async with app.serve():
            assert (await run.result(30)).status == "succeeded"
        await eventually(lambda: are([0, 0]))


@pytest.mark.slow
async def test_a_flood_that_is_refused_does_not_get_another_tenant_refused(tmp_path, app, monkeypatch):
    # A reading that is reused lacks the calls of the latest runs, which can add up to more than the headroom.
    monkeypatch.setattr(admission, "_FRESH_SECONDS", 0)
    with Hosted(tmp_path, max_file=8 << 20) as server:
        monkeypatch.setenv("NATS_URL", server.url)
        async with planbus.connect() as client, app.serve(concurrency=1):
            await eventually(lambda: is_measured(client))
            client._bus.set_retry_timeout(1)
            try:
                with pytest.raises(Overloaded, match="may fill the storage"):
                    for count in range(1, 100):
                        await submit_calls(client, "large", 20)
                        await until_waiting(client, 20 * count)
                other = await client.submit(plan=chain("add", 2), principal={"tenant": "small"})
                assert (await other.result(30)).answer == 2
            finally:
                await client.pause("work")
                app.allow()


async def is_measured(client):
    return (await client._bus.claims.get("room"))[1]


async def test_held_calls_never_fill_a_stream_that_they_could_then_not_leave(client, app):
    js, stream = client._bus.js, client._bus.subjects.stream("call")
    config = (await js.api(f"STREAM.INFO.{stream}"))["config"]
    await js.api(f"STREAM.UPDATE.{stream}", config | {"max_bytes": 60_000, "discard": "new"})
    async with app.serve(concurrency=2):
        run = await submit_calls(client, "a", 120, gated=False)
        assert (await run.result(30)).status == "succeeded"


async def hold(bus, tenant, count, quota):
    subject = bus.subjects.queue("a:t")
    messages = (Outgoing(subject, tenant.encode(), {"Nats-Msg-Id": f"{tenant}{n}"}) for n in range(count))
    await bus.calls.placement.store([Request(each, "a:t", tenant, "r", [quota]) for each in messages])


async def live(bus):
    return [each.data for each in await stored(bus, "call") if ".@held." not in each.subject]


@pytest.mark.parametrize("frozen_before", ["swap", "store_all", "delete"])
async def test_a_router_that_freezes_while_it_releases_passes_no_limit_and_loses_no_call(
    nats, frozen_before, monkeypatch
):
    quota = Quota("region", "eu", concurrency=1)
    async with a_bus() as one, a_bus() as two:
        for bus in one, two:
            bus.calls.placement.workers_of = lambda _: Workers(slots=8)
        frozen, thawed, real = asyncio.Event(), asyncio.Event(), getattr(one.js, frozen_before)

        async def freezing(*args):
            if args != ([],):
                frozen.set()
                await thawed.wait()
            return await real(*args)

        await hold(one, "a", 2, quota)
        await hold(one, "b", 1, quota)
        first, second = Releaser(one, "a:t"), Releaser(two, "a:t")
        # Its index is in another order, so that it would choose another call.
        await second._read_new()
        second._waiting._tenants.move_to_end(next(iter(second._waiting._tenants)))
        monkeypatch.setattr(one.js, frozen_before, freezing)
        stepping = asyncio.create_task(first.step())
        await frozen.wait()
        await second.step()
        thawed.set()
        await stepping
        for releaser in first, second, first:
            await releaser.step()
        assert len(await live(one)) == 1
        assert sorted(each.data for each in await stored(one, "call")) == [b"a", b"a", b"b"]


@pytest.mark.slow
async def test_a_tenants_concurrency_holds_through_the_deaths_of_routers_and_executors(services, client):
    policy = {"rules": [{"tool": "upsert", "per": "tenant", "concurrency": 3}]}
    first, second, doomed = services.start(routers=2, policy=policy)
    runs = [await submit_calls(client, "a", 10, tool="upsert", seconds=0.05, gated=True) for _ in range(4)]
    await eventually(lambda: len(services.entries("start")) == 3)
    services.start(routers=0)
    doomed.kill()
    first.kill()
    # The dead executor's three slots come back, and no more.
    await eventually(lambda: len(services.entries("start")) == 6)
    services.start(executors=0)
    services.open_gate("a")
    await eventually(lambda: len(services.entries("end")) > 10)
    second.kill()
    assert {(await run.result(60)).status for run in runs} == {"succeeded"}
    entries = [each for each in services.entries() if each["pid"] != doomed.pid]
    assert max(itertools.accumulate(1 if each["event"] == "start" else -1 for each in entries)) == 3
    assert len(services.entries("end")) == 40
    await until_waiting(client, 0, "default:upsert")
