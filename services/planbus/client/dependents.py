"""Which live runs depend on pools that are about to leave the registry."""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from planbus.client.listing import each_of
from planbus.common.text import abridged, preview
from planbus.history.reader import History
from planbus.plans.parse import parse_plan
from planbus.runs.private import is_private
from planbus.runs.state import Run
from planbus_bus.admin.live_runs import live_run_ids, may_list_live_runs
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion
from planbus_bus.stores.runlog import UnreadableLog
from planbus_schemas.codes import StepStatus
from planbus_schemas.errors import PlanbusError
from planbus_schemas.messages import Envelope, Submit
from planbus_schemas.plans import ANY_SIZE, Step
from planbus_schemas.tools import PLANNER, RUN, pool_of

log = logging.getLogger("planbus")

_MAX_NAMED = 10
# A service that is starting waits for the search.
_SEARCH_SECONDS = 5.0


class Dependent(NamedTuple):
    run_id: str
    pool: str
    #: What in the run needs the pool, such as `the undo of "charge"`.
    use: str


async def dependents_of(bus: Bus, pools: Collection[str]) -> list[Dependent]:
    """One entry for each run, including submissions that no router has read."""

    async def started(run_id: str) -> Dependent | None:
        with contextlib.suppress(UnreadableLog):
            run = (await History.load(bus.log, run_id)).run
            return None if run.end else _first(run, _uses(run), pools)
        return None

    # The inbox first: a submission leaves it only once it is in the log.
    queued = [_first(run, _plan_uses(run, run.submission.plan), pools) for run in await _submitted(bus)]
    found = [*queued, *await each_of(await live_run_ids(bus), started)]
    return sorted({each.run_id: each for each in found if each}.values())


async def _submitted(bus: Bus) -> list[Run]:
    runs = []
    async for stored in bus.inbox.pending("submit", None):
        with contextlib.suppress(MalformedMessage, UnsupportedVersion):
            envelope = await bus.codec.decode(stored.data, Envelope)
            if isinstance(envelope.payload, Submit) and envelope.run_id:
                runs.append(Run(envelope.run_id, submission=envelope.payload))
    # A submission for an existing run only joins that run.
    heads = await bus.log.heads([run.id for run in runs])
    return [run for run in runs if run.id not in heads]


def _first(run: Run, uses: Iterable[tuple[str, str]], pools: Collection[str]) -> Dependent | None:
    for pool, use in uses:
        app, _, name = pool.partition(":")
        needed = pool_of(app, PLANNER) if name == RUN else pool
        # A command that hosts the run has brought its own definitions.
        if needed in pools and not is_private(run.submission.private, needed):
            return Dependent(run.id, needed, use)
    return None


def _uses(run: Run) -> Iterator[tuple[str, str]]:
    """Each pool that the run may yet call, and what for."""
    for task in run.unfinished.values():
        yield from _step_uses(run, task.step, task.fallback_index)
    for task in run.effects.undoable:
        assert task.step.undo
        yield pool_of(run.app, task.step.undo.tool), f"the undo of {preview(task.key)}"
    for task in run.effects.undos:
        if task.undoes and task.status not in (StepStatus.SUCCEEDED, StepStatus.FAILED, StepStatus.CANCELLED):
            yield run.pool(task), f"the undo of {preview(task.undoes.key)}"
    if run.planning.proposal:
        yield from _plan_uses(run, run.planning.proposal[0])
    elif run.planning.consult:
        yield run.planning.consult.pool, "its next plan"


def _plan_uses(run: Run, data: Any) -> Iterator[tuple[str, str]]:
    if data is None:
        yield pool_of(run.app, PLANNER), "its first plan"
    elif plan := parse_plan(data, ANY_SIZE)[0]:
        for step in plan.steps:
            yield from _step_uses(run, step, 0)


def _step_uses(run: Run, step: Step, fallback_index: int) -> Iterator[tuple[str, str]]:
    for index, pool in enumerate(run.pools(step)):
        if index >= fallback_index:
            yield pool, f"{'a fallback of' if index else 'step'} {preview(step.id)}"
    if step.undo:
        yield pool_of(run.app, step.undo.tool), f"the undo of {preview(step.id)}"


def describe(dependents: list[Dependent]) -> str:
    lines = [f"  run {each.run_id} needs {each.pool} for {each.use}" for each in dependents[:_MAX_NAMED]]
    more = len(dependents) - len(lines)
    return "\n".join([*lines, *([f"  and {more:,} more"] if more else [])])


async def warn_of_dependents(bus: Bus, pools: Collection[str]) -> None:
    """For a service that is about to unregister tools. Nothing here may keep it from doing so."""
    removing = f"Unregistering {abridged(sorted(pools), _MAX_NAMED)}, which nothing serves any more."
    unchecked = "%s Whether live runs depend on it could not be checked. %s"
    if not may_list_live_runs(bus):
        return log.warning(unchecked, removing, "This user may not read runs.")
    try:
        async with asyncio.timeout(_SEARCH_SECONDS):
            found = await dependents_of(bus, pools)
    except (PlanbusError, TimeoutError) as error:
        log.warning(unchecked, removing, str(error) or f"It took over {_SEARCH_SECONDS:g} s.")
    else:
        if found:
            fix = "Serve it again before these runs get there, or their calls fail as `unavailable`:"
            log.warning("%s %s\n%s", removing, fix, describe(found))
