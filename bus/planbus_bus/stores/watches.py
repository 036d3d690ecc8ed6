"""Which runs must be notified when a key of the world changes."""

import asyncio
import contextlib
import math

import msgspec

from planbus_bus.encoding.codec import DECODE_ERRORS
from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.fact_codec import FactCodec, key_hash
from planbus_bus.subjects import token
from planbus_bus.transport.api import Stored
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.jetstream import Outgoing

#: The consumer through which routers follow the world.
FEED = "routers"
_AT_ONCE = 64


class Watch(msgspec.Struct):
    """`scope` is the run whose own keys the watching run sees, beside the shared ones."""

    v: int
    key: str
    run_id: str
    trace_id: str
    scope: str | None
    #: Grows each time that the run removes watches, so that a later watch of a key is told from the earlier.
    generation: int = 0


class Watches(Component):
    area = "claim"

    def __init__(self, context: Context, fact_codec: FactCodec) -> None:
        super().__init__(context)
        self._fact_codec = fact_codec
        self._root = f"{self._subjects.root}.claim.watch"

    def message(self, watch: Watch) -> Outgoing:
        subject = self._subject(watch.key, watch.run_id)
        message_id = self._js.salted_id(f"{subject}.{watch.generation}")
        return Outgoing(subject, msgspec.json.encode(watch), {"Nats-Msg-Id": message_id})

    def _subject(self, key: str, run_id: str) -> str:
        return f"{self._root}.{key_hash(key)}.{token(run_id)}"

    async def remove(self, run_id: str, keys: list[str], generation: int) -> None:
        """Only watches from before that generation, or a router that was paused could remove a new one."""

        async def remove_one(key: str) -> None:
            if stored := await self._js.last(self._stream, self._subject(key, run_id)):
                with contextlib.suppress(*DECODE_ERRORS):
                    if msgspec.json.decode(stored.data, type=Watch).generation < generation:
                        await self._js.delete(self._stream, stored.seq)

        for start in range(0, len(keys), _AT_ONCE):
            await asyncio.gather(*map(remove_one, keys[start : start + _AT_ONCE]))

    async def matching(self, writes: list[Delivery]) -> list[tuple[Watch, int]]:
        """The watches that see any of these writes to the world, each with the newest one's revision."""
        newest, found = {write.subject: write.seq for write in writes}, []
        for watch in await self._on({subject.rpartition(".")[2] for subject in newest}):
            subjects = {self._fact_codec.subject(scope, watch.key) for scope in (None, watch.scope)}
            if revisions := [newest[subject] for subject in subjects if subject in newest]:
                found.append((watch, max(revisions)))
        return found

    async def on_key(self, key: str) -> list[Watch]:
        return await self._on({key_hash(key)})

    async def _on(self, hashes: set[str]) -> list[Watch]:
        """The watches on any of these keys, by their hashes. The usual case, none at all, costs one read."""
        if await self._js.last(self._stream, f"{self._root}.>") is None:
            return []
        watches = []
        for found in await asyncio.gather(*(self._read(f"{self._root}.{each}.*") for each in hashes)):
            for stored in found:
                with contextlib.suppress(*DECODE_ERRORS):
                    watches.append(msgspec.json.decode(stored.data, type=Watch))
        return watches

    async def _read(self, subject: str) -> list[Stored]:
        return [stored async for stored in self._js.read(self._stream, subject)]

    async def forwarded_through(self, revision: int) -> bool:
        """Whether the routers have forwarded every write of the world up to a revision."""
        return await self.forwarded() >= revision

    async def forwarded(self) -> float:
        """The revision up to which the routers have forwarded the writes. Infinite if none is left."""
        feed = await self._js.api(f"CONSUMER.INFO.{self._subjects.stream('world')}.{FEED}")
        idle = not feed["num_pending"] and not feed["num_ack_pending"]
        return math.inf if idle else float(feed["ack_floor"]["stream_seq"])

    async def end(self, run_id: str) -> None:
        await self._js.purge(self._stream, f"{self._root}.*.{token(run_id)}")
