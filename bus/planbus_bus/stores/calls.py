"""The queue of calls: one subject and one consumer per pool, so that each has its own backlog."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from planbus_bus.encoding.codec import MalformedMessage, peek_fields
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.provisioning.limits import limits_of
from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.held_calls import HELD, HeldCalls, held_queue_of
from planbus_bus.stores.placement import Placement
from planbus_bus.subjects import queue_name_of
from planbus_bus.trace import trace_headers
from planbus_bus.transport import consumer_api
from planbus_bus.transport.api import Refused, Stored
from planbus_bus.transport.consumer import Delivery, PullConsumer, Receiver
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas.errors import PlanbusError
from planbus_schemas.messages import Call, Envelope
from planbus_schemas.tools import is_idempotent_read

#: Names the subject of the claim that a call needs before it starts.
CLAIM_HEADER = "Planbus-Claim"
# After this the server removes a killed command's consumers, if no router has. Their messages stay.
_ABANDONED_SECONDS = 86_400
_AT_ONCE = 8
# Above this many pools, held requests get consumers only under accounts, where autoscalers are expected.
_MAX_COUNTED = 1000
_REFUSED_SECONDS = 5.0


class ConsumerRefused(PlanbusError):
    def __init__(self, refusal: Refused) -> None:
        super().__init__(f"Cannot make the consumer of a pool: {consumer_api.explain_refusal(refusal)}")


def queue_of_subject(subject: str) -> str | None:
    """The queue that a request on this subject is for, whether it is live or held."""
    return held_queue_of(subject) or queue_name_of(subject)


class Calls(Component):
    area = "call"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.held = HeldCalls(context)
        self.placement = Placement(context, self.held)
        self._receiver = Receiver(self._connection)
        # By pool, the concurrency that was last set, and when.
        self._limits: dict[str, tuple[int | None, float]] = {}
        self._existing: set[str] = set()
        # The pools whose held requests have a consumer.
        self._counted: set[str] = set()
        # By pool, the name of its consumer.
        self._names: dict[str, str] = {}
        self._connection.on_reconnect.append(self._clear_caches)

    def _clear_caches(self) -> None:
        self._limits, self._existing, self._counted = {}, set(), set()

    def _config(self, queue: str, **more: Any) -> dict[str, Any]:
        if "#" in queue:
            more["inactive_threshold"] = _ABANDONED_SECONDS * 10**9
        name, subject = self._subjects.consumer(queue), self._subjects.queue(queue)
        return consumer_api.consumer_config(name, subject, **more)

    async def message(
        self,
        envelope: Envelope,
        traceparent: str | None,
        shared: SharedValues | None,
        queue: str | None = None,
    ) -> Outgoing:
        """`queue` is a command's private one. A request that moves to it must not count as a duplicate."""
        queue = queue or envelope.to
        headers = {"Nats-Msg-Id": envelope.id + queue.removeprefix(envelope.to)}
        headers |= trace_headers(traceparent)
        if isinstance(call := envelope.payload, Call) and not is_idempotent_read(call):
            run_id = envelope.run_id or ""
            headers[CLAIM_HEADER] = self._subjects.of("claim.call", envelope.to, run_id, call.id)
        return Outgoing(self._subjects.queue(queue), await self._codec.encode(envelope, shared), headers)

    async def open(self, delivery: Delivery | Stored, pool: str, kind: type) -> Envelope:
        """Decode a message of a pool's queue. Raises MalformedMessage or UnsupportedVersion."""
        envelope = await self._codec.decode(delivery.data, Envelope)
        if not isinstance(envelope.payload, kind) or envelope.to != pool or not envelope.run_id:
            raise MalformedMessage(f"it is not a {kind.__name__.lower()} of a run to {pool}")
        if (rate := getattr(envelope.payload, "rate", None)) is not None and rate < 1e-6:
            raise MalformedMessage("its rate is not above 0")
        return envelope

    async def backlog(self) -> tuple[list[str], int]:
        """The queues that hold messages, and the stream's last sequence just before."""
        last_seq, subjects = (
            await self._js.last_seq(self._stream),
            await self._js.count_by_subject(self._stream, ">"),
        )
        return [*dict.fromkeys(filter(None, map(queue_of_subject, subjects)))], last_seq

    async def queued(
        self, queue: str | None = None, up_to: int | None = None
    ) -> AsyncIterator[tuple[int, dict[str, Any]]]:
        """The sequence and top-level fields of each request, live or held, of one queue or of all."""
        everything = [self._subjects.under("call")]
        up_to = await self._js.last_seq(self._stream) if up_to is None else up_to
        # The held ones first, since a request moves from there to the live queue.
        for subject in [self.held.subject(queue), self._subjects.queue(queue)] if queue else everything:
            async for stored in self._js.read(self._stream, subject, 0, up_to):
                yield stored.seq, peek_fields(stored.data)

    async def delete(self, seq: int) -> bool:
        return await self._js.delete(self._stream, seq)

    async def limit(self, pool: str, concurrency: int | None) -> None:
        """Have the server hand out no more than `concurrency` of a pool's calls at once."""
        known, since = self._limits.get(pool, (0, 0.0))
        # A limit is set again now and then, as a router with another policy may have lifted it.
        due = known != concurrency or (concurrency and time.monotonic() > since + 1)
        # A command creates and removes its own consumers, so they are not cached.
        if not (concurrency if "#" in pool else due):
            return
        config = self._config(pool, max_ack_pending=concurrency or -1)
        try:
            await consumer_api.limit_consumer(self._js, self._stream, config)
        except Refused as refusal:
            self._connection.problems.report(self, str(ConsumerRefused(refusal)), seconds=_REFUSED_SECONDS)
            # With no limit to keep, a call can wait in the stream until its consumer is made.
            if concurrency or refusal.code != consumer_api.TOO_MANY_CONSUMERS:
                raise ConsumerRefused(refusal) from None
        else:
            if "#" not in pool:
                self._limits[pool] = concurrency, time.monotonic()

    async def ensure_consumers(self, pools: set[str]) -> None:
        """Create the consumers that are missing. One that exists keeps its limit."""

        async def one(pool: str) -> None:
            await consumer_api.ensure_consumer(self._js, self._stream, self._config(pool))
            self._existing.add(pool)

        try:
            await _in_batches(one, pools - self._existing)
        except Refused as refusal:
            raise ConsumerRefused(refusal) from None

    async def ensure_held_consumers(self, pools: set[str]) -> None:
        """They only serve autoscalers, so none is made where the pools' own consumers may need its place."""

        async def one(pool: str) -> None:
            config = consumer_api.consumer_config(self.held.consumer(pool), self.held.subject(pool))
            await consumer_api.ensure_consumer(self._js, self._stream, config)
            self._counted.add(pool)

        missing = pools - self._counted
        if not missing or (len(pools) > _MAX_COUNTED and not self._connection.rights.restricted):
            return
        config = (await self._js.api(f"STREAM.INFO.{self._stream}"))["config"]
        account = limits_of(await self._js.api("INFO"), config["num_replicas"]).consumers
        allowed = min(account, limit if (limit := config.get("max_consumers", 0)) > 0 else account)
        if 4 * len(pools) > allowed:
            # Until `remove_retired` next lists the consumers.
            self._counted |= missing
            return
        try:
            await _in_batches(one, missing)
        except Refused as refusal:
            raise ConsumerRefused(refusal) from None

    async def remove_consumers(self, queues: Iterable[str]) -> None:
        """A consumer with a backlog stays, since it holds the policy's `concurrency` for the next command."""

        async def one(queue: str) -> None:
            if await self._js.last(self._stream, self._subjects.queue(queue)) is None:
                await self._delete_consumer(self._subjects.consumer(queue))

        await _in_batches(one, queues)

    async def remove_retired(self, pools: set[str], is_wanted: Callable[[str], bool]) -> int:
        """Remove the idle consumers that are not for `pools`. Calls stay in the stream in any case."""
        names, removed = await self._consumers(), []
        self._names = {pool: self._names.get(pool) or self._subjects.consumer(pool) for pool in pools}
        self._existing = {pool for pool, name in self._names.items() if name in names}
        counting = {self.held.consumer(pool): pool for pool in pools} if any(HELD in n for n in names) else {}
        self._counted = {pool for name, pool in counting.items() if name in names}
        self._limits = {pool: limit for pool, limit in self._limits.items() if pool in self._existing}

        async def one(name: str) -> None:
            info = await consumer_api.consumer_info(self._js, self._stream, name)
            if not info or info["num_pending"] or info["num_ack_pending"] or info["num_waiting"]:
                return
            queue = queue_of_subject(info["config"].get("filter_subject", ""))
            # A consumer with any other name was made by an operator.
            if (
                queue
                and name in (self._subjects.consumer(queue), self.held.consumer(queue))
                and not is_wanted(queue)
            ):
                await self._delete_consumer(name)
                removed.append(name)

        await _in_batches(one, names - {*self._names.values(), *counting})
        return len(removed)

    async def _consumers(self) -> set[str]:
        names: list[str] = []
        while True:
            page = await self._js.api(f"CONSUMER.NAMES.{self._stream}", {"offset": len(names)})
            names += page["consumers"] or ()
            if not page["consumers"] or len(names) >= page["total"]:
                return set(names)

    async def _delete_consumer(self, name: str) -> None:
        with contextlib.suppress(Refused):
            await self._js.api(f"CONSUMER.DELETE.{self._stream}.{name}")

    def queue(self, pool: str, slots: int, deliver: Callable[[Delivery], None]) -> PullConsumer:
        return PullConsumer(self._js, self._stream, self._config(pool), slots, deliver, self._receiver)


async def _in_batches(work: Callable[[str], Awaitable[None]], names: Iterable[str]) -> None:
    ordered = sorted(names)
    for start in range(0, len(ordered), _AT_ONCE):
        batch = ordered[start : start + _AT_ONCE]
        for error in await asyncio.gather(*map(work, batch), return_exceptions=True):
            if error:
                raise error
