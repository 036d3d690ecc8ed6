"""Offers: a quick idempotent read goes straight to an executor and back, and only its result is stored.

Nothing rests on an offer. The router holds the messages that led to it until the result is in the log, or
else the call is in its queue. An executor answers in JetStream's words, or with the result itself.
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
from planbus_bus.stores.inbox import objection
from planbus_bus.subjects import Subjects, token
from planbus_bus.transport.connection import Connection, Headers, Subscription
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.deadlines import Deadlines
from planbus_bus.transport.jetstream import Outgoing
from planbus_bus.transport.nats_patches import inline_handler
from planbus_schemas.messages import Envelope, Returned

# On a result: the tool's latest calls were quick and had not queued. It names the executors that take offers.
_QUICK_HEADER = "Planbus-Quick"
#: On a queued call: an executor may have it already, from an offer.
SENT_DIRECTLY_HEADER = "Planbus-Offered"
# Nothing slows a sender down, and the server cuts a connection off once 64 MB wait for it.
_LARGEST, _MOST_OPEN = 16 << 10, 1024
_MOST_QUEUES = 20_000
_SILENCE_SECONDS = 1.0
# A frozen executor goes on being sent its share.
_SHUN_SECONDS = 10.0
_STORED, _IN_PROGRESS, _REFUSED = b"+ACK", b"+WPI", b"-NAK"


class DirectCall(NamedTuple):
    """A call, and the message that would put it in its queue."""

    request: Envelope
    message: Outgoing
    queue: str


class DirectBatch:
    """The offers that follow from one record."""

    def __init__(self) -> None:
        self.open: dict[str, DirectCall] = {}
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.results: list[Envelope] = []
        self.to_queue: list[Outgoing] = []


class DirectCaller:
    """A router's side."""

    def __init__(self, connection: Connection, subjects: Subjects) -> None:
        self._connection = connection
        self._subjects = subjects
        self._name = secrets.token_hex(6)
        self._numbers = itertools.count()
        self._rounds: dict[str, DirectBatch] = {}
        self._silences: Deadlines[DirectBatch] = Deadlines(self._give_up)
        # By quick pool, the subject of its offers, the start of its replies', and the group that takes them.
        self._quick: dict[str, tuple[str, str, str]] = {}
        self._shunned: dict[str, float] = {}

    async def listen(self) -> Subscription:
        return await self._connection.subscribe(f"{self._subjects.root}.taken.*.{self._name}.*", self._hear)

    def update_pool(self, pool: str, headers: Mapping[str, str] | None) -> None:
        """Each result says whether its pool is to get offers."""
        if not (group := headers and headers.get(_QUICK_HEADER)):
            self._quick.pop(pool, None)
        elif (quick := self._quick.get(pool)) and quick[2] == group:
            return
        elif time.monotonic() > self._shunned.get(pool, -math.inf):
            if len(self._quick) + len(self._shunned) > _MOST_QUEUES:
                # Those of commands that have gone. The others come back with their next result.
                self._quick, self._shunned = {}, {}
            subjects = self._subjects
            self._quick[pool] = (
                subjects.of("offer", pool, group),
                subjects.of("taken", pool, self._name),
                group,
            )

    def accepts(self, pool: str, message: Outgoing) -> bool:
        return pool in self._quick and len(message.data) <= _LARGEST

    async def send(self, calls: Sequence[DirectCall]) -> DirectBatch:
        """When the round is `over`, a call is in its `results` or `to_queue`, or its result is stored."""
        round_, sending = DirectBatch(), []
        for call in calls:
            if (quick := self._quick.get(call.queue)) and len(self._rounds) < _MOST_OPEN:
                reply = f"{quick[1]}.{next(self._numbers)}"
                round_.open[reply], self._rounds[reply] = call, round_
                sending.append((quick[0], call.message, reply))
            else:
                round_.to_queue.append(call.message)
        if not sending:
            round_.finished.set_result(None)
            return round_
        self._silences.set(round_, _SILENCE_SECONDS)
        for subject, message, reply in sending:
            traceparent = message.headers and message.headers.get("traceparent")
            headers = {"traceparent": traceparent} if traceparent else None
            await self._connection.publish(subject, message.data, reply, headers)
        return round_

    @inline_handler
    async def _hear(self, message: Msg) -> None:
        if (round_ := self._rounds.get(message.subject)) is None:
            return
        request, queued, queue = round_.open[message.subject]
        self.update_pool(queue, message.headers)
        if result := _result_in(message.data, request):
            round_.results.append(result)
        elif message.data == _IN_PROGRESS:
            round_.to_queue.append(_marked(queued))
        elif message.data != _STORED:
            round_.to_queue.append(queued)
        self._close(round_, message.subject)

    def _give_up(self, round_: DirectBatch) -> None:
        for reply, (_, queued, queue) in list(round_.open.items()):
            self._quick.pop(queue, None)
            self._shunned[queue] = time.monotonic() + _SHUN_SECONDS
            round_.to_queue.append(_marked(queued))
            self._close(round_, reply)

    def _close(self, round_: DirectBatch, reply: str) -> None:
        del round_.open[reply], self._rounds[reply]
        if not round_.open:
            self._silences.clear(round_)
            if not round_.finished.done():
                round_.finished.set_result(None)


