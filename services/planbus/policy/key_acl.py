"""Which keys of the world may be used: those of an executor's grant, and those of a run's `world`.

A run's `world` is about shared keys only. With None the run may use them all.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from planbus.common.key_patterns import matches
from planbus.common.text import preview
from planbus.runs.world_keys import may_use, refusal_of
from planbus.world.keys import DisputeRule, checked_key
from planbus.world.store import FactStore
from planbus.world.writer import Author
from planbus_schemas.errors import BadInput, NotGranted
from planbus_schemas.facts import Fact, Page
from planbus_schemas.messages import Call, WorldKeys

MAX_PATTERNS = 100

#: As users write it, and as a grant has it: lists of patterns under `read` and `write`.
KeyPatterns = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class KeyAcl:
    """Patterns of keys. What may be written may also be read, since a write reads what it replaces."""

    read: tuple[str, ...] = ("*",)
    write: tuple[str, ...] = ("*",)

    also: "KeyAcl | None" = None

    @classmethod
    def of(cls, bounds: list["KeyAcl"]) -> "KeyAcl":
        """What all of them allow."""
        return replace(bounds[0], also=cls.of(bounds[1:])) if bounds else _EVERY_KEY

    def allows(self, key: str, *, writing: bool) -> bool:
        if self.also and not self.also.allows(key, writing=writing):
            return False
        return any(matches(pattern, key) for pattern in (self.write if writing else self.read + self.write))

    def require(self, keys: list[str], *, writing: bool) -> None:
        for key in keys:
            if not self.allows(key, writing=writing):
                verb = "write" if writing else "read"
                raise NotGranted(
                    f"this executor's grant does not let it {verb} {preview(key)}. See its world.{verb}"
                )


_EVERY_KEY = KeyAcl()


def checked_world(given: KeyPatterns | WorldKeys | None) -> WorldKeys | None:
    if given is None or isinstance(given, WorldKeys):
        return given
    if not (
        isinstance(given, Mapping)
        and given.keys() <= {"read", "write"}
        and all(isinstance(patterns, list | tuple) for patterns in given.values())
    ):
        example = '{"read": ["prices/*"], "write": ["acme/*"]}'
        raise BadInput(f"`world` has lists of patterns of keys, as in {example}, not {given!r:.100}.")
    if (count := sum(map(len, given.values()))) > MAX_PATTERNS:
        raise BadInput(f"`world` has {count:,} patterns, and the most is {MAX_PATTERNS}. Use wider ones.")
    return WorldKeys(**{verb: tuple(map(checked_key, patterns)) for verb, patterns in given.items()})


def visible_facts(store: FactStore, world: WorldKeys | None) -> FactStore:
    """The store for reads on a run's behalf: shared keys outside its `world` are absent."""
    return store if world is None else cast(FactStore, _VisibleFacts(store, world))


class _VisibleFacts:
    """It delegates nothing by default, so that a new method of the store cannot leak a fact."""

    def __init__(self, store: FactStore, world: WorldKeys) -> None:
        self._store = store
        self._world = world
        self.moment = store.moment

    def _shows(self, scope: str | None, key: str) -> bool:
        return scope is not None or may_use(self._world, key)

    def _filtered(self, scope: str | None, page: Page) -> Page:
        return Page([fact for fact in page.facts if self._shows(scope, fact.key)], page.cursor)

    async def snapshot(self, scope: str | None, keys: list[str], revision: int) -> list[Fact]:
        return await self._store.snapshot(scope, [key for key in keys if self._shows(scope, key)], revision)

    async def versions(self, scope: str | None, key: str, after: int) -> Page:
        return await self._store.versions(scope, key, after) if self._shows(scope, key) else Page([], after)

    async def changes(self, scope: str | None, prefix: str, after: int, wait: bool) -> Page:
        return self._filtered(scope, await self._store.changes(scope, prefix, after, wait))

    async def scan(self, scope: str | None, prefix: str, revision: int, cursor: Any) -> Page:
        if scope is None:
            # The prefix is narrowed, so that one tenant's listing does not read every tenant's facts.
            starts = (each.partition("*")[0] for each in self._world.read + self._world.write)
            near = [
                max(each, prefix) for each in starts if each.startswith(prefix) or prefix.startswith(each)
            ]
            if not near:
                return Page([])
            prefix = os.path.commonprefix(near)  # noqa: RUF071 - keys are not paths
        return self._filtered(scope, await self._store.scan(scope, prefix, revision, cursor))


def author_of(pool: str, run_id: str, trace_id: str, call: Call, rules: Mapping[str, DisputeRule]) -> Author:
    # A `settle` is not the tool's code, so its writes must not be deduplicated against the tool's.
    seed = f"{call.idempotency_key}:settle" if call.settle else call.idempotency_key
    return Author(pool, lambda: trace_id, run_id, call.step, seed, rules)


async def call_fact_store(
    store: FactStore, keys: KeyAcl, world: WorldKeys | None, run_id: str, method: str, args: list[Any]
) -> Any:
    """Calls a method of the fact store for a tool. Listings leave out the keys that it may not read."""
    if method == "commit":
        for fact in args[0]:
            _require(keys, world, fact.scope, [fact.key], writing=True)
        scopes = [fact.scope for fact in args[0]]
    elif method in ("get", "versions", "snapshot", "prepare"):
        scopes = [args[0]]
        named = [args[1]] if isinstance(args[1], str) else args[1]
        _require(keys, world, args[0], named, writing=method == "prepare")
    elif method in ("scan", "changes"):
        scopes, store = [args[0]], visible_facts(store, world)
    elif method in ("moment", "back_off", "declarations"):
        scopes = []
    elif method == "purge":
        raise NotGranted("a tool cannot purge keys. Use `delete`, or purge them from a client")
    else:
        raise NotGranted("a tool cannot declare what holds for keys. Use app.declare")
    if any(scope not in (None, run_id) for scope in scopes):
        raise NotGranted("a tool cannot reach the keys of another run")
    reply = await getattr(store, method)(*args)
    if isinstance(reply, Page):
        reply.facts = [fact for fact in reply.facts if keys.allows(fact.key, writing=False)]
    return reply


def _require(
    grant: KeyAcl, world: WorldKeys | None, scope: str | None, keys: list[str], *, writing: bool
) -> None:
    grant.require(keys, writing=writing)
    for key in keys if scope is None else ():
        if not may_use(world, key, writing=writing):
            raise NotGranted(refusal_of(key, writing=writing))
