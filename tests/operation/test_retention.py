import asyncio
import os
import threading
import time
from types import SimpleNamespace

import pytest

from planbus import App, Context, PlanbusError, SyncContext
from planbus.client.submit import submit
from planbus.hosting.app import definition_of
from planbus.hosting.roles import Roles, host
from planbus.policy.policy import Policy
from planbus.policy.store import DEFAULT_RETENTION
from planbus.router.cluster_view import ClusterView
from planbus.router.core.decide import Arrival
from planbus.router.maintenance import Maintenance
from planbus.router.processor import InboxMessage, RunProcessor
from planbus.router.retention import Reaper
from planbus_bus.stores.purge import RunPurger
from planbus_schemas.messages import Parent, Returned, Submit
from planbus_schemas.tools import STANDING, Presence
from support.depot import chain, question_of, subjects_in, wind_on
from support.parts import envelope, stored
from support.services import eventually

RUNS = int(os.environ.get("PLANBUS_RETENTION_RUNS", 8))
YEAR = 365 * 86_400


async def reap(bus, monkeypatch, later, **policy):
    """One round of a router whose clock is `later` seconds on."""
    wind_on(monkeypatch, later)
    return await Reaper(bus, ClusterView(bus, expected=Policy.parse(policy)), lambda _: True).reap()


async def finish(client, *steps, **options):
    run = await client.submit(plan=chain(*steps), **options)
    assert (await run.result(30)).status == "succeeded"
    return run


async def listed(client):
    return {each.run_id for each in await client.runs()}


@pytest.mark.slow
async def test_finished_runs_go_with_all_they_stored_and_waiting_ones_stay(client, app, monkeypatch):
    async with app.serve():
        parked = await client.submit(plan=chain({"app": "default", "goal": "large"}, "wire w"), run_id="stay")
        await question_of(parked, "approval")
        assuming = {"tool": "large", "assumes": {"k": {"const": None}}}
        for first in range(0, RUNS, 4):
            shapes = [("scribble",), (assuming,), ({"app": "default", "goal": "charge c"},), ("echo e",)]
            await asyncio.gather(*(finish(client, *s, run_id=f"go{first + n}") for n, s in enumerate(shapes)))

    async def nothing_else():
        await asyncio.sleep(0.3 + RUNS / 200)
        return all("stay" in each or "world.fact.%." in each for each in await subjects_in(client._bus))

    # Past the hour in which a call may start.
    wind_on(monkeypatch, 7200)
    async with app.serve(policy={"retention": 1}), app.serve(policy={"retention": 1}):
        await eventually(nothing_else, 100 + RUNS)
    assert sorted(each.parent or "" for each in await client.runs()) == ["", "stay"]
    assert await stored(client._bus, "blob")
    assert (await client.world.get("scribbles")).value == RUNS // 4
    async with app.serve(policy={}):
        await parked.approve()
        assert (await parked.result(30)).answer == "w"
        await finish(client, "echo again", run_id="go0")


async def test_claims_and_tombstone_outlive_the_last_time_at_which_a_call_may_start(client, app, monkeypatch):
    bus = client._bus
    async with app.serve(policy={"queue_seconds": YEAR}):
        run = await finish(client, "charge a", run_id="r")
    await reap(bus, monkeypatch, DEFAULT_RETENTION - 60)
    assert await listed(client) == {"r"}
    for later in DEFAULT_RETENTION + 60, YEAR:
        await reap(bus, monkeypatch, later)
        kinds = sorted(each.partition(".r")[0].split(".default")[0] for each in await subjects_in(bus))
        assert kinds == ["claim", "claim.call", "claim.grave", "log"]
    with pytest.raises(PlanbusError, match="deleted by retention"):
        await run.status()
    await reap(bus, monkeypatch, YEAR + 86_400 + 60)
    assert await subjects_in(bus) == []


async def test_forever_holds_by_principal_and_under_a_router_with_no_policy(client, app, monkeypatch):
    async with app.serve(policy={"rules": [{"principal": {"tier": "audit"}, "retention": "forever"}]}):
        kept = await finish(client, "echo a", principal={"tier": "audit"})
        await finish(client, "echo b")
    assert await reap(client._bus, monkeypatch, 50 * YEAR)
    assert await listed(client) == {kept.id}


