"""Direct calls: a quick idempotent read goes straight to an executor and back, and only its result is stored.

A direct call may be lost safely: the router leaves the messages that led to it unacknowledged until its
result is in the log or the call is queued. An executor replies with a JetStream ack, or with the result.
"""

import asyncio
import hashlib
import itertools
import math
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from nats.aio.msg import Msg

from planbus_bus.encoding.codec import decode_inline, encode_inline
from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.inbox import rejection_reason
from planbus_bus.subjects import token
from planbus_bus.transport.connection import Connection, Headers, Subscription
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.deadlines import Deadlines
from planbus_bus.transport.jetstream import Outgoing
from planbus_bus.transport.nats_patches import inline_handler
from planbus_schemas.messages import Envelope, Returned

# On a result: the tool's latest calls were quick and had not queued. Its value is the executors' group.
_QUICK_HEADER = "Planbus-Quick"
#: On a queued call: an executor may have it already, from a direct call.
SENT_DIRECTLY_HEADER = "Planbus-Offered"
# Core NATS has no backpressure, and the server closes a connection once 64 MB are waiting for it.
_MAX_BYTES, _MAX_OPEN = 16 << 10, 1024
_MAX_QUEUES = 20_000
_SILENCE_SECONDS = 1.0
# After a timeout a pool gets no direct calls for this long, since a frozen executor is still sent its share.
_SUSPEND_SECONDS = 10.0
_STORED, _IN_PROGRESS, _REFUSED = b"+ACK", b"+WPI", b"-NAK"


class DirectCall(NamedTuple):
    """A call, and the message that would put it in its queue."""

    request: Envelope
    message: Outgoing
    queue: str


class DirectBatch:
    """The direct calls that follow from one record."""

    def __init__(self) -> None:
        self.open: dict[str, DirectCall] = {}
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.results: list[Envelope] = []
        self.to_queue: list[Outgoing] = []


