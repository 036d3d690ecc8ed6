"""Runs as they were last read, with their secrets, so that a request reads only what is new."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic, NamedTuple, TypeVar

from planbus.app.registration import has_private_secret_marks
from planbus.client.handle import RunHandle
from planbus.console.routing import NotFound
from planbus.history.descendants import TimelineReader, read_family
from planbus.history.secrets import SecretCollector
from planbus.insight.timeline import Timeline
from planbus.plans.secrets import Mask
from planbus.runs.secrets import tools_for_masking
from planbus.runs.state import Run
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.events import QuestionAsked, QuestionClosed
from planbus_schemas.outcomes import Question

T = TypeVar("T")

_MOST_RUNS, _IDLE_SECONDS = 256, 60.0
# Of all kept runs together. The one that is being read stays, whatever its size.
_MOST_BYTES, _BYTES_PER_SPAN = 200 << 20, 1000


class _Recent(Generic[T]):
    def __init__(self, make: Callable[[str], T], size: Callable[[T], int]) -> None:
        self._make, self._size = make, size
        self._kept: OrderedDict[str, tuple[float, T]] = OrderedDict()

    def use(self, run_id: str) -> T:
        now, size = time.monotonic(), sum(self._size(each) for _, each in self._kept.values())
        used, value = self._kept.pop(run_id, (now, None))
        if value is None or now - used > _IDLE_SECONDS:
            value = self._make(run_id)
        while self._kept:
            used, oldest = next(iter(self._kept.values()))
            if len(self._kept) < _MOST_RUNS and size <= _MOST_BYTES and now - used <= _IDLE_SECONDS:
                break
            size -= self._size(oldest)
            self._kept.popitem(last=False)
        self._kept[run_id] = now, value
        return value


class Masks:
    """Each run has its own: one for all would grow for ever, and hide one run's words for another's sake."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._schemas: dict[str, Any] = {}
        self._finders = _Recent(self._finder, SecretCollector.memory)

    def _finder(self, _: str) -> SecretCollector:
        return SecretCollector(self._bus.log, self._bus.registry, Mask())

    async def any(self) -> bool:
        """Whether any tool marks a secret."""
        await self._bus.registry.refresh()
        if (schemas := tools_for_masking(self._bus.registry.pools)) != self._schemas:
            # What was studied under other marks has to be studied again.
            self._schemas, self._finders = schemas, _Recent(self._finder, SecretCollector.memory)
        return bool(schemas) or await has_private_secret_marks(self._bus)

    async def of(self, run_id: str, *others: str) -> Mask:
        """Covers all that these logs held before this call. So read first, and ask for the mask after."""
        if not await self.any():
            return Mask()
        finder = self._finders.use(run_id)
        for each in dict.fromkeys((run_id, *others)):
            # A study that was cut short would forget the relatives that it had yet to read.
            await asyncio.shield(finder.collect(each))
        return finder.mask


class Asked(NamedTuple):
    question: Question
    at: float
    closed: QuestionClosed | None = None


class Reading:
    def __init__(self, bus: Bus, run_id: str) -> None:
        self.own = TimelineReader(bus.log, run_id)
        self.descendants: dict[str, TimelineReader] = {}
        self.lock = asyncio.Lock()
        #: With the descendants only if they were asked for.
        self.family: dict[str, Timeline] = {}
        self.mask = Mask()
        #: Open or closed, by id.
        self.asked: dict[str, Asked] = {}
        self._noted = self.own.timeline, 0

    async def catch_up(self) -> None:
        await self.own.catch_up()
        timeline, count = self._noted
        if timeline is not self.timeline:
            self.asked, count = {}, 0
        for record in self.own.records[count:]:
            for event in record.events:
                if isinstance(event, QuestionAsked):
                    self.asked[event.question.id] = Asked(event.question, record.at)
                elif isinstance(event, QuestionClosed):
                    self.asked[event.question] = self.asked[event.question]._replace(closed=event)
        self._noted = self.timeline, len(self.own.records)

    @property
    def timeline(self) -> Timeline:
        return self.own.timeline

    @property
    def run(self) -> Run:
        return self.own.timeline.run

    def memory(self) -> int:
        family = self.own, *self.descendants.values()
        return sum(len(each.timeline.spans) * _BYTES_PER_SPAN + each.shared.memory for each in family)


class Readings:
    def __init__(self, bus: Bus, masks: Masks) -> None:
        self._bus, self._masks = bus, masks
        self._recent = _Recent(lambda run_id: Reading(bus, run_id), Reading.memory)

    @asynccontextmanager
    async def open(
        self, handle: RunHandle, *, family: Callable[[Run], object] = lambda _: False
    ) -> AsyncIterator[Reading]:
        """While the block lasts the run stands still, so that it cannot get ahead of its mask.

        `family` tells from the run whether its descendants are needed too.
        """
        reading = self._recent.use(handle.id)
        async with reading.lock:
            await reading.catch_up()
            try:
                handle._refuse_deleted(reading.run)
            except BadInput as error:
                raise NotFound(str(error)) from None
            reading.run.trace_id = reading.run.trace_id or handle.trace_id or ""
            reading.family = {handle.id: reading.timeline}
            if family(reading.run):
                reading.family = await read_family(self._bus.log, reading.timeline, reading.descendants)
            reading.mask = await self._masks.of(*reading.family)
            yield reading
