"""A router process. Any number may run."""

import asyncio
import gc
import logging
import secrets
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from planbus.history.cache import CACHED_BYTES, RunCache
from planbus.policy.policy import Policy
from planbus.policy.store import is_applied
from planbus.router import threads
from planbus.router.accounting import Auditor, LedgerView
from planbus.router.cluster_view import ClusterView
from planbus.router.core.decide import Arrival
from planbus.router.fact_watcher import FactWatcher
from planbus.router.fast_path import FastPath
from planbus.router.maintenance import Maintenance
from planbus.router.memory import MemoryBudget, Reservation
from planbus.router.partitions import Partitions
from planbus.router.poison_runs import fail_run
from planbus.router.processor import InboxMessage, RunProcessor
from planbus.router.quarantine import Quarantine
from planbus.router.scheduler import Scheduler
from planbus.router.triggers import TriggerService
from planbus.telemetry import providers
from planbus.telemetry.logs import LOG_CONTEXT, LogContext
from planbus_bus.bus import Bus
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.inbox import run_token_of
from planbus_bus.transport.consumer import Delivery, PullConsumer
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import PlanbusError
from planbus_schemas.messages import CallResult, ConsultResult, Returned
from planbus_schemas.tools import GUEST, STANDING, Presence

log = logging.getLogger("planbus.router")

# Runs that wait for a person are many, may be large, and are seldom needed soon.
_CACHED_RUNS, _CACHED_WAITING = 2048, 128
_MESSAGES_AT_ONCE, _BYTES_AT_ONCE = 256, 8 << 20
_RETRY_SECONDS = 2.0
_Reply = CallResult | ConsultResult


