"""Word of what has changed, for pages that then ask again. One subscription serves them all."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from planbus_bus.bus import Bus
from planbus_bus.messaging.feeds import LiveFeed, Received
from planbus_bus.subjects import text_of
from planbus_bus.transport.listeners import Listener as Hearing
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.messages import Envelope, Progress

_MOST_NAMED, _MOST_PROGRESS = 100, 10_000


class Changed(msgspec.Struct):
    """With `more`, other runs than those in `runs` have changed too."""

    runs: set[str] = set()
    more: bool = False
    questions: bool = False
    world: bool = False


class Listener:
    """What it has yet to take is merged, so a slow page costs no memory."""

    def __init__(self) -> None:
        self._changed = Changed()
        self._stirred = asyncio.Event()

    def hear(self, area: str, run_id: str | None, questions: bool) -> None:
        changed = self._changed
        changed.questions |= questions
        changed.world |= area == "changed"
        if area == "events":
            if run_id is not None and (len(changed.runs) < _MOST_NAMED or run_id in changed.runs):
                changed.runs.add(run_id)
            else:
                changed.more = True
        self._stirred.set()

    async def take(self) -> Changed:
        await self._stirred.wait()
        self._stirred.clear()
        changed, self._changed = self._changed, Changed()
        return changed


class Changes:
    """It hears the bus only while somebody listens, so an unwatched console costs a deployment nothing."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._listeners: set[Listener] = set()
        self._feed: LiveFeed | None = None
        self._hearing: Hearing | None = None
        # Progress is never stored. This is the last word of each step, by run and step, with when it came.
        self._progress: OrderedDict[tuple[str | None, str], tuple[float, Progress]] = OrderedDict()
        self._tasks = Tasks()
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[Listener]:
        self._listeners.add(listener := Listener())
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
        subjects, connection = self._bus.subjects, self._bus.connection
        # A user may have been given no sight of the world.
        sees_world = connection.may_publish(f"$JS.API.STREAM.INFO.{subjects.stream('world')}")
        areas = ["events", "question", *["changed"] * sees_world]
        self._feed = LiveFeed(connection, [subjects.under(area) for area in areas], "")
        try:
            self._hearing = await self._bus.listen(subjects.under("progress"), self._note)
            await self._feed.start()
        except BaseException:
            await self.close()
            raise
        self._tasks.spawn(self._relay(self._feed))

    def _note(self, envelope: Envelope) -> None:
        if isinstance(word := envelope.payload, Progress):
            self._progress[envelope.run_id, word.step] = time.time(), word
            self._progress.move_to_end((envelope.run_id, word.step))
            if len(self._progress) > _MOST_PROGRESS:
                self._progress.popitem(last=False)

    def progress(self, run_id: str, step: str, since: float) -> Progress | None:
        """`since` keeps an earlier attempt's last word from passing for this one's."""
        at, word = self._progress.get((run_id, step), (0.0, None))
        return word if at >= since else None

    async def _relay(self, feed: LiveFeed) -> None:
        while True:
            self._tell(await feed.take())

    def _tell(self, heard: Received) -> None:
        area, word = heard.subject.split(".")[2:4]
        # Not decoded: a false alarm costs one request, and the page asks now and then in any case.
        questions = area == "question" or b'"question_closed"' in heard.data
        for listener in self._listeners:
            listener.hear(area, text_of(word), questions)

    async def close(self) -> None:
        opened, self._feed, self._hearing = (self._feed, self._hearing), None, None
        self._progress.clear()
        await self._tasks.cancel()
        for each in opened:
            if each:
                await each.close()
