"""Triggers through a backup and a restore."""

import pytest

import planbus
from planbus.admin.backups.archive import reading
from planbus.admin.backups.transfer import back_up, restore
from planbus.triggers import control
from planbus_bus.bus import open_bus
from support.servers import Server
from support.services import asked, eventually
from support.triggered import PAY, answers, hourly_just_past, publish, rewind, service, shop, state_of


@pytest.fixture
def move(tmp_path, monkeypatch):
    """Restores a backup of a client's namespace on another server, which is in use from then on."""
    (folder := tmp_path / "new").mkdir()
    server = Server(folder)

    async def move(client, *, final):
        await back_up(client._bus, path := tmp_path / "a.backup")
        monkeypatch.setenv("NATS_URL", server.url)
        async with open_bus(None, None, name="test", retry_timeout=20, restoring=True) as bus:
            with reading(path) as archive:
                await restore(bus, archive, final=final)

    yield move
    server.kill()


async def test_a_moved_store_goes_on_where_it_was(client, docs, move):
    app = shop(a={"subject": f"{docs}.a.>"}, b={"subject": f"{docs}.b"}, stock={"fact": "*"})
    async with service(app, router=True):
        await control.pause(client._bus, "shop:a", "ada")
        for number in 1, 2:
            await publish(client, f"{docs}.a.größer", number)
            await publish(client, f"{docs}.b", 10 + number)
        await client.world.put("early", 1)
        await answers(client, 3, "name")

        async def is_purged():
            return not [each async for each in client._bus.captures.read("", f"{docs}.b", 0, 2**62)]

        await eventually(is_purged)
    await client.world.put("late", 1)
    await move(client, final=True)

    async with service(app, router=True), planbus.connect() as client:
        assert (await state_of(client, "a")).paused_by == "ada"
        await publish(client, f"{docs}.b", 13)
        await control.resume(client._bus, "shop:a")
        assert await answers(client, 7, "name") == ["a", "a", "b", "b", "b", "stock", "stock"]


async def test_what_may_have_fired_since_the_backup_asks_before_it_acts(client, docs, move):
    sources = {"intake": {"subject": docs}, "stock": {"fact": "a"}, "tick": {"cron": hourly_just_past()[0]}}
    app = shop(**{name: {**source, "plan": PAY} for name, source in sources.items()})
    async with service(app):
        await publish(client, docs, 1)
        await client.world.put("a", 1)
        await rewind(client, "tick", 600)
    await move(client, final=False)

    async with service(app, router=True), planbus.connect() as client:
        for name in sources:
            state = await state_of(client, name, lambda state: state.last and not state.pending)
            [question] = await asked(client.run(state.last.run_id))
            assert question.kind == "unknown_outcome"
        await client.world.put("a", 2)
        await publish(client, docs, 2)

        async def succeeded():
            return len(await client.runs(status="succeeded")) == 2

        await eventually(succeeded)
