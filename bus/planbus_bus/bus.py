"""One connection to one namespace, with all of its stores."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from planbus_bus.access.login import Login
from planbus_bus.embedded.lease import join
from planbus_bus.encoding.blobs import Blobs
from planbus_bus.encoding.codec import Codec
from planbus_bus.messaging.agents import Agents
from planbus_bus.messaging.claim_probe import ClaimProbe
from planbus_bus.messaging.direct_calls import DirectCaller
from planbus_bus.messaging.direct_receiver import DirectReceiver
from planbus_bus.messaging.direct_routes import Routes
from planbus_bus.messaging.durables import Durables
from planbus_bus.messaging.notifications import Notifications
from planbus_bus.messaging.presence import Heartbeat, Roster, answering, has_responder
from planbus_bus.provisioning import store_format, streams
from planbus_bus.stores.admission import StorageAdmission
from planbus_bus.stores.calls import Calls
from planbus_bus.stores.captures import Captures
from planbus_bus.stores.claims import Claims
from planbus_bus.stores.component import Context
from planbus_bus.stores.dead_letters import DeadLetters
from planbus_bus.stores.fact_codec import FactCodec
from planbus_bus.stores.facts import FactLog
from planbus_bus.stores.inbox import Inbox
from planbus_bus.stores.indexes import Indexes
from planbus_bus.stores.policies import Policies
from planbus_bus.stores.purge import RunPurger
from planbus_bus.stores.registry import Registry
from planbus_bus.stores.runlog import RunLog
from planbus_bus.stores.texts import Texts
from planbus_bus.stores.threads import Threads
from planbus_bus.stores.timers import Timers
from planbus_bus.stores.tokens import Tokens
from planbus_bus.stores.triggers import TriggerStates
from planbus_bus.stores.usage import UsageLog
from planbus_bus.stores.watches import Watches
from planbus_bus.subjects import Subjects
from planbus_bus.transport.address import Address
from planbus_bus.transport.connection import Connection, Subscription
from planbus_bus.transport.jetstream import JetStream
from planbus_bus.transport.listeners import Listeners
from planbus_bus.transport.problems import Problems
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import Unreachable
from planbus_schemas.tools import GUEST, STANDING, Presence


class Bus:
    """What the services use of NATS. `connection`, `js` and `subjects` are for this package and for tests."""

    def __init__(
        self, connection: Connection, subjects: Subjects, retry_timeout: float | None, *, embedded: bool
    ) -> None:
        self.connection = connection
        self.subjects = subjects
        self.js = js = JetStream(connection, retry_timeout)
        self.listeners = Listeners(connection)

        self.namespace = subjects.namespace
        #: Whether the server is planbus's own, not one that the user named.
        self.embedded = embedded
        self.problems = connection.problems
        self.auth_failed = connection.auth_failed
        self.on_reconnect = connection.on_reconnect
        self.next_reconnect = connection.next_reconnect
        self.flush = connection.flush
        #: Stores a batch of what the stores' `message` methods have made. It is not atomic.
        self.store_all = js.store_all

        self.dead_letters = dead_letters = DeadLetters(js, subjects)
        self.blobs = Blobs(js, subjects)
        self.codec = codec = Codec(self.blobs)
        self._context = context = Context(js, subjects, codec, dead_letters, self.listeners)
        self.inbox = Inbox(context)
        self.calls = Calls(context)
        self.log = RunLog(context)
        self.timers = Timers(context, self.inbox)
        self.claims = Claims(context)
        self.registry = Registry(context)
        self.policies = Policies(self.registry, self.claims)
        self.indexes = Indexes(context)
        self.facts = FactLog(context, FactCodec(subjects, self.blobs, dead_letters), self.registry)
        self.watches = Watches(context, self.facts.codec)
        self.threads = Threads(context)
        self.texts = Texts(context)
        self.triggers = TriggerStates(context, self.claims)
        self.tokens = Tokens(context, self.claims)
        self.usage = UsageLog(context, self.claims)
        self.captures = Captures(context)
        self.purger = RunPurger(context)
        self.admission = StorageAdmission(context, self.claims)
        self.notifications = Notifications(context)
        self.agents = Agents(context)
        self.durables = Durables(context)
        self.claim_probe = ClaimProbe(context)
        self.direct = DirectCaller(context, Routes(self.registry.pause_of))
        self.receive = self.timers.decode_or_defer

    @property
    def address(self) -> Address:
        return self.connection.address

    @property
    def connected(self) -> bool:
        return self.connection.up

    @property
    def closed(self) -> bool:
        return self.connection.closed

    @property
    def clock_skewed(self) -> bool:
        return self.connection.clock.skewed

    @property
    def paused(self) -> bool:
        """Whether this is a service that must take no work, because its clock is far off."""
        return self.js.paused

    @property
    def storage_full_at(self) -> float:
        """When a write last found storage full, by the monotonic clock."""
        return self.js.full_at

    def ignoring_outages(self) -> suppress:
        """For a loop that polls, and so tries again. A closed connection is no outage."""
        return suppress(*([] if self.closed else [Unreachable]))

    def set_retry_timeout(self, seconds: float) -> None:
        self.js.retry_timeout = seconds

    @property
    def restricted(self) -> bool:
        """Whether this login has permissions, as it does under `planbus accounts`."""
        return self.connection.rights.restricted

    @property
    def may_see_presence(self) -> bool:
        return self.connection.rights.may_subscribe(self.subjects.under("presence"))

    @property
    def may_route(self) -> bool:
        return self.connection.may_publish(self.subjects.of("log", "run"))

    async def require_routing(self) -> None:
        await self.connection.require(self.subjects.of("log", "RUN"))

    async def has_older_format(self) -> bool:
        return await store_format.has_older_format(self.js, self.subjects)

    async def upgrade_store(self) -> None:
        await store_format.upgrade_store(self.js, self.subjects)
        await self.indexes.upgrade_entries()
        await streams.review_replicas(self.js, self.subjects)

    def direct_receiver(self, executor: str) -> DirectReceiver:
        return DirectReceiver(self._context, self.inbox, executor)

    def heartbeat(self, presence: Presence) -> Heartbeat:
        return Heartbeat(self._context, presence)

    def roster(self) -> Roster:
        return Roster(self._context)

    async def answer_roll_call(self, role: str, name: str) -> Subscription:
        """Make `has_live(role, name)` true without a heartbeat, until the subscription is closed."""
        return await answering(self.connection, self.subjects.of("rollcall", role, name))

    async def has_live(self, role: str, *name: str) -> bool:
        return await has_responder(self.connection, self.subjects.of("rollcall", role, *name))

    async def has_router(self) -> bool:
        return await self.has_live(STANDING) or await self.has_live(GUEST)

    async def roll_call(self, seconds: float = 0) -> list[Presence]:
        """The live processes, for a caller with no roster. Listening for `seconds` finds slow ones too."""
        roster = self.roster()
        try:
            if await roster.start():
                await asyncio.sleep(seconds)
        finally:
            await roster.stop()
        return roster.alive()


async def _close_off_loop(close: Callable[[], None]) -> None:
    try:
        closing = asyncio.get_running_loop().run_in_executor(None, close)
    except RuntimeError:
        # The interpreter is exiting, and starts no more threads.
        return close()
    await closing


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

    `retry_timeout` bounds how long an operation is retried once connected. A service passes None.
    With `connect_timeout`, it also waits for the account to allow the namespace's streams.
    A namespace that a restore is filling opens only with `restoring`.
    """
    subjects = Subjects(namespace or os.environ.get("PLANBUS_NAMESPACE") or "default")
    url = url or os.environ.get("NATS_URL")
    async with AsyncExitStack() as stack:
        if url:
            domain = os.environ.get("PLANBUS_JS_DOMAIN", "").strip() or None
            address = Address(url, login=Login.from_environ(os.environ, url), domain=domain)
            connection = Connection(address, name, problems=problems)
        else:
            lease = await asyncio.to_thread(join)
            stack.push_async_callback(_close_off_loop, lease.close)

            def revive() -> Address:
                lease.ensure()
                return Address(lease.url, lease.token)

            connection = Connection(Address(lease.url, lease.token), name, revive, lease.restart, problems)
        stack.push_async_callback(connection.close)
        await connection.open(connect_timeout)
        creates_streams = connection.may_publish(f"$JS.API.STREAM.CREATE.{subjects.stream('log')}")
        if creates_streams:
            ensure = streams.ensure_streams_or_wait if connect_timeout else streams.ensure_streams
            await ensure(JetStream(connection, 20), subjects)
        else:
            await streams.await_streams(JetStream(connection, retry_timeout), subjects)
        await store_format.check_store(JetStream(connection, retry_timeout), subjects, restoring=restoring)
        if creates_streams and retry_timeout is None:
            await streams.raise_consumer_limits(JetStream(connection, retry_timeout), subjects)
        bus, tasks = Bus(connection, subjects, retry_timeout, embedded=not url), Tasks()
        stack.push_async_callback(tasks.cancel)
        stack.push_async_callback(bus.dead_letters.tasks.cancel)
        stack.push_async_callback(bus.dead_letters.tasks.wait, 1)

        async def recover() -> None:
            ensure = streams.ensure_streams_or_wait if creates_streams else streams.await_streams
            await ensure(bus.js, subjects)
            await bus.registry.recover()

        connection.on_reconnect.append(lambda: tasks.spawn(recover()))
        if retry_timeout is None:
            tasks.spawn(bus.js.monitor(subjects))
        yield bus
