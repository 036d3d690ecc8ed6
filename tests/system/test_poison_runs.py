"""A run whose messages keep killing routers is ended, and no other is.

A death is an exception that nothing in the router catches, after which the test starts the router anew.
"""

import asyncio
import contextlib

import pytest

from planbus.client.client import Client
from planbus.history.descendants import TimelineReader
from planbus.insight.failures import root_cause
from planbus.router import quarantine
from planbus.router.cluster_view import ClusterView
from planbus.router.outbox import Outbox
from planbus.router.poison_runs import fail_run
from planbus.router.service import Router
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.events import Record
from planbus_schemas.messages import Call, Envelope, Returned
from planbus_schemas.tools import ToolSpec
from support.parts import a_bus, pulling, stored
from support.services import asked, events, eventually, plan, step

POISON = "POISON" * 50_000


class Died(BaseException):
    pass


class Routers:
    """One router after another. `fatal(run_id, data)` says whether reading a blob kills one."""

    def __init__(self, fatal=lambda run_id, data: b"POISON" in data, error=Died):
        self.fatal, self.error, self.deaths, self.latest = fatal, error, 0, None

    async def _one(self):
        async with a_bus() as bus:
            get, router, dead = bus.blobs.get, Router(bus), asyncio.Event()

            async def fragile(run_id, blob):
                if not self.fatal(run_id, data := await get(run_id, blob)):
                    return data
                self.deaths += 1
                if self.error is Died:
                    # From here on it writes nothing to the store.
                    bus.js._exchange = stuck
                    dead.set()
                    await stuck()
                raise self.error

            async def stuck(*_):
                raise Died

            bus.blobs.get, self.latest = fragile, router
            router._tasks._ended = lambda task: (
                router._tasks._running.discard(task) or task.cancelled() or task.exception()
            )
            with contextlib.suppress(Died):
                async with router.running():
                    await dead.wait()
                    # In place of waiting for the leases to lapse.
                    for queue in router._partitions.queues:
                        await queue.pause()
                    for queue in router._partitions.queues:
                        for delivery in list(queue._held.values()):
                            await delivery.nak()

    @contextlib.asynccontextmanager
    async def running(self):
        async def for_ever():
            while True:
                await self._one()

        task = asyncio.create_task(for_ever())
        try:
            yield self
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task


@pytest.fixture
async def bus(nats, monkeypatch):
    monkeypatch.setattr(quarantine, "_PAUSE_SECONDS", 0.0)
    monkeypatch.setattr(quarantine, "_DRAIN_SECONDS", 0.05)
    monkeypatch.setattr("planbus.router.service._RETRY_SECONDS", 0.01)
    async with a_bus() as bus:
        specs = [ToolSpec(name="t", effect="write"), ToolSpec(name="mail", effect="irreversible")]
        await bus.registry.register(specs)
        yield bus


async def call_of(bus, run, name="a"):
    async def found():
        queued = [await bus.codec.decode(each.data, Envelope) for each in await stored(bus, "call")]
        ours = (each for each in queued if each.run_id == run.id and isinstance(each.payload, Call))
        return next((each for each in ours if each.payload.step == name), None)

    return await eventually(found)


async def answer(bus, run, value):
    call = await call_of(bus, run)
    await bus.inbox.send(call.reply(Returned(call=call.id, value=value), f"{call.id}-result"))


async def inbox_drained(bus):
    async def empty():
        return not await stored(bus, "inbox")

    await eventually(empty)


async def markers(bus):
    return [each for each in await stored(bus, "claim") if ".suspect." in each.subject]


async def explained(bus, run):
    await (folded := TimelineReader(bus.log, run.id)).catch_up()
    return root_cause({run.id: folded.timeline}, run.id)


@pytest.mark.slow
@pytest.mark.parametrize("error", [Died, MemoryError])
async def test_a_fatal_result_fails_its_run_and_none_that_was_active_beside_it(bus, error):
    client = Client(bus)
    async with Router(bus).running():
        bad = await client.submit(plan=plan(step("a", "t"), step("b", "t")))
        others = [await client.submit(plan=plan(step("a", "t"))) for _ in range(4)]
        for run in (bad, *others):
            await call_of(bus, run)
        await inbox_drained(bus)
    for run in (*others[:2], bad, *others[2:]):
        await answer(bus, run, POISON if run is bad else "x" * len(POISON))
    async with Routers(error=error).running() as routers:
        outcome = await bad.result(60)
        assert {(await run.result(60)).status for run in others} == {"succeeded"}
        await inbox_drained(bus)
    assert (outcome.status, outcome.error.code, outcome.error.layer) == ("failed", "internal", "router")
    assert routers.deaths == 1 + quarantine.MAX_DEATHS
    finding = await explained(bus, bad)
    assert finding.layer == "router" and "Routers died" in finding.summary and "(result)" in finding.summary
    assert len(await events(bad, "withdrawn")) == 2
    assert len(await stored(bus, "aside")) == 1


