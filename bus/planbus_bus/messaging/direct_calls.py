"""The router's side of direct calls, which go to one executor on plain NATS and are stored nowhere.

A direct call's record names its executor, and is the attempt's claim. Only the router that appended that
record sends the call, and only once. So a call that was refused, or that found no subscriber, never starts.
"""

import asyncio
import itertools
import secrets
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec
from nats.aio.msg import Msg

from planbus_bus.encoding.codec import DECODE_ERRORS, decode_inline
from planbus_bus.messaging.direct_routes import Routes
from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.inbox import rejection_reason
from planbus_bus.transport.connection import Subscription
from planbus_bus.transport.deadlines import Deadlines
from planbus_bus.transport.nats_patches import inline_handler
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.messages import CallResult, Envelope

#: On a result: the tool's latest calls were quick.
QUICK_HEADER = "Planbus-Direct"
#: On a message to an executor that is not a call. Its value is `PROBE` or `RECORDED`.
KIND_HEADER, PROBE, RECORDED = "Planbus-Kind", "probe", "recorded"
#: The replies that are not a result. After `IN_PROGRESS`, the result comes through the inbox.
IN_PROGRESS, REFUSED = b"+WPI", b"-NAK"
#: Core NATS has no backpressure, and the server closes a connection once 64 MB are waiting for it.
MAX_BYTES = 16 << 10
_SILENCE_SECONDS = 1.0
_CONFIRM_SECONDS = 0.02
# For how long its heartbeats must have been missing too, so that an executor has time to reconnect.
_ABSENT_SECONDS = {"gone": 2.5, "silent": 3.5}
# On a cluster, an executor may first have to move to another node from one that has died or frozen.
_ABSENT_IN_CLUSTER_SECONDS = {"gone": 6.0, "silent": 12.0}

#: What an executor says of a call. It never starts one that it has called `unstarted`.
CallState = Literal["unstarted", "started", "lost"]
ProbeResult = CallState | Literal["gone", "silent", "too soon"]
_decode_states = msgspec.json.Decoder(dict[str, CallState]).decode


class DirectCall(NamedTuple):
    request: Envelope
    data: bytes
    traceparent: str | None
    queue: str
    executor: str


class DirectBatch:
    """The direct calls of one record. Those that end up in neither list are under way, or may be."""

    def __init__(self) -> None:
        #: By reply subject.
        self.open: dict[str, DirectCall] = {}
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.results: list[tuple[DirectCall, Envelope]] = []
        self.unstarted: list[DirectCall] = []


