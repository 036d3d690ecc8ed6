"""Three ways to receive records or notices, one message at a time. None of them can hold up a sender."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections import deque
from typing import Any, NamedTuple

from nats.aio.msg import Msg

from planbus_bus.subjects import Subjects, text_of
from planbus_bus.transport.connection import Connection, Subscription
from planbus_bus.transport.consumer import Delivery, PullConsumer
from planbus_bus.transport.jetstream import JetStream
from planbus_bus.transport.listeners import Listener, Listeners
from planbus_bus.transport.tasks import wait_for_event
from planbus_schemas.errors import PlanbusError, Unreachable

log = logging.getLogger("planbus.bus")

MAX_BUFFERED = 10_000
MAX_BUFFERED_BYTES = 32 << 20
_POLL_SECONDS = 1.0


class Received(NamedTuple):
    subject: str
    data: bytes
    #: Its place in a stream, where that is known.
    seq: int | None = None
    #: Set if it must be acknowledged.
    delivery: Delivery | None = None

    @property
    def area(self) -> str:
        return self.subject.split(".")[2]

    @property
    def run_id(self) -> str | None:
        """For a record or a question. None if the id is so long that the subject holds only its hash."""
        return text_of(self.subject.split(".")[3])


class Feed(ABC):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._buffer: deque[Received] = deque()
        self._woken = asyncio.Event()
        self.missed = 0

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def take(self) -> Received: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def _pause(self) -> None:
        if self._connection.closed:
            raise Unreachable("The client was closed. Keep the subscription inside `planbus.connect()`.")
        await wait_for_event(self._woken, _POLL_SECONDS)
        self._woken.clear()


class LiveFeed(Feed):
    """What is published while it listens. A reader that falls far behind loses the oldest."""

    def __init__(self, connection: Connection, subjects: list[str], group: str) -> None:
        super().__init__(connection)
        self._subjects = subjects
        self._group = group
        self._bytes = 0
        self._subscriptions: list[Subscription] = []

    async def start(self) -> None:
        for subject in self._subjects:
            subscription = await self._connection.subscribe(subject, self._on_message, self._group)
            self._subscriptions.append(subscription)
        await self._connection.flush()

    async def _on_message(self, message: Msg) -> None:
        header = (message.headers or {}).get("Nats-Sequence", "")
        seq = int(header[:20]) if header.isdecimal() else None
        self._buffer.append(Received(message.subject, message.data, seq))
        self._bytes += len(message.data)
        while len(self._buffer) > MAX_BUFFERED or self._bytes > MAX_BUFFERED_BYTES:
            if not self.missed:
                log.warning(
                    "A subscription is too slow, and is losing messages. One with durable= would not."
                )
            self.missed += 1
            self._bytes -= len(self._buffer.popleft().data)
        self._woken.set()

    async def take(self) -> Received:
        while not self._buffer:
            await self._pause()
        self._bytes -= len(self._buffer[0].data)
        return self._buffer.popleft()

    async def close(self) -> None:
        for subscription in self._subscriptions:
            await subscription.close()
        self._buffer.clear()


class RunFeed(Feed):
    """A run's log from its first record, with no consumer."""

    def __init__(self, js: JetStream, subjects: Subjects, listeners: Listeners, run_id: str) -> None:
        super().__init__(js.connection)
        self._listeners = listeners
        self._js = js
        self._stream, self._subject = subjects.stream("log"), subjects.of("log", run_id)
        self._events = subjects.of("events", run_id)
        self._seq = 0
        self._subscription: Listener | None = None

    async def start(self) -> None:
        async def wake(_: Msg) -> None:
            self._woken.set()

        self._subscription = await self._listeners.add(self._events, wake)

    async def take(self) -> Received:
        while True:
            with contextlib.suppress(Unreachable):
                if stored := await self._js.next(self._stream, self._subject, self._seq):
                    self._seq = stored.seq
                    return Received(stored.subject, stored.data, stored.seq)
            await self._pause()

    async def close(self) -> None:
        if self._subscription:
            await self._subscription.close()


class DurableFeed(Feed):
    """From a consumer. It holds one message at a time, so that a slow member leaves the rest to its group."""

    def __init__(self, js: JetStream, name: str, stream: str, config: dict[str, Any]) -> None:
        super().__init__(js.connection)
        self._name = name
        self._removed = False
        self._queue = PullConsumer(js, stream, config, 1, self._deliver)
        # Recreating a deleted consumer would hide that its messages are gone.
        self._queue.on_deleted = self._on_deleted

    def _deliver(self, delivery: Delivery) -> None:
        self._buffer.append(Received(delivery.subject, delivery.data, delivery.seq, delivery))
        self._woken.set()

    def _on_deleted(self) -> None:
        self._removed = True
        self._woken.set()

    async def start(self) -> None:
        await self._queue.start()

    async def take(self) -> Received:
        while not self._buffer:
            if self._removed:
                raise PlanbusError(f"The durable subscription {self._name!r} has been removed.")
            await self._pause()
        return self._buffer.popleft()

    async def close(self) -> None:
        await self._queue.close()
        for received in self._buffer:
            if received.delivery:
                await received.delivery.nak()
