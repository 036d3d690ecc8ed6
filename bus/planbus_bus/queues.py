"""Work queues: a pull loop on the raw API, and leases on what it delivers."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from nats.aio.msg import Msg

from planbus_bus.connection import Subscription
from planbus_bus.jetstream import JetStream, Refused
from planbus_bus.trace import valid
from planbus_schemas.errors import PlanbusError

log = logging.getLogger("planbus.bus")

LEASE_SECONDS = 3.0
_RENEW_SECONDS = LEASE_SECONDS / 4
# Shorter than a lease, so that what a frozen process swallowed is not handed to it a second time.
_PULL_SECONDS = 2.5
_CONSUMER_EXISTS = 10148
NO_CONSUMER = 10014


class Delivery:
    """A message whose lease is renewed until `ack` or `nak`. Acks are not fenced."""

    __slots__ = ("_queue", "_reply", "data", "headers", "subject")

    def __init__(self, queue: "Queue", message: Msg) -> None:
        self._queue = queue
        self._read(message)

    def _read(self, message: Msg) -> None:
        self._reply = message.reply
        self.subject = message.subject
        self.data = message.data
        self.headers = message.headers or {}
        if "traceparent" in self.headers and not valid(self.headers["traceparent"]):
            del self.headers["traceparent"]

    def counts(self) -> tuple[int, int]:
        """How often it has been delivered, and its sequence in the stream."""
        tokens = self._reply.split(".")
        at = 4 if len(tokens) == 9 else 6
        return int(tokens[at]), int(tokens[at + 1])

    @property
    def stored_at(self) -> float:
        """By the server's clock."""
        tokens = self._reply.split(".")
        return int(tokens[7 if len(tokens) == 9 else 9]) / 1e9

    async def ack(self) -> None:
        await self._queue._release(self, b"")

    async def nak(self, delay: float = 0) -> None:
        await self._queue._release(
            self, b'-NAK {"delay":%d}' % (min(delay, 86_400) * 1e9) if delay else b"-NAK"
        )

    async def guard(self, work: Awaitable[None]) -> None:
        """Do the work on this message, and hand the message back if the work breaks off."""
        try:
            await work
        except BaseException as error:
            await self.nak(1 if isinstance(error, Exception) else 0)
            raise

    async def abandon(self) -> None:
        """Let go and say nothing: a later delivery of the same message is in someone else's hands."""
        await self._queue._release(self, None)


def consumer_config(name: str, subject: str, **more: Any) -> dict[str, Any]:
    return {
        "durable_name": name,
        "filter_subject": subject,
        "ack_policy": "explicit",
        "ack_wait": int(LEASE_SECONDS * 1e9),
        "max_ack_pending": -1,
        "max_waiting": 16_384,
        **more,
    }


async def ensure_consumer(
    js: JetStream, stream: str, config: dict[str, Any], *, update: bool = False
) -> None:
    body = {"stream_name": stream, "config": config, "action": "" if update else "create"}
    try:
        await js.api(f"CONSUMER.CREATE.{stream}.{config['durable_name']}", body)
    except Refused as refusal:
        if refusal.code != _CONSUMER_EXISTS:
            raise


