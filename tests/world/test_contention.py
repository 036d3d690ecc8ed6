"""Writes apply once: among competitors, through lost acknowledgements, and over a step's attempts."""

import asyncio
import contextlib
import random
import subprocess
import sys

import pytest

from planbus.world.world import World
from planbus.world.writer import Author
from planbus_bus.transport.replies import NoReply
from planbus_schemas.errors import StaleWrite, Unreachable
from support.parts import a_bus

INCREMENTER = """
import asyncio, sys, planbus
async def main():
    async with planbus.connect(author=sys.argv[1]) as client:
        print("ready", flush=True)
        sys.stdin.read()
        for _ in range(250):
            await client.world.update("count", lambda n: n + 1, default=0)
asyncio.run(main())
"""


@pytest.fixture
async def bus(nats):
    async with a_bus() as bus:
        yield bus


@pytest.fixture
async def competitor(nats):
    async with a_bus() as bus:
        yield plain(bus)


def plain(bus):
    return World(bus.facts, Author("ada", lambda: "trace"))


def attempt(bus, step="s"):
    return World(bus.facts, Author("tool", lambda: "trace", run_id="r", step=step, seed=f"r/{step}"))


async def past(world, key="k"):
    return [fact.value for fact in await world.history(key)]


def increment(world):
    return world.update("k", lambda n: n + 1, default=0)


@pytest.mark.slow
async def test_eight_processes_lose_no_increment(bus):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        processes = []
        for n in range(8):
            command = [sys.executable, "-c", INCREMENTER, f"p{n}"]
            processes.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert await asyncio.to_thread(process.stdout.readline) == b"ready\n"
        for process in processes:
            process.stdin.close()
        assert [await asyncio.to_thread(process.wait, 100) for process in processes] == [0] * 8
    history = await plain(bus).history("count")
    assert [(fact.value, fact.version) for fact in history] == [(n, n) for n in range(1, 2001)]
    authors = [fact.author for fact in history]
    assert [authors.count(f"p{n}") for n in range(8)] == [250] * 8
    assert sum(map(str.__ne__, authors, authors[1:])) > 8, "the processes did not overlap"


@pytest.mark.slow
async def test_transfers_never_show_a_reader_a_wrong_total(bus, competitor):
    world, keys, chance = plain(bus), [f"account/{n}" for n in range(5)], random.Random(1)
    await world.put_many(dict.fromkeys(keys, 100))
    totals, conflicts = {"get_many": [], "list": [], "get": []}, []

    async def transfer(count):
        while count:
            source, target = (await world.get_many(chance.sample(keys, 2))).values()
            amount = chance.randint(1, 50)
            try:
                await world.put_many(
                    {source.key: source.value - amount, target.key: target.value + amount},
                    expect_versions={source.key: source.version, target.key: target.version},
                )
                count -= 1
            except StaleWrite:
                conflicts.append(source.key)

    transfers = asyncio.gather(*(transfer(25) for _ in range(4)))
    while not transfers.done():
        totals["get_many"].append(sum(fact.value for fact in (await competitor.get_many(keys)).values()))
        totals["list"].append(sum(fact.value for fact in await competitor.list("account/")))
        totals["get"].append(sum([(await competitor.get(key)).value for key in keys]))
    await transfers
    assert set(totals["get_many"]) == set(totals["list"]) == {500}
    assert conflicts and set(totals["get"]) != {500}, "the reads and transfers did not overlap"
    assert await world.revision() == 5 + 2 * 100


async def test_more_batches_at_once_than_the_server_keeps_open(bus, monkeypatch):
    world, request, commits, everyone = plain(bus), bus.connection.request, [], asyncio.Event()

    async def held_back(subject, data=b"", headers=None, *rest):
        if headers and "Nats-Batch-Commit" in headers:
            commits.append(subject)
            if len(commits) == 80:
                everyone.set()
            await everyone.wait()
        return await request(subject, data, headers, *rest)

    monkeypatch.setattr(bus.connection, "request", held_back)
    await asyncio.gather(*(world.put_many({f"{n}/{part}": n for part in "abc"}) for n in range(80)))
    assert len(commits) > 80, "the server refused none"
    assert (len(await world.list()), await world.revision()) == (240, 240)


async def test_a_step_may_write_the_most_keys_and_repeat_it(bus):
    values = {str(n): n for n in range(999)}
    assert await attempt(bus).put_many(values) == await attempt(bus).put_many(values)
    assert await plain(bus).revision() == 1000


def lose_commit(bus, monkeypatch, arrives, meanwhile):
    """The next commit gets no reply, whether or not it arrives. Gives a list that then holds its subject."""
    request, lost = bus.connection.request, []

    async def lossy(subject, *rest):
        if ".world.fact." not in subject or lost:
            return await request(subject, *rest)
        lost.append(subject)
        if arrives:
            await request(subject, *rest)
        if meanwhile:
            await meanwhile()
        raise NoReply

    monkeypatch.setattr(bus.connection, "request", lossy)
    return lost


