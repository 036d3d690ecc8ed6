"""Backs up a namespace that may be at work. No two streams are read at one instant, so order matters."""

import re
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from planbus.admin.backups.archive import FORMAT, Header, Message, Trailer, writing
from planbus_bus.bus import Bus
from planbus_bus.provisioning.store_format import STORE_FORMAT
from planbus_bus.stores.runlog import starts_midway, tombstone_in
from planbus_bus.subjects import text_of
from planbus_bus.transport.jetstream import Stored
from planbus_schemas.errors import BadInput

_HEADS_AT_ONCE = 500
# Junk may lie on a subject that cannot be published to again.
_SOUND = re.compile(r"[!-~]{1,3000}")


class Contents(NamedTuple):
    runs: int
    #: The world's.
    revision: int
    taken_at: float


async def back_up(bus: Bus, path: Path) -> Contents:
    """Calls, timers and indexes are left out: a restore makes them again from the logs."""
    js, subjects, taken_at = bus.js, bus.subjects, time.time()
    # Whether each run's log was whole when its first record was read.
    runs: dict[str, bool] = {}

    async def read(area: str, under: str, after: int = 0, end: int | None = None) -> AsyncIterator[Stored]:
        end = await js.last_seq(subjects.stream(area)) if end is None else end
        async for stored in js.read(subjects.stream(area), subjects.under(under), after, end):
            if _SOUND.fullmatch(stored.subject):
                yield stored

    with writing(path) as writer:
        count = 0

        async def copy(area: str, under: str, after: int = 0, end: int | None = None) -> int:
            nonlocal count
            async for stored in read(area, under, after, end):
                subject, after, count = stored.subject.split(".", 2)[2], stored.seq, count + 1
                writer.add(Message.of(subject, stored.seq, stored.data))
                if area == "log" and (run_id := text_of(subject.partition(".")[2])) and run_id not in runs:
                    runs[run_id] = not (tombstone_in(stored) or starts_midway(stored))
            return after

        writer.add(Header(FORMAT, STORE_FORMAT, taken_at))
        # A message leaves the inbox only once it is in a log. One that is put off moves by way of the timers.
        for area, under in ("timer", "timer.due"), ("inbox", "part"), ("timer", "timer.due"):
            await copy(area, under)
        # All logs are in one stream, so one sequence cuts parents and children at the same instant.
        await copy("log", "log")
        # What follows is no older than the logs. A blob is stored before whatever names it.
        revision = (await bus.facts.moment(None)).revision
        await copy("world", "world", end=revision)
        kinds = "run", "fork", "call", "once", "grave", "restored", "marks"
        cells = [("claim", f"claim.{kind}") for kind in kinds]
        # A policy is in the history before it leaves the registry.
        for area, under in [*cells, ("registry", "registry"), ("claim", "claim.policy")]:
            # An entry that is replaced meanwhile moves to the end.
            await copy(area, under, await copy(area, under))
        await copy("blob", "blob")
        if not count:
            raise BadInput(
                f'Namespace "{subjects.namespace}" holds nothing to back up. Check --nats and --namespace.'
            )
        deleted = await _deleted_among(bus, list(runs))
        writer.add(Trailer(revision, deleted))
    gone = set(deleted)
    return Contents(sum(whole and run_id not in gone for run_id, whole in runs.items()), revision, taken_at)


async def _deleted_among(bus: Bus, runs: list[str]) -> list[str]:
    """A run's tombstone comes before any of it is erased, so those that have none yet were copied whole."""
    deleted = []
    for start in range(0, len(runs), _HEADS_AT_ONCE):
        heads = await bus.log.heads(page := runs[start : start + _HEADS_AT_ONCE])
        for run_id in page:
            # A log that this planbus cannot read has no head either, and is still there.
            if heads[run_id].deleted if run_id in heads else not (await bus.log.head(run_id))[0]:
                deleted.append(run_id)
    return deleted
