"""How much storage is left, and whether there is enough of it for another run."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

from planbus_bus.encoding.codec import INLINE
from planbus_bus.provisioning.limits import Limits, format_bytes, limits_of
from planbus_bus.provisioning.streams import could_reserve, grow_streams
from planbus_bus.stores.claims import Claims
from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.held_calls import HeldCalls
from planbus_bus.transport.jetstream import JetStream
from planbus_schemas.errors import Overloaded, StorageFull
from planbus_schemas.names import TENANT, principal_value

#: New runs may fill this share of the storage. The rest is for those that have been accepted.
ADMISSION_SHARE = 0.8
MAX_QUEUED = 100_000
# Tenants that have no held call may exceed those two limits by this share of the backlog and the storage.
_HEADROOM = 0.1
# What a queued message is assumed to grow into: so many bytes, and so many copies of itself.
_GROWTH_BYTES, _COPIES = 8 << 10, 3
_FRESH_SECONDS = 0.25
# The streams whose size every client may read. Everything else in the account reduces the capacity.
_AREAS = ("inbox", "call", "log", "blob", "claim", "run", "question", "timer")
_QUEUES, _TOTAL = ("inbox", "call"), ""
# The capacity that is stored when only streams have limits. Any number makes clients check the streams.
_ONLY_STREAMS = 2**62
_STORE_SECONDS = 5
# A limit that is further off than this, and than four times what is in use, is not worth watching.
_NEAR_BYTES = 1 << 30


class _Usage(NamedTuple):
    """Of one stream, or of the whole storage."""

    name: str
    used: int
    capacity: float
    messages: int = 0


class _Reading(NamedTuple):
    waiting: int = 0
    growth: int = 0
    #: By area. Empty if no limit is near.
    usages: Mapping[str, _Usage] = {}


class StorageAdmission(Component):
    """Routers measure the capacity and store it in the cell "room", since a client may not ask for it."""

    def __init__(self, context: Context, claims: Claims) -> None:
        super().__init__(context)
        self._claims = claims
        self._held = HeldCalls(context)
        self._grown_under: Limits | None = None
        self._lock = asyncio.Lock()
        self._reading, self._read_at = _Reading(), -math.inf
        # The expected growth of this client's own submissions, which the reading may not include yet.
        self._unsent = self._sent = 0

    @contextlib.asynccontextmanager
    async def admitting(self, size: int, principal: Mapping[str, Any] | None = None) -> AsyncIterator[None]:
        """Waits while the work that is queued could fill the storage. Raises Overloaded or StorageFull."""
        loop, growth = asyncio.get_running_loop(), _GROWTH_BYTES + _COPIES * size
        deadline = loop.time() + (math.inf if self._js.retry_timeout is None else self._js.retry_timeout)
        needs = {_TOTAL: growth, "log": _GROWTH_BYTES + min(size, INLINE), "blob": size * (size > INLINE)}
        while True:
            latest = await self._read()
            queued, crowded = latest.growth + self._unsent + self._sent, False
            has_headroom = latest.waiting < MAX_QUEUED * (1 + _HEADROOM)
            for area, usage in latest.usages.items():
                need = needs.get(area, 0)
                spare = usage.capacity * ADMISSION_SHARE - usage.used - need
                if spare < 0 and area not in _QUEUES:
                    raise _too_full(usage, need)
                spare -= queued if area in (_TOTAL, "log") else 0
                crowded |= spare < 0
                has_headroom &= spare + usage.capacity * _HEADROOM >= 0
            if not ((backlogged := latest.waiting >= MAX_QUEUED) or crowded):
                break
            if has_headroom and principal is not None and await self._only_others_wait(principal):
                break
            if loop.time() > deadline:
                raise Overloaded(
                    f"Too much work is queued for another run: {latest.waiting:,} messages wait for a router"
                    f"{'' if backlogged else ', and what is queued may fill the storage'}. "
                    "Nothing was submitted. Try again later, or add workers: `planbus agents` shows who lags."
                )
            await asyncio.sleep(_FRESH_SECONDS)
        self._unsent += growth
        try:
            yield
        finally:
            self._unsent -= growth
            self._sent += growth

    async def _only_others_wait(self, principal: Mapping[str, Any]) -> bool:
        return await self._held.exists() and not await self._held.exists(principal_value(principal, TENANT))

    async def _read(self) -> _Reading:
        async with self._lock:
            loop = asyncio.get_running_loop()
            if loop.time() > self._read_at + _FRESH_SECONDS:
                sent = self._sent
                (_, known), inbox = await asyncio.gather(self._claims.get("room"), self._usage("inbox"))
                self._reading = _Reading(inbox.messages)
                is_limited = type(known) is int and 0 <= known < 2**63
                if is_limited or inbox.capacity < math.inf:
                    usages = await self._usages()
                    queued = [usages[area] for area in _QUEUES]
                    growth = sum(_GROWTH_BYTES * usage.messages + _COPIES * usage.used for usage in queued)
                    total = _Usage("Storage", _total(usages), known if is_limited else math.inf)
                    self._reading = _Reading(inbox.messages, growth, {_TOTAL: total, **usages})
                self._read_at, self._sent = loop.time(), self._sent - sent
            return self._reading

    async def _usages(self) -> dict[str, _Usage]:
        areas = [area for area in self._subjects.areas() if area in _AREAS]
        return dict(zip(areas, await asyncio.gather(*map(self._usage, areas)), strict=True))

    async def _usage(self, area: str) -> _Usage:
        info = await self._info(area)
        state, max_bytes = info["state"], info["config"].get("max_bytes", 0)
        name = f"The stream {self._subjects.stream(area)}"
        return _Usage(name, state["bytes"], max_bytes if max_bytes > 0 else math.inf, state["messages"])

    async def _info(self, area: str) -> dict[str, Any]:
        return await self._js.api(f"STREAM.INFO.{self._subjects.stream(area)}")

    async def measure(self) -> float:
        """For a router: follow the account's limits. Returns the share in use, or 0 if no limit is near."""
        await self._dead_letters.trim()
        replicas = (await self._info("log"))["config"]["num_replicas"]
        limits = limits_of(await self._js.api("INFO"), replicas)
        if limits.max_bytes_required and (seen := limits._replace(stored=0)) != self._grown_under:
            # With a short retry timeout, so that no update is sent long after the reading behind it.
            await grow_streams(JetStream(self._connection, 1), self._subjects, replicas)
            self._grown_under = seen
        usages = await self._usages()
        taken, limit = limits.stored, limits.storage
        horizon = max(4 * taken, _NEAR_BYTES)
        if not (self._connection.clustered or limits.max_bytes_required):
            limit = min(limit, await self._server_limit(int(min(limit, horizon))))
        capacity, shares = None, [usage.used / usage.capacity for usage in usages.values()]
        if limit < horizon:
            capacity = max(int(limit) - max(taken - _total(usages), 0), 0)
            shares.append(taken / max(limit, 1))
        elif any(usage.capacity < math.inf for usage in usages.values()):
            capacity = _ONLY_STREAMS
        version, known = await self._claims.get("room")
        tolerance = min(limit, horizon) / 50
        is_close = type(known) is int and capacity is not None and abs(capacity - known) <= tolerance
        if not is_close and capacity != known and taken < limit:
            # Waiting here for free storage would block the next measurement, which may enlarge a stream.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STORE_SECONDS):
                    await self._claims.swap("room", value=capacity, version=version)
        return max(shares)

    async def _server_limit(self, below: int) -> float:
        """A server does not reveal its own limit, only whether it could reserve a size. So bisect."""
        await self._info("aside")  # Raises if the stream that `could_reserve` relies on is missing.
        if await could_reserve(self._js, self._subjects, below):
            return math.inf
        low, high = 0, below
        while high - low > max(high // 200, 1024):
            middle = (low + high) // 2
            fits = await could_reserve(self._js, self._subjects, middle)
            low, high = (middle, high) if fits else (low, middle)
        # If nothing can be reserved, other streams have reserved it all, which says nothing about use.
        return low or math.inf


def _total(usages: dict[str, _Usage]) -> int:
    return sum(usage.used for usage in usages.values())


def _too_full(usage: _Usage, need: int) -> StorageFull:
    needed = f"it may need {format_bytes(need)}, " if need else ""
    return StorageFull(
        f"{usage.name} is too full for this run: {format_bytes(usage.used)} of "
        f"{format_bytes(usage.capacity)} are used, {needed}and {1 - ADMISSION_SHARE:.0%} is kept for "
        f"accepted runs. Nothing was submitted. {StorageFull.FIX}"
    )
