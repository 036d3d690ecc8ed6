"""Keeps each run's entry in the ledger in step with its log, and this router's view of all the entries.

A reservation is stored before the record that starts its call, and then the ledger is read to its end. Of two
routers that reserve the same money, at least one therefore sees the other. A settlement is stored after the
record and before the acknowledgement, so whoever takes the run over makes up for one that is missing.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from planbus.history.reader import History
from planbus.policy.budgets import NO_BALANCES, Balances, Cap, Window
from planbus.policy.ledger import Ledger, window_at
from planbus.policy.policy import Policy
from planbus.router.background import retried
from planbus.router.core.balances import still_fits
from planbus.router.usage_entries import entry_of, raised, settled
from planbus.runs.state import Run
from planbus_bus.bus import Bus
from planbus_schemas.budgets import RunUsage
from planbus_schemas.messages import Submit
from planbus_schemas.outcomes import Cost

log = logging.getLogger("planbus.router")

KEPT_DAYS = 93
# A turn is decided on a view of up to this age, since its reservation is checked against a new one.
_FRESH_SECONDS = 0.1
# An entry that has held money for this long is compared with its run's log.
_AUDIT_SECONDS = 5.0
_TIDY_SECONDS = 600.0
# For calls that began before a window did, and for clocks that differ.
_MARGIN_SECONDS = 86_400
_CONFLICT_PAUSE = 0.05
# A router that starts reads a whole window's entries, and its heartbeats must go on meanwhile.
_ENTRIES_AT_ONCE = 256


def _bare(entry: RunUsage) -> RunUsage:
    return replace(entry, at=0.0, records=0)


class LedgerView:
    """It reads nothing until a run has a budget, and then only as far back as the budgets' windows go."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.ledger = Ledger(())
        #: By nonce, the last version and entry that were read or written.
        self.stored: dict[str, tuple[int, RunUsage]] = {}
        # Reservations on their way to the store, which this router's other runs must see at once.
        self._unstored: dict[str, RunUsage] = {}
        self._holding: set[str] = set()
        self._position, self._read_at = 0, -float("inf")
        self._lock = asyncio.Lock()

    def _horizon(self, windows: frozenset[Window]) -> float:
        return min(window_at(each, time.time())[0] for each in windows) - _MARGIN_SECONDS

    async def refresh(self, caps: Sequence[Cap], max_age: float) -> None:
        since, windows = time.monotonic() - max_age, frozenset([cap.window for cap in caps])
        if self._read_at > since and windows <= self.ledger.windows:
            return
        async with self._lock:
            if not windows <= self.ledger.windows:
                windows |= self.ledger.windows
                self._position = await self._bus.usage.position_at(self._horizon(windows))
                self._read_at, earlier, self.ledger = -float("inf"), self.ledger, Ledger(windows)
                for nonce, entry in earlier.entries.items():
                    self.ledger.put(nonce, entry)
            if self._read_at <= since:
                began = time.monotonic()
                async for version, nonce, entry in self._bus.usage.read(self._position):
                    self.note(nonce, version, entry)
                    self._position = version
                    if len(self.stored) % _ENTRIES_AT_ONCE == 0:
                        await asyncio.sleep(0)
                self._read_at = began

    def note(self, nonce: str, version: int, entry: RunUsage) -> None:
        if self.ledger.windows and version > self.stored.get(nonce, (0,))[0]:
            self.stored[nonce] = version, entry
            (self._holding.add if entry.run_id else self._holding.discard)(nonce)
            self.ledger.put(nonce, self._unstored.get(nonce, entry))

    def holding(self) -> list[str]:
        """The nonces of the stored entries that have a reservation or a probe."""
        return list(self._holding)

    def hold(self, nonce: str, entry: RunUsage) -> None:
        self._unstored[nonce] = entry
        self.ledger.put(nonce, entry)

    def release(self, nonce: str) -> None:
        del self._unstored[nonce]
        self.ledger.put(nonce, self.stored.get(nonce, (0, RunUsage()))[1])

    def forget_ended_windows(self) -> None:
        if self.ledger.windows:
            self.ledger.forget_before(self._horizon(self.ledger.windows))
            self.stored = {nonce: each for nonce, each in self.stored.items() if nonce in self.ledger.entries}


