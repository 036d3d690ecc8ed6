"""The executor's side of direct calls: quick idempotent reads that bypass the queue and the inbox.

A direct call arrives as a `DirectDelivery`, and a pool serves it like any other delivery. All that differs
is here. No guarantee depends on it, as the router queues any direct call that is refused or not answered.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from planbus.executor.admission import Admission, is_idempotent_read
from planbus_bus.messaging.direct_calls import DirectDelivery, DirectReceiver
from planbus_bus.transport.consumer import Delivery, PullConsumer
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.messages import Call, Envelope
from planbus_schemas.tools import ToolSpec

# A call that finds no slot for this long goes to the queue, where any executor may take it.
_SLOT_WAIT_SECONDS = 0.1
# After this many reads in a row that had not queued and took no longer than this, routers call directly.
_STREAK, _QUICK_SECONDS = 8, 0.02
# A router waits for all the direct calls of a record, so one that runs for longer becomes a queued call.
_CLAIM_AFTER_SECONDS = 0.05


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
    """One pool's direct calls. A method that takes a delivery does nothing for a queued one."""

    def __init__(
        self, receiver: DirectReceiver, name: str, queue: PullConsumer, slots: Slots, tasks: Tasks
    ) -> None:
        self._receiver, self._name, self._queue, self._tasks = receiver, name, queue, tasks
        self.slots = slots
        self._open = False
        self._streak = 0
        # The direct calls that have turned out slow. The queue pulls one call fewer for each.
        self._slow: set[Delivery] = set()

    def open(self, spec: ToolSpec) -> None:
        self._open = is_idempotent_read(spec) and self._receiver.add(self._name, self.slots.take)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._receiver.remove(self._name)

    def resize(self, size: int) -> None:
        self.slots.size = size
        self._queue.slots = max(0, size - len(self._slow))

    def record_duration(self, seconds: float) -> None:
        self._streak = self._streak + 1 if seconds < _QUICK_SECONDS else 0

    def headers(self) -> dict[str, str] | None:
        """The headers of a result, which tell routers whether to call this pool directly."""
        return self._receiver.quick_headers if self._open and self._streak >= _STREAK else None

    def declines(self, delivery: Delivery, call: Call, spec: ToolSpec, admission: Admission) -> bool:
        return isinstance(delivery, DirectDelivery) and not (
            self._open and is_idempotent_read(call) and is_idempotent_read(spec) and admission.fresh(call)
        )

    def claim_after(self, delivery: Delivery) -> float | None:
        return _CLAIM_AFTER_SECONDS if isinstance(delivery, DirectDelivery) else None

    async def hand_over(self, delivery: Delivery) -> None:
        """Has the router queue a copy of a slow call, which must be claimed by now, and stop waiting."""
        if isinstance(delivery, DirectDelivery):
            self._slow.add(delivery)
            self.resize(self.slots.size)
            await delivery.request_queued_copy()

    def end(self, delivery: Delivery) -> None:
        if delivery in self._slow:
            self._slow.remove(delivery)
            self.resize(self.slots.size)
            self._tasks.spawn(self._queue.top_up())

    async def answer(self, delivery: Delivery | None, reply: Envelope) -> bool:
        """False if the reply has to be stored in the inbox instead."""
        return isinstance(delivery, DirectDelivery) and await delivery.answer(reply, self.headers())

    def has_answered(self, delivery: Delivery) -> bool:
        return isinstance(delivery, DirectDelivery) and delivery.answered
