"""Writing and reading facts, on a real server."""

import asyncio
import time

import pytest

import planbus
from planbus_schemas.errors import BadInput, PlanbusError, StaleWrite
from planbus_schemas.plans import Limits
from support.depot import purge_keys
from support.parts import stored


@pytest.fixture
async def client(nats):
    async with planbus.connect(author="ada") as client:
        yield client


@pytest.fixture
def world(client):
    return client.world


@pytest.fixture
def later(monkeypatch):
    def advance(seconds):
        clock = time.time
        monkeypatch.setattr(time, "time", lambda: clock() + seconds)

    return advance


def values(facts):
    return {fact.key: fact.value for fact in facts}


async def test_an_empty_world_answers_every_read(world):
    assert (await world.get("a"), await world.revision()) == (None, 0)
    assert await world.list() == await world.history("a") == await world.diff(0) == []
    assert await world.get_many(["a"]) == {"a": None}
    assert await world.put_many({}) == await world.get_many([]) == {}


@pytest.mark.slow
async def test_history_keeps_every_version_with_its_provenance(world):
    began = time.time()
    written = [await world.put("k", n, evidence={"line": n}, confidence=n / 1100) for n in range(1100)]
    history = await world.history("k")
    assert history == written
    assert [(f.version, f.value, f.evidence, f.confidence) for f in history] == [
        (n + 1, n, {"line": n}, n / 1100) for n in range(1100)
    ]
    assert all(f.author == "ada" and len(f.trace_id) == 32 and began <= f.at <= time.time() for f in history)


@pytest.mark.parametrize("value", [None, False, 0, 1.0, "", [], {}, 10**30, {"a": [True, 1, "é\0"]}])
async def test_a_value_comes_back_as_it_was_put(world, value):
    await world.put("k", value)
    assert repr((await world.get("k")).value) == repr(value)


async def test_a_conditional_put_needs_the_current_version(world):
    with pytest.raises(StaleWrite, match="you read version 1, and it is now absent"):
        await world.put("k", "x", expect_version=1)
    await world.put("k", "a", expect_version=0)
    await world.put("k", "b", expect_version=1)
    with pytest.raises(StaleWrite, match="you expected it to be absent, and it is now at 2"):
        await world.put("k", "x", expect_version=0)
    with pytest.raises(StaleWrite, match="you read version 1, and it is now at 2"):
        await world.put("k", "x", expect_version=1)
    assert [fact.value for fact in await world.history("k")] == ["a", "b"]


async def test_update_starts_from_a_copy_of_its_default(world):
    def grow(items):
        items.append(1)
        return items

    with pytest.raises(BadInput, match="Pass default="):
        await world.update("k", grow)
    default = []
    await world.update("k", grow, default=default)
    assert ((await world.update("k", grow, default=default)).value, default) == ([1, 1], [])
    with pytest.raises(ZeroDivisionError):
        await world.update("k", lambda _: 1 / 0)
    assert await world.revision() == 2


async def test_a_deleted_key_keeps_its_history_and_can_be_created_again(world):
    assert await world.delete("k") is None
    await world.put("k", 1)
    with pytest.raises(StaleWrite):
        await world.delete("k", expect_version=7)
    assert (await world.delete("k", expect_version=1, evidence="sold")).deleted
    assert (await world.get("k"), await world.list(), await world.delete("k")) == (None, [], None)
    await world.put("k", 2, expect_version=0)
    assert [(f.version, f.value, f.deleted, f.evidence) for f in await world.history("k")] == [
        (1, 1, False, None),
        (2, None, True, "sold"),
        (3, 2, False, None),
    ]


async def test_put_many_writes_nothing_if_one_key_is_stale(world):
    await world.put_many({"a": 1, "b": 1})
    with pytest.raises(StaleWrite, match='"b"'):
        await world.put_many({"a": 2, "b": 2, "c": 2}, expect_versions={"a": 1, "b": 0})
    assert (values(await world.list()), await world.revision()) == ({"a": 1, "b": 1}, 2)


