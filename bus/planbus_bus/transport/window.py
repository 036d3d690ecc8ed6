"""Flow control for large transfers, in one direction of a connection."""

import asyncio
import heapq
import itertools
import time
from dataclasses import dataclass

SMALLEST, LARGEST = 256 << 10, 4 << 20
# How long the bytes in flight should take to arrive. A small message waits that long behind them.
_TARGET_SECONDS = 0.25
# The link may have changed while it was idle, so the window starts small again.
_IDLE_SECONDS = 1.0
# Smaller transfers go first. A larger one overtakes them once it has waited 1 s per this many bytes.
_AGEING_BYTES = 64 << 10


@dataclass(slots=True)
class Transfer:
    size: int
    #: The bytes in flight when it began, its own included.
    in_flight: int
    began: float


class TransferWindow:
    """Bounds the bytes in flight by what the link has lately carried. The rest wait here, not in a socket."""

    def __init__(self) -> None:
        self._limit = SMALLEST
        self._in_flight = 0
        self._idle_since = 0.0
        self._waiting: list[tuple[float, int, int, asyncio.Future[Transfer]]] = []
        self._numbers = itertools.count()

    @property
    def limit(self) -> int:
        if not self._in_flight and time.monotonic() > self._idle_since + _IDLE_SECONDS:
            self._limit = SMALLEST
        return self._limit

    async def acquire(self, size: int, part_of: int = 0) -> Transfer:
        """`part_of` is the size of the value that these bytes are a piece of. Small values go first."""
        admitted: asyncio.Future[Transfer] = asyncio.get_running_loop().create_future()
        rank = time.monotonic() + max(size, part_of) / _AGEING_BYTES
        heapq.heappush(self._waiting, (rank, next(self._numbers), size, admitted))
        self._admit()
        try:
            return await admitted
        except asyncio.CancelledError:
            if admitted.done() and not admitted.cancelled():
                self.release(admitted.result(), 0)
            raise

    def release(self, transfer: Transfer, arrived: int) -> None:
        """`arrived` is a number of bytes, which a read knows only afterwards."""
        now = self._idle_since = time.monotonic()
        self._in_flight -= transfer.size
        seconds = now - transfer.began
        if seconds > _TARGET_SECONDS:
            self._limit = max(SMALLEST, min(self._limit, int(transfer.in_flight * _TARGET_SECONDS / seconds)))
        elif 2 * max(transfer.in_flight, arrived) > self._limit:
            self._limit = min(LARGEST, self._limit + arrived)
        self._admit()

    def _admit(self) -> None:
        while self._waiting:
            size, admitted = self._waiting[0][2:]
            if not admitted.done():
                if self._in_flight + size > self.limit and self._in_flight:
                    return
                self._in_flight += size
                admitted.set_result(Transfer(size, self._in_flight, time.monotonic()))
            heapq.heappop(self._waiting)
