"""Tables and wrapped text on stdout: coloured on a terminal, and plain anywhere else."""

import io
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from planbus.cli import output
from planbus.insight import display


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
