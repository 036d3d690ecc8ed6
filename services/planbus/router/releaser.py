"""Moves one queue's held requests to its live queue, each in its turn, as that drains.

A tenant's concurrency is the number of its requests in the live queue, so no death can lose or leak a slot.
Before it moves requests that have limits, a router names them in the queue's cell, by compare-and-swap.
Whoever reads that cell moves them too, and only then counts. So two routers never give out the same slot.
"""

import contextlib
import math
import time

import msgspec

from planbus.router.fair_queue import FairQueue, Limits, QueueUsage, binding_starts
from planbus_bus.bus import Bus
from planbus_bus.stores.held_calls import Depth, HeldRequest

_CELL = "release"
_READ_AT_ONCE, _RELEASED_AT_ONCE, _BYTES_AT_ONCE = 4096, 256, 8 << 20
_RECOUNT_SECONDS = 0.25


class _Cell(msgspec.Struct):
    releasing: list[int] = []
    starts: dict[str, float] = {}


class Releaser:
    """All that it knows is a cache. After an error, make a new one."""

    def __init__(self, bus: Bus, queue: str) -> None:
        self._bus, self._held, self._queue = bus, bus.calls.held, queue
        self._waiting = FairQueue()
        self._cursor = 0
        self._version: int | None = None
        self._starts: dict[str, float] = {}
        # The limits of the live requests. It may list some that have finished, and lacks none with a limit.
        self._live: list[Limits] = []
        self._counted_at = -math.inf
        #: Whether requests may have been held that it has not read.
        self.behind = True
        self.contended = False
        #: When a rate next lets a request go.
        self.next_start = math.inf

    @property
    def empty(self) -> bool:
        return not (self._waiting or self.behind)

    async def step(self) -> bool:
        """Releases what may go now. True if there may be more to do at once."""
        if self.behind:
            await self._read_new()
        if not self._waiting or self._bus.registry.pause_of(self._queue):
            self.contended, self.next_start = False, math.inf
            return self.behind
        if self._waiting.limited and self._version is None:
            await self._take_over()
        depth = await self._bus.calls.placement.measure(self._queue)
        load = self._bus.calls.placement.load(self._queue)
        room = load.most_waiting(depth.most) - depth.waiting
        if self._waiting.limited and room > 0:
            await self._count_live(depth)
        now = time.time()
        self._starts = binding_starts(self._starts, now)
        usage = QueueUsage(self._live, depth.waiting, self._starts, now)
        # If all of them fit, holding further requests would only add work.
        all_fit = len(self._waiting) <= room and not self._waiting.limited
        taken = self._waiting.take(min(room, _RELEASED_AT_ONCE), _BYTES_AT_ONCE, usage)
        self.contended = not all_fit and self._waiting.is_contended(usage)
        self.next_start = self._waiting.next_start(usage)
        if taken:
            await self._release(taken, now)
        return bool(taken) or self.behind

    async def _read_new(self) -> None:
        self.behind, count = False, 0
        async with contextlib.aclosing(self._held.read(self._queue, self._cursor)) as requests:
            async for request in requests:
                self._waiting.add(request)
                self._cursor, count = request.seq, count + 1
                if count >= _READ_AT_ONCE:
                    self.behind = True
                    return

    async def _take_over(self) -> None:
        version, value = await self._bus.claims.get(_CELL, self._queue)
        try:
            cell = msgspec.convert(value or {}, _Cell)
            self._starts = binding_starts(cell.starts, time.time())
        except (ValueError, ZeroDivisionError):
            cell, self._starts = _Cell(), {}
        # Its writer may have died or be frozen, and these have their slots either way.
        await self._held.release(self._queue, await self._held.fetch(self._queue, cell.releasing))
        self._version, self._counted_at = version, -math.inf

    async def _count_live(self, depth: Depth) -> None:
        changed = depth.waiting + depth.running != len(self._live)
        if changed or time.monotonic() > self._counted_at + _RECOUNT_SECONDS:
            self._live, self._counted_at = await self._held.live_limits(self._queue), time.monotonic()

    async def _release(self, taken: list[HeldRequest], now: float) -> None:
        found = await self._held.fetch(self._queue, [request.seq for request in taken])
        # A request that was withdrawn meanwhile takes no turn of a rate.
        seqs = {stored.seq for stored in found}
        taken = [request for request in taken if request.seq in seqs]
        if limited := [request for request in taken if request.limits]:
            spent = QueueUsage((), 0, self._starts, now)
            for request in limited:
                spent.add(request.limits)
            cell = _Cell([request.seq for request in limited], spent.starts)
            self._version = await self._bus.claims.swap(
                _CELL, self._queue, value=cell, version=self._version or 0
            )
            if self._version is None:
                return self._waiting.put_back(taken)
            self._starts = spent.starts
        if limited or self._waiting.limited:
            self._live += [request.limits for request in taken]
        await self._held.release(self._queue, found)

    async def close(self) -> None:
        """A command's private queue does not outlast its run, so its cell goes once no rate needs it."""
        if "#" in self._queue and self._version:
            await self._bus.claims.remove(_CELL, self._queue)

    @property
    def may_close(self) -> bool:
        return self.empty and not ("#" in self._queue and binding_starts(self._starts, time.time()))
