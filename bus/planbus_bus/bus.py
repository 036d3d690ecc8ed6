"""One connection to one namespace, with all of its stores."""

import asyncio
import logging
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from nats.aio.msg import Msg

from planbus_bus import embedded
from planbus_bus.access.login import Login
from planbus_bus.encoding.blobs import Blobs
from planbus_bus.encoding.codec import Codec, MalformedMessage, UnsupportedVersion
from planbus_bus.messaging.agents import Agents
from planbus_bus.messaging.claim_probe import ClaimProbe
from planbus_bus.messaging.durables import Durables
from planbus_bus.messaging.presence import Heartbeat, Roster, has_responder
from planbus_bus.provisioning.store_format import check_store
from planbus_bus.provisioning.streams import (
    await_streams,
    ensure_streams,
    ensure_streams_in_time,
    raise_consumer_limits,
)
from planbus_bus.stores.admission import StorageAdmission
from planbus_bus.stores.calls import Calls
from planbus_bus.stores.claims import Claims
from planbus_bus.stores.dead_letters import DeadLetters
from planbus_bus.stores.fact_codec import FactCodec
from planbus_bus.stores.facts import FactLog
from planbus_bus.stores.inbox import ROUTER, Inbox
from planbus_bus.stores.indexes import Indexes
from planbus_bus.stores.policies import Policies
from planbus_bus.stores.purge import RunPurger
from planbus_bus.stores.registry import Registry
from planbus_bus.stores.runlog import RunLog
from planbus_bus.stores.timers import Timers
from planbus_bus.stores.watches import Watches
from planbus_bus.subjects import Subjects, text_of, token
from planbus_bus.transport.address import Address
from planbus_bus.transport.connection import Connection
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.jetstream import JetStream
from planbus_bus.transport.listeners import Listener, Listeners
from planbus_bus.transport.monitor import monitor
from planbus_bus.transport.problems import Problems
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.messages import Ended, Envelope, Interrupt, Progress, Tick
from planbus_schemas.tools import GUEST, STANDING, Presence

log = logging.getLogger("planbus.bus")

_NEWER_DELAY = 5.0
# Each takes one of the few places that a partition of the inbox has for unacknowledged messages.
_PUT_OFF_IN_INBOX = 64
_PARKED = "Planbus-Parked"


BROADCASTS = {"outcome": Ended, "progress": Progress, "interrupt": Interrupt}


class Bus:
    def __init__(self, connection: Connection, subjects: Subjects, patience: float | None, own: bool) -> None:
        self.connection = connection
        self.subjects = subjects
        #: Whether the server is planbus's own, not one that the user named.
        self.embedded = own
        self.listeners = Listeners(connection)
        self.js = js = JetStream(connection, patience)
        self.dead_letters = aside = DeadLetters(js, subjects)
        self.blobs = Blobs(js, subjects)
        self.codec = Codec(self.blobs)
        self.inbox = Inbox(js, subjects, self.codec)
        self.calls = Calls(js, subjects, self.codec)
        self.log = RunLog(js, subjects, self.codec, aside)
        self.timers = Timers(js, subjects)
        self.claims = Claims(js, subjects, aside)
        self.claim_probe = ClaimProbe(connection, subjects)
        self.registry = Registry(js, subjects, aside)
        self.policies = Policies(self.registry, self.claims)
        self.indexes = Indexes(js, subjects, aside)
        self.watches = Watches(js, subjects)
        self.facts = FactLog(js, subjects, FactCodec(subjects, self.blobs, aside), self.registry)
        self.agents = Agents(js, subjects, self.codec, aside, self.listeners)
        self.durables = Durables(js, subjects)
        self.purger = RunPurger(js, subjects, self.codec, aside)
        self.admission = StorageAdmission(js, subjects, self.claims, aside)
        self._put_off: dict[int, float] = {}

    def heartbeat(self, presence: Presence) -> Heartbeat:
        return Heartbeat(self.connection, self.subjects, self.listeners, presence)

    def roster(self) -> Roster:
        return Roster(self.connection, self.subjects, self.dead_letters)

    async def has_live(self, role: str) -> bool:
        return await has_responder(self.connection, self.subjects.of("rollcall", role))

    async def has_router(self) -> bool:
        return await self.has_live(STANDING) or await self.has_live(GUEST)

    async def roll_call(self, seconds: float = 0) -> list[Presence]:
        """Who answers now, for a caller that keeps no roster. Listening for `seconds` finds the slow too."""
        roster = self.roster()
        try:
            if await roster.start():
                await asyncio.sleep(seconds)
        finally:
            await roster.stop()
        return roster.alive()

    async def broadcast(self, subject: str, envelope: Envelope) -> None:
        """At most once, to whoever listens now."""
        await self.connection.publish(subject, await self.codec.encode(envelope))

    async def listen(self, subject: str, hear: Callable[[Envelope], None]) -> Listener:
        """For the broadcasts of runs, whose subjects are AREA.RUN."""

        async def handle(message: Msg) -> None:
            try:
                envelope = await self.codec.decode(message.data, Envelope)
                area, *run = message.subject.split(".")[2:]
                if run != [token(envelope.run_id or "")] or not isinstance(
                    envelope.payload, BROADCASTS[area]
                ):
                    raise MalformedMessage("its payload or run id is not the one that its subject names")
            except MalformedMessage as error:
                self.dead_letters.put_nowait(message.subject, message.data, str(error))
            except UnsupportedVersion as error:
                log.debug("Ignored a broadcast on %r: %s", message.subject, error)
            else:
                hear(envelope)

        return await self.listeners.add(subject, handle)

    async def signal(self, subject: str, wake: Callable[[], object]) -> Listener:
        """Call `wake` whenever anything is published on a subject."""

        async def handle(_: Msg) -> None:
            wake()

        return await self.listeners.add(subject, handle)

    async def receive(self, delivery: Delivery, opening: Awaitable[Envelope]) -> Envelope | None:
        """The opened envelope. Junk is set aside, and a newer version is left for a newer reader."""
        try:
            return await opening
        except MalformedMessage as error:
            await self.dead_letter(delivery, str(error))
        except UnsupportedVersion as error:
            log.warning("Left a message on %.200r for a newer planbus: %s.", delivery.subject, error)
            await self.defer(delivery, _NEWER_DELAY)
        return None

    async def defer(self, delivery: Delivery, seconds: float) -> None:
        """Have it delivered again later. Too many would stop the inbox, so the rest wait among the timers."""
        area, *words = delivery.subject.split(".")[2:]
        if area == "part":
            now, seq = time.monotonic(), delivery.counts()[1]
            self._put_off = {each: until for each, until in self._put_off.items() if until > now}
            if seq not in self._put_off and len(self._put_off) >= _PUT_OFF_IN_INBOX:
                headers = {_PARKED: "1"} | {k: v for k, v in delivery.headers.items() if k == "traceparent"}
                await self.timers.wait_for_capacity(delivery.data)
                await self.js.store(
                    self.subjects.of("timer.due", text_of(words[-1]) or ""), delivery.data, headers
                )
                return await delivery.ack()
            self._put_off[seq] = now + 3 * seconds
        await delivery.nak(seconds)

    async def forward_timer(self, delivery: Delivery) -> None:
        """A timer that has fired goes to the inbox, and so to the router that has its run in memory."""
        parked = _PARKED in delivery.headers
        if parked and delivery.counts()[0] == 1:
            return await delivery.nak(_NEWER_DELAY)
        if (envelope := await self.receive(delivery, self.codec.decode(delivery.data, Envelope))) is None:
            return
        is_tick = isinstance(envelope.payload, Tick) and envelope.sender == ROUTER
        if not (is_tick or parked) or not self.inbox.accepts(envelope):
            return await self.dead_letter(delivery, "it is no timer of a run")
        subject, data, headers = await self.inbox.message(envelope, delivery.headers.get("traceparent"))
        if parked and headers:
            # The inbox has seen the envelope's own id, and would take this for a repeat.
            headers["Nats-Msg-Id"] = self.js.salted_id(f"parked-{delivery.counts()[1]}")
        await self.js.store(subject, data, headers)
        await delivery.ack()

    async def dead_letter(self, delivery: Delivery, reason: str) -> None:
        root = self.subjects.root
        # As its sender addressed it.
        subject = re.sub(rf"^{root}\.part\.\d+\.", f"{root}.inbox.", delivery.subject)
        await self.dead_letters.put(subject, delivery.data, reason)
        await delivery.ack()


