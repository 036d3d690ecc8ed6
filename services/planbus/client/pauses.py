"""Pauses and resumes a tool or an app."""

import asyncio
import time

from planbus.common.text import suggest
from planbus_bus.bus import Bus
from planbus_bus.stores.pauses import ConsumerPauses
from planbus_schemas.errors import BadInput, Unreachable
from planbus_schemas.stored import Pause

_MAX_TEXT = 200
# Routers hear of a change within this time, and from then on make no direct call.
_NOTICE_SECONDS = 0.1
_APPLY_SECONDS = 10.0


async def paused(bus: Bus) -> list[Pause]:
    """The pauses in force, oldest first."""
    await bus.registry.refresh()
    return [pause for pause in (bus.registry.pauses or {}).values() if pause.resumed_at is None]


async def pause(bus: Bus, name: str, *, by: str, reason: str = "") -> Pause:
    """Returns once no further call starts. Pausing again changes nothing, and returns the first pause."""
    if not isinstance(reason, str) or len(reason) > _MAX_TEXT or not reason.isprintable():
        raise BadInput(
            f"The reason for a pause must be one line of up to {_MAX_TEXT} characters. Shorten it."
        )
    new = Pause(name=await _full_name(bus, name), at=time.time(), by=by[:_MAX_TEXT], reason=reason)
    earlier = await bus.registry.change_pause(new.name, new)
    await _take_effect(bus)
    return earlier or new


async def resume(bus: Bus, name: str) -> Pause | None:
    """Returns the pause that it has ended, or None if there was none."""
    name = await _full_name(bus, name)
    wider = bus.registry.pause_of(name)
    own = any(each.name == name for each in await paused(bus))
    if wider and not own:
        app = wider.name.partition(":")[0]
        raise BadInput(f'"{name}" is paused because all of the app "{app}" is. Resume "{wider.name}".')
    ended = await bus.registry.change_pause(name, None)
    await _take_effect(bus)
    return ended


async def _full_name(bus: Bus, name: str) -> str:
    """`APP:TOOL` or `APP:*`. Either part alone will do where it can mean only one thing."""
    # A tool that has been forgotten can still be resumed.
    names = {each.name for each in await paused(bus)} | {*bus.registry.pools}
    names |= {f"{each.partition(':')[0]}:*" for each in names}
    if not isinstance(name, str):
        raise BadInput(f"{name!r:.100} is not the name of a tool or an app. Give the name as text.")
    short = {each: each.removesuffix(":*").rpartition(":")[2] for each in names}
    found = sorted(each for each in names if name in (each, short[each]))
    if not found:
        near = suggest(name, sorted({*names, *short.values()}))
        raise BadInput(f"There is no tool or app {name!r:.200}.{near} `planbus tools` lists them.")
    if len(found) > 1:
        raise BadInput(
            f"{name!r:.200} could mean {' or '.join(found[:5])}. Give the one that you mean in full."
        )
    return found[0]


async def _take_effect(bus: Bus) -> None:
    """A login that may not pause consumers itself waits for a router to do so."""
    consumers = ConsumerPauses(bus.calls.context, bus.registry)
    if consumers.may_apply:
        await consumers.apply()
    deadline = time.monotonic() + _APPLY_SECONDS
    while True:
        await asyncio.sleep(_NOTICE_SECONDS)
        if not await consumers.unapplied():
            return
        if time.monotonic() > deadline:
            raise Unreachable(
                f"The change is stored, but no router has applied it to the queues in {_APPLY_SECONDS:g} s. "
                "Start one: `planbus agents` lists those that are alive."
            )
