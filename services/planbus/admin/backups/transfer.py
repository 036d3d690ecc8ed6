"""Fills an empty namespace from a backup. Until that is done, nobody else may open the namespace."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator

import msgspec

from planbus.admin.backups.archive import Archive, Message
from planbus.admin.backups.resuming import resume
from planbus.admin.backups.taking import Contents
from planbus_bus.admin.backup import answering, note_restore
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion
from planbus_bus.messaging.presence import has_responder
from planbus_bus.provisioning.store_format import check_store, mark_restoring
from planbus_bus.provisioning.streams import ensure_streams
from planbus_bus.subjects import text_of
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.messages import Envelope, Submit

log = logging.getLogger("planbus")

_COPIED = ("log", "world", "claim", "registry", "blob")
_QUEUED = ("part", "timer")
_AT_ONCE, _BYTES_AT_ONCE = 256, 4 << 20


async def restore(bus: Bus, archive: Archive, *, final: bool = False) -> Contents:
    """With `final`, nothing ran after the backup, so only the calls that were running are in doubt."""
    async with _alone(bus):
        await _make_way(bus)
        try:
            count = await _fill(bus, archive, final=final)
        except PlanbusError as error:
            raise PlanbusError(
                "The restore broke off, and the namespace stays closed until `planbus restore` succeeds. "
                f"{error}"
            ) from None
        await mark_restoring(bus.js, bus.subjects, under_way=False)
    return Contents(count, archive.trailer.revision, archive.header.taken_at)


@contextlib.asynccontextmanager
async def _alone(bus: Bus) -> AsyncIterator[None]:
    """A second restore would take this one for one that broke off, and clear its work away."""
    subject, namespace = bus.subjects.of("restoring"), bus.subjects.namespace
    await bus.connection.require(f"$JS.API.STREAM.UPDATE.{bus.subjects.stream('registry')}")
    if await has_responder(bus.connection, subject):
        raise BadInput(f'Another restore is filling namespace "{namespace}". Wait for it, or stop it.')
    if await has_responder(bus.connection, bus.subjects.of("rollcall")):
        raise BadInput(
            f'Services are running in namespace "{namespace}". '
            "Stop them first: `planbus agents` lists them. Nothing was restored."
        )
    subscription = await answering(bus.connection, subject)
    try:
        yield
    finally:
        await subscription.close()


async def _fill(bus: Bus, archive: Archive, *, final: bool) -> int:
    restored_from = None if final else archive.header.taken_at
    runs = await _copy(bus, archive, final=final)
    await bus.registry.refresh()
    if restored_from:
        await note_restore(bus.claims, archive.trailer.revision, restored_from)
    # First, so that a true result comes before the word that its call was lost.
    for message in archive.messages():
        if message.subject.partition(".")[0] in _QUEUED:
            await _queue(bus, message, restored_from)
    count, deleted = 0, set(archive.trailer.deleted)
    for run_id in runs:
        count += await resume(bus, run_id, restored_from, time.time(), deleted=run_id in deleted)
    return count


async def _make_way(bus: Bus) -> None:
    js, subjects = bus.js, bus.subjects
    if await check_store(js, subjects, restoring=True):
        # All that is here is from a restore that broke off. The registry's stream carries the mark.
        filled = "log", "world", "claim", "blob", "inbox", "call", "timer", "run", "question"
        for stream in dict.fromkeys(map(subjects.stream, filled)):
            await js.api(f"STREAM.DELETE.{stream}")
        await js.api(f"STREAM.PURGE.{subjects.stream('registry')}")
        return await ensure_streams(js, subjects)
    for area in "log", "world", "inbox":
        if await js.last_seq(subjects.stream(area)):
            raise BadInput(
                f'Namespace "{subjects.namespace}" has been used, and a restore replaces nothing. '
                "Restore into a new --namespace, server or PLANBUS_HOME."
            )
    await mark_restoring(js, subjects, under_way=True)


async def _copy(bus: Bus, archive: Archive, *, final: bool) -> list[str]:
    """Gives the runs, oldest first. A fact's revision is its sequence, so the world's gaps are made again."""
    js, root, world = bus.js, bus.subjects.root, bus.subjects.stream("world")
    gap = Outgoing(bus.subjects.of("world.gap"), b"")
    runs: dict[str, None] = {}
    batch: list[Outgoing] = []
    size = revision = 0

    async def add(message: Outgoing | None) -> None:
        nonlocal batch, size
        if message:
            batch.append(message)
            size += len(message.data)
        if message is None or len(batch) >= _AT_ONCE or size > _BYTES_AT_ONCE:
            await js.store_in_order(batch)
            if gap in batch:
                await js.api(f"STREAM.PURGE.{world}", {"filter": gap.subject})
            batch, size = [], 0

    for message in archive.messages():
        area, _, rest = message.subject.partition(".")
        if area == "world":
            for _ in range(message.seq - revision - 1):
                await add(gap)
            revision = message.seq
        elif area == "log" and (run_id := text_of(rest)):
            runs[run_id] = None
        # Claims that are newer than the logs would be taken for those of other calls with the same numbers.
        if area in _COPIED and (final or not message.subject.startswith("claim.call.")):
            await add(Outgoing(f"{root}.{message.subject}", message.body))
    for _ in range(archive.trailer.revision - revision):
        await add(gap)
    await add(None)
    if await js.last_seq(world) != archive.trailer.revision:
        raise PlanbusError("Someone else wrote to the world meanwhile.")
    return list(runs)


async def _queue(bus: Bus, message: Message, restored_from: float | None) -> None:
    try:
        envelope = await bus.codec.decode(message.body, Envelope)
    except MalformedMessage:
        return
    except UnsupportedVersion as error:
        # Any user can store one, so it must not hold up a restore.
        log.warning("Left out a message on %.200r: %s. A newer planbus restores it.", message.subject, error)
        return
    if not bus.inbox.accepts(envelope):
        return
    if isinstance(envelope.payload, Submit) and restored_from:
        payload = msgspec.structs.replace(envelope.payload, restored_from=restored_from)
        envelope = msgspec.structs.replace(envelope, payload=payload)
    subject, data, headers = await bus.inbox.message(envelope)
    # Permissions vouch for the subject alone, so one whose payload belies it stays junk.
    if message.subject.startswith("timer.") or subject.split(".")[3:] == message.subject.split(".")[2:]:
        await bus.js.store(subject, data, headers)
