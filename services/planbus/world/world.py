"""The world as its users see it. It awaits only its store, so `SyncWorld` needs no event loop."""

import builtins
import copy
import inspect
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from planbus.common.text import preview
from planbus.world import beliefs
from planbus.world.keys import (
    checked_author,
    checked_declaration,
    checked_key,
    checked_number,
    checked_purge_prefix,
    enforce,
    storable,
)
from planbus.world.reader import FactReader
from planbus.world.store import FactStore
from planbus.world.writer import Author, Draft, write
from planbus_schemas.errors import BadInput
from planbus_schemas.facts import Change, Fact
from planbus_schemas.names import checked
from planbus_schemas.plans import Schema

_REQUIRED: Any = object()


class World:
    """docs/world.md is the reference. `at` is a revision: a fact's, or one from `revision()`."""

    def __init__(self, store: FactStore, author: Author, scope: str | None = None) -> None:
        self._store = store
        self._author = author
        self._scope = scope
        self._reader = FactReader(store, scope)
        self._write = partial(write, store, author, scope)

    async def revision(self) -> int:
        return (await self._store.moment(None)).revision

    async def get(self, key: str, *, at: int | None = None) -> Fact | None:
        """None if the key is absent, deleted or expired."""
        if at is not None:
            return (await self.get_many([key], at=at))[key]
        return await self._store.get(self._scope, checked_key(key))

    async def get_many(self, keys: Iterable[str], *, at: int | None = None) -> dict[str, Fact | None]:
        """All as of one moment, so that no `put_many` is seen in part."""
        if isinstance(keys, str):
            raise BadInput("`get_many` takes a list of keys. For one key, use `get`.")
        return await self._reader.snapshot([checked_key(key) for key in keys], await self._reader.moment(at))

    async def scan(self, prefix: str = "", *, at: int | None = None) -> AsyncGenerator[Fact, None]:
        """Like `list`, in no order, holding only a page at a time."""
        moment = await self._reader.moment(at)
        async for fact in self._reader.scan(checked_key(prefix, prefix=True), moment):
            yield fact

    async def list(self, prefix: str = "", *, at: int | None = None) -> builtins.list[Fact]:
        """The facts whose keys start with `prefix`, as of one moment, by key."""
        return sorted([fact async for fact in self.scan(prefix, at=at)], key=lambda fact: fact.key)

    async def history(self, key: str) -> builtins.list[Fact]:
        """Every version that is kept, oldest first. A deletion is a version with `deleted` set."""
        return [fact async for fact in self._reader.history(key)]

    async def diff(self, since: int, until: int | None = None, *, prefix: str = "") -> builtins.list[Change]:
        """The keys whose values differ between two revisions, by key."""
        changes = self._reader.differences(since, until, prefix)
        return sorted([change async for change in changes], key=lambda change: change.key)

    async def watch(self, prefix: str = "", *, after: int | None = None) -> AsyncGenerator[Fact, None]:
        """Every version after a revision, in order, for ever. With none, the current facts come first."""
        checked_key(prefix, prefix=True)
        if after is None:
            moment = await self._reader.moment(None)
            async for fact in self._reader.scan(prefix, moment):
                yield fact
            position = moment.revision
        else:
            # A future revision is refused, or the writes before it would be missed silently.
            await self._reader.moment(position := after)
        while True:
            page = await self._store.changes(self._scope, prefix, position, True)
            position = page.cursor
            for fact in page.facts:
                yield fact

    async def put(
        self,
        key: str,
        value: Any,
        *,
        expect_version: int | None = None,
        evidence: Any = None,
        confidence: float | None = None,
        ttl: float | None = None,
    ) -> Fact:
        """Raises StaleWrite unless the key is at `expect_version`. With 0 it must be absent."""
        values = {checked_key(key): value}
        versions = {} if expect_version is None else {key: expect_version}
        stored = await self.put_many(
            values, expect_versions=versions, evidence=evidence, confidence=confidence, ttl=ttl
        )
        return stored[key]

    async def put_many(
        self,
        values: Mapping[str, Any],
        *,
        expect_versions: Mapping[str, int] | None = None,
        evidence: Any = None,
        confidence: float | None = None,
        ttl: float | None = None,
    ) -> dict[str, Fact]:
        """All or none."""
        if not isinstance(values, Mapping) or not isinstance(expect_versions, Mapping | None):
            raise BadInput("`put_many` takes a mapping of keys to values, and one of keys to versions.")
        versions = dict(expect_versions or {})
        if unwritten := versions.keys() - values.keys():
            raise BadInput(
                f"`expect_versions` names {preview(min(unwritten, key=str))}, which is not written. "
                "Write it too."
            )
        if not values:
            return {}
        data = {checked_key(key): storable(key, "value", value) for key, value in values.items()}
        annotate = annotator(next(iter(data)), evidence, confidence, ttl)

        def edit(draft: Draft) -> bool:
            draft.fact.value = data[draft.fact.key]
            return annotate(draft.fact)

        return {fact.key: fact for fact in await self._write("put", [*data], edit, versions)}

    async def update(
        self,
        key: str,
        fn: Callable[[Any], Any],
        *,
        default: Any = _REQUIRED,
        evidence: Any = None,
        confidence: float | None = None,
        ttl: float | None = None,
    ) -> Fact:
        """Write `fn(value)`, or `fn(default)` if the key is absent. `fn` runs again after a conflict."""
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise BadInput(
                "`update` takes a plain function, as it may run many times. Await first, then update."
            )
        annotate = annotator(checked_key(key), evidence, confidence, ttl)

        def edit(draft: Draft) -> bool:
            if draft.current is None and default is _REQUIRED:
                raise BadInput(
                    f"Cannot update {preview(key)}: it is absent. Pass default=, or `put` it first."
                )
            old = draft.current.value if draft.current else copy.deepcopy(default)
            draft.fact.value = storable(key, "value", fn(old))
            return annotate(draft.fact)

        return (await self._write("update", [key], edit))[0]

    async def delete(
        self, key: str, *, expect_version: int | None = None, evidence: Any = None
    ) -> Fact | None:
        """The history stays. Gives the deletion, or None if the key was absent."""
        annotate = annotator(checked_key(key), evidence, None, None)

        def edit(draft: Draft) -> bool:
            draft.fact.deleted = True
            return draft.current is not None and annotate(draft.fact)

        return next(iter(await self._write("delete", [key], edit, {key: expect_version})), None)

    async def purge(self, prefix: str) -> int:
        """Remove every version of the keys that start with `prefix`, for good. Returns how many keys."""
        return await self._store.purge(self._scope, checked_purge_prefix(prefix))

    async def propose(
        self,
        key: str,
        value: Any,
        *,
        author: str | None = None,
        evidence: Any = None,
        confidence: float | None = None,
        ttl: float | None = None,
    ) -> Fact:
        """Add a belief beside other authors'. `author` names its source, if that is not the writer."""
        data = storable(checked_key(key), "value", value)
        annotate = annotator(key, evidence, confidence, ttl)
        if author is not None:
            checked_author(author)

        def edit(draft: Draft) -> bool:
            enforce(draft.declared, key, data)
            annotate(fact := draft.fact)
            belief = beliefs.belief_in(fact)
            belief.author, belief.value = author or fact.author, data
            earlier = (draft.current.beliefs or [beliefs.belief_in(draft.current)]) if draft.current else []
            fact.beliefs = beliefs.joined(key, earlier, belief)
            beliefs.reconcile(fact, draft.current, draft.declared, self._author.functions)
            return True

        return (await self._write(f"propose {author or ''}", [key], edit))[0]

    async def settle(
        self, key: str, value: Any, *, reason: str = "", expect_version: int | None = None
    ) -> Fact:
        """End a dispute with a value. Unlike `put`, it keeps the beliefs beside it."""
        data = storable(checked_key(key), "value", value)
        why = storable(key, "reason", str(reason)[:2000] or f"{self._author.name} chose it")

        def edit(draft: Draft) -> bool:
            enforce(draft.declared, key, data)
            if not (draft.current and draft.current.disputed):
                raise BadInput(f"{preview(key)} is not disputed. Use `put` to change it.")
            fact = draft.fact
            fact.beliefs, fact.disputed = draft.current.beliefs, True
            fact.expires_at = draft.current.expires_at
            beliefs.settle(fact, data, why)
            return True

        return (await self._write("settle", [key], edit, {key: expect_version}))[0]

    async def declare(
        self,
        pattern: str,
        *,
        schema: Schema | None = None,
        ttl: float | None = None,
        rule: str | Sequence[str] | None = None,
        keep: int | None = None,
        app: str = "default",
    ) -> None:
        """Set what holds for all writers of the matching keys, in place of the pattern's last declaration."""
        if callable(rule):
            raise BadInput("A function must be served by an app: use app.declare(pattern, rule=function).")
        app = checked("app name", app)
        await self._store.declare(checked_declaration(pattern, schema, ttl, rule, app, keep))


def reader_of(world: World) -> FactReader:
    """What planbus's own tools need of a world, beyond its public methods."""
    return world._reader


def annotator(key: str, evidence: Any, confidence: float | None, ttl: float | None) -> Callable[[Fact], bool]:
    proof = None if evidence is None else storable(key, "evidence", evidence)
    checked_number("confidence", confidence, 1)
    checked_number("ttl", ttl)

    def annotate(fact: Fact) -> bool:
        fact.evidence, fact.confidence = proof, confidence
        fact.expires_at = None if ttl is None else fact.at + ttl
        return True

    return annotate
