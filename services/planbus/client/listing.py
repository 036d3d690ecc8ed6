"""Lists a namespace's runs, newest first, and the pools that its agents serve."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar

from planbus.client.filters import ALL_RUNS, RunFilter
from planbus_bus.bus import Bus
from planbus_bus.stores.run_entries import UNSUCCESSFUL
from planbus_bus.stores.runlog import Head
from planbus_schemas.codes import RunStatus
from planbus_schemas.outcomes import Summary

A = TypeVar("A")
T = TypeVar("T")

_AT_ONCE = 16
_PAGE = 250
_Page = Sequence[tuple[int | None, Summary]]


class Entry(NamedTuple):
    #: Its position in the index, for paging. None for a run whose submission is still in the inbox.
    position: int | None
    #: None for a run that is filtered out.
    summary: Summary | None
    #: The time of its last record.
    updated_at: float | None = None


async def find_runs(bus: Bus, where: RunFilter, limit: int | None = None) -> list[Summary]:
    """The matching runs, newest first, including child runs and queued submissions."""
    found: list[Summary] = []
    async with contextlib.aclosing(newest(bus, limit, where=where)) as entries:
        async for entry in entries:
            found += [entry.summary] if entry.summary else []
            if limit is not None and len(found) >= limit:
                break
    return found[:limit]


async def newest(
    bus: Bus,
    max_queued: int | None,
    before: int | None = None,
    wanted: Callable[[Summary], bool] = lambda _: True,
    where: RunFilter = ALL_RUNS,
) -> AsyncGenerator[Entry, None]:
    """Without `before`, up to `max_queued` queued submissions come first. `wanted` cannot see the status."""
    seen: set[str] = set()
    async for page in _pages(bus, max_queued, before, where):
        runs = {}
        for position, run in page:
            if run.run_id not in seen and where.admits(run) and wanted(run):
                seen.add(run.run_id)
                runs[position, run.run_id] = run
        matching = await _matching(bus, list(runs.values()), where)
        for position, run in page:
            if runs.get((position, run.run_id)) is run and run.run_id in matching:
                yield Entry(position, run, matching[run.run_id])
            else:
                yield Entry(position, None)


async def _matching(bus: Bus, runs: list[Summary], where: RunFilter) -> dict[str, float | None]:
    """Brings the summaries up to date, and gives the time of the last record of each run that matches."""
    heads = await bus.log.heads([run.run_id for run in runs])
    runs = [run for run in runs if not (run.run_id in heads and heads[run.run_id].deleted)]
    for run in runs:
        run.status = heads[run.run_id].status if run.run_id in heads else RunStatus.PLANNING
    runs = [run for run in runs if where.status in (None, run.status)]
    if where.selection.of_failures:
        runs = await _failed_in_time(bus, [run for run in runs if run.status in UNSUCCESSFUL], heads, where)
    unexplained = [run for run in runs if run.status in UNSUCCESSFUL and run.error is None]
    codes = await each_of(unexplained, lambda run: bus.indexes.error_of(run.run_id))
    for run, code in zip(unexplained, codes, strict=True):
        run.error = code
    runs = [run for run in runs if where.error in (None, run.error)]
    if where.tool is not None:
        called = await each_of(
            runs, lambda run: bus.indexes.summaries.has_called(run.run_id, where.names_tool)
        )
        runs = [run for run, has_called in zip(runs, called, strict=True) if has_called]
    retries = await bus.indexes.retries_of([run.run_id for run in runs if run.status in UNSUCCESSFUL])
    for run in runs:
        run.retried_as = retries.get(run.run_id)
    return {run.run_id: heads[run.run_id].at if run.run_id in heads else None for run in runs}


async def _failed_in_time(
    bus: Bus, runs: list[Summary], heads: dict[str, Head], where: RunFilter
) -> list[Summary]:
    """A run ended between its start and its last record, so few logs need to be read for the time."""
    runs = [run for run in runs if where.since is None or heads[run.run_id].at >= where.since]
    unsure = [
        run.run_id for run in runs if not all(map(where.spans, (run.started_at or 0, heads[run.run_id].at)))
    ]
    ends = dict(zip(unsure, await each_of(unsure, bus.indexes.summaries.ended_at), strict=True))
    return [run for run in runs if where.spans(ends.get(run.run_id) or heads[run.run_id].at)]


async def _pages(
    bus: Bus, max_queued: int | None, before: int | None, where: RunFilter
) -> AsyncGenerator[_Page, None]:
    # The inbox first: a submission leaves it only once its run is in the index.
    if before is None and not where.selection.of_failures:
        latest: deque[Summary] = deque(maxlen=max_queued)
        async for run in bus.indexes.summaries.queued():
            if where.admits(run):
                latest.appendleft(run)
        queued = list(latest)
        for start in range(0, len(queued), _PAGE):
            yield [(None, run) for run in await _unindexed(bus, queued[start : start + _PAGE])]
    async for page in bus.indexes.newest_runs(before, where.selection, where.since):
        yield page


async def _unindexed(bus: Bus, queued: list[Summary]) -> list[Summary]:
    """A queued submission for an existing run only joins that run, so the log says whose the run is."""
    heads = await bus.log.heads([run.run_id for run in queued])

    async def current(run: Summary) -> Summary | None:
        if run.run_id not in heads:
            return run
        return None if await bus.indexes.has_run(run.run_id) else await bus.indexes.summaries.of(run.run_id)

    return [run for run in await each_of(queued, current) if run]


async def take(items: AsyncIterator[T], most: int) -> list[T]:
    """The next items, up to `most`. None of them may be None."""
    taken: list[T] = []
    while len(taken) < most and (item := await anext(items, None)) is not None:
        taken.append(item)
    return taken


async def each_of(items: Sequence[A], work: Callable[[A], Awaitable[T]]) -> list[T]:
    """The results in order, with a few at work at a time. An error stops the others."""
    results: list[T] = []
    for start in range(0, len(items), _AT_ONCE):
        tasks = [asyncio.ensure_future(work(item)) for item in items[start : start + _AT_ONCE]]
        try:
            results += await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
    return results


async def agents_per_pool(bus: Bus) -> Counter[str]:
    """How many live agents serve each pool."""
    return Counter(pool for agent in await bus.roll_call() for pool in agent.serves)
