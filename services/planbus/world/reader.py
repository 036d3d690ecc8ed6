"""Reading facts: for `World`, for the command line and the console, and as a run sees them."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass

from planbus.common.json_values import same
from planbus.common.key_patterns import matches
from planbus.world.keys import checked_key, kept_versions
from planbus.world.store import FactStore
from planbus_schemas.errors import BadInput
from planbus_schemas.facts import MAX_KEY_LENGTH, Change, Fact, KeyHistory, Moment

MAX_FACTS = 10_000


@dataclass(slots=True)
class FactReader:
    """Reads one scope: a run's own keys, or with None the shared ones. `reader_of` gives a `World`'s."""

    store: FactStore
    scope: str | None

    async def moment(self, at: int | None) -> Moment:
        """The revision `at` and its time, or with None the present. A future revision is refused."""
        if at is not None and (not isinstance(at, int) or isinstance(at, bool) or not 0 <= at < 2**63):
            raise BadInput(f"{at!r:.100} is no revision. Use a fact's `revision`, or the world's.")
        return await self.store.moment(at)

    async def snapshot(self, keys: list[str], moment: Moment) -> dict[str, Fact | None]:
        facts = await self.store.snapshot(self.scope, keys, moment.revision)
        return dict.fromkeys(keys) | {fact.key: fact for fact in facts if fact.holds(moment.at)}

    async def last_version(self, key: str, at: int | None = None) -> Fact | None:
        """The key's last version up to `at`, even if it is a deletion or has expired."""
        revision = (await self.moment(at)).revision
        return next(iter(await self.store.snapshot(self.scope, [checked_key(key)], revision)), None)

    async def pages(self, prefix: str, moment: Moment) -> AsyncGenerator[list[Fact], None]:
        """The last version of each key with the prefix, deleted and expired ones included."""
        cursor = None
        while True:
            page = await self.store.scan(self.scope, prefix, moment.revision, cursor)
            yield page.facts
            if (cursor := page.cursor) is None:
                return

    async def scan(self, prefix: str, moment: Moment) -> AsyncGenerator[Fact, None]:
        async for facts in self.pages(prefix, moment):
            for fact in facts:
                if fact.holds(moment.at):
                    yield fact

    async def versions(self, key: str) -> AsyncGenerator[Fact, None]:
        after = 0
        while (page := await self.store.versions(self.scope, checked_key(key), after)).facts:
            after = page.cursor
            for fact in page.facts:
                yield fact

    async def history(self, key: str) -> AsyncGenerator[Fact, None]:
        """`versions`, without those past the key's `keep` that no router has removed yet."""
        keep = None if self.scope else kept_versions(await self.store.declarations(), checked_key(key))
        oldest = last.version - keep + 1 if keep and (last := await self.last_version(key)) else 0
        async for fact in self.versions(key):
            if fact.version >= oldest:
                yield fact

    async def differences(self, since: int, until: int | None, prefix: str) -> AsyncGenerator[Change, None]:
        start, end = await self.moment(since), await self.moment(until)
        if start.revision > end.revision:
            raise BadInput(f"Revision {since} comes after {until}. Give the earlier one first.")
        async for facts in self.pages(checked_key(prefix, prefix=True), end):
            moved = [fact for fact in facts if fact.revision > start.revision or not fact.holds(end.at)]
            earlier = await self.snapshot([fact.key for fact in moved], start)
            for fact in moved:
                before, after = earlier[fact.key], fact if fact.holds(end.at) else None
                if not same([before.value] if before else None, [after.value] if after else None):
                    yield Change(fact.key, before, after)


async def read_facts(
    store: FactStore, scope: str | None, keys: Iterable[str], patterns: Iterable[str] = ()
) -> dict[str, Fact | None]:
    """The keys, and all that match the patterns, as of one moment. A run's own keys hide the shared ones."""
    keys, patterns = list(keys), list(patterns)
    named = [
        key for key in {*keys, *(each for each in patterns if "*" not in each)} if len(key) <= MAX_KEY_LENGTH
    ]
    wide = [each for each in patterns if "*" in each]
    seen: dict[str, Fact | None] = dict.fromkeys(keys)
    if not (named or wide):
        return seen
    moment = await store.moment(None)
    for each in dict.fromkeys((None, scope)):
        facts = await store.snapshot(each, named, moment.revision)
        seen |= {fact.key: fact for fact in facts if fact.holds(moment.at)}
        for pattern in wide:
            async for page in FactReader(store, each).pages(pattern.partition("*")[0], moment):
                seen |= {f.key: f for f in page if f.holds(moment.at) and matches(pattern, f.key)}
                if len(seen) > MAX_FACTS:
                    raise BadInput(
                        f'over {MAX_FACTS} facts match "{pattern}". Declare narrower patterns in facts='
                    )
    return seen


async def last_versions(
    store: FactStore, scope: str | None, keys: list[str], moment: Moment
) -> dict[str, Fact | None]:
    """Like `read_facts`, but an absent key comes with the deletion or the expired version that made it so."""
    named = [key for key in set(keys) if len(key) <= MAX_KEY_LENGTH]
    seen: dict[str, Fact | None] = dict.fromkeys(keys)
    for each in dict.fromkeys((None, scope)):
        facts = await store.snapshot(each, named, moment.revision)
        seen |= {fact.key: fact for fact in facts if fact.holds(moment.at) or seen[fact.key] is None}
    return seen


async def history_since(store: FactStore, scope: str | None, key: str, since: int, until: int) -> KeyHistory:
    """What a run saw of a key between two revisions, or of that as much as one page of versions covers."""
    scopes, versions, more = list(dict.fromkeys((scope, None))), list[Fact](), False
    for each in scopes:
        page = await store.versions(each, key, since)
        versions += page.facts
        if page.facts and page.cursor < until:
            later = (await store.versions(each, key, page.cursor)).facts
            if later and later[0].revision <= until:
                until, more = page.cursor, True
    versions = sorted((fact for fact in versions if fact.revision <= until), key=lambda fact: fact.revision)
    history = KeyHistory(revision=until, more=more, versions=len(versions))
    last = {
        fact.scope: fact for each in scopes if versions for fact in await store.snapshot(each, [key], since)
    }
    for version in versions:
        last[version.scope] = version
        # The run's own fact hides the shared one, so a deletion may uncover a value.
        if seen := next(
            (last[each] for each in scopes if each in last and last[each].holds(version.at)), None
        ):
            history.values.append((version.revision, seen))
    return history
