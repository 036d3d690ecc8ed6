"""Removes versions of facts, with their blobs.

Versions go before their blobs, so that no stored version lacks one. A purge first writes a tombstone, which
has neither the key nor a value. It wakes the runs that watch the key, and leads a second purge to the blobs
if the first is interrupted.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from typing import NamedTuple

import msgspec

from planbus_bus.access.roles import WORLD_OWNER
from planbus_bus.encoding.blobs import Blobs
from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.fact_codec import FORMAT, SHARED, Entry, FactCodec, Opened, blob_home, purged_version
from planbus_bus.transport.api import Stored
from planbus_schemas.errors import StaleWrite, StorageFull

_AT_ONCE = 32
_MAX_CONFLICTS = 1000


class Version(NamedTuple):
    subject: str
    revision: int
    number: int
    #: None for a tombstone.
    opened: Opened | None


class FactPurger(Component):
    area = "world"

    def __init__(self, context: Context, codec: FactCodec) -> None:
        super().__init__(context)
        self._facts = codec
        self._blobs = Blobs(self._js, self._subjects)

    async def versions(self, scope: str | None, prefix: str, after: int = 0) -> AsyncIterator[Version]:
        """Those of the keys with the prefix, without their large parts. Tombstones may be of other keys."""
        end = await self._js.last_seq(self._stream)
        async for stored in self._js.read(self._stream, self._facts.filter(scope, prefix), after, end):
            if number := purged_version(stored):
                yield Version(stored.subject, stored.seq, number, None)
            elif (opened := self._facts.open(stored)) and opened.fact.key.startswith(prefix):
                yield Version(stored.subject, stored.seq, opened.fact.version, opened)

    async def versions_of(self, key: str) -> AsyncGenerator[Version, None]:
        """Those of a shared key, oldest first, with no tombstone."""
        async for stored in self._js.read(self._stream, self._facts.subject(None, key)):
            if opened := self._facts.open(stored):
                yield Version(stored.subject, stored.seq, opened.fact.version, opened)

    async def version_at(self, revision: int) -> Opened | None:
        stored = await self._js.next(self._stream, self._subjects.under("world.fact"), revision - 1)
        return self._facts.open(stored) if stored and stored.seq == revision else None

    async def purge(self, scope: str | None, prefix: str) -> int:
        await self._connection.require(f"$JS.API.STREAM.PURGE.{self._stream}")
        newest = {version.subject: version async for version in self.versions(scope, prefix)}
        await self.purge_keys(scope, [*newest.values()])
        return sum(version.opened is not None for version in newest.values())

    async def purge_keys(self, scope: str | None, versions: list[Version]) -> None:
        """Purges the key of each version that is still stored, and finishes the purge of each tombstone."""
        for start in range(0, len(versions), _AT_ONCE):
            await asyncio.gather(*(self._purge(scope, each) for each in versions[start : start + _AT_ONCE]))
        if versions:
            await self.remove_untagged_blobs(scope)

    async def _purge(self, scope: str | None, version: Version) -> None:
        subject, last, number = version.subject, version.revision, version.number
        if version.opened is None:
            # An import may have brought earlier numbers back, with blobs of their own.
            following = await self._js.next(self._stream, subject, last)
            if not (following and 0 < self._number_of(following) <= number):
                await self._remove_before(scope, subject, last, number)
            return
        for _ in range(_MAX_CONFLICTS):
            tombstone = msgspec.json.encode(Entry(FORMAT, secrets.token_hex(12), purged=number + 1))
            try:
                if seq := await self._js.swap(subject, tombstone, last):
                    return await self._remove_before(scope, subject, seq, number + 1)
            except StorageFull:
                # What frees storage must not need any. The key's versions then count from 1 again.
                return await self._remove_before(scope, subject, last + 1, number + 1)
            # A write that came first may have been made from the old value, so it goes too.
            newest = await self._js.last(self._stream, subject)
            if newest is None or await self.version_at(version.revision) is None:
                return
            last, number = newest.seq, max(number, self._number_of(newest))
        raise StaleWrite(
            f"Cannot purge a key: others wrote it first {_MAX_CONFLICTS} times. Stop its writers."
        )

    def _number_of(self, stored: Stored) -> int:
        return opened.fact.version if (opened := self._facts.open(stored)) else purged_version(stored)

    async def trim(self, through: Version) -> None:
        """Removes a version of a shared key, and the earlier ones."""
        await self._remove_before(None, through.subject, through.revision + 1, through.number)

    async def _remove_before(self, scope: str | None, subject: str, revision: int, number: int) -> None:
        """Blobs go up to the version `number`, also those of writes that lost to another."""
        await self._js.purge(self._stream, subject, seq=revision)
        digest = subject.rpartition(".")[2]
        for blob in await self._blobs.stored(home := blob_home(scope, digest), WORLD_OWNER):
            key, _, version = (blob.tag or "").partition("-")
            if key == digest and version.isdecimal() and int(version) <= number:
                await self._blobs.remove(home, blob)

    async def remove_untagged_blobs(self, scope: str | None = None) -> None:
        """In stores of format 1, facts with equal values share a blob. No write adds a reference to one."""
        home = scope or SHARED
        unused = {blob.sha256: blob for blob in await self._blobs.stored(home, WORLD_OWNER) if not blob.tag}
        if not unused:
            return
        async for version in self.versions(scope, ""):
            for blob in version.opened.entry.blobs.values() if version.opened else ():
                if not blob.tag:
                    unused.pop(blob.sha256, None)
        for blob in unused.values():
            await self._blobs.remove(home, blob)
