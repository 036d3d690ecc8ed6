"""Carries out an erasure. Every step is idempotent, so a client and routers may all work on one at once.

A run is marked before anything of it is removed. A tool that outlives its run can store more, so routers
go over the marked runs again, at doubling intervals, until their tombstones have gone.
"""

import asyncio
import contextlib
import secrets
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from planbus.history.reader import History
from planbus.router.background import concurrently
from planbus.router.erasure.search import AT_ONCE, SKEW_SECONDS, Origin, Search
from planbus.router.memory import replay_if_safe
from planbus.router.retention import tombstone_of
from planbus.runs.state import Run
from planbus_bus.admin.erasures import Erasures, Order, key_of
from planbus_bus.bus import Bus
from planbus_bus.stores.fact_codec import key_hash
from planbus_bus.stores.inbox import CLIENT, ROUTER
from planbus_bus.stores.runlog import Head, UnreadableLog
from planbus_schemas import messages as m
from planbus_schemas.codes import RunStatus
from planbus_schemas.events import RunEnded

BY = "an erasure"
#: How soon routers take up an erasure that has begun, and first go over one that has finished.
RESUME_SECONDS = 5.0
_UNFINISHED_SECONDS, _MAX_INTERVAL = 60.0, 86_400.0
# How long an ended run is given for its last results, which report their cost.
_LAST_RESULTS_SECONDS = 5.0
_POLL_SECONDS = 0.1
# For how long a run's calls are assumed able to start, if its log cannot be replayed.
_UNKNOWN_SECONDS = 7 * 86_400


@dataclass
class ErasureProgress:
    """What one attempt has found and done."""

    runs: set[str] = field(default_factory=set)
    threads: set[str] = field(default_factory=set)
    purged_keys: int = 0
    #: The runs that have not ended.
    left: set[str] = field(default_factory=set)
    shared_keys: list[str] = field(default_factory=list)
    for_facts: dict[str, Origin] = field(default_factory=dict)


async def resume_due(bus: Bus) -> int:
    """For a router. Returns the number of erasures that it went on with."""
    due = [(version, order) async for version, order in Erasures(bus).all() if order.due <= time.time()]
    for version, order in due:
        await Eraser(bus, order, version).run(_LAST_RESULTS_SECONDS)
    return len(due)


