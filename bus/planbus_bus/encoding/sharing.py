"""A run's large values, each in memory once and in one blob, however many documents refer to it."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from planbus_bus.encoding.blobs import Blob

Path = list[str | int]

#: An argument of this many bytes, or a part of one, gets a blob of its own. The router's core, which may not
#: import the bus, has the same figure for the large arguments of a question.
LARGE_BYTES = 16 << 10
# Beyond either of these, a list or an object is stored whole and not split.
_MAX_UNSPLIT_BYTES, _MAX_PARTS = 32 << 10, 32
# The default limit on the size of a call's arguments.
_KEPT_BYTES = 64 << 20
# What Python needs for a member of a list or an object, beyond its text.
_BYTES_PER_MEMBER = 80


class SharedValue(NamedTuple):
    value: Any
    blob: Blob
    run_id: str


class SharedValues:
    """The values that were most recently read from blobs or written to them. They must not be changed."""

    def __init__(self) -> None:
        self._by_blob: OrderedDict[Blob, SharedValue] = OrderedDict()
        # An entry keeps its value alive, or another object could take its id.
        self._by_id: dict[int, SharedValue] = {}
        self._kept = 0
        #: An estimate of the memory that the records and blobs so far take.
        self.memory = 0
        #: The bytes of the documents that were read, with each blob counted at each use.
        self.referenced_bytes = 0
        #: The blobs of the last record, by the index of their event.
        self.by_event: dict[str | int, set[Blob]] = {}
        #: Awaited with a number of bytes, before that many more are read or decoded.
        self.reserve: Callable[[int], Awaitable[None]] | None = None

    def __bool__(self) -> bool:
        return bool(self._by_blob)

    def clear(self) -> None:
        self._by_blob.clear()
        self._by_id.clear()
        self._kept = self.memory = 0
        self.by_event = {}

    def by_blob(self, blob: Blob) -> SharedValue | None:
        if known := self._by_blob.get(blob):
            self._by_blob.move_to_end(blob)
        return known

    def by_value(self, value: Any) -> SharedValue | None:
        known = self._by_id.get(id(value))
        return known and self.by_blob(known.blob)

    def add(self, known: SharedValue, data: bytes) -> None:
        if self.by_blob(blob := known.blob):
            return
        self._by_blob[blob] = self._by_id[id(known.value)] = known
        self._kept += blob.size
        self.memory += memory_for(data)
        while self._kept - blob.size > _KEPT_BYTES:
            _, oldest = self._by_blob.popitem(last=False)
            self._by_id.pop(id(oldest.value), None)
            self._kept -= oldest.blob.size

    def split(self, value: Any) -> tuple[Any, list[tuple[Path, Any]]]:
        """A copy with None in place of the large parts, and those parts."""
        rest, _, parts = self._split(value)
        return rest, parts

    def _split(self, value: Any) -> tuple[Any, int, list[tuple[Path, Any]]]:
        unsplit: tuple[Any, int, list[tuple[Path, Any]]] = None, 5, [([], value)]
        if isinstance(value, str):
            return unsplit if len(value) >= LARGE_BYTES else (value, len(value) + 3, [])
        if not isinstance(value, dict | list):
            return value, 8, []
        if id(value) in self._by_id:
            return unsplit
        size, parts, changed = 2, list[tuple[Path, Any]](), {}
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            rest, more, found = self._split(member)
            size += more + (len(key) + 3 if isinstance(key, str) else 0)
            if found:
                changed[key] = rest
                parts += [([key, *path], part) for path, part in found]
            if size > _MAX_UNSPLIT_BYTES or len(parts) > _MAX_PARTS:
                return unsplit
        if not parts:
            return unsplit if size >= LARGE_BYTES else (value, size, [])
        copy = value.copy()
        for key, rest in changed.items():
            copy[key] = rest
        return copy, size, parts


def memory_for(data: bytes) -> int:
    """An estimate of the bytes that this JSON takes once it is decoded."""
    return len(data) if data[:1] == b'"' else len(data) + _BYTES_PER_MEMBER * data.count(b",")