def _marked(message: Outgoing) -> Outgoing:
    return message._replace(headers={**(message.headers or {}), SENT_DIRECTLY_HEADER: "1"})


def _result_in(data: bytes, request: Envelope) -> Envelope | None:
    """Anything but a plain result of this very call counts as a refusal."""
    reply = decode_inline(data) if len(data) <= _LARGEST else None
    if reply and isinstance(reply.payload, Returned) and not reply.payload.cost and not objection(reply):
        names = reply.payload.call, reply.sender, reply.run_id
        return reply if names == (request.id, request.to, request.run_id) else None
    return None


class DirectDelivery(Delivery):
    """An executor's side. It has no lease, and only the first word on it is sent."""

    __slots__ = ("_connection", "_open", "answered")

    def __init__(self, connection: Connection, message: Msg) -> None:
        self._read(message)
        self._connection = connection
        self._open = True
        #: Whether the result went back with it, and so is not stored.
        self.answered = False

    def counts(self) -> tuple[int, int]:
        return 1, 0

    async def _say(self, word: bytes, headers: dict[str, str] | None = None) -> None:
        if self._open:
            self._open = False
            await self._connection.publish(self._reply, word, "", headers)

    async def ack(self) -> None:
        await self._say(_STORED)

    async def nak(self, delay: float = 0) -> None:
        await self._say(_REFUSED)

    async def release(self) -> None:
        await self._say(_REFUSED)

    async def request_queued_copy(self) -> None:
        """Have the call queued too, once it is claimed. That copy is how the death of its holder is found."""
        await self._say(_IN_PROGRESS)

    async def answer(self, reply: Envelope, headers: Headers) -> bool:
        """False if the reply must be stored instead. One that is lost would take its cost with it."""
        if not (self._open and isinstance(reply.payload, Returned) and not reply.payload.cost):
            return False
        if len(data := encode_inline(reply)) > _LARGEST:
            return False
        self.answered = True
        await self._say(data, headers)
        return True


class DirectReceiver:
    """An executor's pools that take offers, on one subscription. Executors with the same pools share them."""

    def __init__(self, connection: Connection, subjects: Subjects, pools: Iterable[str]) -> None:
        self._connection = connection
        self._subjects = subjects
        self._group = hashlib.sha256(" ".join(sorted(pools)).encode()).hexdigest()[:16]
        #: The header of a result that asks for offers.
        self.quick_headers = {_QUICK_HEADER: self._group}
        self._takers: dict[str, Callable[[DirectDelivery], None]] = {}
        self._subscription: Subscription | None = None

    async def start(self) -> None:
        subject = f"{self._subjects.root}.offer.*.{self._group}"
        if self._connection.rights.may_subscribe(subject):
            self._subscription = await self._connection.subscribe(subject, self._hear, "executors")

    def add(self, pool: str, deliver: Callable[[DirectDelivery], None]) -> bool:
        """False for a user whose rights leave offers out. Its calls are all queued."""
        if not (
            self._subscription
            and self._connection.may_publish(self._subjects.of("taken", pool, "router", "0"))
        ):
            return False
        self._takers[token(pool)] = deliver
        return True

    def remove(self, pool: str) -> None:
        del self._takers[token(pool)]

    async def close(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription:
            await subscription.close(drain=True)

    @inline_handler
    async def _hear(self, message: Msg) -> None:
        word = message.subject.split(".")[3]
        # An answer elsewhere could have us write where the sender may not.
        if message.reply.startswith(f"{self._subjects.root}.taken.{word}.") and message.reply.count(".") == 5:
            offer = DirectDelivery(self._connection, message)
            if deliver := self._takers.get(word):
                deliver(offer)
            else:
                await offer.nak()
