"""Lists a namespace's runs, newest first, and the pools that its agents serve."""

import contextlib
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

import msgspec

from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import peek_fields
from planbus_schemas.codes import RunStatus
from planbus_schemas.outcomes import Summary


class Entry(NamedTuple):
    #: Its position in the index, for paging. None for a submission that no router has read.
    position: int | None
    #: None for a run that is filtered out.
    summary: Summary | None
    #: The time of its last record.
    updated_at: float | None = None


async def newest(
    bus: Bus, unseen: int, before: int | None = None, wanted: Callable[[Summary], bool] = lambda _: True
) -> AsyncGenerator[Entry, None]:
    """Without `before`, up to `unseen` queued submissions come first. `wanted` cannot see the status."""
    seen: set[str] = set()
    async for page in _pages(bus, unseen, before):
        heads = await bus.log.heads([summary.run_id for _, summary in page if wanted(summary)])
        for position, summary in page:
            head = heads.get(summary.run_id)
            # A queued submission for an existing run only joins that run.
            if not wanted(summary) or summary.run_id in seen or (head and (head.deleted or position is None)):
                yield Entry(position, None)
                continue
            seen.add(summary.run_id)
            summary.status = head.status if head else RunStatus.PLANNING
            yield Entry(position, summary, head.at if head else None)


async def _pages(
    bus: Bus, limit: int, before: int | None
) -> AsyncGenerator[list[tuple[int | None, Summary]], None]:
    if before is None:
        unseen: deque[Summary] = deque(maxlen=limit)
        async for stored in bus.inbox.pending("submit", None):
            with contextlib.suppress(KeyError, AttributeError, msgspec.ValidationError):
                fields = peek_fields(stored.data)
                payload = fields["payload"] or {}
                app, goal = payload.get("app", "default"), payload.get("goal")
                names = {name: fields[name] for name in ("run_id", "trace_id")}
                unseen.append(
                    msgspec.convert({**names, "app": app, "goal": goal, "started_at": None}, Summary)
                )
        yield [(None, summary) for summary in reversed(unseen)]
    async for page in bus.indexes.newest_runs(before):
        yield [*page]


async def agents_per_pool(bus: Bus) -> Counter[str]:
    """How many live agents serve each pool."""
    return Counter(pool for agent in await bus.roll_call() for pool in agent.serves)
