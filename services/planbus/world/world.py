"""The world as its users see it. It awaits nothing but its shelf, so that plain tools can drive it too."""

import builtins
import copy
import inspect
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from typing import Any

from planbus.common.json_values import preview, same
from planbus.world import beliefs
from planbus.world.keys import (
    checked_author,
    checked_declaration,
    checked_key,
    checked_number,
    enforce,
    storable,
)
from planbus.world.store import FactStore
from planbus.world.writer import Author, Draft, write
from planbus_schemas.errors import BadInput
from planbus_schemas.facts import Belief, Change, Fact, Moment
from planbus_schemas.names import checked
from planbus_schemas.plans import Schema

_REQUIRED: Any = object()


class World:
    """docs/world.md is the reference. `at` is a revision: a fact's, or one from `revision()`."""

    def __init__(self, shelf: FactStore, author: Author, scope: str | None = None) -> None:
        self._store = shelf
        self._author = author
        self._scope = scope

    async def revision(self) -> int:
        return (await self._store.moment(None)).revision

    async def _moment(self, at: int | None) -> Moment:
        return await self._store.moment(None if at is None else _checked_revision(at))

    async def get(self, key: str, *, at: int | None = None) -> Fact | None:
        """None if the key is absent, deleted or expired."""
        if at is not None:
            return (await self.get_many([key], at=at))[key]
        return await self._store.get(self._scope, checked_key(key))

    async def get_many(self, keys: Iterable[str], *, at: int | None = None) -> dict[str, Fact | None]:
        """All as of one moment, so that no `put_many` is seen in part."""
        if isinstance(keys, str):
            raise BadInput("`get_many` takes a list of keys. For one key, use `get`.")
        return await self._snapshot([checked_key(key) for key in keys], await self._moment(at))

    async def _snapshot(self, keys: builtins.list[str], moment: Moment) -> dict[str, Fact | None]:
        facts = await self._store.snapshot(self._scope, keys, moment.revision)
        return dict.fromkeys(keys) | {fact.key: fact for fact in facts if fact.holds(moment.at)}

    async def _pages(self, prefix: str, moment: Moment) -> AsyncGenerator[builtins.list[Fact], None]:
        cursor = None
        while True:
            page = await self._store.scan(
                self._scope, checked_key(prefix, prefix=True), moment.revision, cursor
            )
            yield page.facts
            if (cursor := page.cursor) is None:
                return

    async def scan(self, prefix: str = "", *, at: int | None = None) -> AsyncGenerator[Fact, None]:
        """Like `list`, in no order, holding only a page at a time."""
        moment = await self._moment(at)
        async for facts in self._pages(prefix, moment):
            for fact in facts:
                if fact.holds(moment.at):
                    yield fact

    async def list(self, prefix: str = "", *, at: int | None = None) -> builtins.list[Fact]:
        """The facts whose keys start with `prefix`, as of one moment, by key."""
        return sorted([fact async for fact in self.scan(prefix, at=at)], key=lambda fact: fact.key)

    async def _versions(self, key: str) -> AsyncGenerator[Fact, None]:
        after = 0
        while (page := await self._store.versions(self._scope, checked_key(key), after)).facts:
            after = page.cursor
            for fact in page.facts:
                yield fact

    async def history(self, key: str) -> builtins.list[Fact]:
        """Every version, oldest first. A deletion is a version with `deleted` set."""
        return [fact async for fact in self._versions(key)]

    async def _differences(self, since: int, until: int | None, prefix: str) -> AsyncGenerator[Change, None]:
        start, end = await self._moment(since), await self._moment(until)
        if start.revision > end.revision:
            raise BadInput(f"Revision {since} comes after {until}. Give the earlier one first.")
        async for facts in self._pages(prefix, end):
            moved = [fact for fact in facts if fact.revision > start.revision or not fact.holds(end.at)]
            earlier = await self._snapshot([fact.key for fact in moved], start)
            for fact in moved:
                before, after = earlier[fact.key], fact if fact.holds(end.at) else None
                if not same([before.value] if before else None, [after.value] if after else None):
                    yield Change(fact.key, before, after)

    async def diff(self, since: int, until: int | None = None, *, prefix: str = "") -> builtins.list[Change]:
        """The keys whose values differ between two revisions, by key."""
        return sorted([each async for each in self._differences(since, until, prefix)], key=lambda c: c.key)

    async def watch(self, prefix: str = "", *, after: int | None = None) -> AsyncGenerator[Fact, None]:
        """Every version after a revision, in order, for ever. With none, the current facts come first."""
        checked_key(prefix, prefix=True)
        if after is None:
            moment = await self._moment(None)
            async for facts in self._pages(prefix, moment):
                for fact in facts:
                    if fact.holds(moment.at):
                        yield fact
            position = moment.revision
        else:
            # A revision that has not come is refused, or the writes before it would be missed in silence.
            await self._moment(position := after)
        while True:
            page = await self._store.changes(self._scope, prefix, position, True)
            position = page.cursor
            for fact in page.facts:
                yield fact

    async def _write(
        self,
        kind: str,
        keys: Iterable[str],
        fill: Callable[[Draft], bool],
        expected: Mapping[str, int | None] | None = None,
    ) -> builtins.list[Fact]:
        return await write(self._store, self._author, self._scope, [*keys], fill, kind, expected)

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
        versions = {} if expect_version is None else {checked_key(key): expect_version}
        values = {checked_key(key): value}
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
        if stray := versions.keys() - values.keys():
            raise BadInput(
                f"`expect_versions` names {preview(min(stray, key=str))}, which is not written. Write it too."
            )
        if not values:
            return {}
        data = {checked_key(key): storable(key, "value", value) for key, value in values.items()}
        annotate = _annotation(next(iter(data)), evidence, confidence, ttl)

        def fill(draft: Draft) -> bool:
            draft.fact.value = data[draft.fact.key]
            return annotate(draft.fact)

        return {fact.key: fact for fact in await self._write("put", data, fill, versions)}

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
        annotate = _annotation(checked_key(key), evidence, confidence, ttl)

        def fill(draft: Draft) -> bool:
            if draft.standing is None and default is _REQUIRED:
                raise BadInput(
                    f"Cannot update {preview(key)}: it is absent. Pass default=, or `put` it first."
                )
            old = draft.standing.value if draft.standing else copy.deepcopy(default)
            draft.fact.value = storable(key, "value", fn(old))
            return annotate(draft.fact)

        return (await self._write("update", [key], fill))[0]

    async def delete(
        self, key: str, *, expect_version: int | None = None, evidence: Any = None
    ) -> Fact | None:
        """The history stays. Gives the deletion, or None if the key was absent."""
        annotate = _annotation(checked_key(key), evidence, None, None)

        def fill(draft: Draft) -> bool:
            draft.fact.deleted = True
            return draft.standing is not None and annotate(draft.fact)

        return next(iter(await self._write("delete", [key], fill, {key: expect_version})), None)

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
        annotate = _annotation(key, evidence, confidence, ttl)
        if author is not None:
            checked_author(author)

        def fill(draft: Draft) -> bool:
            enforce(draft.declared, key, data)
            annotate(fact := draft.fact)
            fields = {name: getattr(fact, name) for name in Belief.__struct_fields__}
            belief = Belief(**fields)
            belief.author, belief.value = author or fact.author, data
            fact.beliefs = beliefs.joined(
                key, beliefs.held_by(draft.standing) if draft.standing else [], belief
            )
            beliefs.reconcile(fact, draft.standing, draft.declared, self._author.functions)
            return True

        return (await self._write(f"propose {author or ''}", [key], fill))[0]

    async def settle(
        self, key: str, value: Any, *, reason: str = "", expect_version: int | None = None
    ) -> Fact:
        """End a dispute with a value. Unlike `put`, it keeps the beliefs beside it."""
        data = storable(checked_key(key), "value", value)
        why = storable(key, "reason", str(reason)[:2000] or f"{self._author.name} chose it")

        def fill(draft: Draft) -> bool:
            enforce(draft.declared, key, data)
            if not (draft.standing and draft.standing.disputed):
                raise BadInput(f"{preview(key)} is not disputed. Use `put` to change it.")
            fact = draft.fact
            fact.beliefs, fact.disputed, fact.expires_at = (
                draft.standing.beliefs,
                True,
                draft.standing.expires_at,
            )
            beliefs.settle(fact, data, why)
            return True

        return (await self._write("settle", [key], fill, {key: expect_version}))[0]

    async def declare(
        self,
        pattern: str,
        *,
        schema: Schema | None = None,
        ttl: float | None = None,
        rule: str | Sequence[str] | None = None,
        app: str = "default",
    ) -> None:
        """Set what holds for all writers of the matching keys, in place of the pattern's last declaration."""
        if callable(rule):
            raise BadInput("A function must be served by an app: use app.declare(pattern, rule=function).")
        await self._store.declare(checked_declaration(pattern, schema, ttl, rule, checked("app name", app)))


def _checked_revision(revision: object) -> int:
    if not isinstance(revision, int) or isinstance(revision, bool) or not 0 <= revision < 2**63:
        raise BadInput(f"{revision!r:.100} is no revision. Use a fact's `revision`, or the world's.")
    return revision


def _annotation(
    key: str, evidence: Any, confidence: float | None, ttl: float | None
) -> Callable[[Fact], bool]:
    proof = None if evidence is None else storable(key, "evidence", evidence)
    checked_number("confidence", confidence, 1)
    checked_number("ttl", ttl)

    def annotate(fact: Fact) -> bool:
        fact.evidence, fact.confidence = proof, confidence
        fact.expires_at = None if ttl is None else fact.at + ttl
        return True

    return annotate