async def test_a_guests_policy_shortens_the_retention_of_its_own_runs_only(client, app, monkeypatch):
    async with app.serve():
        others = await finish(client, "echo a")
        own = await submit(client._bus, Submit(plan=chain("echo b"), policy={"retention": 60}), None)
        await own.result(30)
    assert await reap(client._bus, monkeypatch, 3600, retention=60)
    assert await listed(client) == {others.id}


async def test_another_program_of_the_same_name_shortens_no_earlier_runs_retention(client, app, monkeypatch):
    async with app.serve(policy={"retention": "forever"}):
        await finish(client, "echo a", run_id="kept")
    for file in "other.py", "other.py", "third.py":
        roles = Roles(
            app=definition_of(app),
            file=file,
            executor=True,
            router="guest",
            policy=Policy.parse({"retention": 60}),
        )
        async with host(roles, None, None):
            await finish(client, "echo b", run_id=file)
    await reap(client._bus, monkeypatch, YEAR)
    assert "kept" in (left := await listed(client)) and "third.py" not in left


async def test_an_apps_retention_holds_for_its_own_runs_and_their_ids_only(client, app, monkeypatch):
    bus, scratch = client._bus, App("scratch")
    scratch.tool(name="echo", effect="read")(lambda text: text)
    async with app.serve(policy={"queue_seconds": 60}), scratch.serve(policy={"retention": 60}):
        await finish(client, "echo a", run_id="kept")
        await finish(client, "echo b", app="scratch")
    assert await reap(bus, monkeypatch, 7200)
    assert await listed(client) == {"kept"}
    for _ in "deleted", "and not yet forgotten":
        await reap(bus, monkeypatch, DEFAULT_RETENTION + 60)
    await reap(bus, monkeypatch, DEFAULT_RETENTION + 7200)
    assert "claim.grave.kept" in await subjects_in(bus)


async def test_forever_outlasts_the_program_whose_policy_it_was(client, app, monkeypatch):
    async with app.serve(policy={"retention": "forever"}):
        await finish(client, "echo a", run_id="kept")
    async with app.serve():
        pass
    await reap(client._bus, monkeypatch, 50 * YEAR)
    assert await listed(client) == {"kept"}


async def test_a_handle_reports_that_its_run_is_gone_and_forks_leave_nothing(client, app, monkeypatch):
    async with app.serve():
        unread = await client.submit(plan=chain("wire a"), run_id="r")
        await question_of(stale := client.run("r"), "approval")
        await client.run("r").approve()
        await client.run("r").result(30)
        await (await client.run("r").fork()).result(30)
    for later in YEAR, 2 * YEAR:
        await reap(client._bus, monkeypatch, later)
    assert await subjects_in(client._bus) == []
    monkeypatch.setattr("planbus.client.run_client._POLL_SECONDS", 0.01)
    for ask in unread.status, unread.result, stale.status:
        with pytest.raises(PlanbusError, match="is gone"):
            await ask()
    async with app.serve():
        await finish(client, "echo again", run_id="r")
    assert (await stale.status()).answer == "again"


@pytest.mark.parametrize("value", [0, -1, 0.5, True, "7d", "never", [], float("inf"), float("nan")])
def test_a_retention_is_seconds_or_forever(value):
    with pytest.raises(PlanbusError, match="retention"):
        Policy.parse({"retention": value})


async def test_a_router_may_die_at_any_step_of_a_deletion(client, app, monkeypatch):
    purge, bus, steps = RunPurger._purge, client._bus, range(5)
    async with app.serve():
        for _ in steps:
            await finish(client, "scribble", "large")

    def dying_after(count):
        async def dying(self, found):
            nonlocal count
            if (count := count - 1) < 0:
                raise ConnectionResetError
            await purge(self, found)

        return dying

    monkeypatch.setattr("planbus.router.retention._AT_ONCE", 1)
    for later in YEAR, 2 * YEAR:
        for count in steps:
            monkeypatch.setattr(RunPurger, "_purge", dying_after(count))
            with pytest.raises(ConnectionResetError):
                await reap(bus, monkeypatch, later)
        monkeypatch.setattr(RunPurger, "_purge", purge)
        await reap(bus, monkeypatch, later)
    assert all(each.startswith("world.fact.%.") for each in await subjects_in(bus))


