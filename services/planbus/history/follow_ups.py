"""What a follow-up inherits from the run that it follows: the conversation and the side effects."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from planbus.common.json_values import same
from planbus.history.reader import History, first_record
from planbus.history.related_forks import other_forks
from planbus.history.secrets import SecretCollector
from planbus.history.threads import earlier_entries
from planbus.plans.secrets import Mask
from planbus.runs.conversation import latest, said_in
from planbus.runs.side_effects import own_effects, side_effect
from planbus.runs.state import Run
from planbus.runs.views import messages_of
from planbus_bus.bus import Bus
from planbus_schemas.codes import RunStatus, StepStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Message
from planbus_schemas.outcomes import SideEffect

#: Of the effects older than the latest this many, only those that need `again` are kept, without arguments.
MAX_DESCRIBED_EFFECTS = 1000


async def conversation_after(
    bus: Bus, earlier: Run, principal: Mapping[str, Any], mask: Mask
) -> list[Message]:
    """The run's conversation and how it ended. If that is too long, the oldest messages are dropped."""
    if not same(earlier.submission.principal, dict(principal)):
        raise BadInput(f'Run "{earlier.id}" was for another principal. A follow-up must be for the same one.')
    if earlier.end is None:
        raise BadInput(f'Run "{earlier.id}" is {earlier.status}. Wait for it to end before following it up.')
    if earlier.history_lost:
        raise BadInput(
            f'What run "{earlier.id}" did is not known, so a follow-up could repeat it. Start a new run.'
        )
    before = await earlier_entries(bus, earlier.submission.thread)
    return latest([*messages_of(before), *said_in(earlier, mask)])


async def effects_after(bus: Bus, earlier: Run, collector: SecretCollector) -> list[SideEffect]:
    family = [earlier]
    for run in family:
        if _has_effects(run):
            await collector.collect(run.id)
        family += [(await History.load(bus.log, child)).run for child in children_with_effects(run)]
    of_forks = [] if earlier.status is RunStatus.SUCCEEDED else await _effects_of_forks(bus, earlier)
    return inherited_effects(family, collector.mask, of_forks)


def children_with_effects(run: Run) -> list[str]:
    not_undone = (child for child in run.children.values() if child.task.status is not StepStatus.UNDONE)
    return [child.id for child in not_undone if child.reported.effects != "none"]


def inherited_effects(family: list[Run], mask: Mask, of_forks: Sequence[SideEffect] = ()) -> list[SideEffect]:
    """Oldest first. A failed run's effects need `again` in every later follow-up of the chain.

    `family` is the run that is followed, and then its descendants that have effects.
    """
    guarded = family[0].status is not RunStatus.SUCCEEDED
    effects = [effect for effect in family[0].submission.effects if effect.needs_again]
    effects += [_masked(effect, mask) for run in family for effect in _effects(run, guarded=guarded)]
    effects += of_forks
    older = [
        replace(each, args="", within=()) for each in effects[:-MAX_DESCRIBED_EFFECTS] if each.needs_again
    ]
    return older + effects[-MAX_DESCRIBED_EFFECTS:]


def _has_effects(run: Run) -> bool:
    return any(_effects(run, guarded=False))


def _effects(run: Run, *, guarded: bool) -> Iterator[SideEffect]:
    for effect in run.fork.event.effects if run.fork.event else ():
        # Runs from the first release have no fingerprints. The digest equals the fingerprint unless the
        # arguments contain a float.
        fingerprints = effect.fingerprints or (effect.digest,)
        yield replace(effect, needs_again=guarded and effect.fate != "undone", fingerprints=fingerprints)
    done = [task for task in run.effects.undos if task.took_effect]
    undos = [side_effect(run, task, run.pool(task), "took_effect") for task in done]
    for effect in *own_effects(run), *undos:
        yield replace(effect, needs_again=guarded and bool(effect.fingerprints))


async def _effects_of_forks(bus: Bus, earlier: Run) -> list[SideEffect]:
    """The effects of the run's forks, which may have continued from where it failed."""
    first = await first_record(bus.log, earlier.id)
    effects = (await other_forks(bus, [first] if first else [])).effects
    return [
        replace(effect, args="", within=(), needs_again=True)
        for effect in reversed(effects)
        if effect.fingerprints and effect.run_id != earlier.id
    ]


def _masked(effect: SideEffect, mask: Mask) -> SideEffect:
    return replace(effect, args=mask.text(effect.args), within=tuple(map(mask.text, effect.within)))
