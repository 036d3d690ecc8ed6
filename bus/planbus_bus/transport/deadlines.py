"""Many timeouts on one timer. Nearly all are cleared, and a loop timer for each costs more than a request."""

import asyncio
import math
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

# Each firing scans every deadline, so those that are this close together fire at once.
_GRAIN_SECONDS = 0.01


class Deadlines(Generic[K]):
    def __init__(self, on_expiry: Callable[[K], object]) -> None:
        self._on_expiry = on_expiry
        self._loop = asyncio.get_running_loop()
        self._due: dict[K, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def set(self, key: K, seconds: float) -> None:
        self._due[key] = due = self._loop.time() + seconds
        if due + _GRAIN_SECONDS < self._next:
            self._schedule(due)

    def clear(self, key: K) -> None:
        self._due.pop(key, None)

    def _schedule(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next = due + _GRAIN_SECONDS
        self._timer = self._loop.call_at(self._next, self._fire)

    def _fire(self) -> None:
        now, self._timer, self._next = self._loop.time(), None, math.inf
        expired = [key for key, due in self._due.items() if due <= now]
        for key in expired:
            del self._due[key]
        if self._due:
            self._schedule(min(self._due.values()))
        for key in expired:
            self._on_expiry(key)
