"""`purge` and `keep`, on a real server and in memory."""

import asyncio
import time
from types import SimpleNamespace

import msgspec
import pytest

import planbus
from planbus import App, Context, PlanbusError
from planbus.admin.backups.archive import reading
from planbus.admin.backups.transfer import back_up, restore
from planbus.common.json_values import compact
from planbus.router.history_trimmer import HistoryTrimmer
from planbus.testing.fact_store import MemoryFactStore
from planbus.triggers import control
from planbus.world import transfer
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_bus.access.roles import WORLD_OWNER
from planbus_bus.admin import backup
from planbus_bus.admin.sweep import sweep
from planbus_bus.bus import open_bus
from planbus_bus.encoding.blobs import Blobs
from planbus_bus.stores.fact_codec import SHARED, Entry
from planbus_schemas.errors import BadInput, StaleWrite
from support.erasure import holding
from support.parts import stored
from support.services import asked, eventually, plan, step

LARGE = "MARKER " * 20_000


@pytest.fixture(params=["nats", "memory"])
async def world(request, client):
    return client.world if request.param == "nats" else World(MemoryFactStore(time.time), Author("a", str))


@pytest.fixture
def after_the_grace(monkeypatch):
    monkeypatch.setattr("planbus.router.history_trimmer.time", SimpleNamespace(time=lambda: time.time() + 61))


async def stored_values(client, key):
    return [fact.value for fact in (await client._bus.facts.versions(None, key, 0)).facts]


async def test_a_purge_leaves_no_version_and_other_keys_whole(world):
    first = await world.put_many({"c/1/name": "Ann", "c/10/name": "Bob", "c/1/gone": 1})
    await world.put("c/1/name", "Anne")
    await world.delete("c/1/gone")
    then = first["c/10/name"].revision

    assert await world.purge("c/1/") == 2

    assert await world.history("c/1/name") == await world.history("c/1/gone") == []
    assert await world.get("c/1/name") is await world.get("c/1/name", at=then) is None
    assert await world.list() == await world.list(at=then) == [first["c/10/name"]]
    assert [change.key for change in await world.diff(0)] == ["c/10/name"]
    assert await anext(world.watch(after=0)) == first["c/10/name"]
    assert (await world.put("c/10/name", "Rob", expect_version=1)).version == 2
    assert await world.purge("c/1/") == 0


async def test_a_version_that_was_read_before_a_purge_never_matches_again(world):
    old = await world.put("k", "old")
    await world.purge("k")
    new = await world.put("k", "new", expect_version=0)
    with pytest.raises(StaleWrite):
        await world.put("k", "made from old", expect_version=old.version)
    assert await world.history("k") == [new]


@pytest.mark.parametrize("prefix", ["", None, 7])
async def test_a_purge_needs_a_prefix(world, prefix):
    await world.put("k", 1)
    with pytest.raises(BadInput):
        await world.purge(prefix)
    assert await world.get("k")


async def test_keys_and_large_values_leave_the_streams_but_not_from_under_an_equal_value(client):
    await client.world.put_many({"a/NAME": LARGE, "b/same": LARGE})
    await client.world.propose("a/NAME", LARGE + "BELIEF", author="other", evidence=LARGE + "PROOF")
    assert await sweep(client._bus)
    await client.world.purge("a/")
    for marker in "NAME", "BELIEF", "PROOF":
        assert await holding(client._bus, marker) == []
    assert (await client.world.get("b/same")).value == LARGE
    await client.world.purge("b/")
    assert await stored(client._bus, "blob") == await stored(client._bus, "aside") == []


async def test_a_blob_that_facts_of_format_1_share_goes_with_the_last_of_them(client):
    bus = client._bus
    blob = await bus.blobs.put(SHARED, msgspec.json.encode(LARGE), WORLD_OWNER)
    for key in "a", "b":
        entry = Entry(1, key, fact={"key": key}, blobs={"value": blob})
        await bus.js.store(bus.facts.codec.subject(None, key), msgspec.json.encode(entry))
    await client.world.purge("a")
    assert (await client.world.get("b")).value == LARGE
    await client.world.purge("b")
    assert await stored(bus, "blob") == []


