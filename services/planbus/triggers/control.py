"""Changes the stored state of triggers: to follow their declarations, or at an operator's request.

Any number of processes may do so at once. Each write is conditional, and a loser reads again.
"""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from planbus.triggers import states
from planbus.triggers.checks import check_source
from planbus.triggers.firings import by_hand, envelope_of
from planbus_bus.access.rights import includes, overlaps
from planbus_bus.bus import Bus
from planbus_bus.stores.triggers import Versioned
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.triggers import RunTrigger, Source, TriggerState

log = logging.getLogger("planbus.triggers")

_MAX_TRIES = 100


async def reconcile(bus: Bus) -> None:
    """Give each declared trigger a state that follows it, and retire the others. It needs a router's key."""
    # In this order: a state is made after its declaration, so none is taken for undeclared too early.
    await bus.triggers.refresh()
    cells = {key: bus.triggers.cached(key) for key in bus.triggers.all()}
    await bus.registry.refresh()
    declared = bus.registry.all_triggers()
    for key, (version, state) in cells.items():
        if state and key not in declared and (after := states.undeclared(state, time.time())) != state:
            await bus.triggers.swap(key, after, version)
    refusal = await _capture(bus)
    for key, trigger in declared.items():
        try:
            await _set_up(bus, trigger, cells.get(key) or bus.triggers.cached(key), refusal)
        except PlanbusError as error:
            log.warning("Setting up trigger %s failed and will be retried: %s", key, error)


async def _capture(bus: Bus) -> BadInput | None:
    """Keep the messages of every trigger that may yet read them. Returns why that was refused, if it was."""
    for _ in range(_MAX_TRIES):
        # In this order, so that a subject that another process has just added is known to be wanted.
        captured = await bus.captures.captured()
        await bus.registry.refresh()
        sources = _to_capture(bus.registry.all_triggers(), bus.triggers.all())
        subjects = {each.subject: each for each in sources if each.subject is not None}
        wanted = [name for name, each in subjects.items() if name in captured or await _is_free(bus, each)]
        try:
            if not await bus.captures.capture(wanted, captured):
                break
        except BadInput as refusal:
            return refusal
    return None


def _to_capture(declared: Mapping[str, RunTrigger], stored: Mapping[str, TriggerState]) -> list[Source]:
    # A user's stream that is gone may be on its way back, and could not be made if we took its subject.
    sources = [
        each.source for key, each in declared.items() if not _reads_users_stream(each, stored.get(key))
    ]
    for key, state in stored.items():
        old, new = state.source, declared[key].source.subject if key in declared else None
        # A stream cannot have both a trigger's old subject and a new one that overlaps it.
        if old and not state.stream and not (old.subject and new and overlaps(old.subject, new)):
            sources.append(old)
    return sources


def _reads_users_stream(trigger: RunTrigger, state: TriggerState | None) -> bool:
    return bool(state and state.stream and state.source == trigger.source)


async def _is_free(bus: Bus, source: Source) -> bool:
    try:
        check_source(source)
        return not await bus.captures.foreign_stream(source.subject or "")
    except PlanbusError:
        return False


async def _set_up(bus: Bus, trigger: RunTrigger, cell: Versioned, refusal: BadInput | None) -> None:
    source, state = trigger.source, cell.state or TriggerState(nonce=secrets.token_hex(8))
    if source.subject is None and states.is_set_up(trigger, state):
        return
    try:
        check_source(source)
        if _reads_users_stream(trigger, state):
            name = state.stream.partition(" ")[0]
            refusal = BadInput(
                f"the stream {name} no longer holds its subject. Restore that, or remove the trigger."
            )
        stream = "" if source.subject is None else await _stream_of(bus, source.subject, refusal)
        after = states.set_up(state, source, *await _end_of(bus, source, stream), time.time())
    except BadInput as error:
        after = replace(state, refused=source, problem=str(error), retired_at=None)
    if after != cell.state and await bus.triggers.swap(trigger.key, after, cell.version) and after.problem:
        log.warning("Trigger %s cannot fire: %s", trigger.key, after.problem)


async def _stream_of(bus: Bus, subject: str, refusal: BadInput | None) -> str:
    if any(includes(each, subject) for each in await bus.captures.captured()):
        return ""
    if stream := await bus.captures.foreign_stream(subject):
        return stream
    raise refusal or BadInput(
        "its subject overlaps another trigger's, and neither includes the other. Widen or narrow one of them."
    )


async def _end_of(bus: Bus, source: Source, stream: str) -> tuple[str, int]:
    if source.subject is not None:
        extent = await bus.captures.extent(stream)
        return extent.stream, extent.last
    return "", int(time.time()) if source.cron else await bus.facts.revision()


async def submit_pending(bus: Bus, trigger: RunTrigger, version: int, state: TriggerState) -> bool:
    """A firing leaves the state only once it is in the inbox. False if the state has moved on."""
    envelopes = [envelope_of(trigger, state, firing) for firing in state.pending]
    await bus.store_all([await bus.inbox.message(each) for each in envelopes])
    return bool(await bus.triggers.swap(trigger.key, replace(state, pending=[]), version))


async def _change(bus: Bus, key: str, change: Callable[[TriggerState], TriggerState]) -> TriggerState:
    for _ in range(_MAX_TRIES):
        version, state = await bus.triggers.get(key)
        if state is None:
            raise BadInput(f'No router has set up the trigger "{key}" yet. Start one, and try again.')
        if (after := change(state)) == state or await bus.triggers.swap(key, after, version):
            return after
    raise PlanbusError(f'The trigger "{key}" was changed by others {_MAX_TRIES} times in a row. Try again.')


async def pause(bus: Bus, key: str, by: str) -> None:
    await _change(bus, key, lambda state: replace(state, paused_by=state.paused_by or by))


async def resume(bus: Bus, key: str, *, discard: bool = False) -> None:
    state, end = (await bus.triggers.get(key)).state, None
    if discard and state and state.paused_by is None:
        raise BadInput(f'The trigger "{key}" is not paused, so nothing waits. Leave out --discard.')
    if discard and state and state.source:
        _, end = await _end_of(bus, state.source, state.stream)
    await _change(bus, key, lambda state: states.resumed(state, time.time(), end))


async def fire(
    bus: Bus,
    trigger: RunTrigger,
    cause: dict[str, Any],
    writer: str | None = None,
    *,
    firing_id: str | None = None,
) -> str:
    """Start a run now, whatever the trigger's `when`, `overlap` and pause. Returns its id.

    The same `firing_id` again names the same run.
    """
    firing = by_hand(trigger, cause, firing_id or secrets.token_hex(6), writer)
    state = await _change(bus, trigger.key, lambda state: state)
    await bus.inbox.send(envelope_of(trigger, state, firing))
    await _change(bus, trigger.key, lambda state: states.after_reading(state, 0, [firing], time.time()))
    return firing.run_id


async def remove(bus: Bus, key: str) -> None:
    """Forget its declaration, its place, and the messages that only it waited for."""
    app, _, name = key.partition(":")
    await bus.registry.change_triggers(app, {name: None})
    for _ in range(_MAX_TRIES):
        version, state = await bus.triggers.get(key)
        if state is None or await bus.triggers.swap(key, None, version):
            break
    await reconcile(bus)
