"""The state that the routes share: one connection, and caches of what was read through it."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from planbus.client.client import Client
from planbus.client.run_client import Histories, RunClient
from planbus.common.text import preview
from planbus.console.changes import Changes
from planbus.console.routing import NotFound
from planbus.console.run_cache import CachedRun, LruCache, Masks, Owners
from planbus.console.search import RunSearch
from planbus.gateways.callers import Caller
from planbus.gateways.reach import reaches_run
from planbus.history.descendants import read_family
from planbus.runs.state import Run
from planbus.runs.transitions import Phase
from planbus_bus.bus import Bus
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import BadInput


class Backend:
    #: Only the copy that `serving` makes has these, so no run can be opened for nobody.
    caller: Caller
    _reached: set[str]

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.client = Client(bus, "console")
        self._histories = Histories(bus.log)
        self.masks = Masks(bus)
        self.search = RunSearch(bus, self.masks)
        self._runs = LruCache(lambda run_id: CachedRun(bus.log, run_id), CachedRun.memory)
        self.owners = Owners(bus)
        self.changes = Changes(bus, self.owners)
        self.tasks = Tasks()
        self.roster = bus.roster()
        #: Set at shutdown to end the event streams, which the server would otherwise wait for.
        self.closing = asyncio.Event()

    def serving(self, caller: Caller) -> "Backend":
        """The same state, for one request."""
        backend = copy.copy(self)
        backend.caller, backend._reached = caller, set()
        return backend

    async def reached(self, given: str) -> str:
        """The id of the run that the caller means. For a confined one, any but its own is NotFound."""
        for run_id in dict.fromkeys((given, self.caller.own_id(given))):
            if run_id in self._reached or await reaches_run(self.bus, self.caller.identity, run_id):
                self._reached.add(run_id)
                return run_id
        raise _no_run(given)

    async def find_run(self, given: str) -> RunClient:
        """Raises NotFound if there is no such run within the caller's reach."""
        run_id = await self.reached(given)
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
            identity, submission = self.caller.identity, cached.run.submission
            is_queued = cached.run.phase is Phase.NEW and client.id in self._reached
            if not (is_queued or identity.reaches(submission.app, submission.principal)):
                raise _no_run(client.id)
            try:
                client.raise_if_deleted(cached.run)
            except BadInput as error:
                raise NotFound(str(error)) from None
            cached.run.trace_id = cached.run.trace_id or client.trace_id or ""
            cached.family = {client.id: cached.timeline}
            if family(cached.run):
                cached.family = await read_family(self.bus.log, cached.timeline, cached.descendants)
            cached.mask = await self.masks.of(*cached.family)
            # A child run has its parent's principal, but may be of another app.
            cached.family = {
                run_id: each
                for run_id, each in cached.family.items()
                if run_id == client.id or identity.reaches_app(each.run.app)
            }
            yield cached


def _no_run(run_id: str) -> NotFound:
    """The same for another's run as for one that never was."""
    return NotFound(f"There is no run {preview(run_id, 200)} within this token's reach.")


@asynccontextmanager
async def open_backend(bus: Bus) -> AsyncIterator[Backend]:
    backend = Backend(bus)
    async with AsyncExitStack() as stack:
        await backend.roster.start()
        stack.push_async_callback(backend.roster.stop)
        stack.push_async_callback(backend.changes.close)
        stack.push_async_callback(backend.tasks.cancel)
        yield backend
