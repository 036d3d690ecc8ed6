"""Copies the messages of a namespace out for a backup, and back in for a restore.

In a backup a subject lacks its `planbus.NAMESPACE.`, so that any namespace can take it.
"""

import contextlib
import itertools
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import NamedTuple, Protocol

import msgspec

from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import DECODE_ERRORS, MalformedMessage, UnsupportedVersion
from planbus_bus.messaging.presence import answering, has_responder
from planbus_bus.provisioning.store_format import check_store, mark_restoring
from planbus_bus.provisioning.streams import ensure_streams
from planbus_bus.stores.claims import Claims
from planbus_bus.stores.fact_codec import home_of
from planbus_bus.stores.runlog import starts_midway, tombstone_in
from planbus_bus.subjects import text_of
from planbus_bus.transport.api import Stored
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.messages import Envelope, Submit

log = logging.getLogger("planbus")

# A malformed message may be stored on a subject that cannot be published to again.
_VALID_SUBJECT = re.compile(r"[!-~]{1,3000}")
# A trigger's message has the user's subject in its own, which need not be ASCII.
_VALID_CAPTURE = re.compile(rf"{_VALID_SUBJECT.pattern}|\S{{1,750}}")
_COPIED = ("log", "world", "claim", "registry", "blob")
_REQUEUED = ("part", "timer")
_WRITES_AT_ONCE, _BYTES_AT_ONCE = 256, 4 << 20
# Half the time for which a version outlasts its replacement.
_WORLD_PASS_SECONDS, _WORLD_PASSES = 30.0, 10
_RESTORE_CELL = "restored", "world"
_CAPTURE_GAP = "trigger.gap"


class Exported(NamedTuple):
    #: How many runs were copied in full.
    runs: int
    #: The runs that were deleted before the export ended, and so may be incomplete.
    deleted: list[str]
    #: The world's revision.
    revision: int


class Archived(Protocol):
    subject: str
    seq: int

    @property
    def body(self) -> bytes: ...


async def export(bus: Bus, write: Callable[[Stored], None]) -> Exported:
    """The namespace may be in use, and no two streams are read at one instant, so the order matters.

    Calls, set timers and indexes are left out: a restore rebuilds them from the logs.
    """
    js, subjects, count = bus.js, bus.subjects, 0
    # Whether each run's log was complete when its first record was read.
    runs: dict[str, bool] = {}
    fact_blobs: set[str] = set()

    async def copy(area: str, under: str, after: int = 0, end: int | None = None) -> int:
        nonlocal count
        end = await js.last_seq(subjects.stream(area)) if end is None else end
        async for stored in js.read(subjects.stream(area), subjects.under(under), after, end):
            if area == "blob" and f"{stored.subject.rpartition('.')[0]}.*" in fact_blobs:
                continue
            if area == "world" and not await _copy_blobs(bus, stored, fact_blobs, write):
                continue
            if (_VALID_CAPTURE if area == "trigger" else _VALID_SUBJECT).fullmatch(stored.subject):
                subject, after, count = stored.subject.split(".", 2)[2], stored.seq, count + 1
                write(Stored(subject, stored.seq, stored.data))
                if area == "log" and (run_id := text_of(subject.partition(".")[2])) and run_id not in runs:
                    runs[run_id] = not (tombstone_in(stored) or starts_midway(stored))
        return after

    # A trigger's messages outlast its position, which passes a firing only once that is in the inbox.
    captured = await copy("trigger", "trigger") if await bus.captures.exists() else 0
    await copy("claim", "claim.trigger", await copy("claim", "claim.trigger"))
    # A message leaves the inbox only once it is in a log. A deferred one moves by way of the timers.
    for area, under in ("timer", "timer.due"), ("inbox", "part"), ("timer", "timer.due"):
        await copy(area, under)
    # A transcript must be no newer than the logs, from which a restore completes it.
    await copy("claim", "claim.thread")
    # All logs are in one stream, so one sequence cuts parents and children at the same instant.
    await copy("log", "log")
    # What follows is no older than the logs. A blob is stored before any message that refers to it.
    revision = 0
    # A key's `keep` may remove its version meanwhile, so the writes that replaced it are copied too.
    for _ in range(_WORLD_PASSES):
        began, after, revision = time.monotonic(), revision, (await bus.facts.moment(None)).revision
        await copy("world", "world", after, revision)
        if time.monotonic() - began < _WORLD_PASS_SECONDS:
            break
    if await bus.captures.exists():
        # Its sequences name runs, so the restored stream must go on from one that no log here has seen.
        end = (await bus.captures.extent("")).last
        if await copy("trigger", "trigger", captured, end) < end:
            write(Stored(_CAPTURE_GAP, end, b""))
    kinds = ["run", "fork", "call", "once", "grave", "restored", "marks", "message"]
    kinds += "token", "retry", "erasure", "erased", "usage"
    cells = [("claim", f"claim.{kind}") for kind in kinds]
    # A policy is in the history before it leaves the registry.
    for area, under in [*cells, ("registry", "registry"), ("claim", "claim.policy")]:
        # Twice, since an entry that is replaced meanwhile moves to the end of its stream.
        await copy(area, under, await copy(area, under))
    await copy("blob", "blob")
    if not count:
        raise BadInput(f'Namespace "{bus.namespace}" holds nothing to back up. Check --nats and --namespace.')
    deleted = await _deleted_among(bus, list(runs))
    return Exported(sum(runs.values()) - sum(runs[run_id] for run_id in deleted), deleted, revision)