class Eraser:
    def __init__(self, bus: Bus, order: Order, version: int) -> None:
        self._bus, self._order, self._version = bus, order, version
        self._store, self._search = Erasures(bus), Search(bus, order)
        self._progress = ErasureProgress()
        # By run, whether it has had its tombstone.
        self._marks: dict[str, bool] = {}
        self._cancelled: set[str] = set()
        self._searched_at, self._revision = order.searched_at, order.revision

    async def run(self, seconds: float) -> ErasureProgress:
        """`seconds` bounds the wait for live runs, and the search for new ones."""
        progress, deadline = self._progress, time.monotonic() + seconds
        self._marks = await marked_runs(self._bus, self._order, forget=True)
        progress.runs |= self._undeleted()
        await self._find()
        # Another process may have marked and deleted runs before the search could see them.
        self._marks = await marked_runs(self._bus, self._order, forget=True) | self._marks
        while True:
            await self._delete_runs(deadline)
            await self._sweep()
            if not await self._find() or time.monotonic() > deadline:
                break
        progress.left = self._undeleted()
        progress.shared_keys = await remaining_keys(self._bus, self._order, forget=True)
        await self._save()
        return progress

    def _undeleted(self) -> set[str]:
        return {run_id for run_id, deleted in self._marks.items() if not deleted}

    async def _find(self) -> bool:
        """Marks the runs that are new, and returns whether there were any."""
        began, since = time.time(), self._searched_at and self._searched_at - SKEW_SECONDS
        found = await self._search.runs(self._marks, since, by_principal=self._order.searched_at is None)
        ids = [*{*found.runs, *found.unstarted} - self._undeleted()]
        heads = await self._bus.log.heads(ids)
        new = [each for each in ids if not (each in self._marks and each in heads and heads[each].deleted)]
        await concurrently(lambda run_id: self._mark(run_id, deleted=False), new, AT_ONCE)
        # Before any cancel, after which a thread's waiting message would start another run.
        await concurrently(self._store.delete, found.messages, AT_ONCE)
        progress = self._progress
        progress.runs |= found.runs.intersection(new)
        progress.threads |= found.threads
        progress.for_facts |= {origin.run_id: origin for origin in found.for_facts}
        self._searched_at, self._revision = began, 0 if new else self._revision
        return bool(new)

    async def _mark(self, run_id: str, *, deleted: bool) -> None:
        await self._store.mark(self._order, "run", run_id, deleted)
        self._marks[run_id] = deleted

    async def _delete_runs(self, deadline: float) -> None:
        while ids := sorted(self._undeleted()):
            heads = await self._bus.log.heads(ids)
            await concurrently(lambda run_id: self._advance(run_id, heads.get(run_id)), ids, AT_ONCE)  # noqa: B023
            if not (left := self._undeleted()) or time.monotonic() > deadline:
                return
            only_live = all(each in heads and not heads[each].ended for each in left)
            if only_live and not await self._bus.has_router():
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _advance(self, run_id: str, head: Head | None) -> None:
        if head and not head.ended:
            return await self._cancel(run_id)
        if not (head and head.deleted):
            await self._delete(run_id)
            head = (await self._bus.log.heads([run_id])).get(run_id)
        if head and head.deleted:
            await self._mark(run_id, deleted=True)

    async def _cancel(self, run_id: str) -> None:
        """A child is left to its parent, which would otherwise plan around its failure."""
        bus = self._bus
        if run_id in self._cancelled:
            return
        parent = await self._search.parent_of(run_id)
        if (
            parent
            and parent in self._marks
            and (status := (await bus.log.head(parent))[1])
            and not status.ended
        ):
            return
        if not await anext(bus.inbox.pending("cancel", run_id), None):
            name, cancel = secrets.token_hex(12), m.Cancel(by=BY)
            await bus.inbox.send(
                m.wrap(cancel, id=name, sender=CLIENT, to=ROUTER, trace_id="", run_id=run_id)
            )
        self._cancelled.add(run_id)

    async def _delete(self, run_id: str) -> None:
        """A run with no log gets a tombstone too, so that a submission on its way starts nothing."""
        bus, history, now = self._bus, History(self._bus.log, run_id), time.time()
        seq, status = await bus.log.head(run_id)
        run = Run(run_id, end=RunEnded(status=status or RunStatus.CANCELLED))
        if status:
            if not status.ended:
                return
            run.calls.not_after = now + _UNKNOWN_SECONDS
            with contextlib.suppress(UnreadableLog):
                if await replay_if_safe(bus, history) and history.last:
                    run, seq = history.run, history.seq
                    # While a message is unacknowledged, the commands of the last record may be unsent.
                    waiting = await anext(bus.inbox.pending(None, run_id), None)
                    if (waiting or run.calls.in_flight) and abs(
                        now - history.last.at
                    ) < _LAST_RESULTS_SECONDS:
                        return
        if run.deleted_by is None:
            await bus.purger.delete(tombstone_of(run, BY, now), seq)
        else:
            # A run that was truncated reads as deleted, and has no tombstone yet.
            await bus.purger.purge(run_id)

    async def _sweep(self) -> None:
        """Removes what deleting a run leaves, and what has been stored for the deleted runs since."""
        bus, store, order = self._bus, self._store, self._order
        heads = await bus.log.heads(ids := [run_id for run_id, deleted in self._marks.items() if deleted])
        deleted = {run_id for run_id, head in heads.items() if head.deleted}

        async def purge(run_id: str) -> None:
            await store.purge_messages(run_id)
            await bus.purger.purge(run_id)

        await store.purge_calls(deleted)
        await concurrently(purge, deleted, AT_ONCE)
        await self._sweep_world()
        await self._forget_skips()
        letters = [each async for each in store.dead_letters()]
        # Nothing says any more whose a deleted run was, so the dead letters of all such runs go.
        others = await bus.log.heads([*{letter.run_id for _, letter in letters if letter.run_id}])
        for message, letter in letters:
            head, key = others.get(letter.run_id or ""), key_of(letter)
            if (head.deleted if head else letter.run_id in self._marks) or (
                key is not None and order.purges_through(key) is not None
            ):
                await store.delete(message)
        for run_id in set(ids) - deleted:
            await store.unmark(order, "run", run_id)
            del self._marks[run_id]

    async def _sweep_world(self) -> None:
        facts, revision = self._bus.facts, await self._bus.facts.revision()
        if self._marks or self._order.prefixes:
            purged, remaining = await self._search.shared_keys(self._marks, self._revision)
            for key, version in remaining.items():
                await self._store.mark(self._order, "key", key_hash(key), version.revision)
            if self._undeleted():
                # An undo may still need the keys.
                return
            await facts.purger.purge_keys(None, purged)
            self._progress.purged_keys += sum(version.opened is not None for version in purged)
        self._revision = revision

    async def _forget_skips(self) -> None:
        """A trigger's last skips quote the keys that it did not fire on."""
        triggers, order = self._bus.triggers, self._order
        await triggers.refresh()
        for name in triggers.all():
            version, state = triggers.cached(name)
            while state and state.source and state.source.fact:
                kept = [s for s in state.skips if s.key is None or order.purges_through(s.key) is None]
                if kept == state.skips or await triggers.swap(name, replace(state, skips=kept), version):
                    break
                version, state = await triggers.get(name)

    async def _save(self) -> None:
        """A conflict means that the erasure was ordered again, or that another process got as far."""
        order, now = self._order, time.time()
        if not (self._marks or self._progress.shared_keys):
            return await self._store.remove(order, self._version)
        longest = _UNFINISHED_SECONDS if self._progress.left else _MAX_INTERVAL
        due = now + min(max(now - order.at, RESUME_SECONDS), longest)
        later = replace(order, due=due, searched_at=self._searched_at, revision=self._revision)
        await self._store.swap(later, self._version)


