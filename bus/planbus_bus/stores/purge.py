"""How a run leaves the store. Each step bears repeating, and leaves word of the next.

First comes its tombstone. Then all else goes but what keeps a latecomer from starting or repeating
anything, and a *grave* takes the place of its entry in the index. When its time is up, nothing is left.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import msgspec

from planbus_bus.encoding.codec import DECODE_ERRORS, Codec, peek_fields
from planbus_bus.stores.claims import Cell, Claims
from planbus_bus.stores.dead_letters import DeadLetters
from planbus_bus.stores.runlog import RunLog, starts_midway, tombstone_in
from planbus_bus.subjects import Subjects, text_of, token
from planbus_bus.transport.jetstream import JetStream, Stored
from planbus_schemas.errors import StorageFull
from planbus_schemas.events import Record, RunDeleted

_PATIENCE_SECONDS = 20
_SKEW_SECONDS = 300
# To an executor, a `once` that some later attempt has begun: it has no value, and must not be run.
_BLANK_ONCE = {"begun": 2**31}


class PendingPurge(NamedTuple):
    run_id: str
    at: float
    #: No call of the run starts later than this.
    not_after: float
    seq: int


class RunPurger:
    def __init__(self, js: JetStream, subjects: Subjects, codec: Codec, aside: DeadLetters) -> None:
        # What is to make room must never wait for room.
        self._js = js = JetStream(js.connection, _PATIENCE_SECONDS)
        self._subjects = subjects
        self._log = RunLog(js, subjects, codec, aside)
        self._claims = Claims(js, subjects, aside)

    async def delete(self, tombstone: Record, after: int) -> None:
        """Delete a run whose log still ends at `after`. With no room for that, as much goes as can."""
        try:
            if await self._log.append(tombstone, after):
                await self.purge(tombstone.run_id)
        except StorageFull:
            if await self.truncate(tombstone.run_id):
                with contextlib.suppress(StorageFull):
                    await self._log.append(tombstone, after)
                    await self.purge(tombstone.run_id)

    async def truncate(self, run_id: str) -> bool:
        """Delete an ended run without writing: its last record stands in for the tombstone, and reads as one.

        False if that record could not be told from a whole log.
        """
        bulk = await self._find([*self._bulk(run_id), self._onces(run_id)])
        last = await self._last(run_id)
        if last is None or not (starts_midway(last) or tombstone_in(last)):
            return False
        await self._purge([("log", last.subject, last.seq - 1)])
        await self._purge(bulk)
        return True

    async def purge(self, run_id: str) -> None:
        """For a run that has been deleted or shed."""
        bulk = await self._find(self._bulk(run_id))
        onces = await self._find([self._onces(run_id)])
        index = await self._find([("run", token(run_id))])
        calls = await self._find([self._calls(run_id)])
        if (last := await self._last(run_id)) is None:
            return
        if (found := tombstone_in(last)) is None:
            async with contextlib.aclosing(self._log.read(run_id)) as records:
                # Not a tuple as the default: for one, Python 3.11's `anext` raises SystemError.
                opening = await anext(records, None)
            first = opening[1] if opening else None
            if first is None or not isinstance(first.events[0], RunDeleted):
                return
            await self._purge(bulk)
            # Under a commit id of its own, or the record that it stands in for would be taken for it.
            await self._log.append(msgspec.structs.replace(first, commit=f"{first.commit}-end"), last.seq)
            return await self.purge(run_id)
        await self._purge([*bulk, ("log", last.subject, last.seq - 1)])
        await self._blank(onces)
        at, event = found
        version, noted = await self._claims.get("grave", run_id)
        if noted != (times := [at, event.not_after]):
            try:
                await self._claims.swap("grave", run_id, value=times, version=version)
            except StorageFull:
                # In a stream that has a limit of its own, only other claims can make way for the grave.
                if time.time() > event.not_after + _SKEW_SECONDS:
                    await self._purge(calls)
                await self._claims.swap("grave", run_id, value=times, version=version)
        await self._purge(index)

    async def _blank(self, onces: list[tuple[str, str, int]]) -> None:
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
        async for stored in self._js.read(
            self._subjects.stream("claim"), self._subjects.under("claim.grave")
        ):
            with contextlib.suppress(*DECODE_ERRORS):
                cell = msgspec.json.decode(stored.data, type=Cell)
                if cell.v == 1 and (run_id := text_of(stored.subject.split(".", 4)[4])):
                    yield PendingPurge(run_id, *msgspec.convert(cell.value, tuple[float, float]), stored.seq)

    async def finish_purge(self, grave: PendingPurge) -> None:
        run = token(grave.run_id)
        guards = self._calls(grave.run_id), self._onces(grave.run_id), ("world", f"write.{run}.>")
        rest = await self._find([*self._bulk(grave.run_id), *guards, ("run", run)])
        reservation = await self._find([("claim", f"run.{run}")])
        last = await self._last(grave.run_id)
        if (found := last and tombstone_in(last)) and found[0] != grave.at:
            await self.purge(grave.run_id)
        elif last and found:
            # The id is free only once the tombstone has gone, and so that goes last.
            await self._purge([*rest, *reservation])
            await self._purge([("log", last.subject, last.seq)])
        await self._purge([("claim", self._subjects.of("claim.grave", grave.run_id), grave.seq)])

    async def purge_fork_lists(self, is_there: Callable[[str], Awaitable[bool]]) -> None:
        """The list of a run's forks serves each of them, and so goes with the last."""
        async for stored in self._js.read(self._subjects.stream("claim"), self._subjects.under("claim.fork")):
            forks = peek_fields(stored.data).get("value")
            for fork in forks if isinstance(forks, list) else ():
                if isinstance(fork, str) and await is_there(fork):
                    break
            else:
                await self._purge([("claim", stored.subject, stored.seq)])

    async def unindex(self, run_id: str) -> None:
        """A thawed router may have listed a run again after it was forgotten."""
        entry = await self._find([("run", token(run_id))])
        if await self._last(run_id) is None:
            await self._purge(entry)

    async def _last(self, run_id: str) -> Stored | None:
        last = await self._js.last(self._subjects.stream("log"), self._subjects.of("log", run_id))
        if last and "commit" not in peek_fields(last.data):
            # Junk on top of a tombstone shares its fate.
            async for stored in self._js.read(self._subjects.stream("log"), last.subject):
                if tombstone_in(stored):
                    await self._js.api(f"STREAM.MSG.DELETE.{self._subjects.stream('log')}", {"seq": last.seq})
                    return await self._last(run_id)
        return last

    def _bulk(self, run_id: str) -> list[tuple[str, str]]:
        run = token(run_id)
        return [
            ("blob", f"{run}.>"),
            ("world", f"fact.{run}.>"),
            ("claim", f"watch.*.{run}"),
            ("claim", f"suspect.{token(run)}"),
            ("timer", f"set.{run}.>"),
            ("question", f"{run}.>"),
        ]

    def _calls(self, run_id: str) -> tuple[str, str]:
        return "claim", f"call.*.{token(run_id)}.>"

    def _onces(self, run_id: str) -> tuple[str, str]:
        return "claim", f"once.*.{token(run_id)}.>"

    async def _find(self, places: list[tuple[str, str]]) -> list[tuple[str, str, int]]:
        """Those that hold anything, each with its last sequence.

        Found before the log is read, these fence a purge: a thawed router cannot hit a later run by that id.
        """
        filters = [(area, f"{self._subjects.root}.{area}.{tail}") for area, tail in places]
        lasts = await asyncio.gather(*(self._js.last(self._subjects.stream(a), each) for a, each in filters))
        return [(*place, last.seq) for place, last in zip(filters, lasts, strict=True) if last]

    async def _purge(self, found: list[tuple[str, str, int]]) -> None:
        await asyncio.gather(
            *(
                self._js.api(
                    f"STREAM.PURGE.{self._subjects.stream(area)}", {"filter": each, "seq": up_to + 1}
                )
                for area, each, up_to in found
                # To the server, a purge below sequence 1 is one with no bound.
                if up_to > 0
            )
        )