async def _copy_blobs(bus: Bus, message: Stored, copied: set[str], write: Callable[[Stored], None]) -> bool:
    """A fact's blobs are copied with it, since a purge may take both. False if it was purged."""
    is_fact = message.subject.split(".")[3] == "fact"
    if not (is_fact and b'"blobs":' in message.data and (opened := bus.facts.codec.open(message))):
        return True
    blobs = {bus.blobs.chunks(home_of(opened.fact, each), each) for each in opened.entry.blobs.values()}
    chunks = [it for each in blobs - copied async for it in bus.js.read(bus.subjects.stream("blob"), each)]
    # A version is removed before its blobs are.
    if await bus.facts.purger.version_at(message.seq) is None:
        return False
    for chunk in chunks:
        if _VALID_SUBJECT.fullmatch(chunk.subject):
            write(Stored(chunk.subject.split(".", 2)[2], chunk.seq, chunk.data))
    copied |= blobs
    return True


async def _deleted_among(bus: Bus, runs: list[str]) -> list[str]:
    """A run gets its tombstone before any of it is purged, so those that have none were copied in full."""
    heads = await bus.log.heads(runs)
    return [
        run_id
        for run_id in runs
        # A log that this version cannot read has no head either, but it still exists.
        if (heads[run_id].deleted if run_id in heads else not (await bus.log.head(run_id))[0])
    ]


@contextlib.asynccontextmanager
async def restoring(bus: Bus) -> AsyncIterator[None]:
    """Close an unused namespace to all other processes, and open it again only if the block succeeds."""
    connection, subject = bus.connection, bus.subjects.of("restoring")
    await connection.require(f"$JS.API.STREAM.UPDATE.{bus.subjects.stream('registry')}")
    if await has_responder(connection, subject):
        raise BadInput(f'Another restore is filling namespace "{bus.namespace}". Wait for it, or stop it.')
    if await has_responder(connection, bus.subjects.of("rollcall")):
        raise BadInput(
            f'Services are running in namespace "{bus.namespace}". '
            "Stop them first: `planbus agents` lists them. Nothing was restored."
        )
    # Otherwise a second restore would treat this one as interrupted, and delete its work.
    subscription = await answering(connection, subject)
    try:
        await _prepare(bus)
        yield
        await mark_restoring(bus.js, bus.subjects, under_way=False)
    finally:
        await subscription.close()


async def _prepare(bus: Bus) -> None:
    js, subjects = bus.js, bus.subjects
    if await check_store(js, subjects, restoring=True):
        # Everything here is from an interrupted restore. The registry's stream stays, as it has the mark.
        filled = "log", "world", "claim", "blob", "inbox", "call", "timer", "run", "question"
        for stream in dict.fromkeys(map(subjects.stream, filled)):
            await js.api(f"STREAM.DELETE.{stream}")
        await js.api(f"STREAM.PURGE.{subjects.stream('registry')}")
        await bus.captures.delete()
        return await ensure_streams(js, subjects)
    for area in "log", "world", "inbox":
        if await js.last_seq(subjects.stream(area)):
            raise BadInput(
                f'Namespace "{bus.namespace}" has been used, and a restore replaces nothing. '
                "Restore into a new --namespace, server or PLANBUS_HOME."
            )
    await mark_restoring(js, subjects, under_way=True)
    await bus.captures.delete()


async def load(
    bus: Bus, messages: Callable[[], Iterable[Archived]], revision: int, taken_at: float | None
) -> list[str]:
    """Store a backup's messages, and return its runs, oldest first.

    `taken_at` is None for a final backup, after which nothing ran.
    """
    runs = await _copy(bus, messages(), revision, taken_at)
    await _copy_captured(bus, messages())
    await bus.registry.refresh()
    if taken_at:
        await _mark_triggers(bus, taken_at)
        version, _ = await bus.claims.get(*_RESTORE_CELL)
        await bus.claims.swap(*_RESTORE_CELL, value=[revision, taken_at], version=version)
    # Before the runs resume, so that a real result arrives before the report that its call was lost.
    for message in messages():
        if message.subject.partition(".")[0] in _REQUEUED:
            await _requeue(bus, message, taken_at)
    return runs


