"""Claims: small records that exactly one of several competitors gets to write."""

import secrets
import time
from typing import Any

import msgspec

from planbus_bus.encoding.codec import DECODE_ERRORS
from planbus_bus.stores.component import Component
from planbus_bus.transport.api import Stored
from planbus_schemas.errors import PlanbusError
from planbus_schemas.stored import Claim


class Cell(msgspec.Struct):
    """Any value under compare-and-swap. A writer whose ack was lost recognises its write by `token`."""

    v: int
    token: str
    value: Any


class Claims(Component):
    area = "claim"

    def _attempt(self, pool: str, run_id: str, call: str) -> str:
        return self._subjects.of("claim.call", pool, run_id, call)

    async def start(
        self, pool: str, run_id: str, call: str, seq: int, delivery: int, holder: str = ""
    ) -> Claim | None:
        """Claim an attempt in order to run it. None if it is ours, else the claim that came first."""
        mine = Claim(1, secrets.token_hex(8), "run", seq, delivery, holder)
        winner = await self._claim(self._attempt(pool, run_id, call), mine)
        # A claim with no sequence is assumed to be for this message, so that its call is reported lost.
        winner.seq = winner.seq or seq
        return None if winner.token == mine.token else winner

    async def withdraw(self, pool: str, run_id: str, call: str) -> bool:
        """True if the attempt will never start."""
        mine = Claim(1, secrets.token_hex(8), "withdrawn")
        return (await self._claim(self._attempt(pool, run_id, call), mine)).state == "withdrawn"

    async def find(self, pool: str, run_id: str, call: str) -> Claim | None:
        stored = await self._js.last_literal(self._stream, self._attempt(pool, run_id, call))
        return self._decode_claim(stored) if stored else None

    async def _claim(self, subject: str, mine: Claim) -> Claim:
        while not await self._js.swap(subject, msgspec.json.encode(mine), 0):
            if stored := await self._js.last_literal(self._stream, subject):
                return self._decode_claim(stored)
        return mine

    def _decode_claim(self, stored: Stored) -> Claim:
        try:
            claim = msgspec.json.decode(stored.data, type=Claim)
            # A later version's claim may mean anything, so its call may have started.
            return claim if claim.v == 1 else Claim(1)
        except DECODE_ERRORS as error:
            self._dead_letters.skip(stored, f"it is not a claim: {error}")
            # It may have replaced the claim of a call that started.
            return Claim(1)

    def decode_cell(self, stored: Stored) -> Cell | None:
        try:
            cell = msgspec.json.decode(stored.data, type=Cell)
            if cell.v > 1:
                raise PlanbusError(f"The claim on {stored.subject} has format {cell.v}. Upgrade planbus.")
            # A rate limit's last slot is never far ahead. One that was would stop all of its pool's calls.
            is_rate = stored.subject.split(".")[3] == "rate"
            if is_rate and msgspec.convert(cell.value, float) > time.time() + 3600:
                raise msgspec.ValidationError("its slot is over an hour away")
            return cell
        except DECODE_ERRORS as error:
            self._dead_letters.skip(stored, f"it is not a claim: {error}")
            return None

    async def get(self, kind: str, *key: str) -> tuple[int, Any]:
        """A cell's version (0 if it is empty) and value."""
        stored = await self._js.last_literal(self._stream, self._subjects.of(f"claim.{kind}", *key))
        if stored is None:
            return 0, None
        if (cell := self.decode_cell(stored)) is None and kind == "once":
            raise PlanbusError(
                "A malformed message has replaced the record of a `once`, which may have run. "
                "See `planbus aside`."
            )
        return stored.seq, cell and cell.value

    async def remove(self, kind: str, *key: str) -> None:
        await self._js.purge(self._stream, self._subjects.of(f"claim.{kind}", *key))

    async def swap(self, kind: str, *key: str, value: Any, version: int) -> int | None:
        """Write a cell that is still at `version`. The new version, or None if another writer came first."""
        subject = self._subjects.of(f"claim.{kind}", *key)
        mine = Cell(1, secrets.token_hex(8), value)
        if seq := await self._js.swap(subject, msgspec.json.encode(mine), version):
            return seq
        stored = await self._js.last_literal(self._stream, subject)
        won = stored and (cell := self.decode_cell(stored)) and cell.token == mine.token
        return stored.seq if stored and won else None
