"""Lists run triggers, and fires or removes one, for the command line and the HTTP API."""

import time
from contextlib import suppress
from typing import Any

from msgspec import UNSET, Struct

from planbus.app.trigger_registration import is_declared_by_live_service
from planbus.common.key_patterns import matches
from planbus.common.text import preview
from planbus.runs.world_keys import may_use
from planbus.triggers import control
from planbus.triggers.firings import fact_cause, message_cause, time_cause
from planbus.triggers.schedule import next_time
from planbus.triggers.states import is_set_up
from planbus.world.keys import checked_key
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.triggers import Fired, RunTrigger, Skipped, Source, TriggerState


class ListedTrigger(Struct, kw_only=True):
    app: str
    name: str
    source: Source | None
    status: str
    paused_by: str | None
    problem: str | None
    last: Fired | None
    next_at: float | None
    skips: list[Skipped]


async def read_all(bus: Bus) -> dict[str, ListedTrigger]:
    await bus.triggers.refresh()
    await bus.registry.refresh()
    declared, states = bus.registry.all_triggers(), bus.triggers.all()
    return {key: _listed(key, declared.get(key), states.get(key)) for key in sorted({*declared, *states})}


def _listed(key: str, trigger: RunTrigger | None, stored: TriggerState | None) -> ListedTrigger:
    state, (app, _, name), next_at = stored or TriggerState(nonce=""), key.partition(":"), None
    if trigger is None:
        status = "undeclared"
    elif not is_set_up(trigger, state):
        status = "broken" if state.problem else "new"
    else:
        status = "active" if state.paused_by is None else "paused"
    if trigger and trigger.source.cron and status == "active":
        with suppress(BadInput):
            next_at = next_time(trigger.source, state.position)
    return ListedTrigger(
        app=app,
        name=name,
        source=trigger.source if trigger else state.source,
        status=status,
        paused_by=state.paused_by,
        problem=state.problem,
        last=state.last,
        next_at=next_at,
        skips=state.skips,
    )


async def fire(
    bus: Bus, name: str, key: str | None, data: Any, *, firing_id: str | None = None, option: str = "`{}`"
) -> str:
    """Returns the run's id. `data` may be UNSET. `option` is how an error writes "key" and "data"."""
    if (trigger := bus.registry.all_triggers().get(name)) is None:
        raise BadInput(f'No app declares the trigger "{name}" any more, so it has no run to start.')
    kind = trigger.source.kind
    given = ["key"] * (key is not None) + ["data"] * (data is not UNSET)
    if given != (needed := {"cron": [], "fact": ["key"], "subject": ["data"]}[kind]):
        wrong = option.format((needed or given)[0])
        fix = f"Give {wrong} alone, for its `input.trigger`." if needed else f"Leave out {wrong}."
        raise BadInput(f'"{trigger.key}" is a {kind} trigger. {fix}')
    return await control.fire(bus, trigger, *await _cause(bus, trigger, key, data), firing_id=firing_id)


async def _cause(
    bus: Bus, trigger: RunTrigger, key: str | None, data: Any
) -> tuple[dict[str, Any], str | None]:
    """Its `input.trigger`, and the run that wrote the fact."""
    source = trigger.source
    if data is not UNSET:
        return message_cause(trigger, source.subject or "", data), None
    if key is None:
        return time_cause(trigger, time.time()), None
    if not matches(source.fact or "", key := checked_key(key)):
        raise BadInput(f'"{trigger.key}" is for the keys {preview(source.fact)}. Name one that matches.')
    if not may_use(trigger.world, key):
        raise BadInput(
            f'The `world` of "{trigger.key}" does not let it read {preview(key)}. Name another key.'
        )
    if (fact := await bus.facts.get(None, key)) is None:
        raise BadInput(f"There is no fact {preview(key)}. Write it first, or name another key.")
    return fact_cause(trigger, fact), fact.run_id


async def remove(bus: Bus, name: str) -> None:
    if (trigger := bus.registry.all_triggers().get(name)) and await is_declared_by_live_service(bus, trigger):
        raise BadInput(
            f'A running service declares the trigger "{name}", and would add it again. '
            "Take it out of that service's file, or pause it."
        )
    await control.remove(bus, name)
