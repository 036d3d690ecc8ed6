"""Requests that wait their turn outside a pool's live queue, on `call.@held.QUEUE.TENANT.RUN`.

No executor reads those subjects. A router moves each request to the live queue, which is the pool's own.
"""

import asyncio
import contextlib
import hashlib
import math
import time
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from typing import Literal, NamedTuple

import msgspec
from nats.aio.msg import Msg

from planbus_bus.encoding.codec import DECODE_ERRORS, peek_fields
from planbus_bus.stores.component import Component, Context
from planbus_bus.subjects import Subjects, text_of, token
from planbus_bus.transport import consumer_api
from planbus_bus.transport.api import Stored
from planbus_bus.transport.connection import Subscription
from planbus_bus.transport.jetstream import Outgoing

HELD = "@held"
_ID, _ID_SUFFIX = "Nats-Msg-Id", "-released"
_LIMITS_HEADER = "Planbus-Limits"
# Held requests leave only by way of the live queue, so they must never fill a stream that has a limit.
_HELD_SHARE = 0.6
_FRESH_SECONDS = 0.5


def short_digest(*parts: str) -> str:
    """Stands for a tenant in subjects, headers and claims, so that an erasure finds its name in none."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


def held_consumer(subjects: Subjects, pool: str) -> str:
    """Nobody pulls from it. It lets an autoscaler count the pool's held requests."""
    return subjects.consumer(f"{pool}:{HELD}")


def held_queue_of(subject: str) -> str | None:
    """The queue that a held request is for. None for any other subject."""
    words = subject.split(".")[3:]
    return (
        ("#".join(text_of(word) or "" for word in words[1].split("~")) or None) if _is_held(words) else None
    )


def _is_held(words: list[str]) -> bool:
    return len(words) == 4 and words[0] == HELD


class Limit(msgspec.Struct, frozen=True, omit_defaults=True):
    """A bound on all of a queue's requests that have the same `key`."""

    key: str
    concurrency: int | None = None
    rate: float | None = None


#: The key of a pool's own rate, which all tenants share.
POOL_KEY = ""


class HeldRequest(NamedTuple):
    seq: int
    tenant: str
    run: str
    limits: tuple[Limit, ...]
    size: int


class Depth(NamedTuple):
    """Of a live queue."""

    waiting: int
    running: int
    #: The most that may run at once, by a policy's `concurrency`.
    most: float = math.inf


SignalKind = Literal["held", "reply", "contended", "open", "empty", "leaving"]


class Signal(msgspec.Struct):
    """Between routers. `held` and `reply` are addressed to `router`. It sends the other kinds itself."""

    kind: SignalKind
    queue: str
    router: str


