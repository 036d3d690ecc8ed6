"""Finding runs, and reading one."""

import copy
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from planbus.client.filters import run_filter
from planbus.client.listing import Entry as Listed
from planbus.client.listing import each_of, newest, take
from planbus.client.run_client import RunClient
from planbus.client.subscriptions import Event, events_of
from planbus.common.text import preview
from planbus.console.access import READER
from planbus.console.api.confined import confine_event, confined_pause
from planbus.console.api.questions import first_of
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, Limit, Position, Routes, Sent, masked
from planbus.console.search import words_in
from planbus.history.secrets import SecretAwareLog
from planbus.insight import display
from planbus.insight.explanation import Explanation, explain
from planbus.insight.story import Entry, story_of
from planbus.plans.secrets import Mask
from planbus.runs.views import report_of
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.outcomes import Report, Summary

routes = Routes()

# Bounds the work of one request whose filter matches few runs.
_MAX_SCANNED = 10_000
_BATCH = 64


class ListedRun(Summary, kw_only=True):
    """`updated_at` is the time of its last record. `trigger` is the name of the one that started it.

    `excerpt` has the text around a word of `text` that is in the input, or past the end of `goal`.
    """

    updated_at: float | None
    forked_from: str | None
    thread: str | None
    trigger: str | None
    excerpt: str | None


class RunList(Struct):
    """`next` is the `cursor` of the following page, or null at the end. A page before it may be short."""

    runs: list[ListedRun]
    next: int | None


class Explained(Explanation, kw_only=True):
    """What `planbus explain --json` prints."""

    story: list[Entry]


def principal_in(parameter: str | None) -> dict[str, Any] | None:
    try:
        return None if parameter is None else msgspec.json.decode(parameter, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        raise BadInput(
            f'`principal` cannot be {preview(parameter)}. Give a JSON object, such as {{"tenant": "acme"}}.'
        ) from None


@routes.get(f"{STABLE}/runs", READER)
async def list_runs(
    backend: Backend,
    status: RunStatus | None = None,
    app: str | None = None,
    principal: str | None = None,
    since: str | None = None,
    until: str | None = None,
    tool: str | None = None,
    error: str | None = None,
    text: str = "",
    limit: Limit = 50,
    cursor: Position | None = None,
) -> RunList:
    """List runs, newest first.

    `principal` is a JSON object of entries that a run's must have. `since` and `until` are times, or ages
    such as `12h`. Each word of `text` must be in a run's id, app name, goal or input, ignoring case, or be
    its trace id. On the first page, up to `limit` submissions that no router has seen come before the `limit`
    runs.
    """
    where = run_filter(
        principal=principal_in(principal),
        app=app,
        status=status,
        since=since,
        until=until,
        tool=tool,
        error=error,
    )
    words, where, identity = words_in(text), backend.caller.narrowed(where), backend.caller.identity
    any_secrets = await backend.masks.any()

    async def row_of(entry: Listed) -> ListedRun | None:
        if not (run := entry.summary):
            return None
        if not (match := await backend.search.match(run, words, any_secrets=any_secrets)):
            return None
        if (run.goal or run.principal) and any_secrets:
            mask = await backend.masks.of(run.run_id)
            run.goal, run.principal = run.goal and mask.listed_goal(run.goal), mask.value(run.principal)
        details = await backend.search.details(run)
        return ListedRun(
            **msgspec.structs.asdict(run),
            updated_at=entry.updated_at,
            forked_from=details.forked_from,
            thread=details.thread,
            trigger=details.trigger,
            excerpt=match.excerpt,
        )

    found: list[ListedRun] = []
    listed, scanned = 0, 0
    runs = newest(backend.bus, limit, cursor, lambda run: identity.reaches(run.app, run.principal), where)
    async with aclosing(runs) as entries:
        while batch := await take(entries, min(limit + 1, _BATCH)):
            for (position, *_), row in zip(batch, await each_of(batch, row_of), strict=True):
                if position is not None and ((row and listed == limit) or scanned == _MAX_SCANNED):
                    return RunList(found, position + 1)
                scanned += position is not None
                if row:
                    found.append(row)
                    listed += position is not None
    return RunList(found, None)


@routes.get(f"{STABLE}/runs/{{run}}", READER)
async def get_run(backend: Backend, run: str) -> Report:
    """Get a run's current state: what `planbus show --json` prints.

    Its `questions` end with the one that takes them past 8 MiB. The list of open questions has them all.
    """
    client = await backend.find_run(run)
    async with backend.open_run(client) as cached:
        report = report_of(cached.run)
        report.questions = first_of(report.questions)
        if report.status is RunStatus.WAITING and not report.stopping:
            report.stopping = await client.has_queued_cancel()
        if report.error:
            report.retried_as = (await backend.bus.indexes.retries_of([run])).get(run)
        return masked(cached.mask, report)


@routes.get(f"{STABLE}/runs/{{run}}/explanation", READER)
async def explain_run(backend: Backend, run: str) -> Explained:
    """Explain a run: which layer a failure or a delay lay with, the cost, and the story."""
    async with backend.open_run(run, family=lambda _: True) as cached:
        await backend.bus.registry.refresh()
        found = explain(cached.family, run, time.time(), partial(confined_pause, backend))
        with display.masking_with(cached.mask):
            story = story_of(run, cached.records, everything=False)
        return masked(cached.mask, Explained(**msgspec.structs.asdict(found), story=story))


@routes.get(f"{STABLE}/runs/{{run}}/events", READER)
async def follow_run(
    backend: Backend, run: str, last_event_id: Position = 0
) -> AsyncGenerator[Sent[Event] | None, None]:
    """Follow a run's events, from its first to its end.

    They are numbered from 1. The stream closes once the run has ended.
    """
    # A run that is missing or deleted is refused before the stream opens.
    async with backend.open_run(run):
        pass
    yield None
    bus, mask, count = copy.copy(backend.bus), Mask(), 0
    bus.log = SecretAwareLog(bus.log, bus.registry, mask)
    async with aclosing(RunClient(bus, run).follow()) as records:
        async for state, record in records:
            if record is None and state.end:
                return
            for event in events_of(record) if record else ():
                if (count := count + 1) > last_event_id:
                    shown: Any = masked(mask, event)
                    await confine_event(backend, event.kind, shown["data"])
                    yield Sent(shown, count)
