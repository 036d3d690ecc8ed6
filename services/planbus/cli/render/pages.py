"""Tables and wrapped text on stdout: coloured on a terminal, and plain anywhere else."""

import io
import shutil
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from planbus.cli import output
from planbus.insight import display
from planbus.insight.formatting import format_duration
from planbus.insight.spans import Party
from planbus_schemas.codes import RunStatus

COLOURS = {Party.PLANNER: "magenta", Party.ROUTER: "blue", Party.EXECUTOR: "cyan", Party.PERSON: "yellow"}
RUN_STYLES = {RunStatus.SUCCEEDED: "green", RunStatus.FAILED: "red", RunStatus.WAITING: "yellow"}
_DEFAULT_WIDTH = 120


def emit_rows(rows: Iterable[Text]) -> None:
    page = Text("\n").join(map(_masked, rows))
    if not output.stdout_is_terminal():
        output.emit(page.plain)
        return
    buffer = io.StringIO()
    Console(file=buffer, force_terminal=True, soft_wrap=True, highlight=False).print(page)
    output.emit(buffer.getvalue(), styled=True)


def _masked(row: Text) -> Text:
    return row if (plain := display.masked(row.plain)) == row.plain else Text(plain, row.style)


def emit_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """No cell is wrapped, so that an id can be copied and a line can be grepped."""
    table = [list(heads), *([display.one_line(cell, 200) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        for row in table
    ]
    emit_rows(Text(line.rstrip(), "" if index else "bold") for index, line in enumerate(lines))


def emit_listing(
    data: object, heads: Sequence[str], rows: Iterable[Sequence[str]], empty: str, *, json: bool
) -> None:
    if json:
        output.emit_json(data)
    elif data:
        emit_table(heads, rows)
    else:
        output.note(empty)


def screen_width() -> int:
    return max(shutil.get_terminal_size().columns, 40) if output.stdout_is_terminal() else _DEFAULT_WIDTH


def heading(run_id: str, status: RunStatus, seconds: float, width: int) -> list[Text]:
    verb = {RunStatus.SUCCEEDED: "succeeded in", RunStatus.FAILED: "failed after"}.get(status)
    verb = verb or (f"was {status} after" if status.ended else f"is {status} after")
    return wrapped(
        f"Run {run_id} {verb} {format_duration(seconds)}.", width, style=f"bold {RUN_STYLES.get(status, '')}"
    )


def cropped(line: Text, width: int) -> Text:
    """The caller has already masked and escaped the line."""
    line.truncate(width, overflow="ellipsis")
    return line


def wrapped(text: str, width: int, lead: str = "", *, hang: int | None = None, style: str = "") -> list[Text]:
    """Text as lines of at most `width` cells. The first follows `lead`, and the rest are indented as far."""
    indent = cell_len(lead) if hang is None else hang
    available, lines = max(width - max(indent, cell_len(lead)), 10), [""]
    for word in display.one_line(text, 2000).split(" "):
        if lines[-1] and cell_len(f"{lines[-1]} {word}") <= available:
            lines[-1] += f" {word}"
        elif word:
            lines += chop_cells(word, available)
    return [
        Text(" " * indent if index else lead).append(line, style)
        for index, line in enumerate(filter(None, lines))
    ]
