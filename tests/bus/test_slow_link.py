"""Time limits are cut to a fraction here, so that a transfer of a second or two outlasts them."""

import asyncio
import os

import pytest

import planbus
from planbus_bus.bus import open_bus
from planbus_bus.transport.jetstream import Outgoing
from support.parts import a_bus, stored
from support.proxy import Proxy
from support.services import eventually

pytestmark = pytest.mark.slow

RATE, SIZE = 1_000_000, 3_000_000


@pytest.fixture
async def link(nats, server, monkeypatch):
    monkeypatch.setattr("planbus_bus.transport.api.TIMEOUT_SECONDS", 1.5)
    proxy = Proxy()
    proxy.url = f"nats://127.0.0.1:{proxy.via(server.port)}"
    await proxy.start()
    yield proxy
    proxy.close()


@pytest.fixture
async def far(link):
    async with open_bus(link.url, None, name="far", retry_timeout=60) as bus:
        link.rate, link.moved = RATE, 0
        yield bus


@pytest.mark.parametrize("way", ["up", "down"])
async def test_a_large_value_crosses_once_and_smaller_ones_overtake_it(link, far, way):
    large, small = os.urandom(SIZE), os.urandom(50_000)
    async with a_bus() as near:
        if way == "down":
            blobs = {data: await near.blobs.put("r", data) for data in (large, small)}

        async def move(data):
            if way == "down":
                return await far.blobs.get("r", blobs[data])
            return await near.blobs.get("r", await far.blobs.put("r", data))

        moving = asyncio.gather(move(large), move(large))
        await eventually(lambda: link.moved > SIZE / 20)
        await far.js.store(far.subjects.of("claim", "small"), b"1")
        assert await move(small) == small
        assert link.moved < SIZE * 0.7
        assert await moving == [large, large]
        # As by the next call of a `for_each`.
        assert await move(large) == large
    assert SIZE < link.moved < SIZE * 1.1


async def test_many_small_writes_are_each_sent_once(link, far):
    messages = [Outgoing(far.subjects.of("log", str(n)), b"x" * 10_000) for n in range(SIZE // 10_000)]
    await far.js.store_all(messages)
    assert SIZE < link.moved < SIZE * 1.1
    link.rate = None
    assert len(await stored(far, "log")) == len(messages)


async def test_a_long_log_is_read_about_once(link, far):
    async with a_bus() as near:
        await near.js.store_all([Outgoing(near.subjects.of("log", "r"), b"x" * 30_000)] * (SIZE // 30_000))
    assert len(await stored(far, "log")) == SIZE // 30_000
    assert SIZE < link.moved < SIZE * 1.2


async def test_a_large_batch_of_facts_is_written_whole_and_once(link):
    facts = {f"k/{n}": f"{n:10}" * 1000 for n in range(SIZE // 10_000)}
    async with planbus.connect(link.url) as client:
        link.rate, link.moved = RATE, 0
        await client.world.put_many(facts)
        assert SIZE < link.moved < SIZE * 1.3
        link.rate = None
        assert {fact.key: (fact.value, fact.version) for fact in await client.world.list("k/")} == {
            key: (value, 1) for key, value in facts.items()
        }
