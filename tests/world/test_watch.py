"""A watch yields every version once, in order."""

import asyncio
from contextlib import asynccontextmanager

import pytest

import planbus
from planbus_bus.stores import facts
from support.servers import Server
from support.services import eventually


@asynccontextmanager
async def collecting(watch):
    seen = []

    async def collect():
        async for fact in watch:
            seen.append(fact)

    task = asyncio.create_task(collect())

    async def first(count):
        await eventually(lambda: task.result() if task.done() else len(seen) >= count)
        return list(seen)

    try:
        yield first
    finally:
        task.cancel()
        await asyncio.wait([task])


async def test_a_watch_gives_the_current_facts_and_then_each_change(client):
    world = client.world
    await world.put_many({"a/x1": 0, "a/x2": 0, "a/y": 0})
    await world.delete("a/x2")
    expected = [await world.put("a/x1", 1)]
    async with collecting(world.watch("a/x")) as first:
        assert await first(1) == expected
        await client.run("r").world.put("a/x1", "another scope")
        written = await world.put_many({"a/x3": 1, "a/y": 1, "b": 1, "a/x1": 2})
        expected += [written["a/x3"], written["a/x1"], await world.delete("a/x3")]
        assert await first(4) == expected


async def test_a_watch_goes_on_from_a_revision_even_inside_a_put_many(client):
    written = list((await client.world.put_many({f"k/{n}": n for n in range(999)})).values())
    async with collecting(client.world.watch("k/", after=written[9].revision)) as first:
        assert await first(989) == written[10:]


async def test_writes_wake_a_watch_without_waiting_for_its_poll(client, monkeypatch):
    monkeypatch.setattr(facts, "_POLL_SECONDS", 3600)
    async with collecting(client.world.watch("k/", after=0)) as first:
        for turn in range(1, 6):
            await client.world.put("k/a", turn)
            await first(3 * turn - 2)
            await client.world.put_many({"k/a": turn, "k/b": turn})
            assert len(await first(3 * turn)) == 3 * turn


@pytest.mark.parametrize("wait", [False, True])
async def test_a_quiet_prefix_is_not_searched_for_in_the_same_writes_again(client, monkeypatch, wait):
    monkeypatch.setattr(facts, "_POLL_SECONDS", 0)
    await client.world.put_many({f"busy/{n}": n for n in range(20)})
    page = await client._bus.facts.changes(None, "quiet/", 0, wait)
    assert (page.facts, page.cursor) == ([], 20)


@pytest.mark.slow
async def test_a_watch_misses_and_repeats_nothing_when_the_server_is_killed(tmp_path):
    server = Server(tmp_path)
    try:
        async with (
            planbus.connect(server.url) as reader,
            planbus.connect(server.url) as writer,
            collecting(reader.world.watch("k/", after=0)) as first,
        ):

            async def write():
                for n in range(150):
                    await writer.world.update("k/count", lambda count: count + 1, default=0)
                    await writer.world.put_many({"k/a": n, "other": n, "k/b": n})

            writing = asyncio.create_task(write())
            for count in (30, 150, 270):
                await first(count)
                server.kill()
                assert not writing.done()
                server.start()
            await writing
            await writer.world.put("k/end", 0)
            expected = [pair for n in range(150) for pair in (("k/count", n + 1), ("k/a", n), ("k/b", n))]
            assert [(fact.key, fact.value) for fact in await first(451)] == [*expected, ("k/end", 0)]
    finally:
        server.kill()
