"""The world's stream: one subject per key, every version kept, and no consumer for any read."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncGenerator, Callable, Iterable

import msgspec

from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.fact_codec import BUCKET_DIGITS, FORMAT, Entry, FactCodec, Opened, purged_version
from planbus_bus.stores.fact_purge import FactPurger
from planbus_bus.stores.registry import Registry
from planbus_bus.stores.watches import FEED
from planbus_bus.transport.api import Stored
from planbus_bus.transport.consumer import Delivery, PullConsumer
from planbus_bus.transport.consumer_api import consumer_config
from planbus_bus.transport.tasks import wait_for_event
from planbus_schemas.errors import BadInput, PlanbusError, Unreachable
from planbus_schemas.facts import WRITE_REMOVED, Declaration, Fact, Moment, Page, Prepared

_PAGE, _PAGE_BYTES = 500, 8 << 20
_POLL_SECONDS = 1.0
_WIDE_KEYS = 16


class FactLog(Component):
    """The `FactStore` of `planbus.world`, on JetStream. That protocol documents the methods."""

    area = "world"

    def __init__(self, context: Context, codec: FactCodec, registry: Registry) -> None:
        super().__init__(context)
        self._registry = registry
        #: By pattern, for an app that a command hosts. They hold for this process's writes only.
        self.private_declarations: dict[str, Declaration] = {}
        self._facts = self._subjects.under("world.fact")
        # A write of many keys reads them all at once, and too many such writes would time each other out.
        self._wide_reads = asyncio.Semaphore(2)
        #: By subject and revision: the sequence of a malformed message after it, which a write must expect.
        self._overwritten: dict[tuple[str, int], int] = {}
        #: Client writes that were refused but may yet commit: the first subject, its sequence, and the size.
        self._uncertain: dict[str, tuple[str, int, int]] = {}
        self.codec = codec
        self.purger = FactPurger(context, codec)

    async def get(self, scope: str | None, key: str) -> Fact | None:
        fact = await self._latest(scope, key)
        return fact if fact and fact.holds(time.time()) else None

    async def _latest(self, scope: str | None, key: str) -> Fact | None:
        while stored := await self._js.last(self._stream, self.codec.subject(scope, key)):
            if version := purged_version(stored):
                # Versions count on, so that none that was read before the purge is taken for a later one.
                return Fact(key=key, scope=scope, version=version, revision=stored.seq, deleted=True)
            opened = await self._last_valid(stored)
            if (revision := opened.fact.revision if opened else 0) != stored.seq:
                self._overwritten[stored.subject, revision] = stored.seq
            if opened is None or await self.complete(opened):
                return opened.fact if opened else None
        return None

    async def complete(self, opened: Opened) -> Fact | None:
        """The fact with its large parts. None if it has been removed since it was read."""
        fact = opened.fact
        try:
            return await self.codec.with_blobs(opened)
        except PlanbusError:
            subject = self.codec.subject(fact.scope, fact.key)
            found = await self._js.next(self._stream, subject, fact.revision - 1)
            if found and found.seq == fact.revision:
                raise
            return None

    async def _complete_all(self, found: Iterable[Opened]) -> list[Fact]:
        return [fact for opened in found if (fact := await self.complete(opened))]

    async def _last_valid(self, stored: Stored) -> Opened | None:
        """The fact in a message or, if that is malformed, the last fact before it on its subject."""
        while (opened := self.codec.open(stored)) is None:
            if (
                stored.seq == 1
                or purged_version(stored)
                or not {"*", ">"}.isdisjoint(stored.subject.split("."))
            ):
                return None
            if not (earlier := await self._js.last_of_each(self._stream, [stored.subject], stored.seq - 1)):
                return None
            stored = earlier[0]
        return opened

    async def require_write_access(self, scope: str | None, key: str) -> None:
        """Raises NotGranted if this NATS user may not write the key."""
        await self._connection.require(self.codec.subject(scope, key))

    async def prepare(self, scope: str | None, keys: list[str], write: str, run_id: str | None) -> Prepared:
        declared = asyncio.ensure_future(self._registry.refresh())
        try:
            async with self._wide_reads if len(keys) > _WIDE_KEYS else contextlib.nullcontext():
                current = await asyncio.gather(*(self._latest(scope, key) for key in keys))
            # Read after the keys: a write that they already show must not be taken for a new one.
            repeated = await self._marked_facts(write, run_id) if run_id is not None else None
            if attempt := self._uncertain.pop(write, None):
                repeated = await self._applied_facts(write, *attempt)
        finally:
            await declared
        declarations = self._registry.declarations | self.private_declarations
        return Prepared(current, list(declarations.values()), repeated, time.time())

    def _mark_subject(self, write: str, run_id: str) -> str:
        return self._subjects.of("world.write", run_id, write)

    async def _marked_facts(self, write: str, run_id: str) -> list[Fact] | None:
        mark = await self._js.last(self._stream, self._mark_subject(write, run_id))
        return None if mark is None else await self._facts_after(mark.seq, self.codec.entry(mark).size - 1)

    async def _facts_after(self, after: int, count: int) -> list[Fact]:
        """The messages of one write have consecutive sequences."""
        facts: list[Fact] = []
        if not count:
            return facts
        async for stored in self._js.read(self._stream, self._facts, after):
            if stored.seq <= after + count:
                facts.append(await self.codec.decode(stored))
            if stored.seq >= after + count:
                break
        if len(facts) < count:
            raise PlanbusError(WRITE_REMOVED)
        return facts

    async def commit(self, facts: list[Fact], write: str, run_id: str | None) -> list[Fact] | None:
        marks = 0 if run_id is None else 1
        size = marks + len(facts)
        writes = []
        for index, fact in enumerate(facts, marks):
            subject = self.codec.subject(fact.scope, fact.key)
            expected = self._overwritten.get((subject, fact.revision), fact.revision)
            writes.append((subject, await self.codec.encode(fact, write, index, size), expected))
        if run_id is not None:
            mark = msgspec.json.encode(Entry(FORMAT, write, 0, size))
            writes.insert(0, (self._mark_subject(write, run_id), mark, 0))
        if end := await self._js.swap_all(writes):
            first = end - len(facts) + 1
            return [msgspec.structs.replace(fact, revision=first + i) for i, fact in enumerate(facts)]
        # The conflict may be with this same write, if its acknowledgement was lost.
        if run_id is not None:
            return await self._marked_facts(write, run_id)
        attempt = writes[0][0], writes[0][2], len(facts)
        if (applied := await self._applied_facts(write, *attempt)) is None and self._connection.clustered:
            # A deposed leader may have refused it while the new one was still committing it.
            self._uncertain[write] = attempt
        return applied

    async def _applied_facts(self, write: str, subject: str, expected: int, count: int) -> list[Fact] | None:
        winner = await self._js.next(self._stream, subject, expected)
        if winner and (opened := self.codec.open(winner)) and opened.entry.write == write:
            return await self._facts_after(winner.seq - 1, count)
        return None

    async def back_off(self, conflicts: int) -> None:
        await asyncio.sleep(random.uniform(0, min(0.001 * 2 ** min(conflicts, 10), 0.05)))

    async def moment(self, revision: int | None) -> Moment:
        newest, now = await self.revision(), time.time()
        if revision is not None and revision > newest:
            raise BadInput(f"The world has no revision {revision} yet. Its newest is {newest}.")
        position = newest if revision is None else revision
        if not position or not (opened := await self._first_from(position)):
            return Moment(position, now)
        start = opened.fact.revision - opened.entry.index
        if start <= position:
            end = start + opened.entry.size - 1
            position = end if end <= newest or end <= await self.revision() else start - 1
        return Moment(position, now if revision is None else opened.fact.at)

    async def _first_from(self, position: int) -> Opened | None:
        async for stored in self._js.read(self._stream, self._facts, position - 1):
            if opened := self.codec.open(stored):
                return opened
        return None

    async def _last_of_each(self, subjects: list[str], revision: int) -> list[Opened] | None:
        """None if too many match."""
        if (found := await self._js.last_of_each(self._stream, subjects, revision)) is None:
            return None
        return [opened for stored in found if (opened := await self._last_valid(stored))]

    async def snapshot(self, scope: str | None, keys: list[str], revision: int) -> list[Fact]:
        subjects = list({self.codec.subject(scope, key) for key in keys})
        facts: list[Fact] = []
        for start in range(0, len(subjects) if revision else 0, _PAGE):
            found = await self._last_of_each(subjects[start : start + _PAGE], revision)
            facts += await self._complete_all(found or ())
        return facts

    async def scan(self, scope: str | None, prefix: str, revision: int, cursor: list[str] | None) -> Page:
        """The cursor is what is left to read: buckets, and lists of subjects that did not fit in a page."""
        parts = [""] if cursor is None else list(cursor)
        while parts and revision:
            part = parts.pop()
            subjects = part.split() if "." in part else [self.codec.filter(scope, prefix, part)]
            if (found := await self._last_of_each(subjects, revision)) is None:
                if len(part) >= BUCKET_DIGITS:
                    raise PlanbusError("Over 60 million keys match. Use a longer prefix that ends in `/`.")
                parts += [part + digit for digit in "fedcba9876543210"]
            elif wanted := [o for o in found if o.fact.scope == scope and o.fact.key.startswith(prefix)]:
                first, *rest = _split_into_pages(wanted)
                parts += [" ".join(self.codec.subject(scope, o.fact.key) for o in page) for page in rest]
                return Page(await self._complete_all(first), parts or None)
        return Page([])

    async def versions(self, scope: str | None, key: str, after: int) -> Page:
        return await self._read(self.codec.subject(scope, key), "", after)

    async def changes(self, scope: str | None, prefix: str, after: int, wait: bool) -> Page:
        subject = self.codec.filter(scope, prefix)
        if not wait:
            return await self._read(subject, prefix, after, await self.revision())
        woken = asyncio.Event()

        async def wake(_: object) -> None:
            woken.set()

        root = self._subjects.root
        changed = subject.replace(f"{root}.world.fact", f"{root}.changed", 1)
        subscription = await self._connection.subscribe(changed, wake)
        try:
            # The signal only saves waiting. The page always comes from the stream, by position.
            page = await self._read(subject, prefix, after, await self.revision())
            if not page.facts:
                await wait_for_event(woken, _POLL_SECONDS)
            return page
        except Unreachable:
            if self._connection.closed:
                raise
            return Page([], after)
        finally:
            await subscription.close()

    async def _read(self, subject: str, prefix: str, after: int, newest: int = 0) -> Page:
        """`newest` was read before this call, so if no more is found, the cursor can move up to it."""
        page, weight = Page([], after), 0
        async for stored in self._js.read(self._stream, subject, after):
            page.cursor = stored.seq
            if (opened := self.codec.open(stored)) and opened.fact.key.startswith(prefix):
                page.facts += await self._complete_all([opened])
                weight += opened.weight
                if len(page.facts) >= _PAGE or weight > _PAGE_BYTES:
                    return page
        return Page(page.facts, max(page.cursor, newest))

    async def revision(self) -> int:
        return await self._js.last_seq(self._stream)

    async def shared_writes(self, prefix: str, after: int, up_to: int) -> AsyncGenerator[Opened, None]:
        """The writes to shared keys with that prefix, and maybe to others, without their large parts."""
        async for stored in self._js.read(self._stream, self.codec.filter(None, prefix), after, up_to):
            if opened := self.codec.open(stored):
                yield opened

    async def purge(self, scope: str | None, prefix: str) -> int:
        return await self.purger.purge(scope, prefix)

    async def declare(self, declaration: Declaration) -> None:
        await self._registry.declare(declaration)

    async def declarations(self) -> list[Declaration]:
        await self._registry.refresh()
        return list(self._registry.declarations.values())

    def feed(self, deliver: Callable[[Delivery], None]) -> PullConsumer:
        """Every write, once, for the router that pulls it."""
        config = consumer_config(FEED, self._facts, max_ack_pending=4096)
        return PullConsumer(self._js, self._stream, config, 1024, deliver)

    async def disputed(self, write: Delivery) -> Fact | None:
        """The fact that a write of the feed holds, if its dispute awaits a ruling. No other is decoded."""
        if b'"awaiting":' not in write.data:
            return None
        fact = await self.codec.decode(Stored(write.subject, write.seq, write.data))
        return fact if fact.awaiting else None


def _split_into_pages(found: list[Opened]) -> list[list[Opened]]:
    """Only a page of one fact is heavier than the limit."""
    pages: list[list[Opened]] = []
    weight = 0
    for opened in found:
        weight += opened.weight
        if not pages or weight > _PAGE_BYTES:
            pages.append([])
            weight = opened.weight
        pages[-1].append(opened)
    return pages
