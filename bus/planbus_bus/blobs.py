"""Large values, stored once per run under their content hash."""

import asyncio
import hashlib
from collections.abc import AsyncIterator

import msgspec

from planbus_bus.access import narrow
from planbus_bus.jetstream import JetStream, Refused, Stored
from planbus_bus.subjects import Subjects

CHUNK = 256 << 10
_CHUNKS_AT_ONCE = 16


class Blob(msgspec.Struct, frozen=True, omit_defaults=True):
    """An `owner` is part of the subject, where permissions can keep others from reading or spoiling it."""

    sha256: str
    size: int
    owner: str | None = None


class BlobMissing(Exception):
    pass


class Blobs:
    """Each chunk has a subject of its own, so that racing writers agree and a reader needs no consumer."""

    def __init__(self, js: JetStream, subjects: Subjects) -> None:
        self._js = js
        self._subjects = subjects
        self._stream = subjects.stream("blob")
        self._reading: dict[tuple[str, Blob], asyncio.Future[bytes]] = {}

    def owner(self, agent: str) -> str | None:
        """Where there are no permissions, all of a run's agents share one copy of a value."""
        return agent if self._js.connection.rights.listed else None

    def _base(self, run_id: str, blob: Blob) -> str:
        return self._subjects.of("blob", run_id, *filter(None, [blob.owner]), blob.sha256)

    async def put(self, run_id: str, data: bytes, owner: str | None = None) -> Blob:
        blob = Blob(hashlib.sha256(data).hexdigest(), len(data), owner)
        base = self._base(run_id, blob)
        if await narrow.last(self._js, self._stream, f"{base}.done"):
            return blob
        starts = range(0, len(data), CHUNK)
        for first in range(0, len(starts), _CHUNKS_AT_ONCE):
            await asyncio.gather(
                *(
                    self._store(f"{base}.{at // CHUNK}", data[at : at + CHUNK])
                    for at in starts[first : first + _CHUNKS_AT_ONCE]
                )
            )
        await self._store(f"{base}.done", b"")
        return blob

    async def _store(self, subject: str, data: bytes) -> None:
        try:
            await self._js.store(subject, data)
        except Refused:
            if await narrow.last(self._js, self._stream, subject) is None:
                raise

    async def get(self, run_id: str, blob: Blob) -> bytes:
        """Calls that want the same blob at the same time share one read."""
        key = run_id, blob
        if (reading := self._reading.get(key)) is None:
            reading = self._reading[key] = asyncio.ensure_future(self._read(run_id, blob))
            reading.add_done_callback(lambda _: self._reading.pop(key))
        return await asyncio.shield(reading)

    async def _read(self, run_id: str, blob: Blob) -> bytes:
        base, count = self._base(run_id, blob), -(-blob.size // CHUNK)
        whole = narrow.reads_all(self._js, self._stream)
        found = self._js.read(self._stream, f"{base}.*") if whole else self._one_by_one(base, count)
        chunks = {stored.subject.rpartition(".")[2]: stored.data async for stored in found}
        count = min(len(chunks), count)
        data = b"".join(chunks.get(str(index), b"") for index in range(count))
        if len(data) != blob.size or hashlib.sha256(data).hexdigest() != blob.sha256:
            raise BlobMissing(f"the blob {blob.sha256} of {blob.size} bytes is missing or damaged")
        return data

    async def _one_by_one(self, base: str, count: int) -> AsyncIterator[Stored]:
        for index in range(count):
            if (stored := await narrow.only(self._js, self._stream, f"{base}.{index}")) is None:
                return
            yield stored
