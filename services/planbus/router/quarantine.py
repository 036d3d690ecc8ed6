"""Finds the run whose messages kill routers, without blaming one that was only there when a router died.

A second delivery proves nothing: it also follows a nak, an outage and any router's death. So a turn on such
messages is noted in the store before it begins, and the note is removed when the router has survived it. A
note that stays counts one death. From then on the run is tried with no other at work in the router.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec

from planbus.router.memory import Reservation
from planbus_bus.bus import Bus
from planbus_bus.transport.consumer import Delivery
from planbus_schemas.errors import PlanbusError

log = logging.getLogger("planbus.router")

#: The noted deaths that fail a run. All but the first are with no other run at work.
MOST_DEATHS = 4
# Between tries, so that routers get work done and one burst of kills cannot fail a run.
_PAUSE_SECONDS = 15.0
# A turn that reads nothing for so long is waiting for the server, and a death then is not its doing.
_STALLED_SECONDS = 3.0
_DRAIN_SECONDS = 1.0
_KIND = "suspect"
_URGENT = ("cancel", "router")

Turn = Callable[[list[Delivery]], Awaitable[None]]
#: Fails the run. It is told whether the run's log may be replayed.
Fail = Callable[[list[Delivery], bool], Awaitable[None]]


class _Note(msgspec.Struct):
    #: The sequence of a message in the inbox. Once that is gone, the note is void.
    message: int
    deaths: int
    at: float


def _seq(delivery: Delivery) -> int:
    return delivery.counts()[1]


def kind_of(delivery: Delivery) -> str:
    return delivery.subject.split(".")[-3]


class Quarantine:
    def __init__(self, bus: Bus, free_memory: Callable[[], None]) -> None:
        self._bus = bus
        self._free_memory = free_memory
        #: By token, until when even the first delivery of a run's message is checked.
        self._paused: dict[str, float] = {}
        self._at_work = 0
        self._one_at_a_time = asyncio.Lock()
        self._open, self._drained = asyncio.Event(), asyncio.Event()
        self._open.set()

    async def handle(
        self, token: str, deliveries: list[Delivery], reservation: Reservation, turn: Turn, fail: Fail
    ) -> None:
        """`deliveries` loses those that are not this turn's."""
        paused = token in self._paused and time.monotonic() < self._paused[token]
        if not paused and all(each.counts()[0] == 1 for each in deliveries):
            return await self._among_others(turn, deliveries)
        version, note = await self._read(token)
        if note is None:
            return await self._among_others(
                lambda those: self._noted(token, version, None, those, reservation, turn), deliveries
            )
        # Without the others, a cancel and the withdrawals after it may well get through.
        if urgent := [each for each in deliveries if kind_of(each) in _URGENT and each.counts()[0] == 1]:
            others = [each for each in deliveries if each not in urgent]
            await self._put_off(token, others, note, _DRAIN_SECONDS)
            deliveries[:] = urgent
            return await self._among_others(turn, deliveries)
        # The clock of the note's writer may be ahead.
        if note.deaths > 1 and abs(age := time.time() - note.at) < _PAUSE_SECONDS:
            return await self._put_off(token, deliveries, note, _PAUSE_SECONDS - max(age, 0))
        if note.deaths >= MOST_DEATHS and note.message not in map(_seq, deliveries):
            # Failing removes the note. It may also need the noted message, if that is the submission.
            return await self._put_off(token, deliveries, note, _DRAIN_SECONDS)
        if note.deaths > MOST_DEATHS:
            await self._among_others(lambda those: fail(those, False), deliveries)
            return await self._remove(token)
        async with self._alone() as is_alone:
            if not is_alone:
                return await self._put_off(token, deliveries, note, 2 * _DRAIN_SECONDS)
            if note.deaths > 1:
                log.warning("%d routers have died on run %s, which is now tried alone.", note.deaths, token)
                self._free_memory()
            work: Turn = turn if note.deaths < MOST_DEATHS else lambda those: fail(those, True)
            await self._noted(token, version, note, deliveries, reservation, work, self._open.set)

    async def _among_others(self, work: Turn, deliveries: list[Delivery]) -> None:
        await self._open.wait()
        self._at_work += 1
        try:
            await work(deliveries)
        finally:
            self._at_work -= 1
            if not self._at_work:
                self._drained.set()

    @contextlib.asynccontextmanager
    async def _alone(self) -> AsyncIterator[bool]:
        """False if other turns are slow to end. New ones wait meanwhile."""
        async with self._one_at_a_time:
            self._open.clear()
            self._drained.clear()
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_SECONDS):
                        while self._at_work:
                            await self._drained.wait()
                            self._drained.clear()
                yield not self._at_work
            finally:
                self._open.set()
            # Those that waited go first.
            await asyncio.sleep(0)

    async def _noted(
        self,
        token: str,
        version: int,
        earlier: _Note | None,
        deliveries: list[Delivery],
        reservation: Reservation,
        work: Turn,
        on_stall: Callable[[], None] = lambda: None,
    ) -> None:
        claims = self._bus.claims
        message, deaths = (earlier.message, earlier.deaths) if earlier else (min(map(_seq, deliveries)), 0)
        note = _Note(message, deaths + 1, time.time())
        written: int | None = None

        async def take_back(*, cleared: bool) -> None:
            if earlier is None or cleared:
                await self._remove(token)
            elif written:
                await claims.swap(_KIND, token, value=earlier, version=written)

        async def watch() -> None:
            while True:
                read, since = reservation.size, time.monotonic()
                await asyncio.sleep(_STALLED_SECONDS)
                was_busy = time.monotonic() > since + _STALLED_SECONDS * 1.2
                if reservation.size == read and not was_busy:
                    on_stall()
                    if written:
                        with contextlib.suppress(PlanbusError):
                            return await take_back(cleared=False)

        watching = asyncio.create_task(watch())
        try:
            if (written := await claims.swap(_KIND, token, value=note, version=version)) is None:
                return await self._put_off(token, deliveries, note, _DRAIN_SECONDS)
            await work(deliveries)
        except MemoryError:
            # Under a limit that is enforced so, the router lives on. The note stays all the same.
            log.error("Run %s took more memory than this router has.", token)
        except (Exception, asyncio.CancelledError):
            await take_back(cleared=False)
            raise
        else:
            return await take_back(cleared=message in map(_seq, deliveries))
        finally:
            watching.cancel()
        await self._put_off(token, deliveries, note, _DRAIN_SECONDS)

    async def _read(self, token: str) -> tuple[int, _Note | None]:
        version, value = await self._bus.claims.get(_KIND, token)
        try:
            note = msgspec.convert(value, _Note)
        except msgspec.ValidationError:
            return version, None
        return version, note if await self._bus.inbox.is_pending(note.message) else None

    async def _remove(self, token: str) -> None:
        self._paused.pop(token, None)
        await self._bus.claims.remove(_KIND, token)

    async def _put_off(self, token: str, deliveries: list[Delivery], note: _Note, seconds: float) -> None:
        now = time.monotonic()
        self._paused = {each: until for each, until in self._paused.items() if until > now}
        self._paused[token] = now + seconds + _PAUSE_SECONDS
        for delivery in deliveries:
            if _seq(delivery) == note.message:
                # `put_off` could move it to the timers, and so void the note.
                await delivery.nak(seconds)
            else:
                await self._bus.defer(delivery, seconds)
