"""The ledger: one cell among the claims for each run that has used a budget or cost anything."""

from collections.abc import AsyncIterator

import msgspec

from planbus_bus.stores.claims import Claims
from planbus_bus.stores.component import Component, Context
from planbus_bus.transport.api import Stored
from planbus_schemas.budgets import RunUsage

_KIND = "usage"


class UsageLog(Component):
    area = "claim"

    def __init__(self, context: Context, claims: Claims) -> None:
        super().__init__(context)
        self._claims = claims
        self._all = self._subjects.under(f"claim.{_KIND}")

    def _decode(self, stored: Stored) -> RunUsage:
        try:
            return (
                msgspec.convert(cell.value, RunUsage)
                if (cell := self._claims.decode_cell(stored))
                else RunUsage()
            )
        except msgspec.ValidationError as error:
            self._dead_letters.skip(stored, f"it is not an entry of the ledger: {error}")
            return RunUsage()

    async def get(self, nonce: str) -> tuple[int, RunUsage]:
        """The version (0 if there is none) and the entry of the run with this nonce."""
        stored = await self._js.last(self._stream, self._subjects.of(f"claim.{_KIND}", nonce))
        return (stored.seq, self._decode(stored)) if stored else (0, RunUsage())

    async def swap(self, nonce: str, entry: RunUsage, version: int) -> int | None:
        return await self._claims.swap(_KIND, nonce, value=entry, version=version)

    async def read(self, after: int) -> AsyncIterator[tuple[int, str, RunUsage]]:
        """Versions, nonces and entries, to the stream's end. An entry that is written again moves there."""
        async for stored in self._js.read(self._stream, self._all, after):
            yield stored.seq, stored.subject.rpartition(".")[2], self._decode(stored)

    async def position_at(self, at: float) -> int:
        """The position after which the entries were last written at about that time or later."""
        low, high = 0, await self._js.last_seq(self._stream)
        while low < high:
            middle = (low + high) // 2
            if (stored := await self._js.next(self._stream, self._all, middle)) and self._decode(
                stored
            ).at < at:
                low = stored.seq
            else:
                high = middle
        return low

    async def remove_before(self, at: float) -> None:
        if position := await self.position_at(at):
            await self._js.purge(self._stream, self._all, seq=position + 1)
