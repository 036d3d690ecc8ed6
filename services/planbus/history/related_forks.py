"""The forks of one original run share their side effects, so that none repeats another's by accident."""

from collections.abc import Sequence
from typing import NamedTuple

from planbus.history.reader import History
from planbus.runs.forks.cut import first_source
from planbus.runs.side_effects import side_effects
from planbus_bus.bus import Bus
from planbus_schemas.events import Record
from planbus_schemas.outcomes import SideEffect

# Each fork records the effects of earlier forks, so reading the newest covers the older ones too.
MAX_LISTED = 16


class OtherForks(NamedTuple):
    #: Newest first.
    effects: list[SideEffect]
    #: One of the forks is still running, and may cause effects that are not listed.
    live: bool


async def listed_forks(bus: Bus, original: str) -> tuple[int, list[str]]:
    """The version of the cell that lists a run's forks, and their ids, newest first."""
    version, listed = await bus.claims.get("fork", original)
    return version, [each for each in listed if isinstance(each, str)] if isinstance(listed, list) else []


async def other_forks(bus: Bus, source: Sequence[Record], *, joining: str | None = None) -> OtherForks:
    """A router passes a new fork as `joining`, to register it with the others before it can act."""
    if not source:
        return OtherForks([], live=False)
    original = first_source(source)
    while True:
        version, forks = await listed_forks(bus, original)
        if joining is None or joining in forks:
            break
        if await bus.claims.swap("fork", original, value=[joining, *forks][:MAX_LISTED], version=version):
            break
    own: list[SideEffect] = []
    carried: list[SideEffect] = []
    live = False
    for run_id in forks[:MAX_LISTED]:
        if run_id not in (joining, source[0].run_id):
            # The inbox first: a submission leaves it only once it is in the log.
            submitted = await bus.inbox.has_submission(run_id)
            history = await History.load(bus.log, run_id)
            live |= not (history.run.end or history.run.stop) if history.last else submitted
            live |= history.run.history_lost
            for effect in side_effects(history.run):
                (own if effect.run_id == run_id else carried).append(effect)
    return OtherForks(own + carried, live)
