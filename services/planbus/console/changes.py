"""Notifies open pages of what has changed, so that they reload it. They all share one subscription."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec

from planbus.console.run_cache import Owners
from planbus_bus.access.identity import Identity
from planbus_bus.bus import Bus
from planbus_bus.messaging.feeds import LiveFeed, Received
from planbus_bus.transport.listeners import Listener as BusListener
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import PlanbusError
from planbus_schemas.messages import Envelope, Progress

_MAX_NAMED, _MAX_PROGRESS = 100, 10_000


class Changed(msgspec.Struct):
    """With `more`, other runs than those in `runs` have changed too."""

    runs: set[str] = set()
    more: bool = False
    questions: bool = False
    world: bool = False


class Listener:
    """Merges the changes that its page has not taken yet, so a slow page uses no more memory."""

    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self._changed = Changed()
        self._ready = asyncio.Event()

    def notify(self, area: str, run_id: str | None, questions: bool) -> None:
        changed = self._changed
        changed.questions |= questions
        changed.world |= area == "changed"
        if area == "events":
            if run_id is not None and (len(changed.runs) < _MAX_NAMED or run_id in changed.runs):
                changed.runs.add(run_id)
            else:
                changed.more = True
        self._ready.set()

    async def take(self) -> Changed:
        await self._ready.wait()
        self._ready.clear()
        changed, self._changed = self._changed, Changed()
        return changed


class Changes:
    """Subscribes only while a page is listening, so an idle console adds no load to a deployment."""

    def __init__(self, bus: Bus, owners: Owners) -> None:
        self._bus, self._owners = bus, owners
        self._listeners: set[Listener] = set()
        self._feed: LiveFeed | None = None
        self._progress_listener: BusListener | None = None
        # Progress is never stored. This is the latest of each step, by run and step, with its arrival time.
        self._progress: OrderedDict[tuple[str | None, str], tuple[float, Progress]] = OrderedDict()
        self._tasks = Tasks()
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def listening(self, identity: Identity) -> AsyncIterator[Listener]:
        self._listeners.add(listener := Listener(identity))
        try:
            async with self._lock:
                if self._feed is None:
                    await self._start()
            yield listener
        finally:
            self._listeners.discard(listener)
            async with self._lock:
                if not self._listeners:
                    await self.close()

    async def _start(self) -> None:
        self._feed = self._bus.notifications.change_feed()
        try:
            self._progress_listener = await self._bus.notifications.on_progress(None, self._on_progress)
            await self._feed.start()
        except BaseException:
            await self.close()
            raise
        self._tasks.spawn(self._relay(self._feed))

    def _on_progress(self, envelope: Envelope) -> None:
        if isinstance(progress := envelope.payload, Progress):
            self._progress[envelope.run_id, progress.step] = time.time(), progress
            self._progress.move_to_end((envelope.run_id, progress.step))
            if len(self._progress) > _MAX_PROGRESS:
                self._progress.popitem(last=False)

    def progress(self, run_id: str, step: str, since: float) -> Progress | None:
        """`since` is when the attempt began, so that an earlier attempt's progress is not shown for it."""
        at, progress = self._progress.get((run_id, step), (0.0, None))
        return progress if at >= since else None

    async def _relay(self, feed: LiveFeed) -> None:
        while True:
            received = await feed.take()
            # Not decoded: a false positive costs one request, and the page also polls.
            questions = received.area == "question" or b'"question_closed"' in received.data
            for listener in list(self._listeners):
                with suppress(PlanbusError):
                    if await self._concerns(listener.identity, received):
                        listener.notify(received.area, received.run_id, questions)

    async def _concerns(self, identity: Identity, received: Received) -> bool:
        if received.area != "changed":
            return await self._owners.within(identity, received.run_id or "")
        # The subject has only hashes, so the page of a caller with fewer keys or runs goes by its polls.
        return identity.world is None and not identity.confined

    async def close(self) -> None:
        opened = self._feed, self._progress_listener
        self._feed = self._progress_listener = None
        self._progress.clear()
        await self._tasks.cancel()
        for each in opened:
            if each:
                await each.close()
