"""Hosting under a login that has the rights of only some roles."""

import asyncio
import itertools

from planbus.app.definition import AppDefinition
from planbus_bus.bus import Bus
from planbus_schemas.tools import CHECK

_QUIET_TRIES = 10


def may_plan(bus: Bus, app: AppDefinition) -> bool:
    return bus.registry.may_register(f"{app.name}:{CHECK}")


async def leave_checks_to_planner(bus: Bus, app: AppDefinition) -> None:
    """Checks read whole runs, which an executor may not. Its tools wait until the checks are registered."""
    for tries in itertools.count() if app.checks else ():
        await bus.registry.refresh()
        if f"{app.name}:{CHECK}" in bus.registry.pools:
            return bus.problems.clear(CHECK)
        if tries >= _QUIET_TRIES:
            text = f'This user may not serve the checks of "{app.name}". Waiting for `planbus planner`.'
            bus.problems.report(CHECK, text)
        await asyncio.sleep(0.1 if tries < _QUIET_TRIES else 0.5)