async def free_storage(bus: Bus, order: Order) -> None:
    """Truncates the principal's ended runs, which needs no write."""

    async def truncate(run_id: str) -> None:
        # Otherwise only its log says whose it is, and no search would find the rest of it.
        if await Erasures(bus).has_indexed_principal(run_id):
            await bus.purger.truncate(run_id)

    async for page in bus.indexes.newest_runs():
        runs = [run for _, run in page if order.covers(run.principal)]
        heads = await bus.log.heads([each for run in runs for each in (run.run_id, run.parent) if each])
        live = {run_id for run_id, head in heads.items() if not head.ended}
        ended = (run.run_id for run in runs if live.isdisjoint((run.run_id, run.parent)))
        await concurrently(truncate, ended, AT_ONCE)


async def marked_runs(bus: Bus, order: Order, *, forget: bool) -> dict[str, bool]:
    """Whether each has had its tombstone. An id that another run has taken since then is left out."""
    marks = await (store := Erasures(bus)).marks(order, "run")
    heads = await bus.log.heads([run_id for run_id, deleted in marks.items() if deleted])
    for run_id in (run_id for run_id, head in heads.items() if not head.deleted):
        del marks[run_id]
        if forget:
            await store.unmark(order, "run", run_id)
    return marks


async def remaining_keys(bus: Bus, order: Order, *, forget: bool) -> list[str]:
    """The shared keys that still have a version which an erased run wrote."""
    store, keys = Erasures(bus), []
    for name, revision in (await store.marks(order, "key")).items():
        if isinstance(revision, int) and (opened := await bus.facts.purger.version_at(revision)):
            keys.append(opened.fact.key)
        elif forget:
            await store.unmark(order, "key", name)
    return sorted(keys)