class Queue:
    """Pulls from one consumer, never more than `slots` less what is held."""

    def __init__(
        self,
        js: JetStream,
        stream: str,
        config: dict[str, Any],
        slots: int,
        deliver: Callable[[Delivery], None],
    ) -> None:
        self._js = js
        self._connection = js.connection
        self._stream = stream
        self._config = config
        self._next = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{config['durable_name']}"
        self._deliver = deliver
        self.slots = slots
        self.priority = 0
        #: If set, a consumer that has been deleted is not made again, and this is called.
        self.on_gone: Callable[[], None] | None = None
        #: Whether what was already on its way at a `pause` is still delivered, and not handed back.
        self.keeps_late = False
        self._held: set[Delivery] = set()
        self._credit = 0
        self._pulls: deque[tuple[float, int]] = deque()
        self._pulling = False
        self._broken = False
        self._inbox = self._connection.new_inbox()
        self._subscription: Subscription | None = None
        self._keeper: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._connection.require(self._next)
        await self._ensure()
        self._subscription = await self._connection.subscribe(self._inbox, self._on_message)
        self._connection.on_reconnect.append(self._forget_pulls)
        self._pulling = True
        await self.top_up()
        self._keeper = asyncio.create_task(self._keep())

    async def _ensure(self) -> None:
        """Where this user may not make the consumer, a router does, once the pool is registered."""
        if self._connection.may(f"$JS.API.CONSUMER.CREATE.{self._stream}.{self._config['durable_name']}"):
            await ensure_consumer(self._js, self._stream, self._config)

    async def pause(self) -> None:
        """Take no more. The leases of what is held go on."""
        self._pulling = False
        if self._subscription:
            await self._subscription.close(drain=True)
            self._subscription = None

    async def close(self) -> None:
        await self.pause()
        self._connection.stalled.discard(self)
        if self._keeper:
            self._keeper.cancel()
            self._connection.on_reconnect.remove(self._forget_pulls)
            self._keeper = None

    def _forget_pulls(self) -> None:
        self._credit = 0
        self._pulls.clear()

    async def top_up(self) -> None:
        free = self.slots - len(self._held)
        if not self._pulling or self._broken or free <= self._credit or self._credit * 2 > free:
            return
        batch = free - self._credit
        request: dict[str, Any] = {"batch": batch, "expires": int(_PULL_SECONDS * 1e9)}
        if groups := self._config.get("priority_groups"):
            request |= {"group": groups[0], "priority": self.priority}
        self._credit += batch
        self._pulls.append((asyncio.get_running_loop().time() + _PULL_SECONDS + 0.5, batch))
        if not await self._connection.publish(self._next, msgspec.json.encode(request), self._inbox):
            self._forget_pulls()

    async def _on_message(self, message: Msg) -> None:
        if message.reply:
            self._credit = max(0, self._credit - 1)
            delivery = Delivery(self, message)
            if not (self._pulling or self.keeps_late):
                await delivery.nak()
                return
            self._held.add(delivery)
            self._deliver(delivery)
        elif message.headers and message.headers.get("Status") == "408":
            self._credit = max(0, self._credit - int(message.headers.get("Nats-Pending-Messages", 0)))
            await self.top_up()
        else:
            # A leader change, a shutdown or a deleted consumer. The keeper starts afresh, after a pause.
            self._broken = True
            self._connection.stalled.add(self)

    async def _release(self, delivery: Delivery, word: bytes | None) -> None:
        self._held.discard(delivery)
        if word is not None:
            await self._connection.publish(delivery._reply, word)
        await self.top_up()

    async def _keep(self) -> None:
        mending: asyncio.Task[None] | None = None
        try:
            while not self._connection.closed:
                await asyncio.sleep(_RENEW_SECONDS)
                for delivery in list(self._held):
                    await self._connection.publish(delivery._reply, b"+WPI")
                now = asyncio.get_running_loop().time()
                while self._pulls and self._pulls[0][0] < now:
                    self._pulls.popleft()
                # A pull that was lost on the way sends no status, so its credit lapses with its time.
                self._credit = min(self._credit, sum(batch for _, batch in self._pulls))
                if self._broken and self._pulling and (mending is None or mending.done()):
                    mending = asyncio.create_task(self._mend())
                await self.top_up()
        finally:
            if mending:
                mending.cancel()

    async def _mend(self) -> None:
        try:
            if self.on_gone:
                await self._js.api(f"CONSUMER.INFO.{self._stream}.{self._config['durable_name']}")
            else:
                await self._ensure()
        except PlanbusError as error:
            if self.on_gone and isinstance(error, Refused) and error.code == NO_CONSUMER:
                return self.on_gone()
            log.warning("Cannot pull from %s: %s", self._config["durable_name"], error)
            return
        self._broken = False
        self._connection.stalled.discard(self)
        self._forget_pulls()
        await self.top_up()
