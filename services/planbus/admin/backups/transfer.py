"""Writes a namespace to a backup file, and fills an unused namespace from one."""

import time
from pathlib import Path
from typing import NamedTuple

from planbus.admin.backups.archive import FORMAT, Archive, Header, Message, Trailer, writing
from planbus.admin.backups.resume import resume
from planbus_bus.admin import backup
from planbus_bus.bus import Bus
from planbus_bus.provisioning.store_format import STORE_FORMAT
from planbus_schemas.errors import PlanbusError


class Contents(NamedTuple):
    runs: int
    #: The world's revision.
    revision: int
    taken_at: float


async def back_up(bus: Bus, path: Path) -> Contents:
    taken_at = time.time()
    with writing(path) as writer:
        writer.add(Header(FORMAT, STORE_FORMAT, taken_at))
        exported = await backup.export(
            bus, lambda each: writer.add(Message.of(each.subject, each.seq, each.data))
        )
        writer.add(Trailer(exported.revision, exported.deleted))
    return Contents(exported.runs, exported.revision, taken_at)


async def restore(bus: Bus, archive: Archive, *, final: bool = False) -> Contents:
    """With `final`, nothing ran after the backup, so only calls that were running may have taken effect."""
    restored_from = None if final else archive.header.taken_at
    count, deleted = 0, set(archive.trailer.deleted)
    async with backup.restoring(bus):
        try:
            for run_id in await backup.load(bus, archive.messages, archive.trailer.revision, restored_from):
                count += await resume(bus, run_id, restored_from, time.time(), deleted=run_id in deleted)
        except PlanbusError as error:
            raise PlanbusError(
                "The restore was interrupted, and the namespace stays closed until `planbus restore` "
                f"succeeds. {error}"
            ) from None
    return Contents(count, archive.trailer.revision, archive.header.taken_at)
