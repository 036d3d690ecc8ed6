"""Checks, before a goal is submitted, that there is a planner for it and that it has tools."""

import asyncio
import time

from planbus.app.definition import AppDefinition
from planbus.cli import output
from planbus.cli.app_options import EXAMPLE_MODEL, AppOptions
from planbus.cli.connection import ConnectionOptions
from planbus.cli.run.options import RunOptions
from planbus.client.listing import agents_per_pool
from planbus.models.planner import engine_of
from planbus.router.core.plan_acceptance import GRACE_SECONDS, RECHECK_SECONDS
from planbus.runs.private import visible_pools
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import PrivateApp, planning_apps


class NoPlanner(BadInput):
    """A goal that is refused before any run exists."""


async def _unserved(bus: Bus) -> set[str]:
    """The embedded server's pools that no live agent serves. On other servers a pool may be at zero."""
    await bus.registry.refresh()
    if not (bus.embedded and bus.registry.pools):
        return set()
    return bus.registry.pools.keys() - await agents_per_pool(bus)


async def note_lack_of_tools(bus: Bus, hosted: AppDefinition | None, private: PrivateApp | None) -> None:
    if hosted and engine_of(hosted.planner):
        await bus.registry.refresh()
        if all(":@" in pool for pool in visible_pools(private, bus.registry.pools)):
            output.note("The model has no tools to plan with. Add --mcp FILE, or --app FILE.")


async def require_planner(bus: Bus, options: RunOptions, name: str, hosted: AppDefinition | None) -> None:
    """Waits as long as a router would, in case a planner service is just starting."""
    own = hosted is not None and hosted.name == name
    if own and hosted and hosted.planner:
        return
    deadline = time.monotonic() + (0 if own and bus.embedded else GRACE_SECONDS)
    while True:
        gone = await _unserved(bus)
        apps = planning_apps(bus.registry.pools.keys() - gone)
        if name in apps:
            return
        if time.monotonic() >= deadline:
            raise NoPlanner(_advice(options.server, options.app, name, apps))
        await asyncio.sleep(RECHECK_SECONDS)


def _advice(server: ConnectionOptions, app_options: AppOptions, name: str, others: list[str]) -> str:
    tools = "" if app_options.has_tools else ", and --mcp FILE for its tools"
    code = f"an @app.planner to {app_options.app_file}" if app_options.app_file else "--app FILE"
    service = server.command("planner", model="NAME", to=None if name == "default" else name)
    own = server.command("planner", app="FILE")
    ways = [
        f"To plan with a language model, add --model NAME, as in --model {EXAMPLE_MODEL}{tools}.",
        f"To plan in Python, add {code}.",
        "To run a plan that you have written, add --plan FILE.",
        f"To serve a planner for every run, start `{own}` or `{service}`.",
    ]
    if others:
        ways.insert(0, f"To use another app's planner, add --to and one of: {', '.join(others[:10])}.")
    return "\n  ".join([f'App "{name}" has no planner to make a plan of the goal.', *ways])
