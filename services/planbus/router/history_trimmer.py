"""Removes the versions of shared keys that are past their declared `keep`, once nothing needs them."""

import contextlib
import math
import time
from collections import deque

from planbus.common.key_patterns import matches
from planbus.history.reader import History
from planbus.router.memory import replay_if_safe
from planbus.world.keys import KEEP_GRACE_SECONDS, kept_versions
from planbus_bus.bus import Bus
from planbus_bus.stores.fact_purge import Version
from planbus_bus.stores.runlog import UnreadableLog
from planbus_schemas.codes import StepStatus
from planbus_schemas.facts import Fact

_FINISHED = StepStatus.SUCCEEDED, StepStatus.FAILED, StepStatus.CANCELLED, StepStatus.UNDONE


class HistoryTrimmer:
    """It stores no progress. A router that starts reads the declared keys once, and then only new writes."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._declared: dict[str, int] = {}
        self._revision = 0
        # The keys that may have too many versions.
        self._due: set[str] = set()

    async def trim(self) -> int:
        """Does one round, and returns the number of keys that it trimmed."""
        bus = self._bus
        declarations = await bus.facts.declarations()
        declared = {each.pattern: each.keep for each in declarations if each.keep}
        if not declared:
            self._declared, self._due = {}, set()
            return 0
        after, revision = self._revision if declared == self._declared else 0, await bus.facts.revision()
        for prefix in {pattern.partition("*")[0] for pattern in declared}:
            async for opened in bus.facts.shared_writes(prefix, after, revision):
                if opened.fact.version > (
                    kept_versions(declarations, opened.fact.key) or opened.fact.version
                ):
                    self._due.add(opened.fact.key)
        self._declared, self._revision = declared, revision
        if not self._due:
            return 0
        await bus.triggers.refresh()
        trimmed = [await self._trim(key, kept_versions(declarations, key)) for key in list(self._due)]
        return sum(trimmed)

    async def _trim(self, key: str, keep: int | None) -> bool:
        purger, cutoff = self._bus.facts.purger, time.time() - KEEP_GRACE_SECONDS
        unread, newest, through = await self._first_unread(key), deque[Version](), None
        # The last step for which `_may_repeat` was false, since a step often writes a key many times.
        finished, untagged = None, False
        async with contextlib.aclosing(purger.versions_of(key)) as versions:
            async for version in versions:
                if keep is None:
                    break
                newest.append(version)
                if len(newest) > keep:
                    old, replacement = newest[0].opened, newest[1].opened
                    assert old and replacement
                    if replacement.fact.at > cutoff or old.fact.revision >= unread:
                        break
                    if (writer := (old.fact.run_id, old.fact.step)) != finished and await self._may_repeat(
                        old.fact
                    ):
                        break
                    through, finished = newest.popleft(), writer
                    untagged |= any(not blob.tag for blob in old.entry.blobs.values())
        if keep is None or len(newest) <= keep:
            self._due.discard(key)
        if through:
            await purger.trim(through)
        if untagged:
            await purger.remove_untagged_blobs()
        return through is not None

    async def _first_unread(self, key: str) -> float:
        """The first revision that a trigger on the key, or a run that watches it, may have yet to read."""
        bus = self._bus
        watches = await bus.watches.on_key(key)
        # The feed first: a write leaves it only once the runs' messages are in the inbox.
        forwarded = await bus.watches.forwarded() if watches else math.inf
        for watch in watches:
            if await anext(bus.inbox.pending("router", watch.run_id), None):
                return 0
        states = (state for state in bus.triggers.all().values() if state.retired_at is None)
        unread = (
            s.position + 1 for s in states if s.source and s.source.fact and matches(s.source.fact, key)
        )
        return min([forwarded + 1, *unread])

    async def _may_repeat(self, fact: Fact) -> bool:
        """A step's next attempt gets the version that its write made the first time."""
        if fact.run_id is None or fact.step is None:
            return False
        status = (await self._bus.log.head(fact.run_id))[1]
        if status is None or status.ended:
            return False
        history = History(self._bus.log, fact.run_id)
        with contextlib.suppress(UnreadableLog):
            if await replay_if_safe(self._bus, history):
                task = history.run.tasks.get(fact.step)
                return task is not None and task.status not in _FINISHED
        return True
