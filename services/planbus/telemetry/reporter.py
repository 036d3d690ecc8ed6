"""A router's telemetry. It follows the run log, and so never delays a run.

All routers share one consumer, and acknowledge a record only once its spans have been flushed. What a killed
router had not sent is therefore sent by another, even for a run that has ended.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable

from planbus.history.cache import CACHED_BYTES, RunCache
from planbus.history.reader import LogReader
from planbus.history.secrets import SecretCollector
from planbus.insight.timeline import Timeline
from planbus.plans.secrets import Mask
from planbus.telemetry import metrics, providers, run_spans
from planbus_bus.admin.stats import backlogs
from planbus_bus.bus import Bus
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.runlog import UnreadableLog
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.tasks import wait_for_event
from planbus_schemas.errors import PlanbusError
from planbus_schemas.events import Record
from planbus_schemas.tools import GUEST, STANDING, Presence

log = logging.getLogger("planbus.telemetry")

_CONSUMER = "planbus~telemetry"
# With no router that reports for this long, what has been missed is left unreported.
_EXPIRY_SECONDS = 3600
_MAX_HELD = 512
# A larger record is not held, but read from the log when its turn comes.
_MAX_HELD_BYTES = 16 << 10
# With the stand-ins for workers' missing spans, these fit the SDK's queue, which drops spans when full.
_SPANS_AT_ONCE = 512
_CACHED_RUNS = 2048
_PAUSE_SECONDS = 0.5
_BACKLOG_SECONDS = 5.0
_SHUTDOWN_SECONDS = 10.0


class _TimelineReader(LogReader):
    """Builds a run's timeline, and keeps no records."""

    collector: SecretCollector | None = None

    def reset(self, run_id: str) -> None:
        self.timeline = Timeline(run_id)

    def apply(self, seq: int, record: Record) -> None:
        #: The spans that the last record ended.
        self.ended = self.timeline.add(record)


