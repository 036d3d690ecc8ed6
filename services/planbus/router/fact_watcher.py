"""Follows writes to the world: notifies the runs that watch a key, and starts runs for disputes."""

import asyncio
import contextlib
import logging
from collections import deque

from planbus.common.json_values import digest
from planbus.common.text import preview
from planbus.history.reader import History, first_record
from planbus.router.outbox import from_router
from planbus.runs.world_keys import common_keys
from planbus.world.keys import declarations_for
from planbus_bus.admin.backup import restored_from
from planbus_bus.bus import Bus
from planbus_bus.stores.runlog import UnreadableLog
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.jetstream import Outgoing
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.codes import Code
from planbus_schemas.errors import PlanbusError
from planbus_schemas.events import RunStarted
from planbus_schemas.facts import Dispute, Fact
from planbus_schemas.messages import Look, Submit, WorldKeys
from planbus_schemas.plans import Schema

log = logging.getLogger("planbus.router")

_BATCH_SIZE = 256
_RETRY_SECONDS = 2.0
_DISPUTE_PREFIX = "dispute-"


class FactWatcher:
    """A write is acknowledged only once every message that follows from it is in the inbox."""

    def __init__(self, bus: Bus, tasks: Tasks) -> None:
        self._bus = bus
        self._tasks = tasks
        self._writes: deque[Delivery] = deque()
        self._working = False
        self.queue = bus.facts.feed(self._deliver)

    def _deliver(self, delivery: Delivery) -> None:
        self._writes.append(delivery)
        if not self._working:
            self._working = True
            self._tasks.spawn(self._work())

    async def _work(self) -> None:
        try:
            while self._writes:
                writes = [self._writes.popleft() for _ in range(min(len(self._writes), _BATCH_SIZE))]
                try:
                    messages = await self._notifications(writes) + await self._disputes(writes)
                    await self._bus.store_all(messages)
                except PlanbusError as error:
                    log.error("Handling changes to the world failed and will be retried: %s", error)
                    await asyncio.gather(*(write.nak(_RETRY_SECONDS) for write in writes))
                else:
                    for write in writes:
                        await write.ack()
        finally:
            self._working = False

    async def _notifications(self, writes: list[Delivery]) -> list[Outgoing]:
        messages = []
        for watch, revision in await self._bus.watches.matching(writes):
            name = f"look-{revision}-{digest(watch.run_id)}"
            envelope = from_router(Look(keys=[watch.key]), name, watch.trace_id, watch.run_id)
            messages.append(await self._bus.inbox.message(envelope))
        return messages

    async def _disputes(self, writes: list[Delivery]) -> list[Outgoing]:
        messages = []
        for write in writes:
            try:
                fact = await self._bus.facts.disputed(write)
            except (PlanbusError, ValueError) as error:
                log.warning("Skipped a write to the world that cannot be read: %s", error)
                continue
            if fact and (submission := await self._submission(fact)):
                # Named after the revision, so that a second delivery joins the first one's run.
                name = f"{_DISPUTE_PREFIX}{fact.revision}"
                envelope = from_router(submission, name, fact.trace_id, name)
                messages.append(await self._bus.inbox.message(envelope))
        return messages

    async def _submission(self, fact: Fact) -> Submit | None:
        current = await self._bus.facts.get(fact.scope, fact.key)
        if current is None or current.version != fact.version or await self._from_own_dispute_run(fact):
            return None
        author = await self._submission_of(fact.run_id)
        own = {each.pattern: each for each in author.private.declarations} if author.private else {}
        shared = {each.pattern: each for each in await self._bus.facts.declarations()}
        declared = declarations_for(list((shared | own).values()), fact.key)
        ruling = next((each for each in declared if each.rule), None)
        if ruling is None or ruling.rule not in ("function", "planner", "person"):
            return None
        dispute = Dispute(
            key=fact.key,
            scope=fact.scope,
            version=fact.version,
            pattern=ruling.pattern,
            rule=ruling.rule,
            schema=_all_of([each.schema for each in declared if each.schema is not None]),
        )
        goal = f"Settle the dispute about {preview(fact.key)}"
        restored = await restored_from(self._bus.claims, fact.revision)
        submission = Submit(
            app=ruling.app, goal=goal, input={"key": fact.key}, dispute=dispute, restored_from=restored
        )
        submission.world = await self._keys_for(fact)
        if ruling.pattern in own:
            submission.private = author.private
        return submission

    async def _keys_for(self, fact: Fact) -> WorldKeys | None:
        """The runs that hold beliefs can read the answer, so it may draw only on keys that they all have."""
        runs = {fact.scope, *(belief.run_id for belief in fact.beliefs)}
        found = await asyncio.gather(*(self._keys_of(run_id) for run_id in runs if run_id))
        if not (worlds := [each for each in found if each]):
            return None
        common = common_keys(worlds)
        return WorldKeys((*common.read, fact.key), common.write) if fact.scope is None else common

    async def _keys_of(self, run_id: str) -> WorldKeys | None:
        with contextlib.suppress(UnreadableLog):
            first = await first_record(self._bus.log, run_id)
            if first and first.events and isinstance(started := first.events[0], RunStarted):
                return started.submission.world
        return None

    async def _submission_of(self, run_id: str | None) -> Submit:
        """A command's declarations are in the log of the run that it hosts."""
        if run_id is None:
            return Submit()
        history = History(self._bus.log, run_id)
        with contextlib.suppress(UnreadableLog):
            await history.catch_up()
        return history.run.submission

    async def _from_own_dispute_run(self, fact: Fact) -> bool:
        """Whether the key's own dispute run added this belief. Starting a run for each would never end."""
        if not (fact.run_id and fact.run_id.startswith(_DISPUTE_PREFIX)):
            return False
        run = (await History.load(self._bus.log, fact.run_id)).run
        dispute, cancelled = run.submission.dispute, run.stop and run.stop.error.code is Code.CANCELLED
        return bool(dispute and (dispute.scope, dispute.key) == (fact.scope, fact.key) and not cancelled)


def _all_of(schemas: list[Schema]) -> Schema | None:
    if len(schemas) < 2:
        return schemas[0] if schemas else None
    # With an `$id` of its own, each keeps the meaning of its references.
    return {
        "allOf": [
            each if isinstance(each, bool) else {"$id": f"urn:planbus:declared:{number}", **each}
            for number, each in enumerate(schemas)
        ]
    }
