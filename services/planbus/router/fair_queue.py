"""Which held requests go next: tenants take turns, and within a tenant its runs do. Pure."""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from planbus_bus.stores.held_calls import POOL_KEY, HeldRequest, Limit

# A scheduler that is late may catch up by this much of a rate. Executors space out a pool's own rate.
_BURST_SECONDS, _POOL_BURST_SECONDS = 0.1, 1.0

Key = TypeVar("Key")
Value = TypeVar("Value")
Limits = tuple[Limit, ...]
_Runs = OrderedDict[str, deque[HeldRequest]]


class QueueUsage:
    """What each limit of one queue has in use at the time `now`."""

    def __init__(self, live: Sequence[Limits], waiting: int, starts: Mapping[str, float], now: float) -> None:
        """The last `waiting` of the `live` requests have not started. `starts` is each rate's last turn."""
        self._now = now
        self._live = Counter(limit.key for limits in live for limit in limits)
        unstarted = live[max(len(live) - waiting, 0) :]
        self._waiting = Counter(limit.key for limits in unstarted for limit in limits)
        self.starts = dict(starts)

    def free_at(self, limits: Iterable[Limit]) -> float:
        """When a request may go. Infinite if another must first start or finish."""
        at = -math.inf
        for limit in limits:
            if limit.concurrency and self._live[limit.key] >= limit.concurrency:
                return math.inf
            if limit.rate:
                # Otherwise the requests that no worker was free for would all start at once.
                if self._waiting[limit.key] >= limit.rate:
                    return math.inf
                at = max(at, self.starts.get(_schedule_of(limit), -math.inf) + 1 / limit.rate)
        return at

    def allows(self, limits: Iterable[Limit]) -> bool:
        return self.free_at(limits) <= self._now

    def add(self, limits: Limits) -> None:
        for limit in limits:
            self._live[limit.key] += 1
            self._waiting[limit.key] += 1
            if limit.rate:
                name, gap = _schedule_of(limit), 1 / limit.rate
                burst = _POOL_BURST_SECONDS if limit.key == POOL_KEY else _BURST_SECONDS
                self.starts[name] = max(
                    self.starts.get(name, -math.inf) + gap, self._now - max(burst - gap, 0)
                )


def _schedule_of(limit: Limit) -> str:
    return f"{limit.key}/{limit.rate!r}"


def binding_starts(starts: Mapping[str, float], now: float) -> dict[str, float]:
    """Those that can still delay a request. One from a clock that is ahead counts as made now."""
    gaps = ((name, at, 1 / float(name.partition("/")[2])) for name, at in starts.items())
    return {name: min(at, now) for name, at, gap in gaps if at + gap + _POOL_BURST_SECONDS > now}


class FairQueue:
    def __init__(self) -> None:
        # Grouped by their limits, so that a tenant at its limit is passed over in one step.
        self._tenants: OrderedDict[str, OrderedDict[Limits, _Runs]] = OrderedDict()
        self._count = 0
        #: How many of its requests have limits.
        self.limited = 0

    def __len__(self) -> int:
        return self._count

    def add(self, request: HeldRequest) -> None:
        self._requests_like(request).append(request)

    def put_back(self, requests: Sequence[HeldRequest]) -> None:
        for request in reversed(requests):
            self._requests_like(request).appendleft(request)

    def _requests_like(self, request: HeldRequest) -> deque[HeldRequest]:
        self._count += 1
        self.limited += bool(request.limits)
        groups = self._tenants.setdefault(request.tenant, OrderedDict())
        return groups.setdefault(request.limits, OrderedDict()).setdefault(request.run, deque())

    def take(self, count: int, max_bytes: int, usage: QueueUsage) -> list[HeldRequest]:
        """Removes the next requests and adds them to `usage`. A tenant that must wait keeps its place."""
        taken: list[HeldRequest] = []
        turns = deque(self._tenants)
        while turns and len(taken) < count and max_bytes > 0:
            groups = self._tenants[tenant := turns.popleft()]
            if (limits := next(filter(usage.allows, groups), None)) is None:
                continue
            runs = groups[limits]
            request = runs[next(iter(runs))].popleft()
            _to_back(runs, request.run)
            _to_back(groups, limits)
            _to_back(self._tenants, tenant)
            if groups:
                turns.append(tenant)
            usage.add(limits)
            taken.append(request)
            self._count -= 1
            self.limited -= bool(limits)
            max_bytes -= request.size
        return taken

    def _groups(self) -> Iterable[Limits]:
        return (limits for groups in self._tenants.values() for limits in groups)

    def is_contended(self, usage: QueueUsage) -> bool:
        """Whether any request waits for the pool itself, and not for a limit of its own tenant."""
        return any(usage.allows(each for each in limits if each.key != POOL_KEY) for limits in self._groups())

    def next_start(self, usage: QueueUsage) -> float:
        """When a rate next lets a request go."""
        blocked = (limits for limits in self._groups() if not usage.allows(limits))
        return min(map(usage.free_at, blocked), default=math.inf)


def _to_back(line: OrderedDict[Key, Value], key: Key) -> None:
    if line[key]:
        line.move_to_end(key)
    else:
        del line[key]
