"""`get`, `list`, `history`, `diff` and `disputes`."""

from collections.abc import AsyncIterator

from planbus.cli import output
from planbus.cli.values import text_of
from planbus.cli.world import wording
from planbus.cli.world.reads import Row, as_row, by_key, emit_list
from planbus.cli.world.target import Absent, Opened
from planbus.common.json_values import preview
from planbus.insight import display
from planbus.world.keys import checked_key
from planbus.world.world import World
from planbus_schemas.facts import Change, Fact


async def last_version(world: World, key: str, at: int | None) -> Fact | None:
    """Even if it is a deletion, or has expired."""
    revision = (await world._moment(at)).revision
    return next(iter(await world._store.snapshot(world._scope, [checked_key(key)], revision)), None)


async def absent(world: World, key: str, at: int | None = None) -> Absent:
    missing = f"There is no key {preview(key)}"
    missing += "" if world._scope is None else f" in run {world._scope}"
    missing += "" if at is None else f" at revision {at}"
    if (last := await last_version(world, key, at)) is None:
        return Absent(f"{missing}. `planbus world list` shows the keys.")
    fate = f"it expired at {display.local_time(last.expires_at or 0)}"
    if last.deleted:
        fate = f"{wording.name(last.author)} deleted it at {display.local_time(last.at)}"
    return Absent(f"{missing}: {fate}. `planbus world history` shows its versions.")


async def get(opened: Opened, key: str, at: int | None) -> None:
    if (fact := await opened.world.get(key := text_of(key), at=at)) is None:
        raise await absent(opened.world, key, at)
    opened.answer(fact, fact.value if isinstance(fact.value, str) else output.as_json(fact.value))
    if fact.disputed and not fact.settled and not opened.json:
        output.note(f"This value is {wording.verdict(fact)}. `planbus world disputes` shows the sides.")


def _stamp(fact: Fact) -> Row:
    return [str(fact.version), str(fact.revision), display.local_time(fact.at), wording.name(fact.author)]


def _under(prefix: str) -> str:
    return f" under {preview(prefix)}" if prefix else ""


async def facts(opened: Opened, prefix: str, at: int | None, limit: int | None) -> None:
    def cells(fact: Fact) -> Row:
        return [wording.name(fact.key), *_stamp(fact), wording.value(fact)]

    found = opened.world.scan(prefix := text_of(prefix), at=at)
    rows = by_key(((fact.key, as_row(fact, cells, json=opened.json)) async for fact in found), limit)
    heads = ["KEY", "VERSION", "REVISION", "WRITTEN", "BY", "VALUE"]
    await emit_list(rows, heads, f"There are no keys{_under(prefix)}.", json=opened.json)


async def history(opened: Opened, key: str, at: int | None, limit: int | None) -> None:
    def cells(fact: Fact) -> Row:
        return [
            *_stamp(fact),
            "; ".join([wording.value(fact), *wording.source(fact), *wording.grounds(fact)]),
        ]

    if (last := await last_version(opened.world, key := text_of(key), at)) is None:
        raise await absent(opened.world, key, at)

    async def rows() -> AsyncIterator[Row]:
        async for fact in opened.world._versions(key):
            if fact.version > last.version:
                return
            if limit is None or fact.version > last.version - limit:
                yield as_row(fact, cells, json=opened.json)

    await emit_list(rows(), ["VERSION", "REVISION", "WRITTEN", "BY", "VALUE"], "", json=opened.json)


async def diff(opened: Opened, since: int, until: int | None, prefix: str, limit: int | None) -> None:
    def cells(change: Change) -> Row:
        sign = "~" if change.before and change.after else "+" if change.after else "-"
        values = [preview(fact.value, 80) for fact in (change.before, change.after) if fact]
        return [sign, wording.name(change.key), " -> ".join(values)]

    found = opened.world._differences(since, until, prefix := text_of(prefix))
    rows = by_key(((each.key, as_row(each, cells, json=opened.json)) async for each in found), limit)
    await emit_list(rows, [], f"No value{_under(prefix)} differs.", json=opened.json)


def _dispute(fact: Fact) -> Row:
    lines = [f"{wording.name(fact.key)} = {preview(fact.value, 200)}  (version {fact.version})"]
    lines.append(wording.verdict(fact))
    for belief in fact.beliefs:
        lines.append(
            "; ".join([wording.side(fact, belief), *wording.grounds(belief), *wording.source(belief)])
        )
    return ["\n  ".join(lines)]


async def disputes(opened: Opened, prefix: str, every: bool, at: int | None, limit: int | None) -> None:
    found = (
        (fact.key, as_row(fact, _dispute, json=opened.json))
        async for fact in opened.world.scan(text_of(prefix), at=at)
        if fact.disputed and (every or not fact.settled)
    )
    nothing = f"There are no {'' if every else 'unsettled '}disputes{_under(text_of(prefix))}."
    await emit_list(by_key(found, limit), [], nothing, json=opened.json)
