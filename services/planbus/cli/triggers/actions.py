"""`triggers pause`, `resume`, `fire` and `remove`."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from planbus.app.trigger_registration import is_declared_by_live_service
from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.triggers.listing import Listed, read_all
from planbus.cli.values import text_of, value_of
from planbus.client.names import user_name
from planbus.common.text import preview
from planbus.runs.world_keys import may_use
from planbus.triggers import control
from planbus.triggers.checks import key_named
from planbus.triggers.firings import fact_cause, message_cause, time_cause
from planbus.world.keys import checked_key, matches
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.triggers import RunTrigger


async def _find(bus: Bus, name: str) -> str:
    await bus.triggers.require_rights()
    return key_named(text_of(name), await read_all(bus))


def _change(
    server: ConnectionOptions, name: str, change: Callable[[Bus, str], Awaitable[None]], done: str, json: bool
) -> None:
    async def main(bus: Bus) -> Listed:
        await change(bus, key := await _find(bus, name))
        return (await read_all(bus))[key]

    listed = server.execute(main)
    output.emit_result(listed, f"{done} {listed.app}:{listed.name}.", json=json)


def pause(server: ConnectionOptions, name: str, by: str | None, *, json: bool) -> None:
    author = user_name(by and text_of(by))[:200]
    _change(server, name, lambda bus, key: control.pause(bus, key, author), "Paused", json)


def resume(server: ConnectionOptions, name: str, *, discard: bool, json: bool) -> None:
    _change(server, name, lambda bus, key: control.resume(bus, key, discard=discard), "Resumed", json)


def fire(server: ConnectionOptions, name: str, key: str | None, data: str | None, *, json: bool) -> None:
    async def main(bus: Bus) -> str:
        found = await _find(bus, name)
        if (trigger := bus.registry.all_triggers().get(found)) is None:
            raise BadInput(f'No app declares the trigger "{found}" any more, so it has no run to start.')
        return await control.fire(bus, trigger, *await _cause(bus, trigger, key, data))

    run_id = server.execute(main)
    output.emit_result({"run_id": run_id}, run_id, json=json)


async def _cause(
    bus: Bus, trigger: RunTrigger, key: str | None, data: str | None
) -> tuple[dict[str, Any], str | None]:
    """Its `input.trigger`, and the run that wrote the fact."""
    source = trigger.source
    given = [flag for flag, value in (("--key", key), ("--data", data)) if value is not None]
    if given != (needed := {"cron": [], "fact": ["--key"], "subject": ["--data"]}[source.kind]):
        fix = f"Give {needed[0]} alone, for its `input.trigger`." if needed else f"Leave out {given[0]}."
        raise BadInput(f'"{trigger.key}" is a {source.kind} trigger. {fix}')
    if data is not None:
        return message_cause(trigger, source.subject or "", value_of(data)), None
    if key is None:
        return time_cause(trigger, time.time()), None
    if not matches(source.fact or "", key := checked_key(text_of(key))):
        raise BadInput(f'"{trigger.key}" is for the keys {preview(source.fact)}. Name one that matches.')
    if not may_use(trigger.world, key):
        raise BadInput(
            f'The `world` of "{trigger.key}" does not let it read {preview(key)}. Name another key.'
        )
    if (fact := await bus.facts.get(None, key)) is None:
        raise BadInput(f"There is no fact {preview(key)}. Write it first, or name another key.")
    return fact_cause(trigger, fact), fact.run_id


def remove(server: ConnectionOptions, name: str, *, json: bool) -> None:
    async def main(bus: Bus) -> str:
        key = await _find(bus, name)
        if (trigger := bus.registry.all_triggers().get(key)) and await is_declared_by_live_service(
            bus, trigger
        ):
            raise BadInput(
                f'A running service declares the trigger "{key}", and would add it again. '
                "Take it out of that service's file, or pause it."
            )
        await control.remove(bus, key)
        return key

    key = server.execute(main)
    output.emit_result({"removed": key}, f"Removed {key}.", json=json)