async def test_nothing_that_comes_late_revives_a_forgotten_run(client, app, monkeypatch):
    bus, fates = client._bus, []
    async with app.serve():
        await finish(client, "charge a", run_id="r")
    for later in YEAR, 2 * YEAR:
        await reap(bus, monkeypatch, later)

    async def note(*_):
        fates.append("dropped")

    # A router resumes after a pause, holding messages that others have long acknowledged.
    parent = Parent(run_id="r", step="s", depth=1, home="default")
    for age, late in [
        (2 * 86_400, envelope(Submit(plan=chain("charge a")))),
        (0, envelope(Submit(goal="charge b", parent=parent), sender="router", run_id="r+child")),
    ]:
        delivery = SimpleNamespace(stored_at=time.time() - age, ack=note, nak=note)
        processor = RunProcessor(bus, ClusterView(bus), late.run_id)
        await processor.handle([InboxMessage(delivery, Arrival(late))])
    assert fates == ["dropped"] * 2
    await bus.inbox.send(envelope(Returned(call="x-1", value=1), sender="default:charge"))
    async with app.serve():
        await eventually(lambda: bus.dead_letters.newest(1))
    assert (await subjects_in(bus), app.did) == ([], ["a"])


async def test_withdrawn_calls_leave_the_backlog_of_a_pool_that_nobody_serves(client, app):
    bus = client._bus
    async with app.serve():
        pass
    async with App("other").serve():
        wanted, unwanted = [await client.submit(plan=chain(f"charge {name}")) for name in "ab"]

        async def both_queued():
            return len(await stored(bus, "call")) == 2

        await eventually(both_queued)
        await unwanted.cancel()
        await unwanted.result(30)
        await Maintenance(bus, ClusterView(bus), lambda _: True)._clean_queues()
        assert [wanted.id.encode() in each.data for each in await stored(bus, "call")] == [True]
    async with app.serve():
        assert (await wanted.result(30)).answer == "a"


async def test_the_call_that_cancels_a_tools_work_waits_for_its_executor(client, app):
    bus = client._bus

    @app.tool(effect="write")
    async def delegate(ctx: Context) -> str:
        app.did.append("cancelled" if ctx.cancelled else "started")
        return "" if ctx.cancelled else await ctx.ask("Which one?")

    # As for a remote agent, whose task goes on while its question is open.
    definition_of(app).tools["delegate"].spec.cancels = True
    async with app.serve():
        run = await client.submit(plan=chain("delegate"))
        await question_of(run, "clarification")
    async with App("other").serve():
        await run.cancel()
        await run.result(30)
        await eventually(lambda: stored(bus, "call"))
        await Maintenance(bus, ClusterView(bus), lambda _: True)._clean_queues()
        assert len(await stored(bus, "call")) == 1
    async with app.serve():
        await eventually(lambda: app.did == ["started", "cancelled"])


async def test_a_router_resumed_after_a_pause_may_erase_a_run_of_which_nothing_is_left(client):
    bus = client._bus
    await bus.purger.purge("forgotten")
    assert await subjects_in(bus) == []


@pytest.mark.slow
@pytest.mark.parametrize("effect", ["write", "once"])
async def test_an_attempt_that_outlives_its_deleted_run_repeats_nothing(client, effect):
    app, attempts, did, resumed, over = App(), [], [], threading.Event(), threading.Event()

    @app.tool(effect="write", idempotent=True, timeout=2)
    def count(ctx: SyncContext) -> None:
        attempts.append(abandoned := not attempts)
        try:
            if abandoned:
                resumed.wait(100)
            if effect == "write":
                ctx.world.update("count", lambda n: n + 1, default=0)
            else:
                ctx.once("ticket", lambda: did.append("ticket") or "a private value")
        finally:
            if abandoned:
                over.set()

    async def erased():
        return "claim.grave.r" in await subjects_in(client._bus)

    async with app.serve(policy={"retries": {"attempts": 10}}):
        try:
            await (await finish(client, "count", run_id="r")).delete()
            await eventually(erased)
        finally:
            resumed.set()
        assert await asyncio.to_thread(over.wait, 30)
    assert len(await client.world.history("count")) + len(did) == 1
    assert not any(b"private" in each.data for each in await stored(client._bus, "claim"))


@pytest.mark.slow
async def test_a_killed_routers_share_of_retention_passes_to_those_that_are_left(client, app):
    bus = client._bus

    async def forgotten():
        await asyncio.sleep(0.3)
        return not await subjects_in(bus)

    async with app.serve(policy={"retention": 1, "queue_seconds": 2}):
        # So many that one of them all but surely comes first for the run. Each announces itself only once.
        for number in range(50):
            await bus.heartbeat(Presence(id=f"router-{number}", role=STANDING)).announce()
        await finish(client, "echo a")
        await eventually(forgotten, 60)
