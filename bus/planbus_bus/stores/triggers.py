"""The state of each run trigger: one cell among the claims, under compare-and-swap."""

import asyncio
from typing import NamedTuple

import msgspec

from planbus_bus.encoding.codec import DECODE_ERRORS
from planbus_bus.stores.claims import Claims
from planbus_bus.stores.component import Component, Context
from planbus_bus.subjects import text_of
from planbus_bus.transport.api import Stored
from planbus_schemas.triggers import TriggerState


class Versioned(NamedTuple):
    version: int = 0
    #: None for a trigger that has never existed, or was removed.
    state: TriggerState | None = None


class TriggerStates(Component):
    """A key is `APP:NAME`."""

    area = "claim"

    def __init__(self, context: Context, claims: Claims) -> None:
        super().__init__(context)
        self._claims = claims
        self._lock = asyncio.Lock()
        self._seq = 0
        self._cells: dict[str, Versioned] = {}
        # The server may come back with an empty store, whose sequences start again.
        self._stale = False
        self._connection.on_reconnect.append(self._mark_stale)

    def _mark_stale(self) -> None:
        self._stale = True

    async def refresh(self) -> None:
        async with self._lock:
            cells, seq = ({}, 0) if self._stale else (self._cells, self._seq)
            self._stale = False
            async for stored in self._js.read(self._stream, self._subjects.under("claim.trigger"), seq):
                seq = stored.seq
                if key := text_of(stored.subject.split(".", 4)[4]):
                    cells[key] = max(self._open(stored), cells.get(key, Versioned()), key=_version)
            self._cells, self._seq = cells, seq

    def cached(self, key: str) -> Versioned:
        """As of the last refresh, or of this process's own last write."""
        return self._cells.get(key, Versioned())

    def all(self) -> dict[str, TriggerState]:
        return {key: cell.state for key, cell in self._cells.items() if cell.state}

    async def require_rights(self) -> None:
        await self._connection.require(self._subjects.of("claim.trigger", "TRIGGER"))

    async def get(self, key: str) -> Versioned:
        stored = await self._js.last(self._stream, self._subjects.of("claim.trigger", key))
        return self._open(stored) if stored else Versioned()

    async def swap(self, key: str, state: TriggerState | None, version: int) -> int | None:
        """The new version, or None if another writer came first."""
        if written := await self._claims.swap("trigger", key, value=state, version=version):
            self._cells[key] = max(Versioned(written, state), self.cached(key), key=_version)
        return written

    def _open(self, stored: Stored) -> Versioned:
        cell = self._claims.decode_cell(stored)
        try:
            return Versioned(stored.seq, msgspec.convert(cell and cell.value, TriggerState | None))
        except DECODE_ERRORS as error:
            self._dead_letters.skip(stored, f"it is not the state of a trigger: {error}")
            return Versioned(stored.seq)


def _version(cell: Versioned) -> int:
    return cell.version