class LedgerAccount:
    """One run's entry. Make a new one whenever the run is loaded, as another router may have written it."""

    def __init__(self, bus: Bus, view: LedgerView) -> None:
        self._bus, self._view = bus, view
        self._stored: tuple[int, RunUsage] | None = None
        self._reserved_at = float("inf")

    async def balances(self, run: Run, submission: Submit, policy: Policy) -> Balances:
        """Await nothing between this and `reserve`, or this router's runs may take the same money."""
        return await self._balances(run, submission, policy.caps(submission.principal))

    async def _balances(self, run: Run, submission: Submit, caps: Sequence[Cap]) -> Balances:
        if not caps:
            return NO_BALANCES
        await self._view.refresh(caps, _FRESH_SECONDS)
        return self._view.ledger.balances(caps, submission.principal, run.nonce, time.time())

    def _last(self, run: Run) -> tuple[int, RunUsage]:
        own, seen = self._stored, self._view.stored.get(run.nonce)
        return seen if own and seen and seen[0] > own[0] else own or seen or (0, RunUsage())

    async def _swap(self, run: Run, entry: RunUsage, records: int, version: int) -> bool:
        entry = replace(entry, at=round(time.time(), 3), records=records)
        new = await self._bus.usage.swap(run.nonce, entry, version)
        self._stored = (new, entry) if new else await self._bus.usage.get(run.nonce)
        self._view.note(run.nonce, *self._stored)
        return bool(new)

    async def reserve(self, run: Run, records: int, balances: Balances) -> bool:
        """`run` is ahead of its log by a turn that makes requests. Returns False if that must be dropped."""
        caps, view = [each.cap for each in balances.each], self._view
        entry, (version, before) = entry_of(run, caps, balances), self._last(run)
        if _bare(entry) == _bare(before) or not (entry.run_id or (entry.spending and not before.spending)):
            return True
        view.hold(run.nonce, raised(before, entry, run.id))
        try:
            self._reserved_at = time.monotonic()
            while not await self._swap(
                run, raised(before, entry, run.id), max(records, before.records), version
            ):
                version, before = self._last(run)
        finally:
            view.release(run.nonce)
        assert self._stored
        version = self._stored[0]
        await view.refresh(caps, 0)
        latest = view.ledger.balances(caps, run.submission.principal, run.nonce, time.time())
        if still_fits(run, balances, latest):
            return True
        await self._swap(run, before, before.records, version)
        # Jitter, so that two routers whose reservations conflicted do not conflict again.
        await asyncio.sleep(random.uniform(0, _CONFLICT_PAUSE))
        return False

    async def settle(self, history: History, policy: Policy, *, audit: bool = False) -> None:
        """Store what the log says, unless the entry is of a later turn. An `audit` stores it even then."""
        run = history.run
        caps = policy.caps(run.submission.principal)
        if not (caps or run.usage.spent != Cost() or audit) or not run.nonce:
            return
        audited = self._last(run)[0]
        balances = await self._balances(run, run.submission, caps)
        if time.monotonic() > self._reserved_at + _AUDIT_SECONDS / 2 or not (self._stored or caps):
            # An audit may have removed the reservation of a router that was frozen before its append.
            self._stored, self._reserved_at = await self._bus.usage.get(run.nonce), float("inf")
        is_last = audit or (run.end and not run.calls.in_flight)
        while True:
            version, stored = self._last(run)
            if (entry := entry_of(run, caps, balances)) == _bare(stored):
                return
            entry = settled(stored, entry)
            if _bare(entry) == _bare(stored) or (stored.records > history.records and not is_last):
                return
            if await self._swap(run, entry, history.records, audited if audit else version) or audit:
                return


class Auditor:
    """Releases what a router reserved for a turn that it never stored, or for a run that has been removed."""

    def __init__(self, bus: Bus, view: LedgerView, policy_for: Callable[[Submit], Policy]) -> None:
        self._bus, self._view, self._policy_for = bus, view, policy_for
        # By nonce, the version of the entry and the time of the log's last record when they last agreed.
        self._agreed: dict[str, tuple[int, float | None]] = {}

    async def run(self, is_preferred: Callable[[], bool]) -> None:
        tidied_at = time.monotonic()
        while True:
            await asyncio.sleep(_AUDIT_SECONDS)
            with retried(log, "The audit of reservations"):
                await self.audit()
                if time.monotonic() > tidied_at + _TIDY_SECONDS:
                    tidied_at = time.monotonic()
                    self._view.forget_ended_windows()
                    if is_preferred():
                        await self._bus.usage.remove_before(time.time() - KEPT_DAYS * 86_400)

    async def audit(self) -> None:
        bus, view, old = self._bus, self._view, time.time() - _AUDIT_SECONDS
        if not any(view.stored[nonce][1].at < old for nonce in view.holding()):
            return
        await view.refresh((), 0)
        held = {nonce: each for nonce in view.holding() if (each := view.stored[nonce])[1].at < old}
        heads = await bus.log.heads([entry.run_id or "" for _, entry in held.values()])
        agreed, self._agreed = self._agreed, {}
        for nonce, (version, entry) in held.items():
            head = heads.get(entry.run_id or "")
            if agreed.get(nonce) != (state := (version, head.at if head else None)):
                await self._correct(nonce, version, entry)
            self._agreed[nonce] = state

    async def _correct(self, nonce: str, version: int, entry: RunUsage) -> None:
        history = await History.load(self._bus.log, entry.run_id or "")
        if self._view.stored.get(nonce, (0,))[0] != version:
            return
        if history.run.nonce == nonce and history.run.deleted_by is None:
            policy = self._policy_for(history.run.submission)
            await LedgerAccount(self._bus, self._view).settle(history, policy, audit=True)
        else:
            released = replace(settled(entry, RunUsage()), at=round(time.time(), 3), records=entry.records)
            if new := await self._bus.usage.swap(nonce, released, version):
                self._view.note(nonce, new, released)
