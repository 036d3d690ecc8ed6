"""The state that the routes share: one connection, and caches of what was read through it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from planbus.client.client import Client
from planbus.client.run_client import Histories, RunClient
from planbus.console.changes import Changes
from planbus.console.routing import NotFound
from planbus.console.run_cache import CachedRun, LruCache, Masks
from planbus.history.descendants import read_family
from planbus.runs.state import Run
from planbus_bus.bus import Bus
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import BadInput

#: The author of a request that has no `by`.
ANYONE = "console"


class Backend:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.client = Client(bus, ANYONE)
        self._histories = Histories(bus.log)
        self.masks = Masks(bus)
        self._runs = LruCache(lambda run_id: CachedRun(bus.log, run_id), CachedRun.memory)
        self.changes = Changes(bus)
        self.tasks = Tasks()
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
    async def open_run(
        self, run: str | RunClient, *, family: Callable[[Run], object] = lambda _: False
    ) -> AsyncIterator[CachedRun]:
        """The run does not advance during the block, so it cannot get ahead of its mask.

        `family` is given the run, and returns whether its descendants are needed too.
        """
        client = await self.find_run(run) if isinstance(run, str) else run
        cached = self._runs.use(client.id)
        async with cached.lock:
            await cached.catch_up()
            try:
                client.raise_if_deleted(cached.run)
            except BadInput as error:
                raise NotFound(str(error)) from None
            cached.run.trace_id = cached.run.trace_id or client.trace_id or ""
            cached.family = {client.id: cached.timeline}
            if family(cached.run):
                cached.family = await read_family(self.bus.log, cached.timeline, cached.descendants)
            cached.mask = await self.masks.of(*cached.family)
            yield cached


@asynccontextmanager
async def open_backend(bus: Bus) -> AsyncIterator[Backend]:
    backend = Backend(bus)
    async with AsyncExitStack() as stack:
        await backend.roster.start()
        stack.push_async_callback(backend.roster.stop)
        stack.push_async_callback(backend.changes.close)
        stack.push_async_callback(backend.tasks.cancel)
        yield backend