class Router:
    def __init__(
        self, bus: Bus, *, guest: bool = False, expected: Policy | None = None, fires_triggers: bool = True
    ) -> None:
        """A `guest` is hosted by a command or a program that found no router service."""
        self._bus = bus
        self._presence = Presence(id=f"router-{secrets.token_hex(4)}", role=GUEST if guest else STANDING)
        self._cluster = ClusterView(bus, expected=expected)
        self._partitions = Partitions(bus, self._cluster.roster, self._presence.id, self._deliver)
        self._timers = bus.timers.due(self._forward_timer)
        self._thread_messages = bus.threads.feed(self._on_thread_message)
        self._tasks = Tasks()
        bus.direct.routes.roster = self._cluster.roster
        self._scheduler = Scheduler(bus, self._cluster.roster, self._presence.id)
        self._fact_watcher = FactWatcher(bus, self._tasks)
        self._triggers = TriggerService(bus, self._partitions.is_preferred) if fires_triggers else None
        # These three are keyed by the run's token in the subject.
        self._pending: dict[str, deque[Delivery]] = {}
        self._active = RunCache[RunProcessor](_CACHED_RUNS)
        self._waiting = RunCache[RunProcessor](_CACHED_WAITING, CACHED_BYTES // 4)
        self._memory = MemoryBudget()
        self._ledger = LedgerView(bus)
        self._quarantine = Quarantine(bus, self._empty_caches)

    @asynccontextmanager
    async def running(
        self, policy: Policy | None = None, *, by: str = "", source: str = ""
    ) -> AsyncIterator[None]:
        """`policy` becomes the namespace's before any run is routed."""
        bus, roster = self._bus, self._cluster.roster
        self._cluster.pending = None if policy is None else policy.as_data()
        queues: list[Partitions | PullConsumer] = [
            self._partitions,
            self._timers,
            self._thread_messages,
            self._fact_watcher.queue,
        ]
        heartbeat = bus.heartbeat(self._presence)
        await bus.upgrade_store()
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(bus.dead_letters.catching_misrouted())
            changes = await bus.notifications.on_registry_change(lambda: self._tasks.spawn(self._refresh()))
            stack.push_async_callback(changes.close)
            pauses = await bus.notifications.on_pause_change(self._on_pause_change)
            stack.push_async_callback(pauses.close)
            # A change that was announced in an outage is not announced again.
            bus.on_reconnect.append(self._on_pause_change)
            stack.callback(bus.on_reconnect.remove, self._on_pause_change)
            stack.push_async_callback(bus.direct.stop)
            await bus.direct.start()
            await bus.registry.refresh()
            # Before the first write, which may have to wait for retention to free storage.
            maintenance = Maintenance(bus, self._cluster, self._partitions.is_preferred)
            await stack.enter_async_context(maintenance.running())
            if policy is not None:
                # The history must show what a router last started with, for `is_superseded`.
                anew = is_applied(bus.registry.policies.get(None))
                await bus.policies.set(None, policy.as_data(), by=by, source=source, anew=anew)
                self._cluster.pending = None
            stack.push_async_callback(roster.stop)
            await roster.start()
            await stack.enter_async_context(self._scheduler.running())
            roster.on_change = self._on_roster_change
            self._partitions.rank()
            await bus.registry.refresh()
            if providers.tracer or providers.meter:
                from planbus.telemetry.reporter import Reporter

                await stack.enter_async_context(Reporter(bus, self._presence.id, roster.alive).running())
            for queue in queues:
                stack.push_async_callback(queue.close)
            stack.push_async_callback(self._tasks.cancel)
            stack.push_async_callback(self._tasks.wait, 2)
            for queue in queues:
                stack.push_async_callback(queue.pause)
            stack.push_async_callback(heartbeat.stop)
            await heartbeat.start()
            await asyncio.gather(*(queue.start() for queue in queues))
            auditor = Auditor(bus, self._ledger, partial(self._cluster.policy_for, accepted=True))
            stack.push_async_callback((audits := Tasks()).cancel)
            audits.spawn(auditor.run(partial(self._partitions.is_preferred, 0)))
            if self._triggers:
                await stack.enter_async_context(self._triggers.running())
            yield

    def _forward_timer(self, delivery: Delivery) -> None:
        self._tasks.spawn(delivery.nak_on_error(self._bus.timers.forward(delivery)))

    def _on_thread_message(self, delivery: Delivery) -> None:
        self._tasks.spawn(delivery.nak_on_error(threads.on_message(self._bus, delivery)))

    def _on_pause_change(self) -> None:
        """A pause stops a pool's consumer at once, and direct calls must stop as soon."""

        async def read() -> None:
            try:
                await self._refresh()
            finally:
                self._bus.direct.routes.unread_changes -= 1

        self._bus.direct.routes.unread_changes += 1
        self._tasks.spawn(read())

    async def _refresh(self) -> None:
        # The notification of a change can arrive before the change is readable.
        await asyncio.sleep(0.05)
        await self._bus.registry.refresh()
        self._scheduler.wake_all()

    def _on_roster_change(self) -> None:
        self._partitions.rank()
        self._bus.direct.routes.refresh()
        self._scheduler.wake_all()

    def _empty_caches(self) -> None:
        self._active.clear()
        self._waiting.clear()
        gc.collect()

    def _deliver(self, delivery: Delivery) -> None:
        token = run_token_of(delivery)
        if (pending := self._pending.get(token)) is None:
            pending = self._pending[token] = deque()
            self._tasks.spawn(self._work(token, pending))
        pending.append(delivery)

    async def _work(self, token: str, pending: deque[Delivery]) -> None:
        try:
            while pending:
                deliveries = [pending.popleft() for _ in range(min(len(pending), _MESSAGES_AT_ONCE))]
                reservation = Reservation(self._memory)
                try:
                    turn = partial(self._handle, token, reservation)
                    fail = partial(self._fail, reservation)
                    await self._quarantine.handle(token, deliveries, reservation, turn, fail)
                except Exception as error:
                    is_bug = not isinstance(error, PlanbusError)
                    log.error("Routing run %s failed and will be retried: %s", token, error, exc_info=is_bug)
                    for delivery in deliveries:
                        await self._bus.timers.defer(delivery, _RETRY_SECONDS)
                finally:
                    reservation.release()
        finally:
            del self._pending[token]

    async def _fail(self, reservation: Reservation, deliveries: list[Delivery], replay: bool) -> None:
        # Reads must grow the reservation, or the quarantine would consider the turn stalled.
        shared = SharedValues()
        shared.reserve = reservation.grow
        await fail_run(self._bus, self._cluster, self._presence.id, deliveries, replay, shared)

    async def _decode(
        self, token: str, deliveries: list[Delivery], shared: SharedValues
    ) -> list[InboxMessage]:
        """Decodes what fits in one turn. The rest moves from `deliveries` back to the pending messages."""
        messages, max_bytes = [], shared.memory + shared.referenced_bytes + _BYTES_AT_ONCE
        for count, delivery in enumerate(deliveries, 1):
            if envelope := await self._bus.receive(delivery, self._bus.inbox.open(delivery, shared)):
                arrival = Arrival(envelope, delivery.headers.get("traceparent"))
                messages.append(InboxMessage(delivery, arrival))
            if shared.memory + shared.referenced_bytes > max_bytes:
                self._pending[token].extendleft(reversed(deliveries[count:]))
                del deliveries[count:]
        return messages

    async def _handle(self, token: str, reservation: Reservation, deliveries: list[Delivery]) -> None:
        # Out of the cache while in use, so that a failure leaves nothing half done in it.
        processor = self._active.pop(token) or self._waiting.pop(token)
        shared = processor.shared if processor else SharedValues()
        shared.reserve = reservation.grow
        if messages := await self._decode(token, deliveries, shared):
            run_id = messages[0].arrival.envelope.run_id or ""
            # No reset is needed: this task serves one run, and ends with its pending messages.
            LOG_CONTEXT.set(LogContext("router", run_id, messages[0].arrival.envelope.trace_id))
            processor = processor or RunProcessor(
                self._bus, self._cluster, run_id, self._presence.id, shared, self._ledger
            )
            for delivery, arrival in messages:
                if isinstance(reply := arrival.envelope.payload, _Reply):
                    queue = processor.queue_of(arrival.envelope.sender)
                    self._scheduler.on_reply(queue, reply.work.seconds if reply.work else None)
                    if isinstance(reply, Returned):
                        self._bus.direct.note_result(queue, delivery.headers)
            fast_path = FastPath(self._bus, self._pending[token])
            try:
                await processor.handle(messages, fast_path)
            finally:
                fast_path.release()
        if processor and (run := processor.run) and processor.worth_keeping:
            cache = self._waiting if run.status is RunStatus.WAITING else self._active
            cache.put(token, processor, run, shared.memory)
