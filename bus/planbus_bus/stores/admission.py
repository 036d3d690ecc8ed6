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
from planbus_bus.stores.dead_letters import DeadLetters
from planbus_bus.subjects import Subjects
from planbus_bus.transport.jetstream import JetStream
from planbus_schemas.errors import Overloaded, StorageFull

#: New runs may fill this share of the storage. The rest is for those that have been accepted.
ADMISSION_SHARE = 0.8
MAX_QUEUED = 100_000
# What a queued message is taken to grow into, beside copies of itself.
_GROWTH_BYTES, _COPIES = 8 << 10, 3
_FRESH_SECONDS = 0.25
# Those that every client may ask about. All else in the account is taken off the capacity.
_AREAS = ("inbox", "call", "log", "blob", "claim", "run", "question", "timer")
_QUEUES, _WHOLE = ("inbox", "call"), ""
# The capacity that is noted where only streams have limits. Any number has clients look at those.
_ONLY_STREAMS = 2**62
_NOTING_SECONDS = 5
# A limit that is further off than this, and than four times what is in use, is not worth watching.
_IN_SIGHT = 1 << 30


class _Use(NamedTuple):
    """Of one stream, or of the whole storage."""

    name: str
    used: int
    capacity: float
    messages: int = 0


class _Reading(NamedTuple):
    waiting: int = 0
    growth: int = 0
    #: By area. Empty with no limit in sight.
    uses: Mapping[str, _Use] = {}


