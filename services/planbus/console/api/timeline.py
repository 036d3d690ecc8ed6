"""The waterfall, the versions of a plan, and notifications of when to redraw."""

import asyncio
import time
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any, cast

import msgspec
from msgspec import Struct

from planbus.common.documents import yaml_text
from planbus.console.access import READER
from planbus.console.api.confined import confine_trigger, confined_pause
from planbus.console.backend import Backend
from planbus.console.changes import Changed
from planbus.console.routing import PAGE, NotFound, Position, Routes, Sent, masked
from planbus.insight.axis import Axis
from planbus.insight.critical_path import critical_path, horizon
from planbus.insight.rows import Row, Rows, moments
from planbus.insight.spans import Kind, Party
from planbus.plans.diff import PlanDiff, diff
from planbus.runs.versions import versions_in
from planbus_schemas.intents import Trigger
from planbus_schemas.plans import Plan

routes = Routes()

_COLUMNS, _MAX_ROWS = 100, 2000
_TICKS = (0, 25, 50, 75, 100)
_PAUSE_SECONDS = 0.2


class Piece(Struct):
    """`left` and `right` are percentages of the chart's width."""

    kind: Kind
    layer: Party | None
    left: float
    right: float
    seconds: float


class Bar(Struct, kw_only=True):
    """With no pieces, it only shows the extent of the rows below it, or of those that are `folded` in it."""

    depth: int
    label: str
    run_id: str | None
    step: str | None
    left: float
    right: float
    seconds: float
    pieces: list[Piece]
    critical: bool
    failed: bool
    folded: int
    who: str
    note: str


class Waterfall(Struct):
    """`cuts` are long waits that are not to scale. `ticks` pair positions with seconds since the start."""

    bars: list[Bar] = []
    left_out: int = 0
    cuts: list[Piece] = []
    ticks: list[tuple[float, float]] = []


class PlanVersion(Struct):
    version: int
    at: float
    steps: int
    triggers: list[Trigger]


class Versions(Struct):
    """`changes` and `text`, the plan in YAML, are of the version `shown`."""

    versions: list[PlanVersion] = []
    shown: int = 0
    changes: PlanDiff | None = None
    text: str = ""


@routes.get(f"{PAGE}/runs/{{run}}/waterfall", READER)
async def get_waterfall(backend: Backend, run: str, unfold: bool = False) -> Waterfall:
    """Get the rows of `planbus trace`, placed on one axis."""
    async with backend.open_run(run, family=lambda _: True) as cached:
        if (root := cached.timeline.root) is None:
            return Waterfall()
        now = horizon(cached.timeline, time.time())
        path, pause_of = critical_path(cached.family, run, now), partial(confined_pause, backend)
        builder = Rows(cached.family, path, now, fold=not unfold, pause_of=pause_of)
        if not (rows := list(builder.under(run, root))):
            return Waterfall()
        axis = Axis(times := moments(rows, now), _COLUMNS)
        cuts = [_piece(axis, Kind.DELAY, None, start, end) for start, end in axis.cuts]
        # Each tick is at the time of an event, so that none lies within a cut.
        marks = sorted({min(times, key=lambda at: abs(axis.place(at) - place)) for place in _TICKS})
        ticks = [(axis.place(mark), mark - root.start) for mark in marks]
        bars = [_bar(axis, row, now) for row in rows[:_MAX_ROWS]]
        return masked(cached.mask, Waterfall(bars, len(rows) - len(bars), cuts, ticks))


def _piece(axis: Axis, kind: Kind, layer: Party | None, start: float, end: float) -> Piece:
    return Piece(kind, layer, round(axis.place(start), 3), round(axis.place(end), 3), end - start)


def _bar(axis: Axis, row: Row, now: float) -> Bar:
    extent, (run_id, step) = _piece(axis, Kind.STEP, None, row.start, row.end), row.about or (None, None)
    return Bar(
        depth=row.depth,
        label=row.label,
        run_id=run_id,
        step=step,
        left=extent.left,
        right=extent.right,
        seconds=extent.seconds,
        pieces=[_piece(axis, span.kind, span.layer, span.start, span.until(now)) for span in row.pieces],
        critical=row.critical,
        failed=row.failed,
        folded=len(row.folded),
        who=row.who,
        note=row.note,
    )


@routes.get(f"{PAGE}/runs/{{run}}/versions", READER)
async def get_versions(backend: Backend, run: str, version: Position | None = None) -> Versions:
    """List the versions of a run's plan, with one of them and its difference from the one before."""
    async with backend.open_run(run) as cached:
        if not (versions := list(versions_in(cached.records))):
            return Versions()
        if not 1 <= (number := len(versions) if version is None else version) <= len(versions):
            raise NotFound(f'Run "{run}" has no version {version}. Name one from 1 to {len(versions)}.')
        plan, before = versions[number - 1].plan, versions[number - 2].plan if number > 1 else Plan([])
        listed = [
            PlanVersion(count, each.at, len(each.plan.steps), each.triggers)
            for count, each in enumerate(versions, 1)
        ]
        text = await asyncio.to_thread(yaml_text, cached.mask.document(msgspec.to_builtins(plan)))
        shown = masked(cached.mask, Versions(listed, number, diff(before, plan), text))
    for each in cast(Any, shown)["versions"]:
        for trigger in each["triggers"]:
            await confine_trigger(backend, trigger)
    return shown


@routes.get(f"{PAGE}/changes", READER)
async def follow_changes(backend: Backend) -> AsyncGenerator[Sent[Changed] | None, None]:
    """Follow changes, at most five times a second. The first event confirms that the stream is open."""
    yield None
    async with backend.changes.listening(backend.caller.identity) as listener:
        yield Sent(Changed(more=True, questions=True, world=True))
        while True:
            changed = await listener.take()
            # This also gives the router time to store the index entries that follow a record.
            await asyncio.sleep(_PAUSE_SECONDS)
            yield Sent(changed)
