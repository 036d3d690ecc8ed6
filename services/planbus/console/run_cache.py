"""Caches runs and their secrets, so that a request reads only the records that are new."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from planbus.app.registration import has_private_secret_marks
from planbus.gateways.reach import origin_of
from planbus.history.descendants import TimelineReader
from planbus.history.secrets import SecretCollector
from planbus.insight.timeline import Timeline
from planbus.plans.secrets import Mask
from planbus.runs.secrets import tools_for_masking
from planbus_bus.access.identity import Identity
from planbus_bus.bus import Bus
from planbus_bus.stores.runlog import RunLog
from planbus_schemas.codes import QuestionKind
from planbus_schemas.events import QuestionAsked, QuestionClosed, Record
from planbus_schemas.names import principal_value
from planbus_schemas.outcomes import Question

T = TypeVar("T")

_MAX_RUNS, _IDLE_SECONDS = 256, 60.0
# For all cached runs together. The run that is being read stays, whatever its size.
_MAX_BYTES, _BYTES_PER_SPAN = 200 << 20, 1000
_MAX_OWNERS, _OWNER_SECONDS = 50_000, 300.0


class LruCache(Generic[T]):
    def __init__(self, make: Callable[[str], T], size: Callable[[T], int]) -> None:
        self._make, self._size = make, size
        self._entries: OrderedDict[str, tuple[float, T]] = OrderedDict()

    def use(self, run_id: str) -> T:
        now, size = time.monotonic(), sum(self._size(each) for _, each in self._entries.values())
        used, value = self._entries.pop(run_id, (now, None))
        if value is None or now - used > _IDLE_SECONDS:
            value = self._make(run_id)
        while self._entries:
            used, oldest = next(iter(self._entries.values()))
            if len(self._entries) < _MAX_RUNS and size <= _MAX_BYTES and now - used <= _IDLE_SECONDS:
                break
            size -= self._size(oldest)
            self._entries.popitem(last=False)
        self._entries[run_id] = now, value
        return value


class Owners:
    """Whose runs are, for counting and filtering many. Opening a run does not rely on it."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        # When each was read, with its app and tenant. They age, since a purged run's id may be used again.
        self._known: OrderedDict[str, tuple[float, str, str]] = OrderedDict()

    async def within(self, identity: Identity, run_id: str) -> bool:
        if not identity.confined:
            return True
        now, known = time.monotonic(), self._known
        while known and (len(known) > _MAX_OWNERS or now - next(iter(known.values()))[0] > _OWNER_SECONDS):
            known.popitem(last=False)
        if run_id not in known:
            if (origin := await origin_of(self._bus, run_id)) is None:
                return False
            known[run_id] = now, origin.app, principal_value(origin.principal, "tenant")[:200]
        _, app, tenant = known[run_id]
        return identity.reaches(app, {"tenant": tenant})


class Masks:
    """One mask per run. A shared one would grow without bound, and apply one run's secrets to another."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._schemas: dict[str, Any] = {}
        self._collectors = LruCache(self._new_collector, SecretCollector.memory)

    def _new_collector(self, _: str) -> SecretCollector:
        return SecretCollector(self._bus.log, self._bus.registry, Mask())

    async def any(self) -> bool:
        """Whether any tool marks a secret."""
        await self._bus.registry.refresh()
        if (schemas := tools_for_masking(self._bus.registry.pools)) != self._schemas:
            # The secret fields have changed, so the cached masks are out of date.
            self._schemas, self._collectors = schemas, LruCache(self._new_collector, SecretCollector.memory)
        return bool(schemas) or await has_private_secret_marks(self._bus)

    async def of(self, run_id: str, *others: str) -> Mask:
        """Covers what the logs held before this call, so read the runs first and get the mask afterwards."""
        if not await self.any():
            return Mask()
        collector = self._collectors.use(run_id)
        for each in dict.fromkeys((run_id, *others)):
            # Shielded: a cancelled scan would forget the related runs that it had not read yet.
            await asyncio.shield(collector.collect(each))
        return collector.mask


class Asked(NamedTuple):
    question: Question
    at: float
    closed: QuestionClosed | None = None
    #: For an approval, the id of the last one that was asked for the same step and tool.
    previous: str | None = None


class CachedRun(TimelineReader):
    """A run's timeline, with what the routes need beside it."""

    def __init__(self, log: RunLog, run_id: str) -> None:
        super().__init__(log, run_id)
        self.descendants: dict[str, TimelineReader] = {}
        self.lock = asyncio.Lock()
        #: It includes the descendants only if they were asked for.
        self.family: dict[str, Timeline] = {}
        self.mask = Mask()

    def reset(self, run_id: str) -> None:
        super().reset(run_id)
        self.run = self.timeline.run
        #: Open or closed, by id.
        self.asked: dict[str, Asked] = {}
        self._last_approvals: dict[object, str] = {}

    def apply(self, seq: int, record: Record) -> None:
        super().apply(seq, record)
        for event in record.events:
            if isinstance(event, QuestionAsked):
                self._on_asked(event.question, record.at)
            elif isinstance(event, QuestionClosed):
                self.asked[event.question] = self.asked[event.question]._replace(closed=event)

    def _on_asked(self, question: Question, at: float) -> None:
        previous = None
        if question.kind is QuestionKind.APPROVAL:
            # All of a child run's questions have the parent's step, and their calls have the child's.
            inner = question.calls[0].step if question.tool and question.calls else None
            call = question.step, inner, question.tool
            previous, self._last_approvals[call] = self._last_approvals.get(call), question.id
        self.asked[question.id] = Asked(question, at, previous=previous)

    def memory(self) -> int:
        family = self, *self.descendants.values()
        return sum(len(each.timeline.spans) * _BYTES_PER_SPAN + each.shared.memory for each in family)
