"""What an erasure stores about itself, and the messages of its runs that deleting a run leaves.

`claim.erasure.ID` is the order. `claim.erased.ID.run.RUN` marks each of its runs, since a tombstone no longer
says whose a run was. `claim.erased.ID.key.HASH` marks a shared key that those runs wrote, and that remains.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Container, Mapping
from typing import Any, NamedTuple, Self

import msgspec

from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import DECODE_ERRORS, MalformedMessage, UnsupportedVersion, peek_fields
from planbus_bus.stores.dead_letters import DeadLetter, attributed, principal_digests
from planbus_bus.stores.run_entries import open_run_entry
from planbus_bus.subjects import text_of
from planbus_bus.transport.api import Stored
from planbus_schemas.errors import PlanbusError

#: The origin of a dead letter about a fact, before its key.
_ABOUT_FACT = "world: "
# By area, the index of the run among a subject's tokens. For claims, in those of calls, `once`s and texts.
_RUN_TOKEN = {"inbox": -1, "part": -1, "timer": 4, "world": 4, "claim": 5}
_RUN_TOKEN |= dict.fromkeys(("log", "run", "question", "blob"), 3)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


class Prefix(msgspec.Struct, frozen=True):
    """Shared keys to purge: those that had a version at `revision`, or that an erased run writes later."""

    length: int
    digest: str
    revision: int

    @classmethod
    def of(cls, text: str, revision: int) -> Self:
        return cls(len(text), _digest(text), revision)


class Order(msgspec.Struct, kw_only=True):
    """It holds only digests, since it outlives the data."""

    principal: list[str]
    prefixes: list[Prefix] = []
    #: When it was last ordered, and when first.
    at: float
    first_at: float = 0.0
    #: When routers resume it.
    due: float
    #: When the last finished search began. Until there is one, any run of the principal is erased.
    searched_at: float | None = None
    #: The world's revision when it was first ordered, and the one up to which the world has been searched.
    first_revision: int = 0
    revision: int = 0

    @property
    def id(self) -> str:
        return _digest(" ".join(self.principal))

    def covers(self, principal: Mapping[str, Any]) -> bool:
        return set(self.principal) <= set(principal_digests(principal))

    def purges_through(self, key: str) -> int | None:
        """The revision up to which the key is to be purged. None if it has none of the prefixes."""
        matching = (each for each in self.prefixes if _digest(key[: each.length]) == each.digest)
        return max((each.revision for each in matching), default=None)


class Queued(NamedTuple):
    area: str
    stored: Stored


class Erasures:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._js, self._subjects = bus, bus.js, bus.subjects
        self._claims = bus.subjects.stream("claim")

    async def require_rights(self) -> None:
        await self._bus.connection.require(f"$JS.API.STREAM.PURGE.{self._subjects.stream('log')}")

    async def get(self, erasure: str) -> tuple[int, Order | None]:
        version, value = await self._bus.claims.get("erasure", erasure)
        with contextlib.suppress(msgspec.ValidationError):
            return version, msgspec.convert(value, Order)
        return version, None

    async def swap(self, order: Order, version: int) -> int | None:
        return await self._bus.claims.swap("erasure", order.id, value=order, version=version)

    async def remove(self, order: Order, version: int) -> None:
        await self._js.purge(self._claims, self._subjects.of("claim.erasure", order.id), seq=version + 1)

    async def all(self) -> AsyncIterator[tuple[int, Order]]:
        async for _, version, value in self._cells(self._subjects.under("claim.erasure")):
            with contextlib.suppress(msgspec.ValidationError):
                # An order with no principal would match every run.
                if (order := msgspec.convert(value, Order)).principal:
                    yield version, order

    async def marks(self, order: Order, kind: str) -> dict[str, Any]:
        cells = self._cells(f"{self._subjects.of('claim.erased', order.id, kind)}.*")
        return {name: value async for name, _, value in cells}

    async def mark(self, order: Order, kind: str, name: str, value: Any) -> None:
        version, stored = await self._bus.claims.get("erased", order.id, kind, name)
        if not version or stored != value:
            await self._bus.claims.swap("erased", order.id, kind, name, value=value, version=version)

    async def unmark(self, order: Order, kind: str, name: str) -> None:
        await self._bus.claims.remove("erased", order.id, kind, name)

    async def _cells(self, subject: str) -> AsyncIterator[tuple[str, int, Any]]:
        async for stored in self._js.read(self._claims, subject):
            name, cell = text_of(stored.subject.rpartition(".")[2]), self._bus.claims.decode_cell(stored)
            if name and cell:
                yield name, stored.seq, cell.value

    async def has_indexed_principal(self, run_id: str) -> bool:
        entry = await self._js.last(self._subjects.stream("run"), f"{self._subjects.of('run', run_id)}.*.*")
        with contextlib.suppress(MalformedMessage, UnsupportedVersion):
            return entry is not None and open_run_entry(entry).complete
        return False

    async def queued_submissions(self) -> AsyncIterator[Queued]:
        """A deferred message moves from the inbox to the timers and back, so the timers are read twice."""
        deferred = "timer", self._subjects.under("timer.due")
        for area, subject in deferred, ("inbox", f"{self._subjects.root}.part.*.submit.*.*"), deferred:
            end = await self._js.last_seq(stream := self._subjects.stream(area))
            async for stored in self._js.read(stream, subject, 0, end):
                if b'"submit"' in stored.data:
                    yield Queued(area, stored)

    async def dead_letters(self) -> AsyncIterator[tuple[Queued, DeadLetter]]:
        end = await self._js.last_seq(stream := self._subjects.stream("aside"))
        async for stored in self._js.read(stream, self._subjects.under("aside"), 0, end):
            with contextlib.suppress(*DECODE_ERRORS):
                letter = msgspec.json.decode(stored.data, type=DeadLetter)
                if not (letter.run_id or letter.principal):
                    # It may have been stored with neither field.
                    letter = attributed(letter, letter.data.encode())
                letter.run_id = letter.run_id or self._run_in(letter.subject)
                yield Queued("aside", stored), letter

    def _run_in(self, subject: str) -> str | None:
        words = subject.split(".")
        with contextlib.suppress(LookupError):
            if subject.startswith(f"{self._subjects.root}."):
                return text_of(words[_RUN_TOKEN[words[2]]])
        return None

    async def delete(self, message: Queued) -> None:
        stream, stored = self._subjects.stream(message.area), message.stored
        # The server refuses both a message that has gone and one that it cannot remove.
        if not await self._js.delete(stream, stored.seq):
            left = await self._js.next(stream, stored.subject, stored.seq - 1)
            if left and left.seq == stored.seq:
                raise PlanbusError(
                    f"The server will not delete a message of {stream}. Unset its deny_delete."
                )

    async def purge_messages(self, run_id: str) -> None:
        """Purge a deleted run's messages that no router has read."""
        deferred = self._subjects.of("timer.due", run_id)
        queued = f"{self._subjects.root}.part.*.*.*.{deferred.rpartition('.')[2]}"
        await asyncio.gather(
            self._js.purge(self._subjects.stream("inbox"), queued),
            self._js.purge(self._subjects.stream("timer"), deferred),
        )

    async def purge_calls(self, run_ids: Container[str]) -> None:
        """One read of all queues, since a call's subject does not name its run."""
        end = await self._js.last_seq(stream := self._subjects.stream("call"))
        async for stored in self._js.read(stream, self._subjects.under("call"), 0, end):
            if isinstance(run_id := peek_fields(stored.data).get("run_id"), str) and run_id in run_ids:
                await self.delete(Queued("call", stored))


def key_of(letter: DeadLetter) -> str | None:
    """The key of the fact that a dead letter is about."""
    return letter.subject.removeprefix(_ABOUT_FACT) if letter.subject.startswith(_ABOUT_FACT) else None
