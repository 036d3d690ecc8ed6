"""The world as a run sees it: the shared keys, behind its own of the same name."""

from collections.abc import Iterable

from planbus.world.keys import MAX_KEY_LENGTH, matches
from planbus.world.store import FactStore
from planbus_schemas.errors import BadInput
from planbus_schemas.facts import Fact

MAX_FACTS = 10_000


async def read_facts(
    shelf: FactStore, scope: str | None, keys: Iterable[str], patterns: Iterable[str] = ()
) -> dict[str, Fact | None]:
    """The keys, and all that match the patterns, as of one moment."""
    keys, patterns = list(keys), list(patterns)
    named = [
        key for key in {*keys, *(each for each in patterns if "*" not in each)} if len(key) <= MAX_KEY_LENGTH
    ]
    wide = [each for each in patterns if "*" in each]
    seen: dict[str, Fact | None] = dict.fromkeys(keys)
    if not (named or wide):
        return seen
    moment = await shelf.moment(None)
    for each in dict.fromkeys((None, scope)):
        facts = await shelf.snapshot(each, named, moment.revision)
        seen |= {fact.key: fact for fact in facts if fact.holds(moment.at)}
        for pattern in wide:
            cursor = None
            while True:
                page = await shelf.scan(each, pattern.partition("*")[0], moment.revision, cursor)
                seen |= {f.key: f for f in page.facts if f.holds(moment.at) and matches(pattern, f.key)}
                if len(seen) > MAX_FACTS:
                    raise BadInput(
                        f'over {MAX_FACTS} facts match "{pattern}". Declare narrower patterns in facts='
                    )
                if (cursor := page.cursor) is None:
                    break
    return seen


async def last_versions(shelf: FactStore, scope: str | None, keys: list[str]) -> dict[str, Fact | None]:
    """Like `look`, but an absent key comes with the deletion or the expired version that made it so."""
    moment, named = await shelf.moment(None), [key for key in set(keys) if len(key) <= MAX_KEY_LENGTH]
    seen: dict[str, Fact | None] = dict.fromkeys(keys)
    for each in dict.fromkeys((None, scope)):
        facts = await shelf.snapshot(each, named, moment.revision)
        seen |= {fact.key: fact for fact in facts if fact.holds(moment.at) or seen[fact.key] is None}
    return seen