class Reporter:
    def __init__(self, bus: Bus, router: str, alive: Callable[[], list[Presence]]) -> None:
        self._router = router
        self._alive = alive
        self._bus = bus
        self._held: list[Delivery] = []
        self._queue = bus.log.consumer(_CONSUMER, _MAX_HELD, self._take, expire_after=_EXPIRY_SECONDS)
        self._runs = RunCache[_TimelineReader](_CACHED_RUNS, CACHED_BYTES // 2)
        self._metrics = providers.meter and metrics.Metrics(providers.meter, bus.registry.pools)
        self._wake = asyncio.Event()
        self._stopping_since: float | None = None
        self._with_content = False
        self._unflushed = 0
        self._flushing_since: float | None = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._queue.start()
        tasks = [asyncio.create_task(self._report_loop())]
        tasks += [asyncio.create_task(self._watch_backlog())] if self._metrics else []
        try:
            yield
            await self._finish(tasks[0])
        finally:
            for task in tasks:
                task.cancel()
            await self._queue.close()

    async def _finish(self, reporting: asyncio.Task[None]) -> None:
        """Sends what is left, since a command's router may be the only one that ever runs."""
        self._stopping_since = time.monotonic()
        self._wake.set()
        give_up = self._stopping_since + _SHUTDOWN_SECONDS
        while (now := time.monotonic()) < give_up and not (await asyncio.wait([reporting], timeout=0.05))[0]:
            if now > (self._flushing_since or now) + providers.FLUSH_TIMEOUT_SECONDS:
                return

    def _take(self, delivery: Delivery) -> None:
        if len(delivery.data) > _MAX_HELD_BYTES:
            delivery.data = b""
        self._held.append(delivery)
        if self._stopping_since or len(self._held) * 2 >= _MAX_HELD:
            self._wake.set()

    async def _report_loop(self) -> None:
        while True:
            await wait_for_event(self._wake, 0.02 if self._stopping_since else _PAUSE_SECONDS)
            self._wake.clear()
            batch, self._held = self._held, []
            try:
                await self._report(batch)
                if self._stopping_since and await self._caught_up():
                    return
            except PlanbusError as error:
                log.warning("Reporting telemetry failed and will be retried: %s", error)
                for delivery in batch:
                    await delivery.nak(1)
                if self._stopping_since:
                    return

    async def _caught_up(self) -> bool:
        others = any(it.role in (STANDING, GUEST) and it.id != self._router for it in self._alive())
        # A busy bus always has more records, and the remaining routers will report them.
        if others and self._stopping_since and time.monotonic() > self._stopping_since + 1:
            return True
        return await self._bus.log.is_caught_up(_CONSUMER)

    async def _report(self, batch: list[Delivery]) -> None:
        self._with_content = providers.captures_content()
        wanted: dict[str, dict[int, Delivery]] = {}
        for delivery in batch:
            wanted.setdefault(delivery.subject, {})[delivery.seq] = delivery
        for subject, by_seq in wanted.items():
            try:
                await self._report_run(subject, by_seq)
            except Exception as error:
                if isinstance(error, PlanbusError) and not isinstance(error, UnreadableLog):
                    raise
                log.warning("No telemetry for %.200r, whose log cannot be replayed: %r", subject, type(error))
        await self._flush()
        for delivery in batch:
            await delivery.ack()

    async def _report_run(self, subject: str, by_seq: dict[int, Delivery]) -> None:
        """Also reads the records that other routers report, since a span is built from several."""
        reader = self._runs.pop(subject)
        if reader and reader.seq >= min(by_seq):
            reader = None
        # Content is masked by what the log holds, so it must come from there too: the run may be deleted.
        for seq in () if self._with_content else sorted(by_seq):
            after, shared = (reader.seq, reader.shared) if reader else (0, SharedValues())
            if (record := await self._bus.log.next_record(by_seq[seq], after, shared)) is None:
                break
            reader = reader or _TimelineReader(self._bus.log, record.run_id, shared)
            reader.advance(seq, record)
            del by_seq[seq]
            await self._export(reader, record)
        if reader is None:
            if (run_id := await self._bus.log.run_id_of(subject)) is None:
                return
            reader = _TimelineReader(self._bus.log, run_id)
        if by_seq:
            async for record in reader.read_new(max(by_seq)):
                if reader.seq in by_seq:
                    await self._export(reader, record)
        if not reader.timeline.run.end:
            self._runs.put(subject, reader, reader.timeline.run, reader.shared.memory)

    async def _export(self, reader: _TimelineReader, record: Record) -> None:
        ended = reader.ended
        # One record for each round of the event loop, so that a busy router's runs and leases come first.
        await asyncio.sleep(0)
        if self._metrics:
            self._metrics.add(reader.timeline, record, ended)
        if not ((tracer := providers.tracer) and tracer.sets_ids):
            return
        if self._with_content:
            if reader.collector is None:
                reader.collector = SecretCollector(self._bus.log, self._bus.registry, Mask())
            await reader.collector.before_showing(reader.seq, record)
        mask = reader.collector.mask if reader.collector else None
        for start in range(0, len(ended), _SPANS_AT_ONCE):
            chunk = ended[start : start + _SPANS_AT_ONCE]
            self._unflushed += run_spans.export(tracer, reader.timeline, record, chunk, mask)
            if self._unflushed >= _SPANS_AT_ONCE:
                await self._flush()
            elif start:
                await asyncio.sleep(0)

    async def _flush(self) -> None:
        if self._unflushed:
            self._unflushed, self._flushing_since = 0, time.monotonic()
            await asyncio.shield(asyncio.wrap_future(providers.flush("TRACES")))
            self._flushing_since = None

    async def _watch_backlog(self) -> None:
        try:
            while True:
                with contextlib.suppress(PlanbusError):
                    metrics.backlog = await backlogs(self._bus, self._alive())
                await asyncio.sleep(_BACKLOG_SECONDS)
        finally:
            metrics.backlog = {}
