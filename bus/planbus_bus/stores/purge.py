"""Deletes runs. Each step is idempotent, and leaves a record from which the next can be resumed.

First the run gets a tombstone. Then everything is purged except what stops a late message from starting
or repeating a call, and a pending purge (`claim.grave`) replaces its index entry. Later the rest is purged.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import msgspec

from planbus_bus.encoding.codec import DECODE_ERRORS, peek_fields
from planbus_bus.stores.claims import Cell, Claims
from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.runlog import RunLog, starts_midway, tombstone_in
from planbus_bus.stores.threads import Threads
from planbus_bus.subjects import text_of, token
from planbus_bus.transport.api import Stored
from planbus_bus.transport.jetstream import JetStream
from planbus_schemas.errors import StorageFull
from planbus_schemas.events import Record, RunDeleted

_RETRY_SECONDS = 20
_SKEW_SECONDS = 300
# An executor reads this as a `once` that a later attempt has begun: it has no value, and must not be run.
_BLANK_ONCE = {"begun": 2**31}


class PendingPurge(NamedTuple):
    run_id: str
    at: float
    #: No call of the run starts later than this.
    not_after: float
    seq: int


class RunPurger(Component):
    area = "log"

    def __init__(self, context: Context) -> None:
        # With a bounded retry timeout, since what frees storage must never wait for free storage.
        context = context._replace(js=JetStream(context.js.connection, _RETRY_SECONDS))
        super().__init__(context)
        self._log, self._claims, self._threads = RunLog(context), Claims(context), Threads(context)

    async def delete(self, tombstone: Record, after: int) -> None:
        """Delete a run whose log still ends at `after`. If storage is full, truncate it first."""
        try:
            if await self._log.append(tombstone, after):
                await self.purge(tombstone.run_id)
        except StorageFull:
            if await self.truncate(tombstone.run_id):
                with contextlib.suppress(StorageFull):
                    await self._log.append(tombstone, after)
                    await self.purge(tombstone.run_id)

    async def truncate(self, run_id: str) -> bool:
        """Delete an ended run without writing: its last record is kept, and reads as a tombstone.

        False if that record would look like a complete log.
        """
        bulk = await self._find([*self._bulk(run_id), self._claims_of("once", run_id)])
        last = await self._last_record(run_id)
        if last is None or not (starts_midway(last) or tombstone_in(last)):
            return False
        await self._purge([("log", last.subject, last.seq - 1)])
        await self._purge(bulk)
        return True

    async def purge(self, run_id: str) -> None:
        """Purge a run that has a tombstone or was truncated, and leave a pending purge for the rest."""
        bulk = await self._find(self._bulk(run_id))
        onces = await self._find([self._claims_of("once", run_id)])
        index = await self._find(self._index(run_id))
        calls = await self._find([self._claims_of("call", run_id)])
        if (last := await self._last_record(run_id)) is None:
            return
        if (found := tombstone_in(last)) is None:
            async with contextlib.aclosing(self._log.read(run_id)) as records:
                # Not a tuple as the default: for one, Python 3.11's `anext` raises SystemError.
                opening = await anext(records, None)
            first = opening[1] if opening else None
            if first is None or not isinstance(first.events[0], RunDeleted):
                return
            await self._purge(bulk)
            # With a new commit id, or `append` would mistake the last record for this one.
            await self._log.append(msgspec.structs.replace(first, commit=f"{first.commit}-end"), last.seq)
            return await self.purge(run_id)
        await self._threads.purge_run(run_id)
        await self._purge([*bulk, ("log", last.subject, last.seq - 1)])
        await self._blank_onces(onces)
        at, event = found
        version, stored_times = await self._claims.get("grave", run_id)
        if stored_times != (times := [at, event.not_after]):
            try:
                await self._claims.swap("grave", run_id, value=times, version=version)
            except StorageFull:
                # In a stream that has a limit of its own, only purging other claims frees space here.
                if time.time() > event.not_after + _SKEW_SECONDS:
                    await self._purge(calls)
                await self._claims.swap("grave", run_id, value=times, version=version)
        await self._purge(index)

    async def _blank_onces(self, onces: list[tuple[str, str, int]]) -> None:
        """An attempt that timed out or was frozen may outlive its run, and would run a missing `once`."""
        try:
            for area, subject, up_to in onces:
                async for stored in self._js.read(self._subjects.stream(area), subject, 0, up_to):
                    if peek_fields(stored.data).get("value") != _BLANK_ONCE:
                        blank = msgspec.json.encode(Cell(1, secrets.token_hex(8), _BLANK_ONCE))
                        await self._js.swap(stored.subject, blank, stored.seq)
        except StorageFull:
            await self._purge(onces)

    async def pending_purges(self) -> AsyncIterator[PendingPurge]:
        """Oldest first."""
        stream = self._subjects.stream("claim")
        async for stored in self._js.read(stream, self._subjects.under("claim.grave")):
            with contextlib.suppress(*DECODE_ERRORS):
                cell = msgspec.json.decode(stored.data, type=Cell)
                if cell.v == 1 and (run_id := text_of(stored.subject.split(".", 4)[4])):
                    yield PendingPurge(run_id, *msgspec.convert(cell.value, tuple[float, float]), stored.seq)

    async def finish_purge(self, pending: PendingPurge) -> None:
        run_id, run = pending.run_id, token(pending.run_id)
        guards = self._claims_of("call", run_id), self._claims_of("once", run_id), ("world", f"write.{run}.>")
        rest = await self._find([*self._bulk(run_id), *guards, *self._index(run_id)])
        reservation = await self._find([("claim", f"run.{run}")])
        last = await self._last_record(run_id)
        if (found := last and tombstone_in(last)) and found[0] != pending.at:
            await self.purge(run_id)
        elif last and found:
            await self._threads.purge_run(run_id)
            # The id is free only once the tombstone has gone, and so that goes last.
            await self._purge([*rest, *reservation])
            await self._purge([("log", last.subject, last.seq)])
        await self._purge([("claim", self._subjects.of("claim.grave", run_id), pending.seq)])

    async def purge_fork_lists(self, exists: Callable[[str], Awaitable[bool]]) -> None:
        """Each fork of a run uses the list of its forks, so that is purged with the last of them."""
        async for stored in self._js.read(self._subjects.stream("claim"), self._subjects.under("claim.fork")):
            forks = peek_fields(stored.data).get("value")
            for fork in forks if isinstance(forks, list) else ():
                if isinstance(fork, str) and await exists(fork):
                    break
            else:
                await self._purge([("claim", stored.subject, stored.seq)])

    async def unindex(self, run_id: str) -> None:
        """A router that resumed after a pause may have indexed a run again after its final purge."""
        entry = await self._find(self._index(run_id))
        if await self._last_record(run_id) is None:
            await self._purge(entry)

    async def _last_record(self, run_id: str) -> Stored | None:
        last = await self._js.last(self._stream, self._subjects.of("log", run_id))
        if last and "commit" not in peek_fields(last.data):
            # A malformed message after a tombstone is deleted.
            async for stored in self._js.read(self._stream, last.subject):
                if tombstone_in(stored):
                    await self._js.api(f"STREAM.MSG.DELETE.{self._stream}", {"seq": last.seq})
                    return await self._last_record(run_id)
        return last

    def _bulk(self, run_id: str) -> list[tuple[str, str]]:
        """The areas and subject patterns of the data that can be purged at once."""
        run = token(run_id)
        return [
            ("blob", f"{run}.>"),
            ("world", f"fact.{run}.>"),
            ("claim", f"watch.*.{run}"),
            ("claim", f"suspect.{token(run)}"),
            self._claims_of("text", run_id),
            ("claim", f"retry.{run}"),
            ("timer", f"set.{run}.>"),
            ("call", f"@held.*.*.{run}"),
            ("question", f"{run}.>"),
        ]

    def _index(self, run_id: str) -> list[tuple[str, str]]:
        """Store format 1 has nothing after the run in the subject."""
        return [("run", f"{token(run_id)}.>"), ("run", token(run_id))]

    def _claims_of(self, kind: str, run_id: str) -> tuple[str, str]:
        return "claim", f"{kind}.*.{token(run_id)}.>"

    async def _find(self, patterns: list[tuple[str, str]]) -> list[tuple[str, str, int]]:
        """The filters that match any message, each with its last sequence.

        Read before the log, these bound a purge, so that a paused router cannot purge a later run of that id.
        """
        filters = [(area, f"{self._subjects.root}.{area}.{tail}") for area, tail in patterns]
        lasts = await asyncio.gather(*(self._js.last(self._subjects.stream(a), each) for a, each in filters))
        return [(*each, last.seq) for each, last in zip(filters, lasts, strict=True) if last]

    async def _purge(self, found: list[tuple[str, str, int]]) -> None:
        # To the server, a purge below sequence 1 is one with no bound.
        bounded = [(self._subjects.stream(area), each, up_to + 1) for area, each, up_to in found if up_to > 0]
        await asyncio.gather(*(self._js.purge(stream, each, seq=below) for stream, each, below in bounded))