@pytest.mark.slow
async def test_a_fatal_submission_fails_its_run(bus):
    run = await Client(bus).submit(plan=plan(step("a", "t")), input={"doc": POISON})
    async with Routers().running():
        outcome = await run.result(60)
    assert (outcome.status, outcome.trace_id) == ("failed", run.trace_id)
    assert "(submit)" in outcome.error.message


async def test_a_cancel_goes_past_a_fatal_message(bus, monkeypatch):
    monkeypatch.setattr(quarantine, "_PAUSE_SECONDS", 600.0)
    async with Routers().running() as routers:
        run = await Client(bus).submit(plan=plan(step("a", "t")))
        await answer(bus, run, POISON)
        await eventually(lambda: routers.deaths == 3 and routers.latest._quarantine._paused)
        await run.cancel(by="ann")
        outcome = await run.result(60)
    assert (outcome.status, outcome.error.message, routers.deaths) == ("cancelled", "Cancelled by ann.", 3)


@pytest.mark.slow
@pytest.mark.parametrize("cancels", [True, False])
async def test_a_run_whose_log_kills_routers_is_ended_without_a_replay(bus, cancels):
    client = Client(bus)
    child = {"id": "c", "app": "other", "goal": "help"}
    await bus.registry.register([ToolSpec(name="@planner", app="other", effect="read")])
    async with Router(bus).running():
        steps = step("a", "t"), step("b", "t"), step("m", "mail"), child
        run = await client.submit("a goal", plan=plan(*steps), input={"doc": POISON})
        await asked(run)
        queued = await call_of(bus, run, "b")
        [started] = [each.child for each in await events(run, "dispatched") if each.child]
        await inbox_drained(bus)
    before = len([each for each in await stored(bus, "log") if each.subject.endswith(run.id)])
    await (run.cancel(by="ann") if cancels else answer(bus, run, 1))
    async with Routers().running() as routers:
        outcome = await client.run(run.id).result(60)
        assert (await client.run(started).result(60)).status == "cancelled"
        await inbox_drained(bus)
        assert len([each for each in await stored(bus, "log") if each.subject.endswith(run.id)]) == before + 1
        assert outcome.status == ("cancelled" if cancels else "failed") and outcome.error.layer == "router"
        assert "without a replay" in (await explained(bus, run)).summary
        assert (await run.status()).goal == "a goal" and await stored(bus, "question") == []
        assert (await bus.claims.find(queued.to, run.id, queued.id)).state == "withdrawn"
        with pytest.raises(BadInput, match="could repeat it"):
            await run.fork()
        with pytest.raises(BadInput, match="could repeat it"):
            await client.submit("go on", follows=run.id)
        await run.delete()
        await inbox_drained(bus)
        assert (await bus.log.heads([run.id]))[run.id].deleted
    assert routers.deaths == 2 + quarantine.MAX_DEATHS and await markers(bus) == []


async def test_messages_that_are_deferred_again_and_again_fail_no_run(bus):
    routers = Routers(lambda *_: routers.deaths < 4 * quarantine.MAX_DEATHS, PlanbusError)
    run = await Client(bus).submit(plan=plan(step("m", "mail")), input={"doc": POISON})
    async with routers.running():
        await asked(run)
        await inbox_drained(bus)

        async def no_markers():
            return not await markers(bus)

        await eventually(no_markers)


@pytest.mark.slow
async def test_a_run_that_outlives_fewer_deaths_goes_on(bus):
    routers = Routers(lambda *_: routers.deaths < quarantine.MAX_DEATHS)
    run = await Client(bus).submit(plan=plan(step("m", "mail")), input={"doc": POISON})
    async with routers.running():
        await asked(run)
    assert routers.deaths == quarantine.MAX_DEATHS


async def test_a_router_that_only_waits_for_the_server_takes_its_marker_back(bus, monkeypatch):
    monkeypatch.setattr(quarantine, "_STALLED_SECONDS", 0.2)
    run, tries, room = await Client(bus).submit(plan=plan(step("m", "mail"))), [], asyncio.Event()
    async with a_bus() as own:
        append = own.log.append

        async def no_room(*args):
            tries.append(await markers(bus))
            if len(tries) == 1:
                raise PlanbusError("not now")
            await room.wait()
            return await append(*args)

        async def taken_back():
            return len(tries) == 2 and not await markers(bus)

        monkeypatch.setattr(own.log, "append", no_room)
        async with Router(own).running():
            await eventually(taken_back)
            room.set()
            await asked(run)
    # The marker is stored before the turn begins, and only for a second delivery.
    assert list(map(len, tries)) == [0, 1]


