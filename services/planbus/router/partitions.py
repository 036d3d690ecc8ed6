"""The partitions of the inbox, as one router sees them. It pulls them all, and prefers its share of them."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable

from planbus.router.background import retried
from planbus_bus.bus import Bus
from planbus_bus.messaging.presence import HEARTBEAT_SECONDS, Roster
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.tools import GUEST, STANDING

log = logging.getLogger("planbus.router")

_REVIEW_SECONDS = 5.0


class Partitions:
    def __init__(self, bus: Bus, roster: Roster, router: str, deliver: Callable[[Delivery], None]) -> None:
        self._bus, self._roster, self._router, self._deliver = bus, roster, router, deliver
        self.queues = bus.inbox.partitions(deliver)
        self._ranked_at = time.monotonic()
        self._follower = Tasks()

    def is_preferred(self, partition: int) -> bool:
        # A killed router announces nothing, and its share of the maintenance must still pass to another.
        if time.monotonic() > self._ranked_at + HEARTBEAT_SECONDS:
            self.rank()
        return self.queues[partition].priority == 0

    def rank(self) -> None:
        """Affinity only keeps caches warm: the other routers get a dead one's messages at once."""
        self._ranked_at = time.monotonic()
        routers = {each.id for each in self._roster.alive() if each.role in (STANDING, GUEST)}
        routers.add(self._router)
        for index, queue in enumerate(self.queues):
            order = sorted(routers, key=lambda name: hashlib.sha256(f"{name}/{index}".encode()).digest())
            queue.priority = min(order.index(self._router), 9)

    async def start(self) -> None:
        await self._review()
        self._follower.spawn(self._follow())

    async def _review(self) -> None:
        count = await self._bus.inbox.review_partitions()
        self.queues += self._bus.inbox.partitions(self._deliver, range(len(self.queues), count))
        self.rank()
        await asyncio.gather(*(queue.start() for queue in self.queues if not queue.pulling))

    async def _follow(self) -> None:
        """Another router may add partitions."""
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            with retried(log, "The count of partitions"):
                await self._review()

    async def pause(self) -> None:
        await self._follower.cancel()
        await asyncio.gather(*(queue.pause() for queue in self.queues))

    async def close(self) -> None:
        await asyncio.gather(*(queue.close() for queue in self.queues))
