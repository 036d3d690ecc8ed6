"""How a fact is stored: its subject and its bytes."""

import contextlib
import hashlib
from typing import Any, NamedTuple

import msgspec

from planbus_bus.access.roles import WORLD_OWNER
from planbus_bus.encoding.blobs import Blob, BlobMissing, Blobs
from planbus_bus.encoding.codec import DECODE_ERRORS
from planbus_bus.stores.dead_letters import DeadLetters
from planbus_bus.subjects import Subjects, token
from planbus_bus.transport.api import Stored
from planbus_schemas.errors import PlanbusError
from planbus_schemas.facts import Belief, Fact

FORMAT = 1
#: How many leading digits of a key's hash are tokens of their own, by which a long scan is split.
BUCKET_DIGITS = 4
_FOLDERS = 3
_INLINE = 64 << 10
#: Stands for a run in the subjects of shared facts' blobs that have no tag. No run id has a space in it.
SHARED = " shared"


class Entry(msgspec.Struct, omit_defaults=True):
    """Message `index` of a write's `size`. One with no `fact` marks the write as applied."""

    v: int
    write: str
    index: int = 0
    size: int = 1
    fact: dict[str, Any] | None = None
    blobs: dict[str, Blob] = {}
    #: In a tombstone, which is all that a purge leaves of a key: the version that the purge counts as.
    purged: int = 0


class Opened(NamedTuple):
    """A stored fact whose large parts have not been fetched. `weight` is its size in bytes with them."""

    entry: Entry
    fact: Fact
    weight: int


def key_hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:40]


def blob_home(scope: str | None, digest: str) -> str:
    """What stands for a run in the subjects of a key's blobs. `digest` is the key's hash."""
    return scope or f" {digest}"


def home_of(fact: Fact, blob: Blob) -> str:
    return blob_home(fact.scope, key_hash(fact.key)) if blob.tag else fact.scope or SHARED


def purged_version(stored: Stored) -> int:
    """0 unless the message is a tombstone."""
    with contextlib.suppress(*DECODE_ERRORS):
        return max(_decode_entry(stored.data).purged, 0) if b'"purged":' in stored.data else 0
    return 0


def _folders(text: str) -> list[str]:
    return [hashlib.sha256(part.encode()).hexdigest()[:8] for part in text.split("/", _FOLDERS)[:-1]]


_DEFAULTS = msgspec.to_builtins(Fact(key=""))
_decode_entry = msgspec.json.Decoder(Entry).decode


def _check_format(entry: Entry, stored: Stored) -> Entry:
    if entry.v > FORMAT:
        raise PlanbusError(f"Revision {stored.seq} of the world has format {entry.v}. Upgrade planbus.")
    return entry


class FactCodec:
    """A subject is `world.fact.SCOPE.F1.F2.F3.H1.H2.H3.H4.HASH`, all hashes, so that a key may be any text.

    F1 to F3 stand for the key's first parts between slashes, which is what makes a prefix cheap to list.
    """

    def __init__(self, subjects: Subjects, blobs: Blobs, dead_letters: DeadLetters) -> None:
        self._dead_letters = dead_letters
        self._subjects = subjects
        self._blobs = blobs

    def scope(self, scope: str | None) -> str:
        return f"{self._subjects.root}.world.fact.{'%' if scope is None else token(scope)}"

    def subject(self, scope: str | None, key: str) -> str:
        digest = key_hash(key)
        folders = [*_folders(key), *"_" * _FOLDERS][:_FOLDERS]
        return ".".join((self.scope(scope), *folders, *digest[:BUCKET_DIGITS], digest))

    def filter(self, scope: str | None, prefix: str, bucket: str = "") -> str:
        """Matches every key with the prefix, and maybe others."""
        folders = [*_folders(prefix), *"*" * _FOLDERS][:_FOLDERS]
        return ".".join((self.scope(scope), *folders, *bucket, ">"))

    async def encode(self, fact: Fact, write: str, index: int, size: int) -> bytes:
        fields = {
            k: v for k, v in msgspec.structs.asdict(fact).items() if v != _DEFAULTS[k] and k != "revision"
        }
        entry = Entry(FORMAT, write, index, size, fields)
        if len(data := msgspec.json.encode(entry)) <= _INLINE:
            return data
        # No two versions share a blob, so removing one's cannot race with a write of the same value.
        digest = key_hash(fact.key)
        home, tag = blob_home(fact.scope, digest), f"{digest}-{fact.version}"
        for name in ("value", "beliefs", "evidence"):
            if len(part := msgspec.json.encode(fields.get(name))) > _INLINE // 4:
                entry.blobs[name] = await self._blobs.put(home, part, WORLD_OWNER, tag)
                del fields[name]
        return msgspec.json.encode(entry)

    def entry(self, stored: Stored) -> Entry:
        try:
            entry = _decode_entry(stored.data)
        except DECODE_ERRORS as error:
            raise PlanbusError(
                f"Revision {stored.seq} of the world is damaged: {error}. Restore a backup."
            ) from None
        return _check_format(entry, stored)

    def open(self, stored: Stored) -> Opened | None:
        """None for a tombstone, or a malformed message: a server can store a reply on any subject."""
        try:
            entry = _check_format(_decode_entry(stored.data), stored)
            if entry.purged > 0:
                return None
            fact = msgspec.convert(entry.fact, Fact)
            if self.subject(fact.scope, fact.key) != stored.subject:
                raise ValueError("it is on the subject of another key")
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            self._dead_letters.skip(stored, f"it is not a fact: {error}")
            return None
        fact.revision = stored.seq
        return Opened(entry, fact, len(stored.data) + sum(blob.size for blob in entry.blobs.values()))

    async def with_blobs(self, opened: Opened) -> Fact:
        fact = opened.fact
        for name, blob in opened.entry.blobs.items():
            try:
                part = await self._blobs.get(home_of(fact, blob), blob)
            except BlobMissing as error:
                raise PlanbusError(
                    f"Revision {fact.revision} of the world: {error}. Restore a backup."
                ) from None
            setattr(fact, name, msgspec.json.decode(part, type=list[Belief] if name == "beliefs" else Any))
        return fact

    async def decode(self, stored: Stored) -> Fact:
        if (opened := self.open(stored)) is None:
            raise PlanbusError(f"Revision {stored.seq} of the world is not a fact.")
        return await self.with_blobs(opened)
