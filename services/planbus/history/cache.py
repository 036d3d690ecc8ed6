"""Runs that are kept in memory to save a replay, bounded in number and in bytes."""

import time
from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

from planbus.runs.state import Run

T = TypeVar("T")

CACHED_BYTES = 64 << 20
_REPLAY_SECONDS_PER_TASK = 0.0003


class _Entry(NamedTuple, Generic[T]):
    value: T
    size: int
    needed_until: float


class RunCache(Generic[T]):
    """Evicts the least recently used runs. The latest stays, whatever its size."""

    def __init__(self, max_runs: int, max_bytes: int = CACHED_BYTES) -> None:
        self._max_runs, self._max_bytes = max_runs, max_bytes
        self._entries: OrderedDict[str, _Entry[T]] = OrderedDict()
        self._size = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: str) -> T | None:
        entry = self._entries.get(key)
        return entry.value if entry else None

    def pop(self, key: str) -> T | None:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._size -= entry.size
        return entry.value

    def put(self, key: str, value: T, run: Run, size: int) -> None:
        self.pop(key)
        now = time.monotonic()
        # A run stays for as long as its replay would take. Two long runs would otherwise push each other
        # out at every step, and take quadratic time.
        self._entries[key] = _Entry(value, size, now + len(run.tasks) * _REPLAY_SECONDS_PER_TASK)
        self._size += size
        if len(self._entries) > self._max_runs:
            self.pop(next(iter(self._entries)))
        if self._size > self._max_bytes:
            self._shrink(key, now)

    def _shrink(self, latest: str, now: float) -> None:
        # Small runs stay: many would have to be evicted, and then replayed, to fit one large run.
        share, excess, evicted = self._max_bytes // self._max_runs, self._size - self._max_bytes, []
        for key, entry in self._entries.items():
            if excess <= 0 or key == latest:
                break
            if entry.size > share and entry.needed_until <= now:
                evicted.append(key)
                excess -= entry.size
        for key in evicted:
            self.pop(key)

    def clear(self) -> None:
        self._entries.clear()
        self._size = 0