class StorageAdmission:
    """Routers find the limit and note it in a cell, since a client may not be allowed to ask for it."""

    def __init__(self, js: JetStream, subjects: Subjects, claims: Claims, aside: DeadLetters) -> None:
        self._js = js
        self._subjects = subjects
        self._claims = claims
        self._aside = aside
        self._grown_under: Limits | None = None
        self._lock = asyncio.Lock()
        self._reading, self._read_at = _Reading(), -math.inf
        # The growth of this client's own submissions that the reading may not show: unsent, and sent.
        self._unsent = self._sent = 0

    @contextlib.asynccontextmanager
    async def admitting(self, size: int) -> AsyncIterator[None]:
        """Waits while the work that is queued could use up the room. Raises Overloaded or StorageFull."""
        loop, growth = asyncio.get_running_loop(), _GROWTH_BYTES + _COPIES * size
        give_up = loop.time() + (math.inf if self._js.retry_timeout is None else self._js.retry_timeout)
        needs = {_WHOLE: growth, "log": _GROWTH_BYTES + min(size, INLINE), "blob": size * (size > INLINE)}
        while True:
            now = await self._read()
            queued, crowded = now.growth + self._unsent + self._sent, False
            for area, use in now.uses.items():
                need = needs.get(area, 0)
                spare = use.capacity * ADMISSION_SHARE - use.used - need
                if spare < 0 and area not in _QUEUES:
                    raise _too_full(use, need)
                crowded |= spare < (queued if area in (_WHOLE, "log") else 0)
            if now.waiting < MAX_QUEUED and not crowded:
                break
            if loop.time() > give_up:
                raise Overloaded(
                    f"Too much work is queued for another run: {now.waiting:,} messages wait for a router"
                    f"{'' if now.waiting >= MAX_QUEUED else ', and what is queued may fill the storage'}. "
                    "Nothing was submitted. Try again later, or add workers: `planbus agents` shows who lags."
                )
            await asyncio.sleep(_FRESH_SECONDS)
        self._unsent += growth
        try:
            yield
        finally:
            self._unsent -= growth
            self._sent += growth

    async def _read(self) -> _Reading:
        async with self._lock:
            loop = asyncio.get_running_loop()
            if loop.time() > self._read_at + _FRESH_SECONDS:
                sent = self._sent
                (_, noted), inbox = await asyncio.gather(self._claims.get("room"), self._use("inbox"))
                self._reading = _Reading(inbox.messages)
                is_limited = type(noted) is int and 0 <= noted < 2**63
                if is_limited or inbox.capacity < math.inf:
                    uses = await self._uses()
                    queued = [uses[area] for area in _QUEUES]
                    growth = sum(_GROWTH_BYTES * use.messages + _COPIES * use.used for use in queued)
                    whole = _Use("Storage", _total(uses), noted if is_limited else math.inf)
                    self._reading = _Reading(inbox.messages, growth, {_WHOLE: whole, **uses})
                self._read_at, self._sent = loop.time(), self._sent - sent
            return self._reading

    async def _uses(self) -> dict[str, _Use]:
        areas = [area for area in self._subjects.areas() if area in _AREAS]
        return dict(zip(areas, await asyncio.gather(*map(self._use, areas)), strict=True))

    async def _use(self, area: str) -> _Use:
        info = await self._info(area)
        state, most = info["state"], info["config"].get("max_bytes", 0)
        name = f"The stream {self._subjects.stream(area)}"
        return _Use(name, state["bytes"], most if most > 0 else math.inf, state["messages"])

    async def _info(self, area: str) -> dict[str, Any]:
        return await self._js.api(f"STREAM.INFO.{self._subjects.stream(area)}")

    async def measure(self) -> float:
        """For a router: follow the account's limits. Gives the share in use, or 0 with no limit in sight."""
        await self._aside.trim()
        replicas = (await self._info("log"))["config"]["num_replicas"]
        limits = limits_of(await self._js.api("INFO"), replicas)
        if limits.max_bytes_required and (seen := limits._replace(stored=0)) != self._grown_under:
            # With little patience, so that no update is sent long after the reading that it rests on.
            await grow_streams(JetStream(self._js.connection, 1), self._subjects, replicas)
            self._grown_under = seen
        uses = await self._uses()
        taken, limit = limits.stored, limits.storage
        horizon = max(4 * taken, _IN_SIGHT)
        if not (self._js.connection.clustered or limits.max_bytes_required):
            limit = min(limit, await self._server_limit(int(min(limit, horizon))))
        capacity, shares = None, [use.used / use.capacity for use in uses.values()]
        if limit < horizon:
            capacity = max(int(limit) - max(taken - _total(uses), 0), 0)
            shares.append(taken / max(limit, 1))
        elif any(use.capacity < math.inf for use in uses.values()):
            capacity = _ONLY_STREAMS
        version, noted = await self._claims.get("room")
        close = (
            type(noted) is int and capacity is not None and abs(capacity - noted) <= min(limit, horizon) / 50
        )
        if not close and capacity != noted and taken < limit:
            # To wait here for room would keep the next survey from making it.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_NOTING_SECONDS):
                    await self._claims.swap("room", value=capacity, version=version)
        return max(shares)

    async def _server_limit(self, below: int) -> float:
        """A server tells no client of its own limit, but says whether it could reserve so many bytes."""
        await self._info("aside")
        if await could_reserve(self._js, self._subjects, below):
            return math.inf
        low, high = 0, below
        while high - low > max(high // 200, 1024):
            middle = (low + high) // 2
            low, high = (
                (middle, high) if await could_reserve(self._js, self._subjects, middle) else (low, middle)
            )
        # With none to be had, other streams have reserved it all, which says nothing of what is in use.
        return low or math.inf


def _total(uses: dict[str, _Use]) -> int:
    return sum(use.used for use in uses.values())


def _too_full(use: _Use, need: int) -> StorageFull:
    needed = f"it may need {format_bytes(need)}, " if need else ""
    return StorageFull(
        f"{use.name} is too full for this run: "
        f"{format_bytes(use.used)} of {format_bytes(use.capacity)} are used, "
        f"{needed}and {1 - ADMISSION_SHARE:.0%} is kept for accepted runs. "
        f"Nothing was submitted. {StorageFull.FIX}"
    )
