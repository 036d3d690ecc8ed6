"""Bounds the bytes that a router's turns read and decode at one time."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from planbus.history.reader import History
from planbus_bus.bus import Bus
from planbus_bus.encoding.sharing import SharedValues

#: A turn that needs no more than this never waits.
_SMALL_BYTES = 256 << 10
_BUDGET_BYTES = 32 << 20
_BACKGROUND_BYTES = 32 << 20


class MemoryBudget:
    """A turn learns what it needs as it reads. The oldest never waits, so there is no deadlock."""

    def __init__(self) -> None:
        self._held: dict[Reservation, int] = {}
        self._waiting: dict[Reservation, tuple[int, asyncio.Future[None]]] = {}
        self._total = 0

    @contextmanager
    def reading(self) -> Iterator[SharedValues]:
        """For a read of a log outside any turn."""
        shared, reservation = SharedValues(), Reservation(self)
        shared.reserve = reservation.grow
        try:
            yield shared
        finally:
            reservation.release()

    async def take(self, reservation: "Reservation", size: int) -> None:
        self._held.setdefault(reservation, 0)
        if not self._grant(reservation, size):
            granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._waiting[reservation] = size, granted
            await granted

    def _grant(self, reservation: "Reservation", size: int) -> bool:
        oldest, oldest_size = next(iter(self._held.items()))
        if reservation is not oldest and self._total - oldest_size + size > _BUDGET_BYTES:
            return False
        self._held[reservation] += size
        self._total += size
        return True

    def release(self, reservation: "Reservation") -> None:
        self._waiting.pop(reservation, None)
        self._total -= self._held.pop(reservation, 0)
        for each, (size, granted) in list(self._waiting.items()):
            if not granted.done() and self._grant(each, size):
                del self._waiting[each]
                granted.set_result(None)


class Reservation:
    """What one turn has taken of the budget."""

    __slots__ = ("_budget", "size")

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.size = 0

    async def grow(self, size: int) -> None:
        self.size += size
        if self.size > _SMALL_BYTES and size > 0:
            await self._budget.take(self, size)

    def release(self) -> None:
        if self.size > _SMALL_BYTES:
            self._budget.release(self)


class _TooLarge(Exception):
    pass


async def replay_if_safe(bus: Bus, history: History) -> bool:
    """Replays the log unless that is risky: outside a turn, it could kill a router with no run to blame."""
    size = 0

    async def count(more: int) -> None:
        nonlocal size
        if (size := size + more) > _BACKGROUND_BYTES:
            raise _TooLarge

    status = (await bus.log.head(history.run.id))[1]
    waiting = await anext(bus.inbox.pending(None, history.run.id), None)
    if waiting and not (status and status.ended):
        return False
    history.shared.reserve = count
    try:
        return await history.catch_up()
    except _TooLarge:
        return False