class DirectCaller(Component):
    """Sends direct calls from a router."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._name = secrets.token_hex(6)
        self._numbers = itertools.count()
        self._batches: dict[str, DirectBatch] = {}
        self._timeouts: Deadlines[DirectBatch] = Deadlines(self._on_timeout)
        # By quick pool: the subject of its direct calls, the prefix of their replies, and the group.
        self._quick: dict[str, tuple[str, str, str]] = {}
        self._suspended: dict[str, float] = {}

    async def listen(self) -> Subscription:
        replies = f"{self._subjects.root}.taken.*.{self._name}.*"
        return await self._connection.subscribe(replies, self._on_message)

    def update_pool(self, pool: str, headers: Mapping[str, str] | None) -> None:
        """Each result says whether its pool should get direct calls."""
        if not (group := headers and headers.get(_QUICK_HEADER)):
            self._quick.pop(pool, None)
        elif (quick := self._quick.get(pool)) and quick[2] == group:
            return
        elif time.monotonic() > self._suspended.get(pool, -math.inf):
            if len(self._quick) + len(self._suspended) > _MAX_QUEUES:
                # Drops those of commands that have exited. The others come back with their next result.
                self._quick, self._suspended = {}, {}
            reply_prefix = self._subjects.of("taken", pool, self._name)
            self._quick[pool] = self._subjects.of("offer", pool, group), reply_prefix, group

    def accepts(self, pool: str, message: Outgoing) -> bool:
        return pool in self._quick and len(message.data) <= _MAX_BYTES

    async def send(self, calls: Sequence[DirectCall]) -> DirectBatch:
        """Once the batch is `finished`, each call is in `results` or `to_queue`, or its result is stored."""
        batch, sending = DirectBatch(), []
        for call in calls:
            if (quick := self._quick.get(call.queue)) and len(self._batches) < _MAX_OPEN:
                reply = f"{quick[1]}.{next(self._numbers)}"
                batch.open[reply], self._batches[reply] = call, batch
                sending.append((quick[0], call.message, reply))
            else:
                batch.to_queue.append(call.message)
        if not sending:
            batch.finished.set_result(None)
            return batch
        self._timeouts.set(batch, _SILENCE_SECONDS)
        for subject, message, reply in sending:
            traceparent = message.headers and message.headers.get("traceparent")
            headers = {"traceparent": traceparent} if traceparent else None
            await self._connection.publish(subject, message.data, reply, headers)
        return batch

    @inline_handler
    async def _on_message(self, message: Msg) -> None:
        if (batch := self._batches.get(message.subject)) is None:
            return
        request, queued, queue = batch.open[message.subject]
        self.update_pool(queue, message.headers)
        if result := _result_in(message.data, request):
            batch.results.append(result)
        elif message.data == _IN_PROGRESS:
            batch.to_queue.append(_mark_sent_directly(queued))
        elif message.data != _STORED:
            batch.to_queue.append(queued)
        self._close(batch, message.subject)

    def _on_timeout(self, batch: DirectBatch) -> None:
        for reply, (_, queued, queue) in list(batch.open.items()):
            self._quick.pop(queue, None)
            self._suspended[queue] = time.monotonic() + _SUSPEND_SECONDS
            batch.to_queue.append(_mark_sent_directly(queued))
            self._close(batch, reply)

    def _close(self, batch: DirectBatch, reply: str) -> None:
        del batch.open[reply], self._batches[reply]
        if not batch.open:
            self._timeouts.clear(batch)
            if not batch.finished.done():
                batch.finished.set_result(None)


def _mark_sent_directly(message: Outgoing) -> Outgoing:
    return message._replace(headers={**(message.headers or {}), SENT_DIRECTLY_HEADER: "1"})


def _result_in(data: bytes, request: Envelope) -> Envelope | None:
    """Anything but a plain result of this same call counts as a refusal."""
    reply = decode_inline(data) if len(data) <= _MAX_BYTES else None
    if not reply or not isinstance(reply.payload, Returned) or reply.payload.cost or rejection_reason(reply):
        return None
    names = reply.payload.call, reply.sender, reply.run_id
    return reply if names == (request.id, request.to, request.run_id) else None


class DirectDelivery(Delivery):
    """A direct call at its executor. It has no lease, and only the first reply to it is sent."""

    __slots__ = ("_connection", "_open", "answered")
    num_delivered, seq = 1, 0

    def __init__(self, connection: Connection, message: Msg) -> None:
        self._read(message)
        self._connection = connection
        self._open = True
        #: Whether the result was sent as the reply, and so is not stored.
        self.answered = False

    async def _send_reply(self, data: bytes, headers: dict[str, str] | None = None) -> None:
        if self._open:
            self._open = False
            await self._connection.publish(self._reply, data, "", headers)

    async def ack(self) -> None:
        await self._send_reply(_STORED)

    async def nak(self, delay: float = 0) -> None:
        await self._send_reply(_REFUSED)

    async def release(self) -> None:
        await self._send_reply(_REFUSED)

    async def request_queued_copy(self) -> None:
        """Have the call queued too, once it is claimed. That copy is redelivered if its executor dies."""
        await self._send_reply(_IN_PROGRESS)

    async def answer(self, reply: Envelope, headers: Headers) -> bool:
        """False if the reply must be stored instead. A lost reply would lose its cost."""
        if not (self._open and isinstance(reply.payload, Returned) and not reply.payload.cost):
            return False
        if len(data := encode_inline(reply)) > _MAX_BYTES:
            return False
        self.answered = True
        await self._send_reply(data, headers)
        return True


class DirectReceiver(Component):
    """An executor's pools that take direct calls. Executors with the same pools share the calls."""

    def __init__(self, context: Context, pools: Iterable[str]) -> None:
        super().__init__(context)
        self._group = hashlib.sha256(" ".join(sorted(pools)).encode()).hexdigest()[:16]
        #: The header of a result that asks for direct calls.
        self.quick_headers = {_QUICK_HEADER: self._group}
        self._handlers: dict[str, Callable[[DirectDelivery], None]] = {}
        self._subscription: Subscription | None = None

    async def start(self) -> None:
        subject = f"{self._subjects.root}.offer.*.{self._group}"
        if self._connection.rights.may_subscribe(subject):
            self._subscription = await self._connection.subscribe(subject, self._on_message, "executors")

    def add(self, pool: str, deliver: Callable[[DirectDelivery], None]) -> bool:
        """False if this user's permissions do not allow direct calls. Its calls are all queued."""
        reply = self._subjects.of("taken", pool, "router", "0")
        if not (self._subscription and self._connection.may_publish(reply)):
            return False
        self._handlers[token(pool)] = deliver
        return True

    def remove(self, pool: str) -> None:
        del self._handlers[token(pool)]

    async def close(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription:
            await subscription.close(drain=True)

    @inline_handler
    async def _on_message(self, message: Msg) -> None:
        pool_token, reply = message.subject.split(".")[3], message.reply
        # Replying on any other subject could make this process write where the sender may not.
        if reply.startswith(f"{self._subjects.root}.taken.{pool_token}.") and reply.count(".") == 5:
            call = DirectDelivery(self._connection, message)
            if deliver := self._handlers.get(pool_token):
                deliver(call)
            else:
                await call.nak()
