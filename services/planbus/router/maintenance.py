"""What a router does beside its runs: retention, watching the storage, and tidying the queues."""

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

_LOOK_SECONDS = 0.5
# A round that finds nothing to do is followed by a rest that is this many times as long.
_REST = 20
# One app's short retention has every app's runs looked at, which must not keep a router busy.
_LONGEST_REST = 60
_OVERDUE_SECONDS = 2.0
_TIDY_SECONDS = 5.0
# Parked runs have timers, and so may ended ones. Reading one takes far less than a hundredth of this.
_REST_PER_TIMER = 0.02
_REMEMBERED_RUNS = 1024


class Maintenance:
    def __init__(self, bus: Bus, deployment: ClusterView, prefers: Callable[[int], bool]) -> None:
        """`prefers` says whether this router comes first for a partition."""
        self._bus = bus
        self._deployment = deployment
        self._prefers = prefers
        self._reaper = Reaper(bus, deployment, lambda run: prefers(zlib.crc32(run.encode()) % PARTITIONS))
        self._share = 0.0
        self._timers = 0
        self._full_at = self._timers_seen_at = -math.inf

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = Tasks()
        retention = self._deployment.shortest_retention
        tasks.spawn(
            self._repeat("Retention", self._reaper.reap, lambda: min(retention() / 10, self._longest_rest()))
        )
        tasks.spawn(self._repeat("The look at storage", self._survey, lambda: 2 if self._share else 10))
        tasks.spawn(self._repeat("The clearing of queues", self._tidy_queues, lambda: _TIDY_SECONDS))
        tasks.spawn(self._repeat("The look at timers", self._fire_overdue, self._timer_rest))
        if self._bus.connection.rights.restricted:
            tasks.spawn(self._repeat("The making of queues", self._provide_queues, lambda: 0.5))
        try:
            yield
        finally:
            await tasks.cancel()

    def _longest_rest(self) -> float:
        return 5 if self._share > ADMISSION_SHARE else 600

    def _timer_rest(self) -> float:
        was_full = max(self._full_at, self._bus.js.full_at) > self._timers_seen_at - 2 * _OVERDUE_SECONDS
        return 1 if was_full else max(60, self._timers * _REST_PER_TIMER)

    async def _survey(self) -> int:
        before, self._share = self._share, await self._bus.admission.measure()
        if self._share > 0.95:
            self._full_at = time.monotonic()
        if before <= ADMISSION_SHARE < self._share:
            log.warning("Storage is %.0f%% full, so new runs are refused.", 100 * self._share)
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

    async def _provide_queues(self) -> int:
        """Workers with accounts of their own may not. Without one, none is ready, and no scaler can count."""
        await self._bus.calls.ensure_consumers(self._registered())
        return 0

    def _registered(self) -> set[str]:
        specs = self._bus.registry.pools
        # Any planner fills arguments, registered for it or not.
        return {*specs, *(f"{app}:{FILL}" for app in {spec.app for spec in specs.values()})}

    async def _tidy_queues(self) -> int:
        if not self._prefers(0):
            return 0
        bus = self._bus
        state = (await bus.js.api(f"STREAM.INFO.{bus.subjects.stream('call')}", {"subjects_filter": ">"}))[
            "state"
        ]
        count = await self._clear_calls(state)
        await bus.registry.refresh()
        registered = self._registered()
        served = self._deployment.roster.served_within(_TIDY_SECONDS)
        count += await bus.calls.remove_retired(registered | served, self._is_wanted)
        # Their consumers were refused, or were removed while their pools were retired.
        await bus.calls.ensure_consumers(
            registered.intersection(map(queue_name_of, state.get("subjects") or ()))
        )
        return count

    def _is_wanted(self, pool: str) -> bool:
        """A registered pool that nobody serves is only scaled to zero, and a scaler reads its consumer."""
        return (
            pool in self._bus.registry.pools or self._deployment.served_at(pool) > time.time() - _TIDY_SECONDS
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
        return {pool for agent in self._deployment.roster.alive() for pool in agent.serves}

    def _is_served(self, pool: str) -> bool:
        return any(pool in agent.serves for agent in self._deployment.roster.alive())

    async def _awaited(self, run_id: str) -> set[str] | None:
        """The requests that a run still wants a reply to. None where its log does not say."""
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
                self._bus.connection.problems.report(what, f"{what} must wait: {error}")
            except Exception as error:
                log.warning("%s must wait: %s", what, error, exc_info=not isinstance(error, PlanbusError))
            ended = time.monotonic()
            # The pause is asked for again and again, since a new policy may shorten it.
            while True:
                await asyncio.sleep(_LOOK_SECONDS)
                rest = 0 if done else min(_REST * (ended - began), max(_REST * pause(), _LONGEST_REST))
                if time.monotonic() >= ended + max(pause(), rest):
                    break