async def test_keep_and_a_backup_leave_a_blob_of_format_1_to_the_facts_that_share_it(
    client, after_the_grace, tmp_path
):
    bus = client._bus
    blob = await bus.blobs.put(SHARED, msgspec.json.encode(LARGE), WORLD_OWNER)
    for key, version in ("a", 1), ("a", 2), ("b", 1):
        entry = Entry(1, f"{key}{version}", fact={"key": key, "version": version}, blobs={"value": blob})
        await bus.js.store(bus.facts.codec.subject(None, key), msgspec.json.encode(entry))
    await client.world.declare("*", keep=1)
    await client.world.put("b", "small")
    assert await HistoryTrimmer(bus).trim() == 2
    await back_up(bus, tmp_path / "backup")
    await client.world.put("a", "small")
    assert await HistoryTrimmer(bus).trim() == 1
    assert await stored(bus, "blob") == []

    async with open_bus(None, f"{bus.namespace}-2", name="test", retry_timeout=20, restoring=True) as copy:
        with reading(tmp_path / "backup") as found:
            await restore(copy, found, final=True)
        assert [fact.value for fact in (await copy.facts.versions(None, "a", 0)).facts] == [LARGE]


async def test_a_second_purge_finishes_one_that_broke_off(client, monkeypatch):
    await client.world.put("a/k", LARGE)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Blobs, "remove", None)
        await client.world.purge("a/")
    assert await holding(client._bus, "MARKER")
    await client.world.purge("a/")
    assert await holding(client._bus, "MARKER") == []


async def test_a_write_made_from_the_old_value_during_a_purge_goes_too(client):
    purger = client._bus.facts.purger
    await client.world.put("k", ["MARKER"])
    seen = [version async for version in purger.versions(None, "k")]
    await client.world.update("k", lambda old: [*old, "more"])
    await purger.purge_keys(None, seen)
    assert await holding(client._bus, "MARKER") == []
    later = await client.world.put("k", "later")
    await purger.purge_keys(None, seen)
    assert await client.world.history("k") == [later]


async def test_an_export_can_be_imported_over_its_purged_keys(client):
    await client.world.put("k", LARGE)
    lines = [compact(line) async for line in transfer.export(client.world)]
    await client.world.purge("k")
    await transfer.import_lines(client.world, lines, "file")
    await client.world.purge("k2")
    async with planbus.connect() as uncached:
        assert (await uncached.world.get("k")).value == LARGE


async def test_a_purge_withdraws_a_step_that_assumed_the_fact_and_no_tool_may_purge(client):
    app = App()

    @app.tool(effect="irreversible")
    async def ship() -> None: ...

    @app.tool(effect="read")
    async def wipe(ctx: Context) -> None:
        await ctx.world.purge("address")

    await client.world.put("address", "here")
    async with app.serve():
        refused = await (await client.submit(plan=plan(step("w", "wipe")))).result(30)
        assert "a tool cannot purge" in refused.error.message
        run = await client.submit(plan=plan(step("s", "ship") | {"assumes": {"address": {"type": "string"}}}))
        await asked(run)
        await client.world.purge("address")
        assert (await run.result(30)).error.code == "contradiction"


async def test_keep_bounds_the_history_at_once(world):
    await world.declare("n/*", keep=2)
    await world.declare("n/long", keep=4)
    for number in range(5):
        await world.put_many({"n/short": number, "n/long": number, "other": number})
    lengths = [len(await world.history(key)) for key in ("n/short", "n/long", "other")]
    assert lengths == [2, 4, 5]
    for keep in 0, -1, True, 1.5, "2":
        with pytest.raises(BadInput, match="`keep` is a number of versions"):
            await world.declare("n/*", keep=keep)


