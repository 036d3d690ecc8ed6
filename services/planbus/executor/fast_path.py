"""A tool's slots, which queued calls and offers share."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from planbus_bus.messaging.direct_calls import DirectDelivery
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.tasks import Tasks

# What has waited here for this long goes to the queue, where it is backlog and any executor may have it.
_SLOT_WAIT_SECONDS = 0.1


class Slots:
    """The queue delivers no more than there are slots, so nothing waits here unless there are offers."""

    def __init__(self, size: int, tasks: Tasks, serve: Callable[[Delivery], Awaitable[None]]) -> None:
        self.size = size
        self._tasks = tasks
        self._serve = serve
        self._busy = self._offered = 0
        # Each with the time of its arrival. Those from the queue go first.
        self._lines: tuple[deque[tuple[float, Delivery]], ...] = deque(), deque()
        self._timer: asyncio.TimerHandle | None = None

    def take(self, delivery: Delivery) -> None:
        is_offer = isinstance(delivery, DirectDelivery)
        if self._busy < self.size or not (is_offer or self._offered):
            self._busy += 1
            self._offered += is_offer
            self._tasks.spawn(self._work(delivery))
        else:
            self._lines[is_offer].append((time.monotonic(), delivery))
            self._watch()

    async def _work(self, delivery: Delivery) -> None:
        try:
            while True:
                try:
                    await delivery.nak_on_error(self._serve(delivery))
                finally:
                    self._offered -= isinstance(delivery, DirectDelivery)
                if self._busy > self.size or not (line := self._lines[0] or self._lines[1]):
                    return
                delivery = line.popleft()[1]
                self._offered += isinstance(delivery, DirectDelivery)
        finally:
            self._busy -= 1

    def _watch(self) -> None:
        if self._timer is None and any(self._lines):
            due = min(line[0][0] for line in self._lines if line) + _SLOT_WAIT_SECONDS
            self._timer = asyncio.get_running_loop().call_later(due - time.monotonic() + 0.001, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        self.hand_back(time.monotonic() - _SLOT_WAIT_SECONDS)
        self._watch()

    def hand_back(self, came_by: float) -> None:
        for line in self._lines:
            while line and line[0][0] <= came_by:
                self._tasks.spawn(line.popleft()[1].nak())