@pytest.mark.parametrize("contested", [False, True], ids=["alone", "contested"])
@pytest.mark.parametrize("arrives", [False, True], ids=["commit lost", "reply lost"])
@pytest.mark.parametrize("batch", [False, True], ids=["single", "batch"])
@pytest.mark.parametrize("writer", [plain, attempt])
async def test_a_write_with_no_reply_applies_once(
    bus, competitor, monkeypatch, writer, batch, arrives, contested
):
    world = writer(bus)
    await competitor.put("k", 0)
    lost = lose_commit(bus, monkeypatch, arrives, contested and (lambda: competitor.put("k", 10)))
    written = list((await world.put_many({"k": 1, "j": 1})).values()) if batch else [await increment(world)]
    assert lost
    if not contested:
        assert await past(competitor) == [0, 1]
    else:
        assert await past(competitor) == ([0, 1, 10] if arrives else [0, 10, 1 if batch else 11])
    assert await past(competitor, "j") == [1] * batch
    assert [fact in await competitor.history(fact.key) for fact in written] == [True] * (1 + batch)


@pytest.mark.parametrize("writer", [plain, attempt])
async def test_a_conditional_put_whose_reply_is_lost_is_not_called_stale(
    bus, competitor, monkeypatch, writer
):
    lose_commit(bus, monkeypatch, True, lambda: competitor.put("k", 2))
    assert (await writer(bus).put("k", 1, expect_version=0)).version == 1
    assert await past(competitor) == [1, 2]


async def test_a_later_attempt_gets_the_first_results_and_goes_on_from_there(bus, competitor):
    async def work(world):
        return [
            await increment(world),
            await increment(world),
            await world.put_many({"a": "x" * 100_000, "b": 1}),
            await world.delete("a"),
            await world.propose("b", 2, author="x"),
            await world.settle("b", 2),
        ]

    first = await work(attempt(bus))
    assert (first[0].author, first[0].run_id, first[0].step) == ("tool", "r", "s")
    revision = (await increment(competitor)).revision
    again = attempt(bus)
    assert await work(again) == first
    assert await competitor.revision() == revision
    await increment(again)
    await increment(attempt(bus, "another step"))
    assert await past(competitor) == [1, 2, 3, 4, 5]


async def test_attempts_that_overlap_apply_each_write_once(bus, competitor):
    async def work(world):
        return [await increment(world) for _ in range(20)]

    first, *others = await asyncio.gather(*(work(attempt(bus)) for _ in range(3)))
    assert others == [first, first]
    assert await past(competitor) == list(range(1, 21))


async def add_by_hand(world, interfere=()):
    pending = list(interfere)
    while True:
        fact = await world.get("k")
        if pending:
            await increment(pending.pop())
        with contextlib.suppress(StaleWrite):
            value, version = (fact.value, fact.version) if fact else (0, 0)
            return await world.put("k", value + 1, expect_version=version)


@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 0), (0, 2), (1, 3)])
async def test_a_users_own_loop_applies_once_however_often_it_was_stale(bus, competitor, before, after):
    first = await add_by_hand(attempt(bus), [competitor] * before)
    assert await add_by_hand(attempt(bus), [competitor] * after) == first
    assert [fact.author for fact in await competitor.history("k")].count("tool") == 1


async def create_then_add(world):
    with contextlib.suppress(StaleWrite):
        await world.put("k", 0, expect_version=0)
    return await add_by_hand(world)


async def clear_then_add(world):
    await world.delete("k")
    return await increment(world)


async def create_if_absent_then_add(world):
    if not await world.get("k"):
        await world.put("k", 0)
    return await increment(world)


async def take_a_lock(world):
    return await world.put("k", random.random(), expect_version=0)


@pytest.mark.parametrize("work", [create_then_add, clear_then_add, create_if_absent_then_add, take_a_lock])
@pytest.mark.parametrize("start", ["absent", "present", "deleted"])
async def test_a_write_that_did_nothing_at_first_does_not_shift_the_later_ones(bus, competitor, work, start):
    if start != "absent":
        await competitor.put("k", 5)
    if start == "deleted":
        await competitor.delete("k")
    outcomes = []
    for _ in range(2):
        [outcome] = await asyncio.gather(work(attempt(bus)), return_exceptions=True)
        assert isinstance(outcome, StaleWrite) == (work is take_a_lock and start == "present")
        outcomes.append((repr(outcome), await competitor.history("k")))
    assert outcomes[0] == outcomes[1]


async def test_a_write_that_failed_before_its_commit_uses_up_no_id(bus, competitor, monkeypatch):
    async def unreachable(*_):
        raise Unreachable

    world = attempt(bus)
    with monkeypatch.context() as patch, pytest.raises(Unreachable):
        patch.setattr(bus.facts, "prepare", unreachable)
        await increment(world)
    assert await increment(world) == await increment(attempt(bus))
    assert await past(competitor) == [1]
