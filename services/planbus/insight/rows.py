"""Chooses which spans get a row of the waterfall, and the text of each row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import groupby

from planbus.insight.critical_path import Family, Part
from planbus.insight.display import counted
from planbus.insight.formatting import format_cost, format_duration
from planbus.insight.pauses import PauseOf, no_pause
from planbus.insight.spans import Kind, Party, Span
from planbus.insight.states import State, States
from planbus.runs.tasks import Task

_CONTAINERS = (Kind.STEP, Kind.ITEM, Kind.UNDO)
# The most rows directly under a run, a `for_each` and any other step, before some are collapsed.
_MAX_ROWS = {Kind.RUN: 40, Kind.ITEM: 10, Kind.STEP: 14}
# No process performs these, so their rows name none.
_UNNAMED = {Kind.BACKOFF: "", Kind.DELAY: "", Kind.REGISTRY: ""}
_AFTER_A_CALL = (State.UNDOING, State.UNDONE, State.UNDO_FAILED)
# A shorter wait for a router is the ordinary cost of a message.
_NOTABLE_SECONDS = 0.1


@dataclass(slots=True)
class Row:
    depth: int
    label: str
    start: float
    end: float
    #: What the bar is drawn from, later ones on top. With none, it only shows the extent.
    pieces: list[Span] = field(default_factory=list)
    critical: bool = False
    failed: bool = False
    urgent: bool = False
    who: str = ""
    layer: Party | None = None
    note: str = ""
    #: The spans that are collapsed into this row.
    folded: list[Span] = field(default_factory=list)
    #: The run that it is part of, with the step if it is about one.
    about: tuple[str, str | None] | None = None


def moments(rows: Sequence[Row], now: float) -> list[float]:
    """The times for the axis. Collapsed spans count, or a busy stretch would look like one long wait."""
    spans = [span for row in rows for span in (*row.pieces, *row.folded)]
    return [time for row in rows for time in (row.start, row.end)] + [
        time for span in spans for time in (span.start, span.until(now))
    ]


class Rows:
    def __init__(
        self, family: Family, path: Sequence[Part], now: float, *, fold: bool, pause_of: PauseOf = no_pause
    ) -> None:
        self._states = {run_id: States(timeline, pause_of) for run_id, timeline in family.items()}
        self._family, self._now, self._fold = family, now, fold
        self._critical: set[tuple[str, str]] = set()
        for part in path:
            self._mark(part.run_id, part.span)

    def _mark(self, run_id: str, span_id: str | None) -> None:
        while span_id and (run_id, span_id) not in self._critical:
            self._critical.add((run_id, span_id))
            span_id = self._family[run_id].spans[span_id].parent

    def _is_critical(self, run_id: str, span: Span) -> bool:
        if (run_id, span.id) in self._critical or (span.child, "run") in self._critical:
            return True
        below = self._family[run_id].children.get(span.id, ()) if span.kind in _CONTAINERS else ()
        return any(self._is_critical(run_id, each) for each in below)

    def under(self, run_id: str, parent: Span, depth: int = 0) -> Iterator[Row]:
        spans = self._family[run_id].children.get(parent.id, [])
        if depth and parent.kind is Kind.RUN:
            spans = [s for s in spans if s.kind is not Kind.INBOX or self._seconds(s) >= _NOTABLE_SECONDS]
        items = bool(spans) and spans[-1].kind is Kind.ITEM
        max_rows = _MAX_ROWS[Kind.RUN if parent.kind is Kind.RUN else Kind.ITEM if items else Kind.STEP]
        shown = self._choose(run_id, spans, max_rows)
        if items:
            spans = sorted(spans, key=lambda span: span.id not in shown)
        for visible, group in groupby(spans, lambda span: span.id in shown):
            members = list(group)
            if visible or len(members) == 1:
                for span in members:
                    yield from self.of(run_id, span, depth)
            else:
                yield self._summary(run_id, members, depth)

    def _choose(self, run_id: str, spans: list[Span], max_rows: int) -> set[str]:
        """The first, the last, and the longest among the failed, the open, the critical and all spans."""
        if not self._fold or len(spans) <= max_rows:
            return {span.id for span in spans}
        shown = {spans[0].id, spans[-1].id}
        for candidates in (
            [span for span in spans if span.failed],
            [span for span in spans if span.end is None],
            [span for span in spans if self._is_critical(run_id, span)],
            spans,
        ):
            shown.update(span.id for span in nlargest(max_rows // 5, candidates, key=self._seconds))
        return shown

    def _seconds(self, span: Span) -> float:
        return span.until(self._now) - span.start

    def _outcome(self, run_id: str, span: Span) -> str:
        """A span ends with its task's call, and does not know of an undo, or what an open call waits for."""
        task = self._family[run_id].tasks.get(span.id)
        state = self._states[run_id].of(task) if task else None
        if state and (span.end is None or state in _AFTER_A_CALL):
            return state.words
        return span.outcome or "under way"

    def _items(self, run_id: str, task: Task) -> str:
        """Counts every item, though one that never started has no row."""
        counts = self._states[run_id].items(task)
        total = counted(counts.total(), "item")
        if counts.keys() <= {State.SUCCEEDED}:
            return total
        return f"{total} ({', '.join(f'{count:,} {state.words}' for state, count in counts.most_common())})"

    def _summary(self, run_id: str, spans: list[Span], depth: int) -> Row:
        outcomes = Counter(self._outcome(run_id, span) for span in spans)
        undos = " undos" if all(span.kind is Kind.UNDO for span in spans) else ""
        return Row(
            depth,
            f"… {len(spans):,} more{undos}",
            min(span.start for span in spans),
            max(span.until(self._now) for span in spans),
            critical=any(self._is_critical(run_id, span) for span in spans),
            failed=any(span.failed for span in spans),
            note=", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common()),
            folded=spans,
        )

    def of(self, run_id: str, span: Span, depth: int) -> Iterator[Row]:
        if span.kind not in _CONTAINERS:
            yield from self._activity(run_id, span, depth, _label(span))
            return
        below = self._family[run_id].children.get(span.id, [])
        label = (
            span.name if span.kind is Kind.ITEM or span.detail == span.name else f"{span.name}: {span.detail}"
        )
        if below and below[0].child and span.kind is Kind.STEP:
            label = f"{span.name}: app {below[0].name}"
        if len(below) == 1 and (
            below[0].child or (below[0].kind, below[0].name) == (Kind.ATTEMPT, span.detail)
        ):
            yield from self._activity(run_id, below[0], depth, label)
            return
        task = self._family[run_id].tasks.get(span.id)
        notes = [self._items(run_id, task)] if task and task.fan_out else []
        if span.failed:
            shown_below = any(each.error for each in below)
            notes.append("failed" if shown_below else f"{span.outcome}: {span.error or 'failed'}")
        elif span.outcome not in (None, "ok"):
            notes.append(span.outcome)
        critical, note = self._is_critical(run_id, span), ", ".join(notes)
        row = Row(depth, label, span.start, span.until(self._now), [], critical, span.failed, note=note)
        row.about = run_id, span.step
        yield row
        yield from self.under(run_id, span, depth + 1)

    def _activity(self, run_id: str, span: Span, depth: int, label: str) -> Iterator[Row]:
        timeline = self._family[run_id]
        phases = timeline.children.get(span.id, [])
        row = Row(depth, label, span.start, span.until(self._now), [span, *phases], about=(run_id, span.step))
        row.critical, row.failed, row.layer = self._is_critical(run_id, span), span.failed, span.layer
        row.who, row.note = span.agent or _UNNAMED.get(span.kind, span.layer or ""), self._note(span, phases)
        row.urgent = span.kind is Kind.QUESTION and span.end is None
        step = timeline.spans[span.parent or ""]
        if span.kind is Kind.ATTEMPT and span.name != step.detail:
            row.label = f"fallback {span.name}"
        if span.child:
            # The id must not be truncated, so that it can be copied.
            row.pieces, row.layer, row.who, row.urgent = [], None, "", True
            row.note = ", ".join(filter(None, (f"run {span.child}", row.note)))
        yield row
        if span.child and span.child in self._family and (root := self._family[span.child].root):
            yield from self.under(span.child, root, depth + 1)

    def _note(self, span: Span, phases: list[Span]) -> str:
        notes = []
        for phase in phases:
            if phase.kind is not Kind.WORK and self._seconds(phase) >= _NOTABLE_SECONDS:
                what = {Kind.QUEUE: "queued", Kind.INBOX: "no router for"}.get(phase.kind, "throttled")
                notes.append(f"{what} {format_duration(self._seconds(phase))}")
        notes += [format_cost(span.cost)] if span.cost else []
        if span.kind is Kind.BACKOFF and span.rule:
            notes.append(f"[{span.rule}]")
        detail = "" if span.kind is Kind.QUESTION and span.end is not None else span.error or span.detail
        outcome = "under way" if span.outcome is None else "" if span.outcome == "ok" else span.outcome
        if span.kind is Kind.QUESTION and span.end is None:
            outcome = "open"
        summary = ": ".join(filter(None, (outcome, detail)))
        return ", ".join(filter(None, [summary, *notes]))


def _label(span: Span) -> str:
    prefix = {Kind.ATTEMPT: "call ", Kind.SETTLE: "settle ", Kind.CHILD: "app "}.get(span.kind, "")
    return prefix + span.name
