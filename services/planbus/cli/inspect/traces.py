"""`trace`."""

from typing import Any

from rich.text import Text

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.inspect.logs import Logs, read_logs
from planbus.cli.inspect.waterfall import Waterfall
from planbus.cli.render.pages import emit_rows, heading, screen_width, wrapped
from planbus.common.text import listing, preview, suggest
from planbus.insight import display
from planbus.insight.critical_path import critical_path, horizon, unattended_since
from planbus.insight.formatting import format_duration
from planbus.insight.rows import Rows
from planbus.insight.spans import Kind, Span
from planbus.insight.timeline import Timeline
from planbus_schemas.errors import BadInput


def trace(
    server: ConnectionOptions,
    run_id: str,
    *,
    everything: bool,
    step: str | None,
    width: int | None,
    json: bool,
) -> None:
    logs = read_logs(server, run_id)
    if json:
        output.emit_json(as_data(logs, run_id, step))
    else:
        unicode = output.unicode_terminal()
        emit_rows(
            page(logs, run_id, width or screen_width(), everything=everything, step=step, unicode=unicode)
        )


def as_data(logs: Logs, run_id: str, step: str | None = None) -> dict[str, Any]:
    timeline = logs.family[run_id]
    spans = list(timeline.spans.values())
    if step is not None:
        wanted = {span.id for span in _spans_of(timeline, step)}
        for span in spans:
            if span.parent in wanted:
                wanted.add(span.id)
        spans = [span for span in spans if span.id in wanted]
    return {
        "run_id": run_id,
        "trace_id": timeline.run.trace_id,
        "status": timeline.run.status,
        "spans": spans,
        "critical_path": critical_path(logs.family, run_id, logs.now),
        "children": [as_data(logs, span.child) for span in spans if span.child and span.child in logs.family],
    }


def _spans_of(timeline: Timeline, step: str) -> list[Span]:
    """There is more than one span if the planner redefined the step."""
    steps = [span for span in timeline.spans.values() if span.kind in (Kind.STEP, Kind.ITEM, Kind.UNDO)]
    if found := [span for span in steps if span.name == step]:
        return found
    hint = suggest(step, [span.name for span in steps if span.kind is not Kind.ITEM])
    raise BadInput(
        f'No step {preview(step)} has begun in run "{timeline.run.id}".'
        + (hint or " Leave --step out to see those that have.")
    )


def page(
    logs: Logs,
    run_id: str,
    width: int,
    *,
    everything: bool = False,
    step: str | None = None,
    unicode: bool = True,
) -> list[Text]:
    timeline = logs.family[run_id]
    if (root := timeline.root) is None:
        return wrapped(f"No router has seen run {run_id} yet.", width)
    now = horizon(timeline, logs.now)
    builder = Rows(
        logs.family,
        critical_path(logs.family, run_id, now),
        now,
        fold=not everything and step is None,
        pause_of=logs.pause_of,
    )
    if step is None:
        rows = list(builder.under(run_id, root))
    else:
        rows = [row for span in _spans_of(timeline, step) for row in builder.of(run_id, span, 0)]
    lines = heading(run_id, timeline.run.status, now - root.start, width)
    if rows:
        lines += Waterfall(rows, root.start, now, width, unicode=unicode).lines()
    notes = []
    if (since := unattended_since(timeline, now)) is not None:
        notes.append(f"No router has attended to this run for {format_duration(now - since)}.")
    pending = [task.key for task in timeline.run.unfinished.values() if task.unmet]
    if pending and not timeline.run.stop:
        notes.append(f"Yet to begin: {listing(pending, 6)}.")
    if any(row.folded for row in rows):
        notes.append("--step STEP unfolds one step, and --all every row.")
    if unread := sum(bool(span.child) and span.child not in logs.family for span in timeline.spans.values()):
        notes.append(f"Not drawn in detail: {display.counted(unread, 'child run')}. Trace each by its id.")
    if timeline.run.stop:
        notes.append(f"It stopped with {timeline.run.stop.error.code}. `planbus explain` tells why.")
    return lines + [line for note in notes for line in wrapped(note, width)]
