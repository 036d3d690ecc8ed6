"""`get`, `list`, `history`, `diff`, `disputes` and `watch`. Lists of any length use bounded memory."""

import os
import select
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

from rich.cells import cell_len

from planbus.cli import output

T = TypeVar("T")
#: An item as it is printed: its cells, or its JSON as one cell.
Row = Sequence[str]

SORTED_ROWS, _SORTED_CHARACTERS = 10_000, 16 << 20
_PAGE_ROWS, _PAGE_CHARACTERS = 1000, 1 << 20
_MAX_COLUMN_WIDTH = 60


def reader_left() -> bool:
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


async def _pages(rows: AsyncIterator[Row]) -> AsyncIterator[list[Row]]:
    page, size = [], 0
    async for row in rows:
        page.append(row)
        if len(page) == _PAGE_ROWS or (size := size + sum(map(len, row))) > _PAGE_CHARACTERS:
            yield page
            page, size = [], 0
            if reader_left():
                return
    if page:
        yield page


async def emit_list(rows: AsyncIterator[Row], heads: Row, empty_note: str, *, json: bool) -> None:
    """One JSON list, or a table whose columns are as wide as its first page needs."""
    widths: list[int] = []
    last: str | None = None
    async for page in _pages(rows):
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
