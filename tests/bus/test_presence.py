import asyncio
import time

import pytest

from planbus_bus.messaging.presence import has_responder
from support.parts import a_bus


@pytest.mark.parametrize(("listens_to", "found"), [("who.x", True), ("who.>", False)])
async def test_a_caller_that_stalls_still_distinguishes_a_slow_listener_from_an_observer(
    nats, monkeypatch, listens_to, found
):
    monkeypatch.setattr("planbus_bus.messaging.presence._SLOW_SECONDS", 0.01)
    monkeypatch.setattr("planbus_bus.messaging.presence._ANSWER_SECONDS", 0.05)
    async with a_bus() as bus:
        connection, begin = bus.connection, bus.connection.start_request

        async def stall_after(subject, **more):
            asked = await begin(subject, **more)
            if subject != "who.x":
                # As under load: every timer is due before the request has even been written.
                asyncio.get_running_loop().call_soon(time.sleep, 0.2)
                time.sleep(0.2)
            return asked

        monkeypatch.setattr(connection, "start_request", stall_after)
        await bus.notifications.signal(listens_to, lambda: None)
        assert await has_responder(connection, "who.x") is found
