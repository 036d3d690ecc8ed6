"""Large values, stored once per run under their content hash."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from planbus_bus.subjects import Subjects
from planbus_bus.transport.api import Refused
from planbus_bus.transport.jetstream import JetStream

CHUNK = 256 << 10
_CHUNKS_AT_ONCE = 16
# The calls of a `for_each` often share a large argument, which should cross the link once.
_CACHED_BYTES = 16 << 20

T = TypeVar("T")


class Blob(msgspec.Struct, frozen=True, omit_defaults=True):
    """An `owner` is part of the subject, where permissions can keep others from reading or spoiling it."""

    sha256: str
    size: int
    owner: str | None = None
    #: Equal values with different tags are stored apart, so that one can be removed without the other.
    tag: str | None = None


class BlobMissing(Exception):
    """A chunk is missing, or the content does not match its hash or size."""


class Blobs:
    """Each chunk has a subject of its own, so that racing writers agree and a reader needs no consumer."""

    def __init__(self, js: JetStream, subjects: Subjects) -> None:
        self._js = js
        self._subjects = subjects
        self._stream = subjects.stream("blob")
        self._writing: dict[str, asyncio.Future[None]] = {}
        self._reading: dict[str, asyncio.Future[bytes]] = {}
        self._cache: OrderedDict[str, bytes] = OrderedDict()
        self._cached_bytes = 0

    def owner(self, agent: str) -> str | None:
        """Without permissions, all of a run's agents share one copy of a value."""
        return agent if self._js.connection.rights.restricted else None

    def _base(self, run_id: str, blob: Blob) -> str:
        name = f"{blob.tag}-{blob.sha256}" if blob.tag else blob.sha256
        return self._subjects.of("blob", run_id, *filter(None, [blob.owner]), name)

    async def stored(self, run_id: str, owner: str) -> list[Blob]:
        """The owner's blobs, even those that were never completed. Their sizes are not known."""
        owned = f"{self._subjects.of('blob', run_id, owner)}.*.*"
        subjects = await self._js.count_by_subject(self._stream, owned)
        names = (name.rpartition("-") for name in {subject.split(".")[-2] for subject in subjects})
        return [Blob(sha256, 0, owner, tag or None) for tag, _, sha256 in names]

    def chunks(self, run_id: str, blob: Blob) -> str:
        """The filter of a blob's subjects."""
        return f"{self._base(run_id, blob)}.*"

    async def remove(self, run_id: str, blob: Blob) -> None:
        await self._js.purge(self._stream, self.chunks(run_id, blob))

    async def put(self, run_id: str, data: bytes, owner: str | None = None, tag: str | None = None) -> Blob:
        blob = Blob(hashlib.sha256(data).hexdigest(), len(data), owner, tag)
        base = self._base(run_id, blob)
        await _coalesce(self._writing, base, lambda: self._write(base, data))
        return blob

    async def _write(self, base: str, data: bytes) -> None:
        if await self._js.last_literal(self._stream, f"{base}.done"):
            return

        async def store(index: int) -> None:
            await self._store(f"{base}.{index}", data[index * CHUNK : (index + 1) * CHUNK], len(data))

        await _each_chunk(len(data), store)
        await self._store(f"{base}.done", b"", 0)

    async def _store(self, subject: str, data: bytes, part_of: int) -> None:
        try:
            await self._js.store(subject, data, None, part_of)
        except Refused:
            if await self._fetch(subject, len(data), part_of) is None:
                raise

    async def get(self, run_id: str, blob: Blob) -> bytes:
        base = self._base(run_id, blob)
        if (data := self._cache.get(base)) is None:
            data = await _coalesce(self._reading, base, lambda: self._read(base, blob))
        else:
            self._cache.move_to_end(base)
        if len(data) != blob.size:
            raise _missing(blob)
        return data

    async def _read(self, base: str, blob: Blob) -> bytes:
        chunks: dict[int, bytes] = {}

        async def fetch(index: int) -> None:
            size = min(CHUNK, blob.size - index * CHUNK)
            if (chunk := await self._fetch(f"{base}.{index}", size, blob.size)) is None:
                raise _missing(blob)
            chunks[index] = chunk

        await _each_chunk(blob.size, fetch)
        data = b"".join([chunks.pop(index) for index in range(len(chunks))])
        if hashlib.sha256(data).hexdigest() != blob.sha256:
            raise _missing(blob)
        if len(data) <= _CACHED_BYTES:
            self._cache[base] = data
            self._cached_bytes += len(data)
            while self._cached_bytes > _CACHED_BYTES:
                self._cached_bytes -= len(self._cache.popitem(last=False)[1])
        return data

    async def _fetch(self, subject: str, size: int, part_of: int) -> bytes | None:
        js, stored = self._js, None
        download = await js.connection.downloads.acquire(size, part_of)
        try:
            stored = await js.direct.immutable(self._stream, subject)
            stored = stored or await js.last_literal(self._stream, subject)
        finally:
            js.connection.downloads.release(download, size if stored else 0)
        return stored.data if stored else None


def _missing(blob: Blob) -> BlobMissing:
    return BlobMissing(f"the blob {blob.sha256} of {blob.size} bytes is missing or damaged")


async def _coalesce(running: dict[str, asyncio.Future[T]], key: str, work: Callable[[], Awaitable[T]]) -> T:
    """Callers that want the same transfer at the same time share one."""

    def forget(done: asyncio.Future[T]) -> None:
        del running[key]
        if not done.cancelled():
            done.exception()  # Marks it as retrieved, since every caller may have been cancelled.

    if (transfer := running.get(key)) is None:
        transfer = running[key] = asyncio.ensure_future(work())
        transfer.add_done_callback(forget)
    return await asyncio.shield(transfer)


async def _each_chunk(size: int, transfer: Callable[[int], Awaitable[None]]) -> None:
    """Transfer several chunks at a time. The first failure cancels the rest."""
    count = -(-size // CHUNK)
    indexes = iter(range(count))

    async def work() -> None:
        for index in indexes:
            await transfer(index)

    workers = [asyncio.ensure_future(work()) for _ in range(min(count, _CHUNKS_AT_ONCE))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