@pytest.mark.parametrize("replay", [True, False])
async def test_the_end_is_stored_before_the_messages_are_dead_lettered(bus, monkeypatch, replay):
    async def refuse(*_):
        raise PlanbusError("not now")

    await Client(bus).submit(plan=plan(step("a", "t")))
    monkeypatch.setattr(bus.log, "append", refuse)
    async with pulling(bus.inbox.partitions) as take:
        with pytest.raises(PlanbusError, match="not now"):
            await fail_run(bus, ClusterView(bus), "router", [await take()], replay)
    assert len(await stored(bus, "inbox")) == 1 and await stored(bus, "aside") == []


async def marked(bus, run, deaths):
    """As if so many routers had died on the oldest message in the inbox, which is then delivered again."""
    async with pulling(bus.inbox.partitions) as take:
        deliveries = [await take() for _ in await stored(bus, "inbox")]
    marker = quarantine._CrashMarker(min(each.seq for each in deliveries), deaths, 0)
    await bus.claims.swap("suspect", run.id, value=marker, version=0)
    return deliveries


@pytest.mark.slow
async def test_a_log_that_takes_long_to_kill_a_router_counts_that_death(bus, monkeypatch):
    monkeypatch.setattr(quarantine, "_STALLED_SECONDS", 0.8)
    async with Router(bus).running():
        steps = [step(f"s{n}", "t") for n in range(12)]
        run = await Client(bus).submit(plan=plan(*steps, step("a", "t")))
        for each in steps:
            call = await call_of(bus, run, each["id"])
            await bus.inbox.send(call.reply(Returned(call=call.id), f"{call.id}-result"))
            await inbox_drained(bus)
    await answer(bus, run, 1)
    [delivery] = await marked(bus, run, quarantine.MAX_DEATHS)
    await delivery.nak()
    deaths = []
    async with a_bus() as own:
        decode = own.codec.decode

        async def slowly(data, kind, *rest):
            if kind is Record and len(deaths) < 13:
                await asyncio.sleep(0.15)
                deaths.append((await bus.claims.get("suspect", run.id))[1]["deaths"])
            return await decode(data, kind, *rest)

        monkeypatch.setattr(own.codec, "decode", slowly)
        async with Router(own).running():
            await run.result(60)
    assert deaths == [quarantine.MAX_DEATHS + 1] * 13


async def test_a_cancel_that_comes_ahead_of_a_fatal_submission_is_not_lost(bus):
    run = await Client(bus).submit(plan=plan(step("a", "t")), input={"doc": POISON})
    await run.cancel(by="ann")
    submission, cancel = await marked(bus, run, quarantine.MAX_DEATHS)
    await cancel.nak()
    async with Routers().running() as routers:

        async def cancel_was_seen():
            return await stored(bus, "aside") or routers.latest._quarantine._paused

        await eventually(lambda: routers.latest)
        await eventually(cancel_was_seen)
        await submission.nak()
        outcome = await run.result(60)
    assert (outcome.status, routers.deaths) == ("cancelled", 0)


@pytest.mark.parametrize("replay", [True, False])
async def test_a_failed_run_is_listed_though_no_router_lived_to_send_its_commands(bus, monkeypatch, replay):
    run = await Client(bus).submit(plan=plan(step("a", "t")))
    await fail_with_commands_unsent(bus, monkeypatch, lambda: events(run, "run_started"), replay)
    assert [each.run_id for each in await Client(bus).runs()] == [run.id]


async def test_a_cancel_that_no_router_lived_to_execute_still_withdraws_work(bus, monkeypatch):
    await bus.registry.register([ToolSpec(name="@planner", app="other", effect="read")])
    async with Router(bus).running():
        run = await Client(bus).submit(plan=plan(step("a", "t"), {"id": "c", "app": "other", "goal": "help"}))
        queued = await call_of(bus, run)
        await inbox_drained(bus)
    [child] = [each.child for each in await events(run, "dispatched") if each.child]
    await run.cancel()
    await fail_with_commands_unsent(bus, monkeypatch, lambda: events(run, "run_stopping"), True)
    claim = await bus.claims.find(queued.to, run.id, queued.id)
    assert claim and claim.state == "withdrawn"
    assert await anext(bus.inbox.pending("cancel", child), None)


async def fail_with_commands_unsent(bus, monkeypatch, is_recorded, replay):
    async def send_nothing_new(*_):
        if await is_recorded():
            raise PlanbusError("not now")

    with monkeypatch.context() as patch:
        patch.setattr(Outbox, "collect", send_nothing_new)
        async with Router(bus).running():
            await eventually(is_recorded)
    async with pulling(bus.inbox.partitions) as take:
        await fail_run(bus, ClusterView(bus), "router", [await take()], replay)
