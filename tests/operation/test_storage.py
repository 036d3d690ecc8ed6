"""On servers with a small JetStream limit."""

import asyncio
import contextlib
import time

import pytest

import planbus
from planbus import Answer, App, Overloaded, Plan, PlanbusError, Step, StorageFull
from planbus.hosting.roles import Roles, host
from planbus.policy.policy import Policy
from planbus.router.cluster_view import ClusterView
from planbus.router.maintenance import Maintenance
from support.depot import AREAS, chain, fill_up, question_of
from support.servers import Server
from support.services import eventually

LIMITS = {
    "server": "jetstream {{store_dir: {store!r}, max_file_store: 3MB}}",
    "account": "jetstream {{store_dir: {store!r}}}\nno_auth_user: u\n"
    "accounts {{A {{jetstream {{max_file: 3MB}}, users: [{{user: u, password: p}}]}}}}",
}


@pytest.fixture(params=LIMITS)
async def small(request, tmp_path, monkeypatch):
    (config := tmp_path / "nats.conf").write_text(LIMITS[request.param].format(store=str(tmp_path / "store")))
    server = Server(tmp_path, "-c", config)
    monkeypatch.setenv("NATS_URL", server.url)
    try:
        async with planbus.connect() as client:
            yield client
    finally:
        server.kill()


@pytest.mark.slow
async def test_new_runs_are_refused_while_accepted_ones_can_still_finish(small, app):
    async with app.serve():
        await small._bus.admission.measure()
        plan, runs = chain("wire w", "echo " + "x" * 4000), []
        with pytest.raises(StorageFull, match=r"of [23]\.\d MiB are used.*Nothing was submitted"):
            for number in range(100):
                runs.append(await small.submit(plan=plan, input={"pad": "p" * 100_000}, run_id=f"r{number}"))
                await question_of(runs[-1], "approval")
        assert len(runs) > 10 and len(await small.runs()) == len(runs)
        assert (await small.submit(plan=plan, input={"pad": "p" * 100_000}, run_id="r0")).id == "r0"
        for run in runs:
            await run.approve()
        assert {(await run.result(30)).status for run in runs} == {"succeeded"}
        for run in runs[:4]:
            await run.delete()

        async def accepted():
            with contextlib.suppress(StorageFull):
                return await small.submit(plan=chain("echo e"), input={"pad": "p" * 100_000})

        assert (await (await eventually(accepted)).result(30)).answer == "e"


@pytest.mark.slow
async def test_with_full_storage_work_waits_and_delete_frees_some(small, app):
    async with app.serve():
        old = await small.submit(plan=chain("large", "echo e"))
        await old.result(30)
        held = await small.submit(plan=chain("hold h", "charge c"))
        delayed = await small.submit(plan=chain({"tool": "charge", "args": {"name": "d"}, "delay": 1}))
        await eventually(lambda: "h" in app.did)
        due = time.time() + 1.2
        await fill_up(small)
        with pytest.raises(StorageFull, match="planbus delete"):
            await small.world.put("k", 1)
        tries, bus = [], small._bus
        await bus.notifications.signal(bus.subjects.under("inbox.result"), lambda: tries.append(1))
        await bus.flush()
        app.gate.set()
        # The executor sends its result again only if storage refused it.
        await eventually(lambda: len(tries) > 1)
        await asyncio.sleep(due - time.time())
        assert (await held.status()).status == "running"
        await old.delete()
        with pytest.raises(PlanbusError, match="was deleted"):
            await small.run(old.id).status()
        assert [(await run.result(30)).answer for run in (held, delayed)] == ["c", "d"]
    assert sorted(app.did) == ["c", "d", "h"]


@pytest.mark.parametrize("small", ["server"], indirect=True)
async def test_a_router_with_a_shorter_retention_frees_a_full_store(small, app):
    async with app.serve(policy={"retention": "forever"}):
        await (await small.submit(plan=chain("large", "echo e"))).result(30)
    await fill_up(small)
    router = Roles(router="service", policy=Policy.parse({"retention": 1}))
    async with asyncio.timeout(30), host(router, None, None):
        await small.world.put("k", 1)


async def test_a_submission_waits_for_a_long_backlog_and_is_then_refused(client, app, monkeypatch):
    monkeypatch.setattr("planbus_bus.stores.admission.MAX_QUEUED", 1)
    monkeypatch.setattr("planbus_bus.stores.admission._FRESH_SECONDS", 0.01)
    first = await client.submit(plan=chain("echo a"))
    await asyncio.sleep(0.02)
    client._bus.js.retry_timeout = 0.05
    with pytest.raises(Overloaded, match="1 messages wait"):
        await client.submit(plan=chain("echo b"))
    client._bus.js.retry_timeout = 30
    waiting = asyncio.create_task(client.submit(plan=chain("echo c")))
    async with app.serve():
        assert [(await run.result(30)).answer for run in (first, await waiting)] == ["a", "c"]


async def test_many_timers_are_read_seldom_unless_storage_has_been_full(client):
    bus, later = client._bus, time.time() + 3600
    maintenance = Maintenance(bus, ClusterView(bus), lambda _: True)
    await bus.js.store_all([bus.timers.message("r", f"t{n}", later, b"{}") for n in range(4000)])
    await maintenance._fire_overdue()
    assert 4000 / maintenance._timer_interval() <= 50
    bus.js.full_at = time.monotonic()
    assert maintenance._timer_interval() == 1


@pytest.mark.slow
async def test_stored_bytes_grow_linearly_with_steps_and_revisions(client):
    app, bus = App(), client._bus

    @app.tool(effect="read")
    async def read(n: int) -> str:
        return f"{n:04}" * 2500

    @app.planner
    async def plan(state):
        """A revision for each step, with all earlier results in view."""
        done = len(state.results)
        return Plan([Step(f"s{done}", "read", {"n": done})]) if done < int(state.goal) else Answer(done)

    async def written():
        infos = [await bus.js.api(f"STREAM.INFO.{bus.subjects.stream(area)}") for area in AREAS]
        return sum(info["state"]["bytes"] for info in infos)

    sizes = [0]
    async with app.serve(policy={"limits": {"replans": 200}}):
        for steps in 25, 100:
            run = await client.submit(str(steps), input={"context": "c" * 100_000})
            assert (await run.result(60)).answer == steps
            sizes.append(await written() - sum(sizes))
    per_step = [(size - 100_000) / steps for size, steps in zip(sizes[1:], (25, 100), strict=True)]
    assert 10_000 < per_step[1] < min(1.15 * per_step[0], 15_000)
