"""The executor's side of direct calls. It starts a call once at most, and says whether it has."""

import asyncio
import contextlib
import math
import time
from collections import OrderedDict
from collections.abc import Callable

import msgspec
from nats.aio.msg import Msg

from planbus_bus.encoding.codec import DECODE_ERRORS, encode_inline
from planbus_bus.messaging.direct_calls import (
    IN_PROGRESS,
    KIND_HEADER,
    MAX_BYTES,
    PROBE,
    RECORDED,
    REFUSED,
    CallState,
)
from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.inbox import Inbox
from planbus_bus.subjects import token
from planbus_bus.transport.connection import Connection, Headers, Subscription
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.deadlines import Deadlines
from planbus_bus.transport.nats_patches import inline_handler
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.messages import Envelope

# A result that no router has confirmed by then is stored in the inbox.
_HOLD_SECONDS = 1.0
_MAX_REMEMBERED = 20_000
# An executor that leaves, and has had direct calls lately, goes on refusing them until routers have heard.
_LATELY_SECONDS, _LINGER_SECONDS = 5.0, 0.2
_decode_probe = msgspec.json.Decoder(dict[str, float]).decode
_decode_recorded = msgspec.json.Decoder(list[str]).decode


class CallMemory:
    """What this executor has done with each direct call, and that call's `sent_at`.

    It can forget safely: an unknown call that was sent at or before the horizon counts as lost.
    """

    def __init__(self) -> None:
        self._calls: OrderedDict[str, tuple[CallState, float]] = OrderedDict()
        # Those whose results are in the log. No router needs their state, so they move no horizon.
        self._recorded: OrderedDict[str, tuple[CallState, float]] = OrderedDict()
        self._horizon = self._recorded_horizon = -math.inf

    def set(self, call: str, state: CallState, sent_at: float) -> None:
        self._calls[call] = state, sent_at
        if len(self._calls) > _MAX_REMEMBERED:
            self._horizon = max(self._horizon, self._calls.popitem(last=False)[1][1])

    def get(self, call: str, sent_at: float) -> CallState | None:
        """None if the call may yet start."""
        if known := self._calls.get(call) or self._recorded.get(call):
            return known[0]
        return "lost" if sent_at <= self._horizon else None

    def withdraw(self, call: str, sent_at: float) -> CallState:
        """Returns the call's state. One that has not started by now never will."""
        if (state := self.get(call, sent_at)) is None:
            self.set(call, state := "unstarted", sent_at)
        return state

    def lose(self, call: str) -> None:
        """For a call whose result will never come."""
        if (known := self._calls.get(call)) and known[0] == "started":
            self._calls[call] = "lost", known[1]

    def mark_recorded(self, call: str) -> None:
        if known := self._calls.pop(call, None):
            self._recorded[call] = known
        if len(self._recorded) > _MAX_REMEMBERED:
            self._recorded_horizon = max(self._recorded_horizon, self._recorded.popitem(last=False)[1][1])

    def distrust_log(self) -> None:
        """For after a reconnect. The server may have been restored from a backup, without those results."""
        self._horizon = max(self._horizon, self._recorded_horizon)


class DirectDelivery(Delivery):
    """A direct call at its executor. It has no lease, and only the first reply to it is sent."""

    __slots__ = ("_connection", "is_answered", "started")
    num_delivered, seq = 1, 0

    def __init__(self, connection: Connection, message: Msg) -> None:
        self._read(message)
        self._connection = connection
        self.started = self.is_answered = False

    async def send_reply(self, data: bytes, headers: Headers = None) -> None:
        if not self.is_answered:
            self.is_answered = True
            await self._connection.publish(self._reply, data, "", headers)

    async def ack(self) -> None:
        """Tells the router to stop waiting. The result then goes through the inbox."""
        await self.send_reply(IN_PROGRESS if self.started else REFUSED)

    async def nak(self, delay: float = 0) -> None:
        await self.ack()


