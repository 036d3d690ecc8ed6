"""Reads the facts or the messages that follow a trigger's position, and judges each."""

import asyncio
import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from planbus.common.json_values import digest
from planbus.common.text import preview
from planbus.triggers.firings import concerns, on_fact, on_message
from planbus_bus.bus import Bus
from planbus_bus.stores.captures import Extent
from planbus_schemas.errors import PlanbusError, Unreachable
from planbus_schemas.triggers import Firing, RunTrigger, Skipped, TriggerState

_READS_AT_ONCE, _BYTES_AT_ONCE = 128, 4 << 20


class DeadLetter(NamedTuple):
    subject: str
    data: bytes
    reason: str
    key: str


@dataclass
class Batch:
    trigger: RunTrigger
    #: All up to this has been read.
    position: int
    outcomes: list[Firing | Skipped] = field(default_factory=list)
    dead_letters: list[DeadLetter] = field(default_factory=list)
    _reads: int = 0
    _bytes: int = 0

    def add(self, outcome: Firing | Skipped | None, position: int, origin: str, data: bytes = b"") -> None:
        if outcome:
            self.outcomes.append(outcome)
        if isinstance(outcome, Skipped):
            reason = f'Trigger "{self.trigger.key}" did not fire. {outcome.reason}'
            self.dead_letters.append(DeadLetter(origin, data, reason, digest([self.trigger.key, position])))

    def is_full_at(self, position: int, size: int) -> bool:
        """Count a read. A batch that it fills ends there."""
        self._reads, self._bytes = self._reads + 1, self._bytes + size
        if is_full := self._reads >= _READS_AT_ONCE or self._bytes >= _BYTES_AT_ONCE:
            self.position = position
        return is_full


class Sources:
    """All the triggers on one stream share each read of its last sequence."""

    def __init__(self, bus: Bus, fresh_seconds: float) -> None:
        self._bus = bus
        self._fresh_seconds = fresh_seconds
        # By `TriggerState.stream`. The world is under None.
        self._extents: dict[str | None, tuple[float, Extent]] = {}
        self._locks: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def _extent(self, trigger: RunTrigger, state: TriggerState) -> Extent:
        stream = None if trigger.source.subject is None else state.stream
        async with self._locks[stream]:
            now, known = time.monotonic(), self._extents.get(stream)
            if known and now < known[0] + self._fresh_seconds:
                return known[1]
            if stream is None:
                extent = Extent("", 0, await self._bus.facts.revision())
            else:
                extent = await self._bus.captures.extent(stream)
            self._extents[stream] = now, extent
            return extent

    async def end(self, trigger: RunTrigger, state: TriggerState) -> int:
        """0 while the state is about a stream that has since been replaced."""
        extent = await self._extent(trigger, state)
        return extent.last if extent.stream == state.stream else 0

    async def read(self, trigger: RunTrigger, state: TriggerState, after: int) -> Batch:
        batch = Batch(trigger, max(await self.end(trigger, state), after))
        if trigger.source.subject is None:
            await self._read_facts(batch, after)
        else:
            await self._read_messages(batch, state, after)
        return batch

    async def _read_facts(self, batch: Batch, after: int) -> None:
        trigger, facts = batch.trigger, self._bus.facts
        prefix = (trigger.source.fact or "").partition("*")[0]
        async with contextlib.aclosing(facts.shared_writes(prefix, after, batch.position)) as writes:
            async for opened in writes:
                fact = opened.fact
                if concerns(trigger, fact):
                    try:
                        outcome = (
                            on_fact(trigger, fact, time.time()) if await facts.complete(opened) else None
                        )
                    except Unreachable:
                        raise
                    except PlanbusError as error:
                        outcome = Skipped(time.time(), f"{preview(fact.key)} cannot be read. {error}")
                    batch.add(outcome, fact.revision, f"world: {fact.key}")
                if batch.is_full_at(fact.revision, opened.weight):
                    break

    async def _read_messages(self, batch: Batch, state: TriggerState, after: int) -> None:
        trigger, stream = batch.trigger, state.stream
        if stream and after < (removed := (await self._extent(trigger, state)).first - 1) <= batch.position:
            reason = f"The stream {stream.partition(' ')[0]} dropped messages up to {removed} unread."
            batch.add(Skipped(time.time(), reason), removed, trigger.source.subject or "")
        reading = self._bus.captures.read(stream, trigger.source.subject or "", after, batch.position)
        async with contextlib.aclosing(reading) as messages:
            async for message in messages:
                subject, seq, data = message.subject, message.seq, message.data
                batch.add(on_message(trigger, stream, seq, subject, data, time.time()), seq, subject, data)
                if batch.is_full_at(seq, len(data)):
                    break