class DirectCaller(Component):
    def __init__(self, context: Context, routes: Routes) -> None:
        super().__init__(context)
        self.routes = routes
        self._name = secrets.token_hex(6)
        self._numbers = itertools.count()
        self._batches: dict[str, DirectBatch] = {}
        self._timeouts: Deadlines[DirectBatch] = Deadlines(self._on_timeout)
        # By queue and executor: the reply subjects of the calls that were sent, and of those that wait.
        self._sent: dict[tuple[str, str], set[str]] = {}
        self._unsent: dict[tuple[str, str], dict[str, None]] = {}
        self._probes: dict[str, asyncio.Future[Msg]] = {}
        # By pool and executor.
        self._unconfirmed: dict[tuple[str, str], list[str]] = {}
        self._subscription: Subscription | None = None
        self._tasks = Tasks()

    async def start(self) -> None:
        replies = f"{self._subjects.root}.taken.*.{self._name}.*"
        self._subscription = await self._connection.subscribe(replies, self._on_message)

    async def stop(self) -> None:
        await self._tasks.wait(1)
        if self._subscription:
            await self._subscription.close()

    def note_result(self, queue: str, headers: Mapping[str, str] | None) -> None:
        """Each result says whether its pool should get direct calls."""
        self.routes.set_quick(queue, bool(headers and QUICK_HEADER in headers))

    def _reply_subject(self, pool: str) -> str:
        return f"{self._subjects.of('taken', pool, self._name)}.{next(self._numbers)}"

    async def send(self, calls: Sequence[DirectCall]) -> DirectBatch:
        """An executor has no more open calls than slots, so its death leaves no more than those in doubt."""
        batch = DirectBatch()
        for call in calls:
            if len(call.data) > MAX_BYTES:
                batch.unstarted.append(call)
            else:
                reply = self._reply_subject(call.request.to)
                batch.open[reply], self._batches[reply] = call, batch
                self._unsent.setdefault((call.queue, call.executor), {})[reply] = None
        if batch.open:
            self._timeouts.set(batch, _SILENCE_SECONDS)
        else:
            batch.finished.set_result(None)
        for key in dict.fromkeys((call.queue, call.executor) for call in calls):
            await self._send_next(key)
        return batch

    async def _send_next(self, key: tuple[str, str]) -> None:
        while (unsent := self._unsent.get(key)) and len(self._sent.get(key, ())) < self.routes.slots(*key):
            reply = next(iter(unsent))
            self._take_unsent(key, reply)
            self._sent.setdefault(key, set()).add(reply)
            call = self._batches[reply].open[reply]
            subject = self._subjects.of("offer", call.request.to, call.executor)
            headers = {"traceparent": call.traceparent} if call.traceparent else None
            await self._connection.publish(subject, call.data, reply, headers)
        if unsent and key not in self._sent:
            # The executor has left, or the pool is paused, since the record was decided.
            self._give_up_unsent(key)

    def _take_unsent(self, key: tuple[str, str], reply: str) -> None:
        del self._unsent[key][reply]
        if not self._unsent[key]:
            del self._unsent[key]

    def _give_up_unsent(self, key: tuple[str, str]) -> None:
        for reply in self._unsent.pop(key, ()):
            batch = self._batches[reply]
            batch.unstarted.append(batch.open[reply])
            self._close(batch, reply)

    @inline_handler
    async def _on_message(self, message: Msg) -> None:
        if (batch := self._batches.get(reply := message.subject)) is None:
            if (probe := self._probes.get(reply)) and not probe.done():
                probe.set_result(message)
            return
        call = batch.open[reply]
        if reply not in self._sent.get(key := (call.queue, call.executor), ()):
            return
        if result := _result_in(message.data, call.request):
            batch.results.append((call, result))
        elif message.data == REFUSED or _found_nobody(message):
            batch.unstarted.append(call)
        self._close(batch, reply)
        if _found_nobody(message):
            self.routes.suspend(call.executor)
        else:
            self.note_result(call.queue, message.headers)
        if result:
            await self._send_next(key)
        else:
            self._give_up_unsent(key)

    def _on_timeout(self, batch: DirectBatch) -> None:
        for reply, call in list(batch.open.items()):
            if reply in self._sent.get(key := (call.queue, call.executor), ()):
                self.routes.suspend(call.executor)
                self._close(batch, reply)  # It may have started.
            self._give_up_unsent(key)

    def _close(self, batch: DirectBatch, reply: str) -> None:
        call = batch.open.pop(reply)
        del self._batches[reply]
        if sent := self._sent.get(key := (call.queue, call.executor)):
            sent.discard(reply)
            if not sent:
                del self._sent[key]
        if not batch.open:
            self._timeouts.clear(batch)
            if not batch.finished.done():
                batch.finished.set_result(None)

    def confirm(self, call: DirectCall) -> None:
        """Tells the executor that the call's result is in the log. Unless told, it stores it in the inbox."""
        if not self._unconfirmed:
            self._tasks.spawn(self._send_confirmations())
        self._unconfirmed.setdefault((call.request.to, call.executor), []).append(call.request.id)

    async def _send_confirmations(self) -> None:
        await asyncio.sleep(_CONFIRM_SECONDS)
        confirmed, self._unconfirmed = self._unconfirmed, {}
        for (pool, executor), calls in confirmed.items():
            subject = self._subjects.of("offer", pool, executor)
            await self._connection.publish(subject, msgspec.json.encode(calls), "", {KIND_HEADER: RECORDED})

    async def probe(self, pool: str, executor: str, calls: Mapping[str, float]) -> dict[str, ProbeResult]:
        """Asks what has become of the calls, which come with their `sent_at`."""
        absent = _ABSENT_IN_CLUSTER_SECONDS if self._connection.clustered else _ABSENT_SECONDS
        # Twice, since this process may have been frozen itself, with the reply and the heartbeats unread.
        for _ in range(2):
            reply = await self._ask(pool, executor, calls)
            if reply and not _found_nobody(reply):
                try:
                    states = _decode_states(reply.data)
                except DECODE_ERRORS:
                    states = {}
                return {call: states.get(call, "lost") for call in calls}
            how: Literal["gone", "silent"] = "gone" if reply else "silent"
            if self.routes.silent_for(executor) < absent[how]:
                return dict.fromkeys(calls, "too soon")
        return dict.fromkeys(calls, how)

    async def _ask(self, pool: str, executor: str, calls: Mapping[str, float]) -> Msg | None:
        subject, reply = self._subjects.of("offer", pool, executor), self._reply_subject(pool)
        answer = self._probes[reply] = asyncio.get_running_loop().create_future()
        try:
            await self._connection.publish(subject, msgspec.json.encode(calls), reply, {KIND_HEADER: PROBE})
            await asyncio.wait([answer], timeout=_SILENCE_SECONDS)
        finally:
            del self._probes[reply]
        return answer.result() if answer.done() else None


def _found_nobody(message: Msg) -> bool:
    return bool(message.headers and message.headers.get("Status") == "503" and not message.data)


def _result_in(data: bytes, request: Envelope) -> Envelope | None:
    reply = decode_inline(data) if len(data) <= MAX_BYTES else None
    if not reply or not isinstance(reply.payload, CallResult) or rejection_reason(reply):
        return None
    names = reply.payload.call, reply.sender, reply.run_id
    return reply if names == (request.id, request.to, request.run_id) else None
