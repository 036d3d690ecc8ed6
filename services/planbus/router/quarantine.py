"""Finds the run whose messages kill routers, without blaming a run that was only active at the time.

A redelivery proves nothing: it also follows a nak, an outage and any router's death. So a crash marker is
stored before a turn on redelivered messages, and removed once the router has survived the turn. A marker that
stays counts as one death. From then on the run is tried while no other run is active in the router.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec

from planbus.router.memory import Reservation
from planbus_bus.bus import Bus
from planbus_bus.stores.inbox import message_kind
from planbus_bus.transport.consumer import Delivery
from planbus_schemas.errors import PlanbusError

log = logging.getLogger("planbus.router")

#: This many deaths fail a run. All but the first happened with no other run active.
MAX_DEATHS = 4
# Between tries, so that routers get work done and one burst of kills cannot fail a run.
_PAUSE_SECONDS = 15.0
# A turn that reads nothing for this long is waiting for the server, so a death then is not its fault.
_STALLED_SECONDS = 3.0
_DRAIN_SECONDS = 1.0
_KIND = "suspect"
_URGENT = ("cancel", "router")

Handler = Callable[[list[Delivery]], Awaitable[None]]
#: Fails the run. The flag says whether the run's log may be replayed.
Fail = Callable[[list[Delivery], bool], Awaitable[None]]


class _CrashMarker(msgspec.Struct):
    #: The sequence of a message in the inbox. Once that is gone, the marker is void.
    message: int
    deaths: int
    at: float


def _seq(delivery: Delivery) -> int:
    return delivery.seq


class Quarantine:
    def __init__(self, bus: Bus, free_memory: Callable[[], None]) -> None:
        self._bus = bus
        self._free_memory = free_memory
        #: By run token: until this time, even a first delivery is checked against the marker.
        self._paused: dict[str, float] = {}
        self._active = 0
        self._one_at_a_time = asyncio.Lock()
        self._open, self._drained = asyncio.Event(), asyncio.Event()
        self._open.set()

    async def handle(
        self, token: str, deliveries: list[Delivery], reservation: Reservation, turn: Handler, fail: Fail
    ) -> None:
        """Runs `turn` or `fail`, or defers the messages. Removes from `deliveries` those it defers early."""
        paused = token in self._paused and time.monotonic() < self._paused[token]
        if not paused and all(each.num_delivered == 1 for each in deliveries):
            return await self._run_shared(turn, deliveries)
        version, marker = await self._read(token)
        if marker is None:
            return await self._run_shared(
                lambda batch: self._run_marked(token, version, None, batch, reservation, turn), deliveries
            )
        # Without the other messages, a cancel and the withdrawals after it may well succeed.
        if urgent := [
            each for each in deliveries if message_kind(each) in _URGENT and each.num_delivered == 1
        ]:
            others = [each for each in deliveries if each not in urgent]
            await self._defer(token, others, marker, _DRAIN_SECONDS)
            deliveries[:] = urgent
            return await self._run_shared(turn, deliveries)
        # The clock of the marker's writer may be ahead.
        if marker.deaths > 1 and abs(age := time.time() - marker.at) < _PAUSE_SECONDS:
            return await self._defer(token, deliveries, marker, _PAUSE_SECONDS - max(age, 0))
        if marker.deaths >= MAX_DEATHS and marker.message not in map(_seq, deliveries):
            # Failing removes the marker. It may also need the marked message, if that is the submission.
            return await self._defer(token, deliveries, marker, _DRAIN_SECONDS)
        if marker.deaths > MAX_DEATHS:
            await self._run_shared(lambda batch: fail(batch, False), deliveries)
            return await self._remove(token)
        async with self._exclusive() as is_alone:
            if not is_alone:
                return await self._defer(token, deliveries, marker, 2 * _DRAIN_SECONDS)
            if marker.deaths > 1:
                log.warning("%d routers have died on run %s, which is now tried alone.", marker.deaths, token)
                self._free_memory()
            work: Handler = turn if marker.deaths < MAX_DEATHS else lambda batch: fail(batch, True)
            await self._run_marked(token, version, marker, deliveries, reservation, work, self._open.set)

    async def _run_shared(self, work: Handler, deliveries: list[Delivery]) -> None:
        await self._open.wait()
        self._active += 1
        try:
            await work(deliveries)
        finally:
            self._active -= 1
            if not self._active:
                self._drained.set()

    @contextlib.asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[bool]:
        """Blocks new turns, and yields whether the active ones ended in time."""
        async with self._one_at_a_time:
            self._open.clear()
            self._drained.clear()
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_SECONDS):
                        while self._active:
                            await self._drained.wait()
                            self._drained.clear()
                yield not self._active
            finally:
                self._open.set()
            # Let the turns that were blocked start before the next suspect run.
            await asyncio.sleep(0)

    async def _run_marked(
        self,
        token: str,
        version: int,
        earlier: _CrashMarker | None,
        deliveries: list[Delivery],
        reservation: Reservation,
        work: Handler,
        on_stall: Callable[[], None] = lambda: None,
    ) -> None:
        claims = self._bus.claims
        message, deaths = (earlier.message, earlier.deaths) if earlier else (min(map(_seq, deliveries)), 0)
        marker = _CrashMarker(message, deaths + 1, time.time())
        written: int | None = None

        async def remove_marker(*, cleared: bool) -> None:
            if earlier is None or cleared:
                await self._remove(token)
            elif written:
                await claims.swap(_KIND, token, value=earlier, version=written)

        async def detect_stall() -> None:
            while True:
                read, since = reservation.size, time.monotonic()
                await asyncio.sleep(_STALLED_SECONDS)
                was_busy = time.monotonic() > since + _STALLED_SECONDS * 1.2
                if reservation.size == read and not was_busy:
                    on_stall()
                    if written:
                        with contextlib.suppress(PlanbusError):
                            return await remove_marker(cleared=False)

        detector = asyncio.create_task(detect_stall())
        try:
            if (written := await claims.swap(_KIND, token, value=marker, version=version)) is None:
                return await self._defer(token, deliveries, marker, _DRAIN_SECONDS)
            await work(deliveries)
        except MemoryError:
            # The router survives a memory limit that raises, but the marker stays and counts as a death.
            log.error("Run %s took more memory than this router has.", token)
        except (Exception, asyncio.CancelledError):
            await remove_marker(cleared=False)
            raise
        else:
            return await remove_marker(cleared=message in map(_seq, deliveries))
        finally:
            detector.cancel()
        await self._defer(token, deliveries, marker, _DRAIN_SECONDS)

    async def _read(self, token: str) -> tuple[int, _CrashMarker | None]:
        version, value = await self._bus.claims.get(_KIND, token)
        try:
            marker = msgspec.convert(value, _CrashMarker)
        except msgspec.ValidationError:
            return version, None
        return version, marker if await self._bus.inbox.is_pending(marker.message) else None

    async def _remove(self, token: str) -> None:
        self._paused.pop(token, None)
        await self._bus.claims.remove(_KIND, token)

    async def _defer(
        self, token: str, deliveries: list[Delivery], marker: _CrashMarker, seconds: float
    ) -> None:
        now = time.monotonic()
        self._paused = {each: until for each, until in self._paused.items() if until > now}
        self._paused[token] = now + seconds + _PAUSE_SECONDS
        for delivery in deliveries:
            if _seq(delivery) == marker.message:
                # Deferring could move the message to the timers, which would void the marker.
                await delivery.nak(seconds)
            else:
                await self._bus.timers.defer(delivery, seconds)
