"""Fires run triggers. Every router follows each, and its state's compare-and-swap decides between them.

A run's id follows from what fired, so a firing that is submitted twice is one run. A fact or a message is
submitted before the position passes it. A time is decided in the state first, and submitted from there.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable

import msgspec

from planbus.router.background import partition_for, retried
from planbus.router.trigger_sources import Batch, Sources
from planbus.triggers import control, states
from planbus.triggers.firings import envelope_of
from planbus_bus.bus import Bus
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.messages import Envelope
from planbus_schemas.triggers import Firing, RunTrigger, TriggerState

log = logging.getLogger("planbus.triggers")

POLL_SECONDS = 0.25
_RECONCILE_SECONDS = _RETRY_SECONDS = 5.0
# A router that is not a trigger's preferred one leaves its work alone for this long.
_STANDBY_SECONDS = 2.0
# A position that has passed nothing of interest is stored only this often.
_SAVE_SECONDS = 5.0


class TriggerService:
    def __init__(self, bus: Bus, prefers: Callable[[int], bool]) -> None:
        """`prefers` returns whether this router has the highest priority for a partition."""
        self._bus = bus
        self._prefers = prefers
        self._sources = Sources(bus, POLL_SECONDS)
        self._tasks = Tasks()
        self._followed: set[str] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._tasks.spawn(self._watch())
        self._tasks.spawn(self._keep_reconciling())
        try:
            yield
        finally:
            await self._tasks.cancel()

    async def _watch(self) -> None:
        while not self._bus.closed:
            if declared := self._bus.registry.all_triggers():
                with retried(log, "Reading the triggers"):
                    await self._bus.triggers.refresh()
            for key in sorted(declared.keys() - self._followed):
                self._followed.add(key)
                self._tasks.spawn(self._follow(key))
            await asyncio.sleep(POLL_SECONDS)

    async def _keep_reconciling(self) -> None:
        bus, known, due = self._bus, None, 0.0
        while not bus.closed:
            declared = bus.registry.all_triggers()
            if not bus.paused and (declared != known or time.monotonic() > due):
                with retried(log, "Setting up the triggers"):
                    await bus.registry.refresh()
                    # Most namespaces have no trigger, and then this makes no other request.
                    if bus.registry.triggers:
                        await control.reconcile(bus)
                        await self._trim()
                known, due = declared, time.monotonic() + _RECONCILE_SECONDS
            await asyncio.sleep(POLL_SECONDS)

    async def _trim(self) -> None:
        captures = self._bus.captures
        if not await captures.exists():
            return
        end = (await captures.extent("")).last
        await self._bus.triggers.refresh()
        positions: dict[str, int] = {}
        for state in self._bus.triggers.all().values():
            if state.source and (subject := state.source.subject) and not state.stream:
                positions[subject] = min(state.position, positions.get(subject, end))
        await captures.trim(positions, end)
        if await captures.is_nearly_full():
            log.error("The stream of messages for triggers is filling up. Resume or remove the paused ones.")

    async def _follow(self, key: str) -> None:
        """Each trigger has its own task, so that one whose stream is down holds up no other."""
        bus, (app, _, name) = self._bus, key.partition(":")
        partition = partition_for(key)
        follower = _Follower(bus, self._sources, lambda: self._prefers(partition))
        try:
            while not bus.closed and (trigger := bus.registry.triggers.get(app, {}).get(name)):
                pause = _RETRY_SECONDS
                with retried(log, f"Firing trigger {key}"):
                    pause = 0 if not bus.paused and await follower.step(trigger) else POLL_SECONDS
                await asyncio.sleep(pause)
        finally:
            self._followed.discard(key)


class _Follower:
    """One router's work on one trigger."""

    def __init__(self, bus: Bus, sources: Sources, is_preferred: Callable[[], bool]) -> None:
        self._bus = bus
        self._sources = sources
        self._is_preferred = is_preferred
        self._version = 0
        # Nothing fires between the stored position and this one. `_scanned_in` says what it is a position of.
        self._scanned = 0
        self._scanned_in: object = None
        self._changed_at = self._waiting_since = math.inf
        self._is_active = False

    async def step(self, trigger: RunTrigger) -> bool:
        """Returns whether there may be more to do at once."""
        version, state = self._bus.triggers.cached(trigger.key)
        if state is None or not states.is_set_up(trigger, state):
            return False
        if version != self._version:
            self._note_change(trigger, version, state)
        if not (await self._has_work(trigger, state) and self._may_work()):
            self._is_active = False
            return False
        self._waiting_since = math.inf
        if state.pending:
            self._is_active = await control.submit_pending(self._bus, trigger, version, state)
        else:
            self._is_active = await (self._decide_times if trigger.source.cron else self._read)(
                trigger, state
            )
        return self._is_active

    def _note_change(self, trigger: RunTrigger, version: int, state: TriggerState) -> None:
        scanned_in = state.nonce, trigger.source.kind, state.stream
        self._scanned = max(state.position, self._scanned if scanned_in == self._scanned_in else 0)
        self._version, self._scanned_in = version, scanned_in
        self._changed_at, self._waiting_since = time.monotonic(), math.inf

    async def _is_declared(self, trigger: RunTrigger) -> bool:
        """Reads the registry first: once a service is ready, only its declaration may fire."""
        await self._bus.registry.refresh()
        return self._bus.registry.triggers.get(trigger.app, {}).get(trigger.name) is trigger

    async def _store(self, trigger: RunTrigger, state: TriggerState) -> bool:
        return bool(await self._bus.triggers.swap(trigger.key, state, self._version))

    async def _has_work(self, trigger: RunTrigger, state: TriggerState) -> bool:
        if state.pending or state.paused_by is not None:
            return bool(state.pending)
        if trigger.source.cron:
            return states.is_due(trigger.source, state, time.time())
        return await self._sources.end(trigger, state) > self._scanned or self._is_save_due(state)

    def _is_save_due(self, state: TriggerState) -> bool:
        return self._scanned > state.position and time.monotonic() > self._changed_at + _SAVE_SECONDS

    def _may_work(self) -> bool:
        """The preferred router may be dead, frozen or a command's. One that has taken over goes on."""
        self._waiting_since = min(self._waiting_since, now := time.monotonic())
        return self._is_active or self._is_preferred() or now > self._waiting_since + _STANDBY_SECONDS

    async def _decide_times(self, trigger: RunTrigger, state: TriggerState) -> bool:
        if not await self._is_declared(trigger):
            return True
        runs = states.last_runs(state) if trigger.overlap == "skip" else []
        at_work = [run_id for run_id in runs if await self._is_at_work(run_id)]
        after = states.after_times(trigger, state, time.time(), at_work=next(iter(at_work), None))
        await self._wait_for_storage([envelope_of(trigger, after, firing) for firing in after.pending])
        if (is_stored := await self._store(trigger, after)) and after.skips != state.skips:
            log.warning("Trigger %s skipped a firing. %s", trigger.key, after.skips[-1].reason)
        return is_stored

    async def _wait_for_storage(self, envelopes: list[Envelope]) -> None:
        """Firings pass storage admission as clients' submissions do. Until then they stay in their source."""
        for envelope in envelopes:
            async with self._bus.admission.admitting(len(msgspec.json.encode(envelope))):
                pass

    async def _is_at_work(self, run_id: str) -> bool:
        # In this order, since a submission leaves the inbox only once it is in the log.
        is_submitted = await self._bus.inbox.has_submission(run_id)
        _, status = await self._bus.log.head(run_id)
        return is_submitted if status is None else states.is_at_work(status)

    async def _read(self, trigger: RunTrigger, state: TriggerState) -> bool:
        batch = await self._sources.read(trigger, state, self._scanned)
        if not await self._is_declared(trigger):
            return True
        if not batch.outcomes:
            self._scanned = batch.position
            if not self._is_save_due(state):
                return True
        elif not await self._submit(trigger, state, batch):
            return False
        after = states.after_reading(state, batch.position, batch.outcomes, now := time.time())
        after = states.counted(trigger, after, batch.outcomes, now)
        if (is_stored := await self._store(trigger, after)) and after.paused_by:
            message = "Trigger %s is paused by %s. If its runs are no loop, raise that limit and resume it."
            log.error(message, trigger.key, after.paused_by)
        return is_stored

    async def _submit(self, trigger: RunTrigger, state: TriggerState, batch: Batch) -> bool:
        bus = self._bus
        envelopes = [envelope_of(trigger, state, each) for each in batch.outcomes if isinstance(each, Firing)]
        await self._wait_for_storage(envelopes)
        # That may have taken long, and meanwhile the trigger may have been paused or removed.
        if (await bus.triggers.get(trigger.key)).version != self._version:
            return False
        await bus.store_all([await bus.inbox.message(each) for each in envelopes])
        for letter in batch.dead_letters:
            await bus.dead_letters.put(*letter)
        return True
