"""The forks that stem from one run are a family, so that none repeats unasked what another has done."""

from collections.abc import Sequence

from planbus.history import History
from planbus.runs.effects import side_effects
from planbus.runs.forks import first_source
from planbus_bus.bus import Bus
from planbus_schemas.events import Record
from planbus_schemas.outcomes import SideEffect

# Each fork carries what it was told, so the earlier ones are known through these.
_MOST_READ = 16


async def done_by_other_forks(
    bus: Bus, source: Sequence[Record], *, joining: str | None = None
) -> list[SideEffect]:
    """Newest first. A router names the fork that it is `joining` to the family, before that can act."""
    if not source:
        return []
    family = first_source(source)
    while True:
        version, listed = await bus.claims.get("fork", family)
        forks = [each for each in listed if isinstance(each, str)] if isinstance(listed, list) else []
        if joining is None or joining in forks:
            break
        if await bus.claims.swap("fork", family, value=[joining, *forks][:_MOST_READ], version=version):
            break
    own: list[SideEffect] = []
    carried: list[SideEffect] = []
    for run_id in forks[:_MOST_READ]:
        if run_id not in (joining, source[0].run_id):
            history = History(bus.log, run_id)
            await history.catch_up()
            for effect in side_effects(history.run):
                (own if effect.run_id == run_id else carried).append(effect)
    return own + carried
