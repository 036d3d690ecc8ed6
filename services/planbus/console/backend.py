"""The state that the routes share: one connection, and caches of what was read through it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from planbus.client.client import Client
from planbus.client.run_client import Histories, RunClient
from planbus.console.changes import Changes
from planbus.console.routing import NotFound
from planbus.console.run_cache import Masks, Readings
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput

#: The author of a request that has no `by`.
ANYONE = "console"


class Backend:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.client = Client(bus, ANYONE)
        self._histories = Histories(bus.log)
        self.masks = Masks(bus)
        self.readings = Readings(bus, self.masks)
        self.changes = Changes(bus)
        self.roster = bus.roster()
        #: Set at shutdown to end the event streams, which the server would otherwise wait for.
        self.closing = asyncio.Event()

    async def find_run(self, run_id: str) -> RunClient:
        """Raises NotFound if there is no such run."""
        try:
            client = RunClient(self.bus, run_id, None, self._histories)
            await client.require()
        except BadInput as error:
            raise NotFound(str(error)) from None
        return client


@asynccontextmanager
async def open_backend(bus: Bus) -> AsyncIterator[Backend]:
    backend = Backend(bus)
    async with AsyncExitStack() as stack:
        await backend.roster.start()
        stack.push_async_callback(backend.roster.stop)
        stack.push_async_callback(backend.changes.close)
        yield backend
