"""A fact store in memory. No method suspends, so synchronous tests can drive it too."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from planbus.world.keys import KEEP_GRACE_SECONDS, kept_versions
from planbus.world.relay import SyncWorld
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.facts import WRITE_REMOVED, Declaration, Fact, Moment, Page, Prepared

# The scope of what is left of a purged version, which no read names.
_PURGED = " purged"


class MemoryFactStore:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.log: list[Fact] = []
        # For each revision, the last revision of the write that it belongs to.
        self._ends: list[int] = []
        self._keys: dict[tuple[str | None, str], list[Fact]] = {}
        self._writes: dict[str, list[Fact]] = {}
        # The deletion that each purged key's next write follows.
        self._purged: dict[tuple[str | None, str], Fact] = {}
        self._declared: dict[str, Declaration] = {}

    def _at(self, scope: str | None, key: str, revision: int | None = None) -> Fact | None:
        versions = reversed(self._keys.get((scope, key), ()))
        return copy.deepcopy(next((f for f in versions if revision is None or f.revision <= revision), None))

    def _latest(self, scope: str | None, key: str) -> Fact | None:
        return self._at(scope, key) or copy.copy(self._purged.get((scope, key)))

    async def get(self, scope: str | None, key: str) -> Fact | None:
        fact = self._at(scope, key)
        return fact if fact and fact.holds(self._clock()) else None

    async def prepare(self, scope: str | None, keys: list[str], write: str, run_id: str | None) -> Prepared:
        repeated = copy.deepcopy(self._writes.get(write))
        if any(fact.scope == _PURGED for fact in repeated or ()):
            raise PlanbusError(WRITE_REMOVED)
        return Prepared(
            [self._latest(scope, key) for key in keys], await self.declarations(), repeated, self._clock()
        )

    async def commit(self, facts: list[Fact], write: str, run_id: str | None) -> list[Fact] | None:
        if write not in self._writes:
            lasts = [self._latest(fact.scope, fact.key) for fact in facts]
            if [fact.revision for fact in facts] != [last.revision if last else 0 for last in lasts]:
                return None
            self._writes[write] = stored = copy.deepcopy(facts)
            for fact in stored:
                self.log.append(fact)
                fact.revision = len(self.log)
                self._keys.setdefault((fact.scope, fact.key), []).append(fact)
                if fact.scope is None:
                    self._trim(fact.key)
            self._ends += [len(self.log)] * len(stored)
        return copy.deepcopy(self._writes[write])

    def _trim(self, key: str) -> None:
        versions, keep = self._keys[None, key], kept_versions(self._declared.values(), key)
        while keep and len(versions) > keep and versions[1].at < self._clock() - KEEP_GRACE_SECONDS:
            del versions[0]

    async def back_off(self, conflicts: int) -> None:
        """There are no concurrent writers in memory, so no wait is needed."""

    async def moment(self, revision: int | None) -> Moment:
        if revision is None:
            return Moment(len(self.log), self._clock())
        if revision > len(self.log):
            raise BadInput(f"The world has no revision {revision} yet. Its newest is {len(self.log)}.")
        return Moment(self._ends[revision - 1], self.log[revision - 1].at) if revision else Moment(0, 0.0)

    async def snapshot(self, scope: str | None, keys: list[str], revision: int) -> list[Fact]:
        return [fact for key in keys if (fact := self._at(scope, key, revision))]

    async def scan(self, scope: str | None, prefix: str, revision: int, cursor: list[str] | None) -> Page:
        keys = [key for place, key in self._keys if place == scope and key.startswith(prefix)]
        return Page(await self.snapshot(scope, keys, revision))

    async def versions(self, scope: str | None, key: str, after: int) -> Page:
        return Page(
            copy.deepcopy([f for f in self._keys.get((scope, key), ()) if f.revision > after]), len(self.log)
        )

    async def changes(self, scope: str | None, prefix: str, after: int, wait: bool) -> Page:
        facts = [fact for fact in self.log[after:] if fact.scope == scope and fact.key.startswith(prefix)]
        if wait and not facts:
            raise BadInput("This watch would wait for ever: in a test, nothing else writes meanwhile.")
        return Page(copy.deepcopy(facts), len(self.log))

    async def purge(self, scope: str | None, prefix: str) -> int:
        keys = [key for place, key in self._keys if place == scope and key.startswith(prefix)]
        for key in keys:
            versions = self._keys.pop((scope, key))
            version, revision = versions[-1].version + 1, len(self.log) + 1
            gone = Fact(
                key=key, scope=scope, version=version, revision=revision, at=self._clock(), deleted=True
            )
            self._purged[scope, key] = gone
            self.log.append(copy.copy(gone))
            self._ends.append(revision)
            # In place, since a revision is a position in the log. Its key wakes the steps that watch it.
            for fact in [*versions, self.log[-1]]:
                fact.scope, fact.value, fact.evidence, fact.beliefs = _PURGED, None, None, []
        return len(keys)

    async def declare(self, declaration: Declaration) -> None:
        self._declared[declaration.pattern] = declaration

    async def declarations(self) -> list[Declaration]:
        return list(self._declared.values())


def seeded_world(fact_store: MemoryFactStore, facts: Mapping[str, Any] | None) -> SyncWorld:
    """A world for the test to read and write, which starts with these facts."""
    world = SyncWorld(World(fact_store, Author("test", lambda: "0" * 32)))
    for key, value in (facts or {}).items():
        world.put(key, value)
    return world