class HeldCalls(Component):
    area = "call"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._spare_bytes, self._measured_at = 0.0, -math.inf
        self._measuring = asyncio.Lock()

    def subject(self, queue: str | None = None, tenant: str | None = None, run_id: str | None = None) -> str:
        """None matches any."""
        name = "~".join(map(token, queue.split("#"))) if queue else "*"
        run = "*" if run_id is None else token(run_id)
        whose = "*" if tenant is None else short_digest(tenant)
        return f"{self._subjects.root}.call.{HELD}.{name}.{whose}.{run}"

    def consumer(self, pool: str) -> str:
        return held_consumer(self._subjects, pool)

    def message(
        self, live: Outgoing, queue: str, tenant: str, run_id: str, limits: Sequence[Limit]
    ) -> Outgoing:
        """It keeps its id. Ids match across subjects, so a request that is sent again is stored once."""
        headers = dict(live.headers or {})
        if limits:
            headers[_LIMITS_HEADER] = msgspec.json.encode(limits).decode()
        return Outgoing(self.subject(queue, tenant, run_id), live.data, headers)

    async def reserve(self, size: int) -> bool:
        """Whether the stream has the free storage to hold this many more bytes."""
        async with self._measuring:
            if time.monotonic() > self._measured_at + _FRESH_SECONDS:
                info = await self._js.api(f"STREAM.INFO.{self._stream}")
                max_bytes, used = info["config"].get("max_bytes", 0), info["state"]["bytes"]
                self._spare_bytes = max_bytes * _HELD_SHARE - used if max_bytes > 0 else math.inf
                self._measured_at = time.monotonic()
        if fits := size <= self._spare_bytes:
            self._spare_bytes -= size
        return fits

    async def exists(self, tenant: str | None = None) -> bool:
        return await self._js.last(self._stream, self.subject(tenant=tenant)) is not None

    async def queues(self) -> list[str]:
        """Those that have held requests."""
        subjects = (
            await self._js.count_by_subject(self._stream, self.subject()) if await self.exists() else ()
        )
        return [*dict.fromkeys(filter(None, map(held_queue_of, subjects)))]

    async def read(self, queue: str, after: int) -> AsyncGenerator[HeldRequest, None]:
        async for stored in self._js.read(self._stream, self.subject(queue), after):
            _, tenant, run = stored.subject.rsplit(".", 2)
            yield HeldRequest(stored.seq, tenant, run, _limits_of(stored), len(stored.data))

    async def fetch(self, queue: str, seqs: Sequence[int]) -> list[Stored]:
        """From the leader, so that a request that was withdrawn or erased does not come back."""
        found = await asyncio.gather(*(self._js.get(self._stream, seq) for seq in seqs))
        return [stored for stored in found if stored and held_queue_of(stored.subject) == queue]

    async def release(self, queue: str, requests: Sequence[Stored]) -> None:
        """Stores each in the live queue before it deletes it, so none is lost. A repeat has the same id."""
        subject, messages = self._subjects.queue(queue), []
        for stored in requests:
            headers = {name: value for name, value in stored.headers.items() if not name.startswith("Nats-")}
            headers[_ID] = stored.headers.get(_ID, f"{queue}-{stored.seq}") + _ID_SUFFIX
            messages.append(Outgoing(subject, stored.data, headers))
        await self._js.store_all(messages)
        await asyncio.gather(*(self._js.delete(self._stream, stored.seq) for stored in requests))

    async def withdraw(self, tenant: str, run_id: str, ids: Collection[str]) -> None:
        held = self._js.read(self._stream, self.subject(None, tenant, run_id))
        seqs = [stored.seq async for stored in held if str(peek_fields(stored.data).get("id")) in ids]
        await asyncio.gather(*(self._js.delete(self._stream, seq) for seq in seqs))

    async def live_depth(self, queue: str) -> Depth:
        if info := await consumer_api.consumer_info(self._js, self._stream, self._subjects.consumer(queue)):
            most = info["config"].get("max_ack_pending", 0)
            return Depth(info["num_pending"], info["num_ack_pending"], most if most > 0 else math.inf)
        counts = await self._js.count_by_subject(self._stream, self._subjects.queue(queue))
        return Depth(sum(counts.values()), 0)

    async def live_limits(self, queue: str) -> list[tuple[Limit, ...]]:
        """The limits of each request in the live queue, oldest first."""
        return [_limits_of(each) async for each in self._js.read(self._stream, self._subjects.queue(queue))]

    async def signal(self, signal: Signal) -> None:
        await self._connection.publish(self._subjects.of("scheduler"), msgspec.json.encode(signal))

    async def on_signal(self, handler: Callable[[Signal], None]) -> Subscription:
        async def handle(message: Msg) -> None:
            try:
                signal = msgspec.json.decode(message.data, type=Signal)
            except DECODE_ERRORS as error:
                reason = f"it is not a signal between routers: {error}"
                return self._dead_letters.put_nowait(message.subject, message.data, reason)
            handler(signal)

        return await self._connection.subscribe(self._subjects.of("scheduler"), handle)


def _limits_of(stored: Stored) -> tuple[Limit, ...]:
    with contextlib.suppress(KeyError, *DECODE_ERRORS):
        return msgspec.json.decode(stored.headers[_LIMITS_HEADER], type=tuple[Limit, ...])
    return ()
