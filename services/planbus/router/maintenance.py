"""A router's background work: retention, checking storage and timers, and cleaning up queues."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from planbus.history.reader import History
from planbus.router.background import partition_for, retried
from planbus.router.cluster_view import ClusterView
from planbus.router.core.commands import cancel_id
from planbus.router.erasure.eraser import resume_due
from planbus.router.history_trimmer import HistoryTrimmer
from planbus.router.memory import replay_if_safe
from planbus.router.retention import Reaper
from planbus.runs.fills import Fill
from planbus_bus.bus import Bus
from planbus_bus.stores.admission import ADMISSION_SHARE
from planbus_bus.stores.calls import ConsumerRefused
from planbus_bus.stores.pauses import ConsumerPauses
from planbus_bus.stores.runlog import UnreadableLog
from planbus_bus.transport.api import Refused
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import NotGranted
from planbus_schemas.messages import VERSION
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
        self._reaper = Reaper(bus, cluster, lambda run: prefers(partition_for(run)))
        self._pauses = ConsumerPauses(bus.calls.context, bus.registry)
        self._applied_pauses: object = None
        self._trimmer = HistoryTrimmer(bus)
        self._storage_used = 0.0
        self._timers = 0
        self._full_at = self._timers_read_at = -math.inf

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks, repeat = Tasks(), self._repeat
        tasks.spawn(repeat("Retention", self._reaper.reap, self._retention_interval))
        tasks.spawn(repeat("The storage check", self._check_storage, lambda: 2 if self._storage_used else 10))
        tasks.spawn(repeat("Queue cleanup", self._clean_queues, lambda: _CLEANUP_SECONDS))
        tasks.spawn(repeat("The timer check", self._fire_overdue, self._timer_interval))
        tasks.spawn(repeat("Pausing queues", self._apply_pauses, self._pauses_interval))
        tasks.spawn(repeat("Erasure", self._resume_erasures, lambda: 2))
        tasks.spawn(repeat("Trimming the world's history", self._trim_history, lambda: 5))
        if self._bus.restricted:
            tasks.spawn(repeat("Queue creation", self._create_queues, lambda: 0.5))
        try:
            yield
        finally:
            await tasks.cancel()

    async def _resume_erasures(self) -> int:
        return await resume_due(self._bus) if self._prefers(1) else 0

    async def _trim_history(self) -> int:
        return await self._trimmer.trim() if self._prefers(2) else 0

    def _retention_interval(self) -> float:
        longest = 5 if self._storage_used > ADMISSION_SHARE else 600
        return min(self._cluster.shortest_retention() / 10, longest)

    def _timer_interval(self) -> float:
        was_full = max(self._full_at, self._bus.storage_full_at) > self._timers_read_at - 2 * _OVERDUE_SECONDS
        return 1 if was_full else max(60, self._timers * _IDLE_SECONDS_PER_TIMER)

    def _pauses_interval(self) -> float:
        return _CLEANUP_SECONDS if self._bus.registry.pauses is self._applied_pauses else 0

    async def _apply_pauses(self) -> int:
        """Every router applies a change. One keeps checking, since whoever applies one may die or be late."""
        pauses = self._bus.registry.pauses
        if pauses is not None and (pauses is not self._applied_pauses or self._prefers(0)):
            await self._pauses.apply()
        self._applied_pauses = pauses
        return 0

    async def _check_storage(self) -> int:
        before, self._storage_used = self._storage_used, await self._bus.admission.measure()
        if self._storage_used > 0.95:
            self._full_at = time.monotonic()
        if before <= ADMISSION_SHARE < self._storage_used:
            log.warning("Storage is %.0f%% full, so new runs are refused.", 100 * self._storage_used)
        return 0

    async def _fire_overdue(self) -> int:
        """A timer that comes due while storage is full does not fire until its server restarts."""
        self._timers_read_at = time.monotonic()
        if not self._prefers(0):
            return 0
        fired, self._timers = await self._bus.timers.fire_overdue(time.time() - _OVERDUE_SECONDS)
        return fired

    async def _create_queues(self) -> int:
        """Workers with their own accounts cannot create queues, which readiness and autoscalers need."""
        await self._bus.calls.ensure_consumers(self._registered())
        await self._bus.calls.ensure_held_consumers({*self._bus.registry.pools})
        return 0

    def _registered(self) -> set[str]:
        specs = self._bus.registry.pools
        # Every planner also serves its app's fill pool, registered or not.
        return {*specs, *(f"{app}:{FILL}" for app in {spec.app for spec in specs.values()})}

    async def _clean_queues(self) -> int:
        if not self._prefers(0):
            return 0
        bus = self._bus
        queues, last_seq = await bus.calls.backlog()
        count = await self._delete_withdrawn(queues, last_seq)
        await bus.registry.refresh()
        registered = self._registered()
        served = self._cluster.roster.served_within(_CLEANUP_SECONDS)
        count += await bus.calls.remove_retired(registered | served, self._is_wanted)
        # These have calls, and their consumers may have been refused, or removed while they were retired.
        await bus.calls.ensure_consumers(registered.intersection(queues))
        if not bus.embedded:
            await bus.calls.ensure_held_consumers({*bus.registry.pools})
        return count

    def _is_wanted(self, pool: str) -> bool:
        """A registered pool with no worker is only scaled to zero, and an autoscaler reads its consumer."""
        recently = time.time() - _CLEANUP_SECONDS
        return pool in self._bus.registry.pools or self._cluster.served_at(pool) > recently

    async def _delete_withdrawn(self, queues: list[str], last_seq: int) -> int:
        """Withdrawn calls stay queued for a pool that is paused or has no worker, and count as backlog."""
        count, served = 0, {pool for agent in self._cluster.roster.alive() for pool in agent.serves}
        pause_of = self._bus.registry.pause_of
        for pool in (queue for queue in queues if queue not in served or pause_of(queue)):
            by_run: dict[str, set[str] | None] = {}
            # Only up to `last_seq`: a request that was stored after its log was read would look unwanted.
            async for seq, fields in self._bus.calls.queued(pool, up_to=last_seq):
                if not pause_of(pool) and any(pool in agent.serves for agent in self._cluster.roster.alive()):
                    break
                run_id, request = fields.get("run_id"), fields.get("id")
                if fields.get("v") != VERSION or not (isinstance(run_id, str) and isinstance(request, str)):
                    continue
                if run_id not in by_run:
                    by_run = {} if len(by_run) > _REMEMBERED_RUNS else by_run
                    by_run[run_id] = await self._wanted_requests(run_id)
                if (wanted := by_run[run_id]) is not None and request not in wanted:
                    count += await self._bus.calls.delete(seq)
        return count

    async def _wanted_requests(self, run_id: str) -> set[str] | None:
        """The ids of the run's requests that are still to be delivered, or None if that is not known."""
        history = History(self._bus.log, run_id)
        with contextlib.suppress(UnreadableLog):
            if await replay_if_safe(self._bus, history):
                run, consult = history.run, history.run.planning.consult
                fills = (fill.event.request for fill in run.waits.of(Fill).values())
                last_calls = (task.last_call for task in run.tasks.values())
                cancels = (cancel_id(call) for call in last_calls if call and call.cancels)
                return {*run.calls.in_flight, *fills, *cancels, *([consult.request] if consult else [])}
        status = (await self._bus.log.head(run_id))[1]
        return set() if status and status.ended and history.shared.memory else None

    async def _repeat(
        self, what: str, work: Callable[[], Awaitable[int]], interval: Callable[[], float]
    ) -> None:
        while True:
            began, done = time.monotonic(), 0
            with retried(log, what):
                try:
                    # A clock that is far off would have runs deleted and timers fired too soon.
                    done = 0 if self._bus.paused else await work()
                    self._bus.problems.clear(what)
                except (Refused, ConsumerRefused, NotGranted) as error:
                    self._bus.problems.report(what, f"{what} failed and will be retried: {error}")
            ended = time.monotonic()
            # `interval` is called repeatedly, since a new policy may shorten it.
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                idle = min(_IDLE_FACTOR * (ended - began), max(_IDLE_FACTOR * interval(), _MAX_IDLE_SECONDS))
                if time.monotonic() >= ended + max(interval(), 0 if done else idle):
                    break
