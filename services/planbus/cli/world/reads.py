"""`get`, `list`, `history`, `diff`, `disputes` and `watch`. Lists of any length use bounded memory."""

import asyncio
import os
import select
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import TypeVar

from rich.cells import cell_len

from planbus.cli import output
from planbus.cli.values import text_of
from planbus.cli.world import wording
from planbus.cli.world.target import Absent, Opened
from planbus.common.text import preview
from planbus.world.reader import FactReader
from planbus_schemas.facts import Change, Fact

T = TypeVar("T")
#: An item as it is printed: its cells, or its JSON as one cell.
Row = Sequence[str]

SORTED_ROWS, _SORTED_CHARACTERS = 10_000, 16 << 20
_PAGE_ROWS, _PAGE_CHARACTERS = 1000, 1 << 20
_MAX_COLUMN_WIDTH = 60
_POLL_SECONDS = 0.25


def _stdout_closed() -> bool:
    """Whether stdout is a pipe whose reader has closed it."""
    if os.name != "posix":
        return False
    poll = select.poll()
    poll.register(1, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


async def by_key(rows: AsyncIterator[tuple[str, Row]], limit: int | None) -> AsyncIterator[Row]:
    """Sorts by key if there are few rows, or if only the first `limit` are wanted. Otherwise it streams."""
    held: list[tuple[str, Row]] = []
    size = total = 0
    async for pair in rows:
        held.append(pair)
        total += 1
        if limit is None:
            size += sum(map(len, pair[1]))
            if total > SORTED_ROWS or size > _SORTED_CHARACTERS:
                output.note("This list is too long to sort. A prefix or --limit gives a sorted part.")
                break
        elif len(held) > 2 * limit:
            held = sorted(held)[:limit]
    for _, row in sorted(held)[:limit]:
        yield row
    async for _, row in rows:
        yield row
    if limit is not None and total > limit:
        output.note(f"These are the first {limit:,} of {total:,}.")


def as_row(item: T, cells: Callable[[T], Row], *, json: bool) -> Row:
    return [output.as_json(item, indent=None)] if json else cells(item)


async def pages(rows: AsyncIterator[Row]) -> AsyncIterator[list[Row]]:
    page, size = [], 0
    async for row in rows:
        page.append(row)
        if len(page) == _PAGE_ROWS or (size := size + sum(map(len, row))) > _PAGE_CHARACTERS:
            yield page
            page, size = [], 0
            if _stdout_closed():
                return
    if page:
        yield page


async def emit_list(rows: AsyncIterator[Row], heads: Row, empty_note: str, *, json: bool) -> None:
    """One JSON list, or a table whose columns are as wide as its first page needs."""
    widths: list[int] = []
    last: str | None = None
    async for page in pages(rows):
        if json:
            # The last item waits until it is known whether a comma follows it.
            *lines, held_back = [*([] if last is None else [last]), *(row[0] for row in page)]
            opening = ["["] if last is None else []
            output.emit("\n".join([*opening, *(f"  {line}," for line in lines)]))
            last = held_back
            continue
        if not widths:
            page = [heads, *page] if heads else page
            widths = [
                min(max(map(cell_len, column)), _MAX_COLUMN_WIDTH) for column in zip(*page, strict=True)
            ]
        output.emit("\n".join(_aligned(row, widths) for row in page))
    if json:
        output.emit("[]" if last is None else f"  {last}\n]")
    elif not widths:
        output.note(empty_note)


def _aligned(row: Row, widths: list[int]) -> str:
    padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row[:-1], widths, strict=False))
    return "  ".join([*padded, row[-1]]).rstrip()


async def absent(reader: FactReader, key: str, at: int | None = None) -> Absent:
    missing = f"There is no key {preview(key)}"
    missing += "" if reader.scope is None else f" in run {reader.scope}"
    missing += "" if at is None else f" at revision {at}"
    if (last := await reader.last_version(key, at)) is None:
        return Absent(f"{missing}. `planbus world list` shows the keys.")
    fate = f"it expired at {output.local_time(last.expires_at or 0)}"
    if last.deleted:
        fate = f"{wording.name(last.author)} deleted it at {output.local_time(last.at)}"
    return Absent(f"{missing}: {fate}. `planbus world history` shows its versions.")


async def get(opened: Opened, key: str, at: int | None) -> None:
    if (fact := await opened.world.get(key := text_of(key), at=at)) is None:
        raise await absent(opened.reader, key, at)
    opened.emit_result(fact, fact.value if isinstance(fact.value, str) else output.as_json(fact.value))
    if fact.disputed and not fact.settled and not opened.json:
        output.note(f"This value is {wording.dispute_text(fact)}. `planbus world disputes` shows the sides.")


def _stamp(fact: Fact) -> Row:
    return [str(fact.version), str(fact.revision), output.local_time(fact.at), wording.name(fact.author)]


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

    if (last := await opened.reader.last_version(key := text_of(key), at)) is None:
        raise await absent(opened.reader, key, at)

    async def rows() -> AsyncIterator[Row]:
        async for fact in opened.reader.history(key):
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

    found = opened.reader.differences(since, until, prefix := text_of(prefix))
    rows = by_key(((each.key, as_row(each, cells, json=opened.json)) async for each in found), limit)
    await emit_list(rows, [], f"No value{_under(prefix)} differs.", json=opened.json)


def _dispute(fact: Fact) -> Row:
    lines = [f"{wording.name(fact.key)} = {preview(fact.value, 200)}  (version {fact.version})"]
    lines.append(wording.dispute_text(fact))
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


async def watch(opened: Opened, prefix: str, after: int | None, limit: int | None) -> None:
    # Refuses a future revision, which would hide every write until then.
    await opened.reader.moment(after)
    printing = asyncio.ensure_future(_print(opened, text_of(prefix), after, limit))
    try:
        while not (printing.done() or _stdout_closed()):
            await asyncio.wait([printing], timeout=_POLL_SECONDS)
    finally:
        printing.cancel()
        await asyncio.wait([printing])
    if not printing.cancelled():
        printing.result()


async def _print(opened: Opened, prefix: str, after: int | None, limit: int | None) -> None:
    count = 0
    async with aclosing(opened.world.watch(prefix, after=after)) as facts:
        async for fact in facts:
            if opened.json:
                output.emit_json(fact, indent=None)
            else:
                output.emit(
                    f"{fact.revision}  {output.local_time(fact.at)}  {wording.name(fact.key)} = "
                    f"{wording.value(fact)}  version {fact.version} by {wording.name(fact.author)}"
                )
            if (count := count + 1) == limit:
                return
