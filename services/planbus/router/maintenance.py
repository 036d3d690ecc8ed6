"""A router's background work: retention, checking storage and timers, and cleaning up queues."""

import asyncio
import contextlib
import logging
import math
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from planbus.history.reader import History
from planbus.router.cluster_view import ClusterView
from planbus.router.memory import replay_if_safe
from planbus.router.retention import Reaper
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion, peek_fields
from planbus_bus.stores.admission import ADMISSION_SHARE
from planbus_bus.stores.calls import ConsumerRefused
from planbus_bus.stores.runlog import UnreadableLog
from planbus_bus.subjects import PARTITIONS, queue_name_of
from planbus_bus.transport.jetstream import Refused, Stored
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import NotGranted, PlanbusError
from planbus_schemas.messages import VERSION, Envelope, Tick
from planbus_schemas.tools import FILL

log = logging.getLogger("planbus.router")

_POLL_SECONDS = 0.5
# After a round that finds nothing to do, wait this many times as long as the round took.
_IDLE_FACTOR = 20
# One app's short retention makes a round scan every app's runs, which must not keep a router busy.
_MAX_IDLE_SECONDS = 60
_OVERDUE_SECONDS = 2.0
_CLEANUP_SECONDS = 5.0
# Waiting runs have timers, and so may ended ones. Reading one takes far less than a hundredth of this.
_IDLE_SECONDS_PER_TIMER = 0.02
_REMEMBERED_RUNS = 1024


