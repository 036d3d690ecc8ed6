"""The side effects that a follow-up is told of: those of the run that it follows, and of its descendants."""

from collections.abc import Iterator
from contextlib import aclosing

from msgspec.structs import replace

from planbus.history.reader import History
from planbus.history.related_forks import other_forks
from planbus.history.secrets import SecretCollector
from planbus.plans.secrets import Mask
from planbus.runs.side_effects import own_effects, side_effect
from planbus.runs.state import Run
from planbus_bus.bus import Bus
from planbus_schemas.codes import RunStatus, StepStatus
from planbus_schemas.outcomes import SideEffect

#: Of the effects older than the latest this many, only those that need `again` are kept, without arguments.
MAX_DESCRIBED_EFFECTS = 1000


async def effects_after(bus: Bus, earlier: Run, collector: SecretCollector) -> list[SideEffect]:
    """Oldest first. A failed run's effects need `again` in every later follow-up of the chain."""
    effects = [effect for effect in earlier.submission.effects if effect.needs_again]
    guarded, unvisited = earlier.status is not RunStatus.SUCCEEDED, [earlier]
    while unvisited:
        run = unvisited.pop()
        if own := list(_effects(run, guarded=guarded)):
            await collector.collect(run.id)
            effects += [_masked(effect, collector.mask) for effect in own]
        for child in run.children.values():
            if child.reported.effects != "none" and child.task.status is not StepStatus.UNDONE:
                history = History(bus.log, child.id)
                await history.catch_up()
                unvisited.append(history.run)
    effects += await _effects_of_forks(bus, earlier) if guarded else []
    older = [
        replace(each, args="", within=()) for each in effects[:-MAX_DESCRIBED_EFFECTS] if each.needs_again
    ]
    return older + effects[-MAX_DESCRIBED_EFFECTS:]


def _effects(run: Run, *, guarded: bool) -> Iterator[SideEffect]:
    for effect in run.forked.effects if run.forked else ():
        # Runs from the first release have no fingerprints. The digest equals the fingerprint unless the
        # arguments contain a float.
        fingerprints = effect.fingerprints or (effect.digest,)
        yield replace(effect, needs_again=guarded and effect.fate != "undone", fingerprints=fingerprints)
    undos = [side_effect(run, task, run.pool(task), "took_effect") for task in run.undos if task.took_effect]
    for effect in *own_effects(run), *undos:
        yield replace(effect, needs_again=guarded and bool(effect.fingerprints))


async def _effects_of_forks(bus: Bus, earlier: Run) -> list[SideEffect]:
    """The effects of the run's forks, which may have continued from where it failed."""
    async with aclosing(bus.log.read(earlier.id)) as records:
        first = await anext((record async for _, record in records if record), None)
    effects = (await other_forks(bus, [first] if first else [])).effects
    return [
        replace(effect, args="", within=(), needs_again=True)
        for effect in reversed(effects)
        if effect.fingerprints and effect.run_id != earlier.id
    ]


def _masked(effect: SideEffect, mask: Mask) -> SideEffect:
    return replace(effect, args=mask.text(effect.args), within=tuple(map(mask.text, effect.within)))