class DirectReceiver(Component):
    def __init__(self, context: Context, inbox: Inbox, executor: str) -> None:
        super().__init__(context)
        self._inbox, self._executor = inbox, executor
        self.memory = CallMemory()
        self._handlers: dict[str, Callable[[DirectDelivery], None]] = {}
        self._held: dict[str, Envelope] = {}
        self._none_held = asyncio.Event()
        self._hold_times: Deadlines[str] = Deadlines(self._store)
        self._storing = Tasks()
        self._called_at = -math.inf
        self._subscription: Subscription | None = None

    async def start(self) -> bool:
        """False if this user's permissions do not allow direct calls."""
        subject = f"{self._subjects.root}.offer.*.{token(self._executor)}"
        if self._connection.rights.may_subscribe(subject):
            self._subscription = await self._connection.subscribe(subject, self._on_message)
            self._connection.on_reconnect.append(self.memory.distrust_log)
        return self._subscription is not None

    def add(self, pool: str, deliver: Callable[[DirectDelivery], None]) -> bool:
        """False if this user may not answer the pool's direct calls."""
        reply = self._subjects.of("taken", pool, "router", "0")
        if not (self._subscription and self._connection.may_publish(reply)):
            return False
        self._handlers[token(pool)] = deliver
        return True

    def remove(self, pool: str) -> None:
        del self._handlers[token(pool)]

    async def answer(self, delivery: DirectDelivery, reply: Envelope, call: str, headers: Headers) -> bool:
        """Sends a result, and holds it until it is recorded. False if it must be stored instead."""
        if delivery.is_answered or len(data := encode_inline(reply)) > MAX_BYTES:
            return False
        self._held[call] = reply
        self._hold_times.set(call, _HOLD_SECONDS)
        await delivery.send_reply(data, headers)
        return True

    def _release(self, call: str) -> Envelope | None:
        self._hold_times.clear(call)
        reply = self._held.pop(call, None)
        if not self._held:
            self._none_held.set()
        return reply

    def _store(self, call: str) -> None:
        if reply := self._release(call):
            self._storing.spawn(self._send_to_inbox(call, reply))

    async def _send_to_inbox(self, call: str, reply: Envelope) -> None:
        try:
            await self._inbox.send(reply)
        except BaseException:
            self.memory.lose(call)
            raise

    async def drain(self) -> None:
        """Returns once every result that it holds is recorded or stored."""
        if time.monotonic() < self._called_at + _LATELY_SECONDS:
            await asyncio.sleep(_LINGER_SECONDS)
        while self._held:
            self._none_held.clear()
            await self._none_held.wait()
        await self._storing.wait()

    async def close(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription:
            self._connection.on_reconnect.remove(self.memory.distrust_log)
            await subscription.close(drain=True)
        for call in list(self._held):
            self._store(call)
        await self._storing.wait(1)
        await self._storing.cancel()

    @inline_handler
    async def _on_message(self, message: Msg) -> None:
        pool_token, reply = message.subject.split(".")[3], message.reply
        kind = message.headers and message.headers.get(KIND_HEADER)
        # Replying on any other subject could make this process write where the sender may not.
        may_reply = reply.startswith(f"{self._subjects.root}.taken.{pool_token}.") and reply.count(".") == 5
        if kind:
            with contextlib.suppress(*DECODE_ERRORS):
                if kind == RECORDED:
                    self._on_recorded(_decode_recorded(message.data))
                elif kind == PROBE and may_reply:
                    calls = _decode_probe(message.data).items()
                    states = {call: self.memory.withdraw(call, sent_at) for call, sent_at in calls}
                    await self._connection.publish(reply, msgspec.json.encode(states))
        elif may_reply:
            call, self._called_at = DirectDelivery(self._connection, message), time.monotonic()
            if deliver := self._handlers.get(pool_token):
                deliver(call)
            else:
                await call.nak()

    def _on_recorded(self, calls: list[str]) -> None:
        for call in calls:
            if self._release(call):
                self.memory.mark_recorded(call)
