"""Time limits that are nearly always called off, on one timer. The loop's own cost more than a request."""

import asyncio
import math
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

# Each ring looks at every alarm, so those that are this close together share one.
_GRAIN_SECONDS = 0.01


class Deadlines(Generic[K]):
    def __init__(self, ring: Callable[[K], object]) -> None:
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._due: dict[K, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def set(self, key: K, seconds: float) -> None:
        self._due[key] = due = self._loop.time() + seconds
        if due + _GRAIN_SECONDS < self._next:
            self._wind(due)

    def clear(self, key: K) -> None:
        self._due.pop(key, None)

    def _wind(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next = due + _GRAIN_SECONDS
        self._timer = self._loop.call_at(self._next, self._look)

    def _look(self) -> None:
        now, self._timer, self._next = self._loop.time(), None, math.inf
        rung = [key for key, due in self._due.items() if due <= now]
        for key in rung:
            del self._due[key]
        if self._due:
            self._wind(min(self._due.values()))
        for key in rung:
            self._ring(key)
