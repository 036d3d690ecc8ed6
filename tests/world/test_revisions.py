"""Reading the world as it was."""

import random

import pytest

import planbus
from planbus_schemas.errors import BadInput
from support.depot import purge_keys
from support.servers import Server


async def state(world, at, prefix=""):
    return {fact.key: fact.value for fact in await world.list(prefix, at=at)}


def moves(changes):
    return [(c.key, c.before and c.before.value, c.after and c.after.value) for c in changes]


async def test_each_revision_shows_the_world_as_it_was(client):
    world = client.world
    await world.put("a", 1)
    await world.put("b", 1)
    await world.put("a", 2)
    await world.delete("b")
    assert [await state(world, at) for at in range(5)] == [
        {},
        {"a": 1},
        {"a": 1, "b": 1},
        {"a": 2, "b": 1},
        {"a": 2},
    ]
    assert [(f := await world.get("b", at=at)) and f.value for at in range(5)] == [None, None, 1, 1, None]


async def test_a_revision_inside_a_put_many_stands_for_its_end(client):
    world = client.world
    for value in (1, 2):
        await world.put_many(dict.fromkeys("abc", value))
    for at, value in zip(range(1, 7), (1, 1, 1, 2, 2, 2), strict=True):
        assert await state(world, at) == dict.fromkeys("abc", value)
        assert (await world.get("c", at=at)).value == value
    assert await world.diff(4, 5) == []
    assert moves(await world.diff(1, 4)) == [(key, 1, 2) for key in "abc"]


async def test_a_diff_holds_only_the_keys_whose_values_differ(client):
    world = client.world
    await world.put_many({"changed": 1, "gone": 1, "back": 1, "still": 1, "true": 1})
    since = await world.revision()
    await world.put_many({"changed": 2, "new": None, "back": 2, "brief": 1, "true": True})
    await world.put("back", 1)
    await world.delete("gone")
    until = (await world.delete("brief")).revision
    await world.put("still", 2)
    changes = await world.diff(since, until)
    assert moves(changes) == [("changed", 1, 2), ("gone", 1, None), ("new", None, None), ("true", 1, True)]
    assert (changes[2].before, changes[2].after.version) == (None, 1)
    assert moves(await world.diff(since, prefix="st")) == [("still", 1, 2)]
    assert len(await world.diff(0, since)) == 5
    with pytest.raises(BadInput, match="earlier one first"):
        await world.diff(until, since)


@pytest.mark.parametrize("at", [2, -1, True, "1", 1.0, 2**64])
async def test_what_is_no_revision_is_refused(client, at):
    world = client.world
    await world.put("a", 1)
    for read in (world.get("a", at=at), world.list(at=at), world.diff(at), anext(world.watch(after=at))):
        with pytest.raises(BadInput, match="no revision"):
            await read


async def test_revisions_that_went_with_a_run_can_still_be_read_at(client):
    world, run = client.world, client.run("r").world
    for value in (1, 2):
        await run.put_many({"x": 0, "y": 0})
        await world.put("a", value)
    await run.put_many({"x": 0, "y": 0})
    await purge_keys(client._bus, "r")
    assert await world.revision() == 8
    assert [(await state(world, at)).get("a") for at in range(9)] == [None, None, None, 1, 1, 1, 2, 2, 2]
    assert await state(run, 5) == {}
    assert moves(await world.diff(4)) == [("a", 1, 2)]


@pytest.mark.slow
async def test_old_revisions_are_right_across_many_blocks_a_purge_and_a_restart(tmp_path):
    """The server stores 8 MB to a block, and the run's writes fill whole blocks."""
    server, chance, model, past = Server(tmp_path), random.Random(4), {}, {}
    keys = [f"{folder}/{n}" for folder in "ab" for n in range(40)]

    async def check(world):
        for at, expected in past.items():
            assert {f.key: f.revision for f in await world.list(at=at)} == expected, at
            some = chance.sample(keys, 5)
            found = await world.get_many(some, at=at)
            assert [f and f.revision for f in found.values()] == [expected.get(key) for key in some], at

    try:
        async with planbus.connect(server.url) as client:
            world = client.world
            for turn in range(60):
                written = await world.put_many(dict.fromkeys(chance.sample(keys, 6), turn))
                model |= {key: fact.revision for key, fact in written.items()}
                if gone := await world.delete(chance.choice(keys)):
                    del model[gone.key]
                past[await world.revision()] = dict(model)
                filler = client.run("r" if turn < 5 or 20 < turn < 45 or turn > 55 else "kept").world
                await filler.put_many({str(n): "x" * 60_000 for n in range(15)})
                past[await world.revision() - 3] = dict(model)
            assert len(list(tmp_path.glob("store/**/*_WORLD/msgs/*.blk"))) > 5
            await check(world)
            await purge_keys(client._bus, "r")
            await check(world)
            server.kill()
            server.start()
            await check(world)
    finally:
        server.kill()