async def test_old_versions_and_their_blobs_go_after_the_grace(client, request):
    await client.world.declare("doc", keep=2)
    for number in range(5):
        await client.world.put("doc", f"{LARGE} number {number % 4}")
    trimmer = HistoryTrimmer(client._bus)
    assert await trimmer.trim() == 0
    request.getfixturevalue("after_the_grace")
    assert await trimmer.trim() == 1
    assert [value[-1] for value in await stored_values(client, "doc")] == ["3", "0"]
    assert await holding(client._bus, "number 1") == []
    assert len(await holding(client._bus, "number 0")) == 1
    assert (await client.world.put("doc", "", expect_version=5)).version == 6


async def test_keep_spares_the_write_of_a_step_that_will_be_called_again(client, after_the_grace):
    app = App()

    @app.tool(effect="write", idempotent=True)
    async def ticket(ctx: Context) -> int:
        number = (await ctx.world.update("tickets", lambda n: n + 1, default=0)).value
        await ctx.ask("Go on?")
        return number

    await client.world.declare("tickets", keep=1)
    trimmer = HistoryTrimmer(client._bus)
    async with app.serve():
        run = await client.submit(plan=plan(step("t", "ticket"), answer="${t}"))
        [question] = await asked(run)
        await client.world.put("tickets", 50)
        assert await trimmer.trim() == 0
        await run.answer(question, "yes")
        assert (await run.result(30)).answer == 1
    await trimmer.trim()
    assert await stored_values(client, "tickets") == [50]


@pytest.mark.slow
async def test_routers_enforce_an_apps_keep_and_spare_what_a_paused_trigger_has_not_read(
    client, after_the_grace
):
    app = App()
    app.declare("level", keep=1)
    app.trigger("alarm", fact="level", plan=plan(answer="${input.trigger.value}"))
    async with app.serve():
        await control.pause(client._bus, "default:alarm", "ann")
        for level in range(3):
            await client.world.put("level", level)
        assert await HistoryTrimmer(client._bus).trim() == 0
        await control.resume(client._bus, "default:alarm")

        async def trimmed():
            return await stored_values(client, "level") == [2]

        await eventually(trimmed)
        runs = [client.run(each.run_id) for each in await client.runs()]
        assert sorted(each.answer for each in await asyncio.gather(*(run.result(30) for run in runs))) == [
            0,
            1,
            2,
        ]


@pytest.mark.slow
async def test_a_backup_is_whole_although_keep_removes_versions_during_it(
    client, after_the_grace, tmp_path, monkeypatch
):
    bus, world = client._bus, client.world
    await world.declare("doc", keep=1)
    await world.put("doc", LARGE + "old")
    copy_blobs = backup._copy_blobs

    async def overtaken(*arguments):
        """Once before the first version's blobs are read, and once after the second's."""
        if (await world.get("doc")).version == 1:
            await world.put("doc", LARGE + "new")
            assert await HistoryTrimmer(bus).trim()
            return await copy_blobs(*arguments)
        copied = await copy_blobs(*arguments)
        monkeypatch.setattr(backup, "_WORLD_PASS_SECONDS", 30)
        await world.put("doc", "too late")
        assert await HistoryTrimmer(bus).trim()
        return copied

    monkeypatch.setattr(backup, "_copy_blobs", overtaken)
    monkeypatch.setattr(backup, "_WORLD_PASS_SECONDS", 0)
    await back_up(bus, tmp_path / "file")
    async with open_bus(None, f"{bus.namespace}r", name="test", retry_timeout=20, restoring=True) as other:
        with reading(tmp_path / "file") as archive:
            await restore(other, archive)
        assert [fact.value for fact in (await other.facts.versions(None, "doc", 0)).facts] == [LARGE + "new"]


async def test_a_step_does_not_write_a_purged_key_again(world):
    def attempt():
        return World(world._store, Author("tool", str, "run", "step", "seed"))

    await attempt().put("k", "once")
    await world.purge("k")
    with pytest.raises(PlanbusError, match="applied before"):
        await attempt().put("k", "once")
    assert await world.get("k") is None