@asynccontextmanager
async def open_bus(
    url: str | None,
    namespace: str | None,
    *,
    name: str,
    retry_timeout: float | None,
    connect_timeout: float = 0,
    restoring: bool = False,
    problems: Problems | None = None,
) -> AsyncIterator[Bus]:
    """Connect to `url`, else to NATS_URL, else to the embedded server.

    `patience` bounds how long an operation is retried once connected; a service has no bound.
    With `connect_patience`, it also waits for an account that has no room.
    Only with `restoring` does a namespace open that a restore is filling.
    """
    subjects = Subjects(namespace or os.environ.get("PLANBUS_NAMESPACE") or "default")
    url = url or os.environ.get("NATS_URL")
    async with AsyncExitStack() as stack:
        if url:
            domain = os.environ.get("PLANBUS_JS_DOMAIN", "").strip() or None
            address = Address(url, login=Login.from_environ(os.environ, url), domain=domain)
            connection = Connection(address, name, problems=problems)
        else:
            lease = await asyncio.to_thread(embedded.join)
            stack.push_async_callback(asyncio.to_thread, lease.close)

            def revive() -> Address:
                lease.ensure()
                return Address(lease.url, lease.token)

            connection = Connection(Address(lease.url, lease.token), name, revive, lease.restart, problems)
        stack.push_async_callback(connection.close)
        await connection.open(connect_timeout)
        makes_streams = connection.may_publish(f"$JS.API.STREAM.CREATE.{subjects.stream('log')}")
        if makes_streams:
            ensure = ensure_streams_in_time if connect_timeout else ensure_streams
            await ensure(JetStream(connection, 20), subjects)
        else:
            await await_streams(JetStream(connection, retry_timeout), subjects)
        await check_store(JetStream(connection, retry_timeout), subjects, restoring=restoring)
        if makes_streams and retry_timeout is None:
            await raise_consumer_limits(JetStream(connection, retry_timeout), subjects)
        bus, tasks = Bus(connection, subjects, retry_timeout, own=not url), Tasks()
        stack.push_async_callback(tasks.cancel)
        stack.push_async_callback(bus.dead_letters.tasks.cancel)
        stack.push_async_callback(bus.dead_letters.tasks.wait, 1)

        async def recover() -> None:
            await (ensure_streams_in_time if makes_streams else await_streams)(bus.js, subjects)
            await bus.registry.recover()

        connection.on_reconnect.append(lambda: tasks.spawn(recover()))
        if retry_timeout is None:
            tasks.spawn(monitor(bus.js, subjects))
        yield bus
