"""Draws the rows of a trace as lines of text that fit the screen."""

import math
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from planbus.cli.render.pages import COLOURS
from planbus.insight.axis import Axis
from planbus.insight.display import one_line
from planbus.insight.formatting import format_duration
from planbus.insight.rows import Row, moments
from planbus.insight.spans import Kind, Party, Span

_WORK, _QUEUE, _ROUTER, _TIMER, _PERSON, _EXTENT, _CUT = "█░▒┄?─≈"
_LEGEND = {
    _WORK: "at work",
    _QUEUE: "queued",
    _ROUTER: "with the router",
    _TIMER: "back-off or delay",
    _PERSON: "waiting for a person",
}
_GLYPHS = {
    **dict.fromkeys((Kind.QUEUE, Kind.THROTTLE, Kind.REGISTRY), _QUEUE),
    **dict.fromkeys((Kind.INBOX, Kind.LOOK, Kind.WITHDRAWAL), _ROUTER),
    **dict.fromkeys((Kind.BACKOFF, Kind.DELAY), _TIMER),
    **dict.fromkeys((Kind.QUESTION, Kind.WAIT), _PERSON),
}
_ASCII = str.maketrans("█░▒┄─≈…│", "#.:=-~~|")
_TIME_COLUMNS = 6
# Below this width, the agent's name shares a column with the note.
_WIDE_SCREEN = 110


class Waterfall:
    def __init__(self, rows: Sequence[Row], origin: float, now: float, width: int, *, unicode: bool) -> None:
        self._rows, self._origin, self._now, self._width, self._unicode = rows, origin, now, width, unicode
        self._label = min(max(cell_len(self._safe(_indented(row))) for row in rows), width * 3 // 10)
        who = min(max(cell_len(self._safe(row.who)) for row in rows), 24)
        self._who = who if width >= _WIDE_SCREEN else 0
        rest = width - self._label - _TIME_COLUMNS - self._who - 7
        notes = max(cell_len(self._safe(self._note(row))) for row in rows)
        self._axis = Axis(moments(rows, now), max(rest - min(notes, rest // (3 if self._who else 2)), 8))
        self._used: set[str] = set()

    def lines(self) -> Iterator[Text]:
        axis = self._axis
        first, last = (
            format_duration(max(axis.start - self._origin, 0)),
            format_duration(axis.end - self._origin),
        )
        ruler = first + last.rjust(axis.columns - len(first)) if len(first + last) < axis.columns else ""
        yield Text(" " * (self._label + _TIME_COLUMNS + 4) + ruler, "dim")
        for row in self._rows:
            yield from self._lines(row)
        yield Text()
        keys = ["* critical path", *(f"{g} {name}" for g, name in _LEGEND.items() if g in self._used)]
        if axis.cuts:
            total = sum(end - start for start, end in axis.cuts)
            keys.append(f"{_CUT} {format_duration(total)} not to scale")
        line = ""
        for key in keys:
            if line and len(line) + len(key) + 3 > self._width:
                yield Text(self._safe(line), "dim")
                line = ""
            line += f"   {key}" if line else key
        yield Text(self._safe(line), "dim")

    def _safe(self, text: str) -> str:
        text = one_line(text, 1000)
        return text if self._unicode else text.translate(_ASCII).encode("ascii", "backslashreplace").decode()

    def _cell(self, text: str, width: int, style: str) -> Text:
        cell = Text(self._safe(text), style)
        if cell.cell_len > width:
            cell.truncate(max(width - 1, 0), overflow="crop", pad=True)
            cell.append(self._safe("…") * (width > 0))
        cell.pad_right(width - cell.cell_len)
        return cell

    def _note(self, row: Row) -> str:
        if self._width >= _WIDE_SCREEN:
            return row.note
        return ", ".join(filter(None, (row.who, row.note)))

    def _lines(self, row: Row) -> Iterator[Text]:
        line = Text("* " if row.critical else "  ")
        line += self._cell(_indented(row), self._label, "red" if row.failed else "bold" * row.critical)
        line.append(f" {format_duration(row.end - row.start):>{_TIME_COLUMNS}} ")
        line += self._bar(row)
        line.append(" ")
        if self._who:
            line += self._cell(row.who, self._who, COLOURS[row.layer] if row.layer else "")
            line.append(" ")
        note, available, style = self._note(row), self._width - line.cell_len, "red" if row.failed else "dim"
        # A failure, or what the run waits for, gets a line of its own if it does not fit.
        below = (row.failed or row.urgent) and cell_len(self._safe(note)) > available
        line += self._cell(
            note if not below else "" if self._who else row.who, available, "dim" if below else style
        )
        line.rstrip()
        yield line
        if below:
            line = self._cell(f"{'  ' * (row.depth + 2)}{row.note}", self._width, style)
            line.rstrip()
            yield line

    def _bar(self, row: Row) -> Text:
        axis = self._axis
        first = min(int(axis.place(row.start) + 0.5), axis.columns - 1)
        last = max(int(axis.place(row.end) + 0.5), first + 1)
        # Each column shows whatever fills most of it.
        cells = [(0.0, _EXTENT, "dim")] * (last - first)
        if row.pieces:
            cells = [(0.0, *_glyph_and_style(row, row.pieces[0]))] * (last - first)
        for start, end, piece in self._stretches(row):
            left, right = axis.place(start), axis.place(end)
            for column in range(max(first, int(left) - 1), min(last, math.ceil(right) + 1)):
                filled = right - left if len(cells) == 1 else min(right, column + 1) - max(left, column)
                if filled > cells[column - first][0]:
                    cells[column - first] = filled, *_glyph_and_style(row, piece)
        bar = Text(" " * first)
        for column, (_, glyph, style) in enumerate(cells, first):
            self._used.add(glyph)
            # The ends of a cut keep the bar's own glyph, which shows what the time was spent on.
            cut = {column - 1, column, column + 1} <= axis.cut_columns and len(cells) > 2
            bar.append(_CUT if cut else glyph, style)
        bar.pad_right(axis.columns - last)
        if not self._unicode:
            bar.plain = bar.plain.translate(_ASCII)
        return bar

    def _stretches(self, row: Row) -> Iterator[tuple[float, float, Span]]:
        """The phases, and the activity itself for the time before the first."""
        if row.pieces:
            own, *phases = row.pieces
            yield row.start, phases[0].start if phases else row.end, own
            yield from ((phase.start, phase.until(self._now), phase) for phase in phases)


def _glyph_and_style(row: Row, piece: Span) -> tuple[str, str]:
    glyph = _GLYPHS.get(piece.kind, _WORK)
    return glyph, "red" if row.failed and glyph == _WORK else COLOURS[piece.layer or Party.ROUTER]


def _indented(row: Row) -> str:
    return "  " * row.depth + row.label