async def _copy(
    bus: Bus, messages: Iterable[Archived], last_revision: int, taken_at: float | None
) -> list[str]:
    js, root, world = bus.js, bus.subjects.root, bus.subjects.stream("world")
    # A fact's revision is its sequence, so the gaps in the world's stream are recreated.
    gap = Outgoing(bus.subjects.of("world.gap"), b"")
    runs: dict[str, None] = {}
    batch: list[Outgoing] = []
    size = revision = 0

    async def add(message: Outgoing | None) -> None:
        nonlocal batch, size
        if message:
            batch.append(message)
            size += len(message.data)
        if message is None or len(batch) >= _WRITES_AT_ONCE or size > _BYTES_AT_ONCE:
            await js.store_in_order(batch)
            if gap in batch:
                await js.purge(world, gap.subject)
            batch, size = [], 0

    for message in messages:
        area, _, rest = message.subject.partition(".")
        if area == "world":
            for _ in range(message.seq - revision - 1):
                await add(gap)
            revision = message.seq
        elif area == "log" and (run_id := text_of(rest)):
            runs[run_id] = None
        # Claims that are newer than the logs would be taken for those of other calls with the same numbers.
        if area in _COPIED and not (taken_at and message.subject.startswith("claim.call.")):
            is_post = taken_at and message.subject.startswith("claim.message.")
            body = _marked_restored(message.body, taken_at) if is_post else message.body
            await add(Outgoing(f"{root}.{message.subject}", body))
    for _ in range(last_revision - revision):
        await add(gap)
    await add(None)
    if await js.last_seq(world) != last_revision:
        raise PlanbusError("Someone else wrote to the world meanwhile.")
    return list(runs)


async def _copy_captured(bus: Bus, messages: Iterable[Archived]) -> None:
    """At their old sequences. The stream takes the triggers' subjects once a service sets those up."""
    root, batch, size, last = bus.subjects.root, list[Outgoing](), 0, 0
    for message in (each for each in messages if each.subject.startswith("trigger.")):
        if not last:
            await bus.captures.create(first_seq=message.seq)
        gaps = itertools.repeat(Outgoing(f"{root}.{_CAPTURE_GAP}", b""), last and message.seq - last - 1)
        for each in itertools.chain(gaps, [Outgoing(f"{root}.{message.subject}", message.body)]):
            batch.append(each)
            if (size := size + len(each.data)) > _BYTES_AT_ONCE or len(batch) >= _WRITES_AT_ONCE:
                await _store_captured(bus, batch)
                batch, size = [], 0
        last = message.seq
    if batch:
        await _store_captured(bus, batch)


async def _store_captured(bus: Bus, batch: list[Outgoing]) -> None:
    await bus.js.store_in_order(batch)
    await bus.js.purge(bus.subjects.stream("trigger"), f"{bus.subjects.root}.{_CAPTURE_GAP}")


async def _mark_triggers(bus: Bus, taken_at: float) -> None:
    await bus.triggers.refresh()
    for key, state in bus.triggers.all().items():
        marked = msgspec.structs.replace(state, restored_from=taken_at, restored_through=None)
        await bus.triggers.swap(key, marked, bus.triggers.cached(key).version)


def _marked_restored(post: bytes, taken_at: float | None) -> bytes:
    """A message that no restored log has may have started a run after the backup."""
    with contextlib.suppress(*DECODE_ERRORS, LookupError, TypeError, AttributeError):
        document = msgspec.json.decode(post)
        document.get("spilled", document)["payload"]["restored_from"] = taken_at
        return msgspec.json.encode(document)
    return post


async def _requeue(bus: Bus, message: Archived, taken_at: float | None) -> None:
    try:
        envelope = await bus.codec.decode(message.body, Envelope)
    except MalformedMessage:
        return
    except UnsupportedVersion as error:
        # Any user can store one, so it must not stop a restore.
        log.warning("Left out a message on %.200r: %s. A newer planbus restores it.", message.subject, error)
        return
    if not bus.inbox.accepts(envelope):
        return
    if isinstance(envelope.payload, Submit) and taken_at:
        payload = msgspec.structs.replace(envelope.payload, restored_from=taken_at)
        envelope = msgspec.structs.replace(envelope, payload=payload)
    subject, data, headers = await bus.inbox.message(envelope)
    # Permissions check only the subject, so a message whose payload contradicts its subject is dropped.
    if message.subject.startswith("timer.") or subject.split(".")[3:] == message.subject.split(".")[2:]:
        await bus.js.store(subject, data, headers)


async def restored_from(claims: Claims, revision: int) -> float | None:
    """The time of the backup that a revision came from, if any. The runs it triggered may have run before."""
    with contextlib.suppress(msgspec.ValidationError):
        last, taken_at = msgspec.convert((await claims.get(*_RESTORE_CELL))[1], tuple[int, float])
        return taken_at if revision <= last else None
    return None
