"""A stream has a consumer for each tool, subscription or agent, and the server's default allows too few."""

import pytest

from planbus_bus.bus import open_bus
from planbus_bus.transport.api import Refused
from planbus_bus.transport.consumer_api import consumer_config
from support.hosted import Hosted

AREAS = ("call", "log", "topic", "request")
LOW_DEFAULT = {"limits": {"default_max_consumers": 2}}


async def consumers_made(bus, area, most=10):
    stream = bus.subjects.stream(area)
    for count in range(most):
        config = consumer_config(f"c{count}", bus.subjects.of(area, str(count)))
        try:
            await bus.js.api(f"CONSUMER.CREATE.{stream}.c{count}", {"stream_name": stream, "config": config})
        except Refused:
            return count
    return most


@pytest.mark.parametrize(("account", "allowed"), [({}, 10), ({"max_consumers": 8}, 8)])
async def test_only_an_accounts_own_limit_bounds_the_consumers(tmp_path, account, allowed):
    with Hosted(tmp_path, LOW_DEFAULT, **account) as server:
        async with open_bus(server.url, "n", name="test", retry_timeout=None) as bus:
            assert [await consumers_made(bus, area) for area in AREAS] == [allowed] * 4


async def test_a_service_raises_the_limit_of_a_stream_unless_its_operator_set_one(tmp_path):
    with Hosted(tmp_path, LOW_DEFAULT) as server:
        async with open_bus(server.url, "n", name="test", retry_timeout=10) as bus:
            for area, limit in ("call", -1), ("topic", 3):
                config = (await bus.js.api(f"STREAM.INFO.{bus.subjects.stream(area)}"))["config"]
                await bus.js.api(f"STREAM.UPDATE.{config['name']}", config | {"max_consumers": limit})
            assert await consumers_made(bus, "call") == 2
        async with open_bus(server.url, "n", name="test", retry_timeout=None) as bus:
            assert [await consumers_made(bus, area) for area in ("call", "topic")] == [10, 3]
