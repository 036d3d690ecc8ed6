"""A pool's slots, which queued and direct calls share, and whether its tool counts as quick."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from planbus_bus.messaging.direct_calls import QUICK_HEADER
from planbus_bus.messaging.direct_receiver import DirectDelivery, DirectReceiver
from planbus_bus.transport.consumer import Delivery, PullConsumer
from planbus_bus.transport.tasks import Tasks

# A call that finds no slot for this long goes to the queue, where any executor may take it.
_SLOT_WAIT_SECONDS = 0.1
# A quick call adds 1 to the score, and any other subtracts `_STREAK`. At `_STREAK` or more, routers call
# directly. The score can rise higher, so that one stall of the process does not end the direct calls.
_QUICK_SECONDS, _STREAK, _MAX_SCORE = 0.02, 8, 32
# A call that had queued must be quicker still. Otherwise the slots may be what it had waited for.
_QUEUED_SHARE = 0.1
_QUICK = {QUICK_HEADER: "1"}


class Slots:
    """Shared by queued and direct calls. Only direct calls cause waiting, as the queue pulls no excess."""

    def __init__(self, size: int, tasks: Tasks, serve: Callable[[Delivery], Awaitable[None]]) -> None:
        self.size = size
        self._tasks = tasks
        self._serve = serve
        self._busy = self._direct = 0
        # Queued calls, which go first, and direct calls. Each has its time of arrival.
        self._waiting: tuple[deque[tuple[float, Delivery]], ...] = deque(), deque()
        self._timer: asyncio.TimerHandle | None = None

    def take(self, delivery: Delivery) -> None:
        is_direct = isinstance(delivery, DirectDelivery)
        if self._busy < self.size or not (is_direct or self._direct):
            self._busy += 1
            self._direct += is_direct
            self._tasks.spawn(self._work(delivery))
        else:
            self._waiting[is_direct].append((time.monotonic(), delivery))
            self._set_timer()

    async def _work(self, delivery: Delivery) -> None:
        try:
            while True:
                try:
                    await delivery.nak_on_error(self._serve(delivery))
                finally:
                    self._direct -= isinstance(delivery, DirectDelivery)
                if self._busy > self.size or not (waiting := self._waiting[0] or self._waiting[1]):
                    return
                delivery = waiting.popleft()[1]
                self._direct += isinstance(delivery, DirectDelivery)
        finally:
            self._busy -= 1

    def _set_timer(self) -> None:
        if self._timer is None and any(self._waiting):
            due = min(waiting[0][0] for waiting in self._waiting if waiting) + _SLOT_WAIT_SECONDS
            self._timer = asyncio.get_running_loop().call_later(due - time.monotonic() + 0.001, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        self.hand_back(time.monotonic() - _SLOT_WAIT_SECONDS)
        self._set_timer()

    def hand_back(self, arrived_by: float) -> None:
        for waiting in self._waiting:
            while waiting and waiting[0][0] <= arrived_by:
                self._tasks.spawn(waiting.popleft()[1].nak())


class FastPath:
    def __init__(
        self, receiver: DirectReceiver, pool: str, queue: PullConsumer, slots: Slots, tasks: Tasks
    ) -> None:
        self._receiver, self._pool, self._queue, self._tasks = receiver, pool, queue, tasks
        self.slots = slots
        self.is_open = False
        self._score = 0
        # The direct calls that have turned out slow. The queue pulls one call fewer for each.
        self._slow: set[Delivery] = set()

    def open(self) -> None:
        self.is_open = self._receiver.add(self._pool, self.slots.take)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._receiver.remove(self._pool)

    def resize(self, size: int) -> None:
        self.slots.size = size
        self._queue.slots = max(0, size - len(self._slow))

    def record_duration(self, seconds: float, *, queued: bool = False) -> None:
        change = 1 if seconds < _QUICK_SECONDS * (_QUEUED_SHARE if queued else 1) else -_STREAK
        self._score = min(max(self._score + change, 0), _MAX_SCORE)

    def headers(self) -> dict[str, str] | None:
        """The headers of a result, which tell routers whether to call this pool directly."""
        return _QUICK if self.is_open and self._score >= _STREAK else None

    async def hand_over(self, delivery: DirectDelivery) -> None:
        """Tells the router to stop waiting for a slow call."""
        self._slow.add(delivery)
        self.resize(self.slots.size)
        await delivery.ack()

    def end(self, delivery: Delivery) -> None:
        if delivery in self._slow:
            self._slow.remove(delivery)
            self.resize(self.slots.size)
            self._tasks.spawn(self._queue.top_up())