async def test_prefixes_need_not_end_at_a_slash(world):
    keys = ["a", "a/", "a//", "a/b", "a/bc", "a/b/c", "a/b/c/d", "a/b/c/d/e/f", "a/b/c/dd", "ab", "/a", "b/a"]
    await world.put_many(dict.fromkeys(keys, 0))
    for prefix in {key[:end] for key in keys for end in range(len(key) + 1)} | {"z", "a/z/", "a/*"}:
        found = [fact.key for fact in await world.list(prefix)]
        assert found == sorted(key for key in keys if key.startswith(prefix)), prefix


@pytest.mark.slow
async def test_a_listing_may_hold_more_keys_than_the_server_gives_at_once(world):
    everything = {}
    for batch in range(3):
        everything |= await world.put_many({f"k/{batch}-{n}": n for n in range(999)})
    assert await world.list("k/") == sorted(everything.values(), key=lambda fact: fact.key)
    assert len(await world.list("k/1-")) == 999
    assert await world.get_many(everything) == everything


@pytest.mark.slow
@pytest.mark.parametrize(("count", "size"), [(200, 60_000), (20, 1_000_000)], ids=["inline", "by reference"])
async def test_pages_are_bounded_in_bytes(client, world, count, size):
    written = {f"k/{n}": f"{n:04}" * (size // 4) for n in range(count)}
    await world.put_many(written)
    store, revision, pages = client._bus.facts, await world.revision(), []
    while not pages or pages[-1].cursor:
        pages.append(await store.scan(None, "k/", revision, pages[-1].cursor if pages else None))
    assert all(len(page.facts) * size <= 8 << 20 for page in pages)
    assert sum(len(page.facts) for page in pages) == count
    assert values(await world.list("k/")) == written
    assert len((await store.changes(None, "k/", 0, False)).facts) * size <= (8 << 20) + size


async def test_large_parts_travel_by_reference(client, world):
    big = "x" * 3_000_000
    await world.put("k", big, evidence=[big])
    await world.propose("k", big + "y", author="bob")
    first, second = await world.history("k")
    assert (first.value, first.evidence) == (big, [big])
    assert [belief.value for belief in second.beliefs] == [big, big + "y"]
    assert max(len(each.data) for each in await stored(client._bus, "world")) < 1000


async def test_a_runs_keys_are_its_own_and_go_with_it(client, world):
    one, two = client.run("one").world, client.run("one2").world
    for each, value in ((world, "shared"), (one, 1), (two, 2)):
        await each.put("k", value)
    assert [[(f.value, f.scope) for f in await each.list()] for each in (world, one, two)] == [
        [("shared", None)],
        [(1, "one")],
        [(2, "one2")],
    ]
    await purge_keys(client._bus, "one")
    assert [len(await each.history("k")) for each in (world, one, two)] == [1, 0, 1]


async def test_an_expired_key_reads_as_absent_but_keeps_its_history(world, later):
    await world.declare("cache/*", ttl=100)
    await world.put("lease", "ada", ttl=100)
    await world.put("cache/a", 1)
    last = await world.put("cache/b", 2, ttl=1000)
    later(50)
    assert len(await world.list()) == 3
    later(51)
    assert (await world.get("lease"), values(await world.list())) == (None, {"cache/b": 2})
    assert len(await world.list(at=last.revision)) == 3
    assert [(c.key, c.after) for c in await world.diff(last.revision)] == [("cache/a", None), ("lease", None)]
    taken = await world.put("lease", "bob", expect_version=0)
    assert (taken.version, taken.expires_at, len(await world.history("lease"))) == (2, None, 2)


async def test_every_matching_schema_binds_every_client_until_it_is_taken_back(world):
    async with planbus.connect() as other:
        await other.world.declare("stock/*", schema={"type": "integer"})
        await other.world.declare("*/rare", schema={"maximum": 3})
    await world.put_many({"stock/a": 9, "stock/rare": 3, "stocks": "free"})
    for value, pattern in ((4, r"\*/rare"), (1.5, r"stock/\*")):
        with pytest.raises(BadInput, match=f'schema declared for "{pattern}"'):
            await world.put("stock/rare", value)
    assert (await world.delete("stock/a")).deleted
    await world.declare("stock/*")
    assert (await world.put("stock/rare", 1.5)).version == 2


REFUSALS = {
    "schema": (lambda w: w.put_many({"a": 1, "n": "x"}), "breaks the schema"),
    "schema in update": (lambda w: w.update("n", str), "breaks the schema"),
    "schema in propose": (lambda w: w.propose("n", "x", author="b"), "breaks the schema"),
    "size": (lambda w: w.put_many({"a": "x" * 99_999, "b": "x" * Limits().value_bytes}), "the most is"),
    "not a number": (lambda w: w.put_many({"a": 1, "b": float("nan")}), "not JSON"),
    "not data": (lambda w: w.put("a", object()), "not JSON"),
    "evidence": (lambda w: w.put("a", 1, evidence={1}), "its evidence"),
    "count": (lambda w: w.put_many({str(n): n for n in range(1000)}), "at most 999 keys"),
    "key": (lambda w: w.put_many({"a": 1, "": 2}), "cannot be a key"),
    "confidence": (lambda w: w.put("a", 1, confidence=1.5), "from 0 to 1"),
    "ttl": (lambda w: w.put("a", 1, ttl=10**400), "`ttl` is a number"),
    "endless ttl": (lambda w: w.put("a", 1, ttl=float("inf")), "`ttl` is a number"),
    "version": (lambda w: w.put("n", 2, expect_version=True), "`expect_version` is"),
    "version of an unwritten key": (lambda w: w.put_many({"a": 1}, expect_versions={"n": 1}), "not written"),
    "author": (lambda w: w.propose("n", 2, author="x" * 2_000_000), "cannot be an author"),
    "coroutine": (lambda w: w.update("n", asyncio.sleep), "plain function"),
    "bad schema": (lambda w: w.declare("n", schema={"type": "int"}), "cannot be used"),
    "bad rule": (lambda w: w.declare("n", rule="oldest"), "is no rule"),
}


@pytest.mark.parametrize(("write", "message"), REFUSALS.values(), ids=REFUSALS)
async def test_a_refused_write_says_why_and_leaves_nothing(client, world, write, message):
    await world.declare("n", schema={"type": "integer"})
    first = await world.put("n", 1)
    with pytest.raises(BadInput, match=message):
        await write(world)
    assert (await world.revision(), await world.history("n"), await world.list()) == (1, [first], [first])
    assert await stored(client._bus, "blob") == []


@pytest.mark.parametrize(
    "junk", [b"", b"\xff", b'{"stream":"S","seq":4}', b'{"v":1,"write":"w","fact":{"key":"a/1","value":0}}']
)
async def test_a_malformed_message_in_the_stream_is_skipped(client, world, junk):
    bus, form = client._bus, client._bus.facts.codec
    first = await world.put_many({"a/1": 1, "a/2": 2})
    for key in ("a/2", "a/2", "a/3"):
        await bus.js.store(form.subject(None, key), junk)
    for subject in (f"{form.scope(None)}.a.b.c.d", bus.subjects.of("world", "stray")):
        await bus.js.store(subject, junk)
    assert await world.list() == await world.list(at=4) == list(first.values())
    assert (await world.get("a/2"), await world.get("a/3")) == (first["a/2"], None)
    second = await world.put_many({"a/2": 20, "a/3": 30}, expect_versions={"a/2": 1, "a/3": 0})
    assert await world.history("a/2") == [first["a/2"], second["a/2"]]
    assert await anext(world.watch(after=2)) == second["a/2"]


async def test_a_fact_of_a_newer_format_is_not_taken_for_a_malformed_one(client, world):
    await client._bus.js.store(client._bus.facts.codec.subject(None, "k"), b'{"v":2,"write":"w"}')
    with pytest.raises(PlanbusError, match="Upgrade planbus"):
        await world.put("k", 1)


async def test_no_read_leaves_a_consumer(client, world):
    await world.put("k", "x" * 100_000)
    watch = world.watch(after=0)
    for read in (world.get("k"), world.list(), world.history("k"), world.diff(0), anext(watch)):
        assert await read
    for area in ("world", "blob"):
        info = await client._bus.js.api(f"STREAM.INFO.{client._bus.subjects.stream(area)}")
        assert info["state"]["consumer_count"] == 0
