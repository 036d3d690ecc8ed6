"""How much storage is left, and whether there is enough of it for another run."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from planbus_bus.claims import Claims
from planbus_bus.jetstream import JetStream, Refused
from planbus_bus.subjects import Subjects
from planbus_schemas.errors import Overloaded, StorageFull

#: New runs may fill this share of the storage. The rest is for those that have been accepted.
OPEN_SHARE = 0.8
MOST_WAITING = 100_000
# What a queued message is taken to grow into, beside copies of itself.
_GROWTH_BYTES, _COPIES = 8 << 10, 3
_FRESH_SECONDS = 0.25
# Those that every client may ask about. All else in the account is taken off the capacity.
_AREAS = ("inbox", "call", "log", "blob", "claim", "run")
_NO_RESERVATION = 10047
# A limit that is further off than this, and than four times what is in use, is not worth watching.
_IN_SIGHT = 1 << 30


class _Reading(NamedTuple):
    waiting: int = 0
    capacity: float = math.inf
    used: int = 0
    growth: int = 0


class Room:
    """Routers find the limit and note it in a cell, since a client may not be allowed to ask for it."""

    def __init__(self, js: JetStream, subjects: Subjects, claims: Claims) -> None:
        self._js = js
        self._subjects = subjects
        self._claims = claims
        self._lock = asyncio.Lock()
        self._reading, self._read_at = _Reading(), -math.inf
        # The growth of this client's own submissions that the reading may not show: unsent, and sent.
        self._unsent = self._sent = 0

    @asynccontextmanager
    async def admitting(self, size: int) -> AsyncIterator[None]:
        """Waits while the work that is queued could use up the room. Raises Overloaded or StorageFull."""
        loop, growth = asyncio.get_running_loop(), _GROWTH_BYTES + _COPIES * size
        give_up = loop.time() + (math.inf if self._js.patience is None else self._js.patience)
        while True:
            now = await self._read()
            spare = now.capacity * OPEN_SHARE - now.used - growth
            if spare < 0:
                raise StorageFull(
                    f"Storage is too full for this run: {_size(now.used)} of {_size(now.capacity)} are used, "
                    f"it may need {_size(growth)}, and {1 - OPEN_SHARE:.0%} is kept for accepted runs. "
                    f"Nothing was submitted. {StorageFull.FIX}"
                )
            if now.waiting < MOST_WAITING and now.growth + self._unsent + self._sent <= spare:
                break
            if loop.time() > give_up:
                raise Overloaded(
                    f"Too much work is queued for another run: {now.waiting:,} messages wait for a router"
                    f"{'' if now.waiting >= MOST_WAITING else ', and what is queued may fill the storage'}. "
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
                (_, capacity), inbox = await asyncio.gather(self._claims.get("room"), self._state("inbox"))
                self._reading = _Reading(inbox["messages"])
                if type(capacity) is int and 0 <= capacity < 2**63:
                    states = [inbox, *await asyncio.gather(*map(self._state, _AREAS[1:]))]
                    growth = sum(_GROWTH_BYTES * s["messages"] + _COPIES * s["bytes"] for s in states[:2])
                    used = sum(state["bytes"] for state in states)
                    self._reading = _Reading(inbox["messages"], capacity, used, growth)
                self._read_at, self._sent = loop.time(), self._sent - sent
            return self._reading

    async def _state(self, area: str) -> dict[str, int]:
        state: dict[str, int] = (await self._info(area))["state"]
        return state

    async def _info(self, area: str) -> dict[str, Any]:
        return await self._js.api(f"STREAM.INFO.{self._subjects.stream(area)}")

    async def survey(self) -> float:
        """For a router: bring the cell up to date. Gives the share in use, or 0 with no limit in sight."""
        account = await self._js.api("INFO")
        copies = (await self._info("log"))["config"]["num_replicas"] if self._js.connection.clustered else 1
        tier = (account.get("tiers") or {}).get(f"R{copies}")
        taken, limit = (tier or account)["storage"] // copies, (tier or account)["limits"]["max_storage"]
        # An account's limit counts every replica, unless it is a tier's.
        limit = limit // (1 if tier else copies) if limit > 0 else math.inf
        horizon = max(4 * taken, _IN_SIGHT)
        if not self._js.connection.clustered:
            limit = min(limit, await self._server_limit(int(min(limit, horizon))))
        version, noted = await self._claims.get("room")
        capacity = None
        if limit < horizon:
            ours = sum(state["bytes"] for state in await asyncio.gather(*map(self._state, _AREAS)))
            capacity = max(limit - max(taken - ours, 0), 0)
        close = type(noted) is int and capacity is not None and abs(capacity - noted) <= limit / 50
        if not close and capacity != noted and taken < limit:
            await self._claims.swap("room", value=capacity, version=version)
        return 0.0 if capacity is None else float(taken / max(limit, 1))

    async def _server_limit(self, below: int) -> float:
        """A server tells no client of its own limit, but says whether it could reserve so many bytes."""
        await self._info("aside")
        if await self._could_reserve(below):
            return math.inf
        low, high = 0, below
        while high - low > max(high // 200, 1024):
            middle = (low + high) // 2
            low, high = (middle, high) if await self._could_reserve(middle) else (low, middle)
        # With none to be had, other streams have reserved it all, which says nothing of what is in use.
        return low or math.inf

    async def _could_reserve(self, size: int) -> bool:
        # Its subject is taken, so the stream is never made.
        name = self._subjects.stream("room")
        config = {"name": name, "subjects": [self._subjects.under("aside")], "max_bytes": size}
        try:
            await self._js.api(f"STREAM.CREATE.{name}", config)
        except Refused as refusal:
            return refusal.code != _NO_RESERVATION
        await self._js.api(f"STREAM.DELETE.{name}")
        return True


def _size(count: float) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.0f} KiB"
