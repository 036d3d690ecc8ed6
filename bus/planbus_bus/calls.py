"""The queue of calls: one subject and one consumer per pool, so that each has its own backlog."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from planbus_bus.codec import Codec, Junk
from planbus_bus.jetstream import JetStream, Outgoing, Refused, Stored
from planbus_bus.queues import Delivery, Queue, consumer_config, ensure_consumer, limit_consumer
from planbus_bus.receiver import Receiver
from planbus_bus.sharing import SharedValues
from planbus_bus.subjects import Subjects
from planbus_schemas.messages import Call, Envelope

#: Names the subject of the claim that a call needs before it starts.
CLAIM_HEADER = "Planbus-Claim"
# The server removes the consumers of a command that was killed. Their messages stay.
_ABANDONED_SECONDS = 86_400


class Calls:
    def __init__(self, js: JetStream, subjects: Subjects, codec: Codec) -> None:
        self._js = js
        self._subjects = subjects
        self._codec = codec
        self._stream = subjects.stream("call")
        self._receiver = Receiver(js.connection)
        self._limits: dict[str, tuple[int | None, float]] = {}
        self._provided: set[str] = set()
        js.connection.on_reconnect += self._limits.clear, self._provided.clear

    def _config(self, queue: str, **more: Any) -> dict[str, Any]:
        if "#" in queue:
            more["inactive_threshold"] = _ABANDONED_SECONDS * 10**9
        return consumer_config(self._subjects.consumer(queue), self._subjects.queue(queue), **more)

    async def message(
        self,
        envelope: Envelope,
        traceparent: str | None,
        shared: SharedValues | None,
        queue: str | None = None,
    ) -> Outgoing:
        """`queue` is a command's own. A request that has moved to it must not be taken for a repeat."""
        queue = queue or envelope.to
        headers = {"Nats-Msg-Id": envelope.id + queue.removeprefix(envelope.to)}
        headers |= {"traceparent": traceparent} if traceparent else {}
        if isinstance(call := envelope.payload, Call) and not (call.effect == "read" and call.idempotent):
            headers[CLAIM_HEADER] = self._subjects.of(
                "claim.call", envelope.to, envelope.run_id or "", call.id
            )
        return Outgoing(
            self._subjects.queue(queue),
            await self._codec.encode(envelope, shared),
            headers,
        )

    async def open(self, delivery: Delivery | Stored, pool: str, kind: type) -> Envelope:
        """Decode a delivery from a pool's queue. Raises Junk or Newer."""
        envelope = await self._codec.decode(delivery.data, Envelope)
        if not isinstance(envelope.payload, kind) or envelope.to != pool or not envelope.run_id:
            raise Junk(f"it is no {kind.__name__.lower()} of a run to {pool}")
        if (rate := getattr(envelope.payload, "rate", None)) is not None and rate < 1e-6:
            raise Junk("its rate is not above 0")
        return envelope

    async def limit(self, pool: str, concurrency: int | None) -> None:
        """Have the server hand out no more than `concurrency` of a pool's calls at once."""
        if "#" in pool:
            # A command makes and removes its own consumers, so nothing is remembered of them.
            if concurrency:
                config = self._config(pool, max_ack_pending=concurrency)
                await limit_consumer(self._js, self._stream, config)
            return
        known, since = self._limits.get(pool, (0, 0.0))
        # A limit is set again now and then, as a router with another policy may have lifted it.
        if known != concurrency or (concurrency and time.monotonic() > since + 1):
            config = self._config(pool, max_ack_pending=concurrency or -1)
            await limit_consumer(self._js, self._stream, config)
            self._limits[pool] = concurrency, time.monotonic()

    async def provide(self, pools: set[str]) -> None:
        """Make the consumers that are missing. One that exists keeps its limit."""

        async def one(pool: str) -> None:
            await ensure_consumer(self._js, self._stream, self._config(pool))
            self._provided.add(pool)

        for fault in await asyncio.gather(*map(one, pools - self._provided), return_exceptions=True):
            if fault:
                raise fault

    async def remove_if_empty(self, queue: str) -> None:
        """A consumer with a backlog stays, since it holds the policy's `concurrency` for the next command."""
        if await self._js.last(self._stream, self._subjects.queue(queue)) is None:
            with contextlib.suppress(Refused):
                await self._js.api(f"CONSUMER.DELETE.{self._stream}.{self._subjects.consumer(queue)}")

    def queue(self, pool: str, slots: int, deliver: Callable[[Delivery], None]) -> Queue:
        return Queue(self._js, self._stream, self._config(pool), slots, deliver, self._receiver)
