"""Which queues' calls a router may send directly, and to which executors."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from planbus_bus.messaging.presence import Roster

# Most of the calls that are assigned wait for their record to be stored, so they may outnumber the slots.
# They are all in doubt if the router and the executor die together.
_ASSIGNED_PER_SLOT, _MAX_ASSIGNED = 4, 1024
_MAX_SLOTS = 256
_MAX_QUEUES = 20_000
_FRESH_SECONDS = 0.5
_SUSPEND_SECONDS = 10.0


@dataclass(slots=True)
class _Route:
    made_at: float = -math.inf
    slots: dict[str, int] = field(default_factory=dict)
    #: An executor for each slot, in the order in which they take turns.
    ring: list[str] = field(default_factory=list)
    position: int = 0
    quick: bool = True


class Routes:
    def __init__(self, pause_of: Callable[[str], object]) -> None:
        self._pause_of = pause_of
        #: How many changes of the pauses have been announced and not yet read.
        self.unread_changes = 0
        #: A router sets this.
        self.roster: Roster | None = None
        self._routes: dict[str, _Route] = {}
        self._assigned: Counter[str] = Counter()
        # By executor, until when it gets no direct calls.
        self._suspended: dict[str, float] = {}

    def set_quick(self, queue: str, quick: bool) -> None:
        if route := self._routes.get(queue):
            route.quick = quick
        elif quick:
            if len(self._routes) >= _MAX_QUEUES:
                # Drops those of commands that have exited. The others come back with their next result.
                self._routes.clear()
            self._routes[queue] = _Route()

    def suspend(self, executor: str) -> None:
        now = time.monotonic()
        self._suspended = {each: until for each, until in self._suspended.items() if until > now}
        self._suspended[executor] = now + _SUSPEND_SECONDS
        self.refresh()

    def refresh(self) -> None:
        for route in self._routes.values():
            route.made_at = -math.inf

    def silent_for(self, executor: str) -> float:
        return self.roster.silent_for(executor) if self.roster else 0.0

    def is_served(self, queue: str) -> bool:
        return bool(self.roster and any(queue in agent.serves for agent in self.roster.alive()))

    def _route(self, queue: str) -> _Route | None:
        route, now = self._routes.get(queue), time.monotonic()
        if route is None or self.unread_changes or self._pause_of(queue):
            return None
        if self.roster and now > route.made_at + _FRESH_SECONDS:
            slots = {
                agent.direct: min(agent.slots, _MAX_SLOTS)
                for agent in self.roster.alive()
                if agent.direct and not agent.draining and queue in agent.serves
            }
            route.slots = {each: count for each, count in slots.items() if self._suspended.get(each, 0) < now}
            rounds = range(max(route.slots.values(), default=0))
            route.ring = [each for index in rounds for each, count in route.slots.items() if index < count]
            route.made_at = now
        return route

    def slots(self, queue: str, executor: str) -> int:
        route = self._route(queue)
        return route.slots.get(executor, 0) if route else 0

    def width(self, queue: str) -> int:
        """The slots of all the queue's executors, or 0 if its calls are to be queued."""
        route = self._route(queue)
        return len(route.ring) if route and route.quick else 0

    def has_room(self, queue: str) -> bool:
        assigned = self._assigned
        return assigned.total() < _MAX_ASSIGNED and assigned[queue] < _ASSIGNED_PER_SLOT * self.width(queue)

    def assign(self, queue: str) -> str | None:
        """The executor whose turn it is, if the queue `has_room`. Call `release` once it has answered."""
        if not self.has_room(queue):
            return None
        route = self._routes[queue]
        route.position = (route.position + 1) % len(route.ring)
        self._assigned[queue] += 1
        return route.ring[route.position]

    def release(self, queue: str, count: int) -> None:
        self._assigned[queue] -= count
        if not self._assigned[queue]:
            del self._assigned[queue]
