"""Durable timers, as message schedules. One that fires is forwarded to the router's inbox."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion
from planbus_bus.provisioning.limits import format_bytes
from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.inbox import ROUTER, Inbox, run_token_of
from planbus_bus.subjects import text_of
from planbus_bus.trace import trace_headers
from planbus_bus.transport.consumer import Delivery, PullConsumer
from planbus_bus.transport.consumer_api import consumer_config
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas.errors import StorageFull
from planbus_schemas.messages import Envelope, Tick

log = logging.getLogger("planbus.bus")

# Of the stream's `max_bytes`. The rest is for writes in flight, and for the copy made when a timer fires.
_USABLE_SHARE = 0.9
# This many routers may each use up their share of the free bytes before any of them measures again.
_ROUTERS = 16
_OVERHEAD_BYTES = 512
_FRESH_SECONDS, _UNBOUNDED_SECONDS = 0.5, 60
_UNSUPPORTED_DELAY = 5.0
# A deferred message counts against its partition's small limit on unacknowledged messages.
_MAX_DEFERRED_IN_INBOX = 64
_DEFERRED_HEADER = "Planbus-Parked"


class Timers(Component):
    area = "timer"

    def __init__(self, context: Context, inbox: Inbox) -> None:
        super().__init__(context)
        self._inbox = inbox
        # By sequence, the messages that are deferred within the inbox, and until when each is counted.
        self._deferred: dict[int, float] = {}
        self._lock = asyncio.Lock()
        self._free_bytes, self._valid_until = 0.0, -math.inf

    async def wait_for_capacity(self, data: bytes) -> None:
        """Call before each write. At its `max_bytes` the stream drops old timers, whatever its settings."""
        size, problems = len(data) + _OVERHEAD_BYTES, self._connection.problems
        async with self._lock:
            while size > self._free_bytes or time.monotonic() > self._valid_until:
                info = await self._js.api(f"STREAM.INFO.{self._stream}")
                used, max_bytes = info["state"]["bytes"], info["config"].get("max_bytes", 0)
                if (free := max_bytes * _USABLE_SHARE - used if max_bytes > 0 else math.inf) >= size:
                    self._free_bytes = max(free / _ROUTERS, size)
                    seconds = _FRESH_SECONDS if max_bytes > 0 else _UNBOUNDED_SECONDS
                    self._valid_until = time.monotonic() + seconds
                    problems.clear(Timers)
                    break
                full = f"The stream {self._stream} is full at {format_bytes(max_bytes)}. {StorageFull.FIX}"
                if self._js.retry_timeout is not None:
                    raise StorageFull(full)
                problems.report(Timers, full)
                await asyncio.sleep(_FRESH_SECONDS)
            self._free_bytes -= size

    def message(self, run_id: str, timer_id: str, at: float, data: bytes) -> Outgoing:
        """Each timer has its own subject, so none replaces another."""
        when = datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        headers = {
            "Nats-Msg-Id": timer_id,
            "Nats-Schedule": f"@at {when}",
            "Nats-Schedule-Target": self._subjects.of("timer.due", run_id),
        }
        return Outgoing(self._subjects.of("timer.set", run_id, timer_id), data, headers)

    async def tick_message(self, envelope: Envelope) -> Outgoing:
        """The message that delivers a `Tick` to the inbox at its time."""
        assert isinstance(envelope.payload, Tick)
        if envelope.payload.at <= time.time():
            # The server would take a quarter of a second to fire it.
            return await self._inbox.message(envelope)
        await self.wait_for_capacity(data := await self._codec.encode(envelope))
        return self.message(envelope.run_id or "", envelope.id, envelope.payload.at, data)

    def due(self, deliver: Callable[[Delivery], None]) -> PullConsumer:
        config = consumer_config("due", self._subjects.under("timer.due"))
        return PullConsumer(self._js, self._stream, config, 256, deliver)

    async def forward(self, delivery: Delivery) -> None:
        """Send a fired timer or a deferred message to the inbox, and so to the router that has its run."""
        deferred = _DEFERRED_HEADER in delivery.headers
        if deferred and delivery.num_delivered == 1:
            return await delivery.nak(_UNSUPPORTED_DELAY)
        envelope = await self.decode_or_defer(delivery, self._codec.decode(delivery.data, Envelope))
        if envelope is None:
            return
        is_tick = isinstance(envelope.payload, Tick) and envelope.sender == ROUTER
        if not (is_tick or deferred) or not self._inbox.accepts(envelope):
            return await self._dead_letters.reject(delivery, "it is not a timer of a run")
        subject, data, headers = await self._inbox.message(envelope, delivery.headers.get("traceparent"))
        if deferred and headers:
            # The inbox has seen the envelope's own id, and would drop this as a duplicate.
            headers["Nats-Msg-Id"] = self._js.salted_id(f"parked-{delivery.seq}")
        await self._js.store(subject, data, headers)
        await delivery.ack()

    async def defer(self, delivery: Delivery, seconds: float) -> None:
        """Have a message redelivered later. Too many would block the inbox, so the excess moves here."""
        if delivery.subject.split(".")[2] == "part":
            now, seq = time.monotonic(), delivery.seq
            self._deferred = {each: until for each, until in self._deferred.items() if until > now}
            if seq not in self._deferred and len(self._deferred) >= _MAX_DEFERRED_IN_INBOX:
                trace = trace_headers(delivery.headers.get("traceparent"))
                subject = self._subjects.of("timer.due", text_of(run_token_of(delivery)) or "")
                await self.wait_for_capacity(delivery.data)
                await self._js.store(subject, delivery.data, {_DEFERRED_HEADER: "1"} | trace)
                return await delivery.ack()
            self._deferred[seq] = now + 3 * seconds
        await delivery.nak(seconds)

    async def decode_or_defer(self, delivery: Delivery, decoding: Awaitable[Envelope]) -> Envelope | None:
        """None if the message is malformed and was dead-lettered, or is newer and was deferred."""
        try:
            return await decoding
        except MalformedMessage as error:
            await self._dead_letters.reject(delivery, str(error))
        except UnsupportedVersion as error:
            log.warning("Left a message on %.200r for a newer planbus: %s.", delivery.subject, error)
            await self.defer(delivery, _UNSUPPORTED_DELAY)
        return None

    async def fire_overdue(self, cutoff: float) -> tuple[int, int]:
        """Fire the timers that were due before `cutoff`. Returns how many were fired, and how many read.

        The server does not fire a timer that came due while storage was full, until it restarts.
        """
        fired = seen = 0
        async for stored in self._js.read(self._stream, self._subjects.under("timer.set")):
            seen += 1
            with contextlib.suppress(MalformedMessage, UnsupportedVersion):
                timer = await self._codec.decode(stored.data, Envelope)
                overdue = isinstance(timer.payload, Tick) and timer.payload.at < cutoff
                if overdue and self._inbox.accepts(timer):
                    await self._inbox.send(timer)
                    fired += await self._js.delete(self._stream, stored.seq)
        return fired, seen