class Maintenance:
    def __init__(self, bus: Bus, cluster: ClusterView, prefers: Callable[[int], bool]) -> None:
        """`prefers` returns whether this router has the highest priority for a partition."""
        self._bus = bus
        self._cluster = cluster
        self._prefers = prefers
        self._reaper = Reaper(bus, cluster, lambda run: prefers(zlib.crc32(run.encode()) % PARTITIONS))
        self._storage_used = 0.0
        self._timers = 0
        self._full_at = self._timers_seen_at = -math.inf

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = Tasks()
        retention = self._cluster.shortest_retention
        tasks.spawn(
            self._repeat(
                "Retention", self._reaper.reap, lambda: min(retention() / 10, self._max_retention_pause())
            )
        )
        tasks.spawn(
            self._repeat("The storage check", self._check_storage, lambda: 2 if self._storage_used else 10)
        )
        tasks.spawn(self._repeat("Queue cleanup", self._clean_queues, lambda: _CLEANUP_SECONDS))
        tasks.spawn(self._repeat("The timer check", self._fire_overdue, self._timer_pause))
        if self._bus.connection.rights.restricted:
            tasks.spawn(self._repeat("Queue creation", self._create_queues, lambda: 0.5))
        try:
            yield
        finally:
            await tasks.cancel()

    def _max_retention_pause(self) -> float:
        return 5 if self._storage_used > ADMISSION_SHARE else 600

    def _timer_pause(self) -> float:
        was_full = max(self._full_at, self._bus.js.full_at) > self._timers_seen_at - 2 * _OVERDUE_SECONDS
        return 1 if was_full else max(60, self._timers * _IDLE_SECONDS_PER_TIMER)

    async def _check_storage(self) -> int:
        before, self._storage_used = self._storage_used, await self._bus.admission.measure()
        if self._storage_used > 0.95:
            self._full_at = time.monotonic()
        if before <= ADMISSION_SHARE < self._storage_used:
            log.warning("Storage is %.0f%% full, so new runs are refused.", 100 * self._storage_used)
        return 0

    async def _fire_overdue(self) -> int:
        """A timer that comes due while storage is full does not fire until its server restarts."""
        bus, self._timers_seen_at = self._bus, time.monotonic()
        if not self._prefers(0):
            return 0
        cutoff, count, seen = time.time() - _OVERDUE_SECONDS, 0, 0
        async for stored in bus.js.read(bus.subjects.stream("timer"), bus.subjects.under("timer.set")):
            seen += 1
            with contextlib.suppress(MalformedMessage, UnsupportedVersion):
                timer = await bus.codec.decode(stored.data, Envelope)
                if isinstance(timer.payload, Tick) and timer.payload.at < cutoff and bus.inbox.accepts(timer):
                    await bus.inbox.send(timer)
                    count += await self._drop("timer", stored)
        self._timers = seen
        return count

    async def _create_queues(self) -> int:
        """Workers with their own accounts cannot create queues, which readiness and autoscalers need."""
        await self._bus.calls.ensure_consumers(self._registered())
        return 0

    def _registered(self) -> set[str]:
        specs = self._bus.registry.pools
        # Every planner also serves its app's fill pool, registered or not.
        return {*specs, *(f"{app}:{FILL}" for app in {spec.app for spec in specs.values()})}

    async def _clean_queues(self) -> int:
        if not self._prefers(0):
            return 0
        bus = self._bus
        state = (await bus.js.api(f"STREAM.INFO.{bus.subjects.stream('call')}", {"subjects_filter": ">"}))[
            "state"
        ]
        count = await self._clear_calls(state)
        await bus.registry.refresh()
        registered = self._registered()
        served = self._cluster.roster.served_within(_CLEANUP_SECONDS)
        count += await bus.calls.remove_retired(registered | served, self._is_wanted)
        # These have calls, and their consumers may have been refused, or removed while they were retired.
        await bus.calls.ensure_consumers(
            registered.intersection(map(queue_name_of, state.get("subjects") or ()))
        )
        return count

    def _is_wanted(self, pool: str) -> bool:
        """A registered pool that nobody serves is only scaled to zero, and a scaler reads its consumer."""
        return (
            pool in self._bus.registry.pools or self._cluster.served_at(pool) > time.time() - _CLEANUP_SECONDS
        )

    async def _clear_calls(self, state: dict[str, Any]) -> int:
        """Withdrawn calls stay queued for a pool that nobody serves, and an autoscaler would count them."""
        bus, stream, count, served = self._bus, self._bus.subjects.stream("call"), 0, self._served()
        for subject in state.get("subjects") or ():
            pool = queue_name_of(subject)
            if not pool or pool in served:
                continue
            awaited: dict[str, set[str] | None] = {}
            async for stored in bus.js.read(stream, subject):
                # A request that was stored since the log was read would look unwanted.
                if stored.seq > state["last_seq"] or self._is_served(pool):
                    break
                fields = peek_fields(stored.data)
                run_id, request = fields.get("run_id"), fields.get("id")
                if fields.get("v") != VERSION or not (isinstance(run_id, str) and isinstance(request, str)):
                    continue
                if run_id not in awaited:
                    awaited = {} if len(awaited) > _REMEMBERED_RUNS else awaited
                    awaited[run_id] = await self._awaited(run_id)
                if (wanted := awaited[run_id]) is not None and request not in wanted:
                    count += await self._drop("call", stored)
        return count

    def _served(self) -> set[str]:
        return {pool for agent in self._cluster.roster.alive() for pool in agent.serves}

    def _is_served(self, pool: str) -> bool:
        return any(pool in agent.serves for agent in self._cluster.roster.alive())

    async def _awaited(self, run_id: str) -> set[str] | None:
        """The ids of the requests whose replies the run still awaits, or None if that is not known."""
        history = History(self._bus.log, run_id)
        with contextlib.suppress(UnreadableLog):
            if await replay_if_safe(self._bus, history):
                run = history.run
                fills = (fill.event.request for fill in run.filling.values())
                return {*run.flights, *fills, *([run.consult.request] if run.consult else [])}
        status = (await self._bus.log.head(run_id))[1]
        return set() if status and status.ended and history.shared.memory else None

    async def _drop(self, area: str, stored: Stored) -> bool:
        with contextlib.suppress(Refused):
            path = f"STREAM.MSG.DELETE.{self._bus.subjects.stream(area)}"
            await self._bus.js.api(path, {"seq": stored.seq, "no_erase": True})
            return True
        return False

    async def _repeat(
        self, what: str, work: Callable[[], Awaitable[int]], pause: Callable[[], float]
    ) -> None:
        while True:
            began, done = time.monotonic(), 0
            try:
                # A clock that is far off would have runs deleted and timers fired too soon.
                done = 0 if self._bus.js.paused else await work()
                self._bus.connection.problems.clear(what)
            except (Refused, ConsumerRefused, NotGranted) as error:
                self._bus.connection.problems.report(what, f"{what} failed, and will be retried: {error}")
            except Exception as error:
                log.warning(
                    "%s failed, and will be retried: %s",
                    what,
                    error,
                    exc_info=not isinstance(error, PlanbusError),
                )
            ended = time.monotonic()
            # `pause` is called repeatedly, since a new policy may shorten it.
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                idle = (
                    0
                    if done
                    else min(_IDLE_FACTOR * (ended - began), max(_IDLE_FACTOR * pause(), _MAX_IDLE_SECONDS))
                )
                if time.monotonic() >= ended + max(pause(), idle):
                    break
