"""Deletes expired runs. All progress is in the store, so any router may take over."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable

from planbus.history.reader import History, first_record
from planbus.router.background import concurrently
from planbus.router.cluster_view import MAX_GRACE, ClusterView
from planbus.router.memory import MemoryBudget
from planbus.runs.state import Run
from planbus_bus.bus import Bus
from planbus_bus.stores.runlog import Head, UnreadableLog
from planbus_schemas.errors import StorageFull
from planbus_schemas.events import FORMAT, Record, RunDeleted, RunStarted

_AT_ONCE = 8


def _is_at_rest(run: Run, now: float) -> bool:
    """Whether the run has ended, and no late result can still arrive."""
    late = (call.not_after + call.timeout for _, call, _ in run.effects.late.values())
    return bool(run.end) and not run.calls.in_flight and all(now > deadline for deadline in late)


def tombstone_of(run: Run, by: str, now: float) -> Record:
    return Record(
        v=FORMAT,
        commit=secrets.token_hex(8),
        run_id=run.id,
        trace_id=run.trace_id,
        at=now,
        status=run.status,
        events=[RunDeleted(by=by, not_after=run.calls.not_after)],
    )


class Reaper:
    def __init__(self, bus: Bus, cluster: ClusterView, mine: Callable[[str], bool]) -> None:
        """`mine` only divides the work between routers. Two that take the same run do no harm."""
        self._bus = bus
        self._memory = MemoryBudget()
        self._cluster = cluster
        self._mine = mine

    async def reap(self) -> int:
        """Does one round, and returns the number of runs that it deleted or purged."""
        # The notification of a new policy may have been lost.
        await self._bus.registry.refresh()
        deleted, purged = await self._delete_due(), await self._purge_due()
        if purged:
            await self._bus.purger.purge_fork_lists(self._exists)
        return deleted + purged

    async def _exists(self, run_id: str) -> bool:
        # The inbox first: a submission leaves it only once it is in the log.
        return await self._bus.inbox.has_submission(run_id) or bool((await self._bus.log.head(run_id))[0])

    async def _delete_due(self) -> int:
        # A run ends after it starts, so the index need only be read up to here.
        count, cutoff = 0, time.time() - self._cluster.shortest_retention()
        async for page in self._bus.indexes.started_before(cutoff):
            heads = await self._bus.log.heads(mine := [run_id for run_id in page if self._mine(run_id)])
            due = (
                (run_id, head)
                for run_id in mine
                if (head := heads.get(run_id)) is None or head.deleted or (head.ended and head.at < cutoff)
            )
            count += sum(await concurrently(lambda each: self._retire(*each), due, _AT_ONCE))
        return count

    async def _retire(self, run_id: str, head: Head | None) -> bool:
        bus = self._bus
        # Neither error may stop the round before it reaches later runs.
        with contextlib.suppress(UnreadableLog, StorageFull):
            if head is None:
                await bus.purger.unindex(run_id)
            elif head.deleted or (start := await self._start_of(run_id)) is None:
                await bus.purger.purge(run_id)
            else:
                return await self._delete(run_id, start, head)
        return False

    async def _start_of(self, run_id: str) -> tuple[float, RunStarted] | None:
        """The time and event of the run's start. None for a run that is deleted or purged."""
        with self._memory.reading() as shared:
            first = await first_record(self._bus.log, run_id, shared)
        return (first.at, event) if first and isinstance(event := first.events[0], RunStarted) else None

    async def _delete(self, run_id: str, first: tuple[float, RunStarted], head: Head) -> bool:
        bus, now = self._bus, time.time()
        cluster, started_at, submission = self._cluster, first[0], first[1].submission
        retention = max(cluster.retention_of(submission), cluster.earlier_retention(submission, started_at))
        parent = submission.parent
        if head.at > now - retention or (parent and await self._start_of(parent.run_id)):
            return False
        with self._memory.reading() as shared:
            history = await History.load(bus.log, run_id, shared)
        run = history.run
        # `wait --policy` may have given it a policy since it started.
        retention = max(retention, cluster.retention_of(run.submission))
        expired = history.last is not None and history.last.at <= now - retention
        if run.deleted_by is not None or not (expired and _is_at_rest(run, now)):
            return False
        # While a message is unacknowledged, the commands of the last record may be unsent.
        if await anext(bus.inbox.pending(None, run_id), None):
            return False
        # Purges are timed by the shortest retention of all, which may be another app's.
        if (longer := min(retention, MAX_GRACE) - cluster.grace()) > 0:
            run.calls.not_after = max(run.calls.not_after, now) + longer
        await bus.purger.delete(tombstone_of(run, "retention", now), history.seq)
        return True

    async def _purge_due(self) -> int:
        cutoff, due, count = time.time() - self._cluster.grace(), [], 0
        async for purge in self._bus.purger.pending_purges():
            if purge.at > cutoff:
                break
            if purge.not_after < cutoff and self._mine(purge.run_id):
                due.append(purge)
            if len(due) == _AT_ONCE:
                count += len(await asyncio.gather(*map(self._bus.purger.finish_purge, due)))
                due = []
        return count + len(await asyncio.gather(*map(self._bus.purger.finish_purge, due)))
