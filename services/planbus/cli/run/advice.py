"""Tells the user what to start when a run is waiting for a service that is not running."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.runs.fills import Fill
from planbus.runs.private import queue_of
from planbus.runs.state import Run
from planbus_bus.bus import Bus
from planbus_schemas.errors import Unreachable
from planbus_schemas.tools import CHECK, FILL, PLANNER, PROMPT, RUN, Presence, name_in

_DELAY_SECONDS = 2.0
_POLL_SECONDS = 0.5


async def advise(
    bus: Bus, server: ConnectionOptions, current: Callable[[], Run], asking: Callable[[], bool]
) -> None:
    """Runs until cancelled. Each piece of advice is printed once, after it has applied for a while."""
    await asyncio.sleep(_POLL_SECONDS)
    roster = bus.roster()
    since: dict[str, float] = {}
    printed: set[str] = set()
    try:
        with suppress(Unreachable):
            await roster.start()
        while True:
            with suppress(Unreachable):
                if asking() or not bus.connected:
                    due = []
                elif await bus.has_router():
                    due = list(_unserved(current(), roster.alive(), server))
                else:
                    due = [no_router(server, current().id)]
                now = time.monotonic()
                since = {advice: since.get(advice, now - _POLL_SECONDS) for advice in due}
                for advice in [a for a in since if a not in printed and now - since[a] >= _DELAY_SECONDS]:
                    printed.add(advice)
                    output.note(advice)
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        await roster.stop()


def no_router(server: ConnectionOptions, run_id: str) -> str:
    return (
        f"No router is running. The run goes on once `{server.command('router')}` is started, or with "
        f"`{server.command('wait', run_id)}` and its own --app FILE, --mcp FILE or --model NAME."
    )


def _unserved(run: Run, agents: list[Presence], server: ConnectionOptions) -> Iterator[str]:
    wanted = set(run.calls.window)
    wanted |= {run.planning.consult.pool} if run.planning.consult else set()
    wanted |= {fill.event.pool for fill in run.waits.of(Fill).values()}
    served = {queue for agent in agents for queue in agent.serves}
    for pool in sorted(wanted):
        if (queue := queue_of(run.submission.private, pool)) in served:
            continue
        app, _, name = pool.partition(":")
        if name in (RUN, PROMPT) or not pool:
            continue
        if any(queue in agent.refuses for agent in agents):
            yield f'No executor has a grant for "{name_in(run.app, pool)}". Start one that has.'
        elif queue != pool:
            command = server.command("wait", run.id, app="FILE")
            yield f'Only a command hosts app "{app}" for this run, and none is running. Run `{command}`.'
        elif name in (PLANNER, FILL):
            command = server.command("planner", app="FILE")
            yield f'Nobody serves the {name[1:]} of app "{app}". Start `{command}`, or with --model NAME.'
        elif name == CHECK:
            command = server.command("planner", app="FILE")
            yield f'Nobody serves the check of app "{app}". Start `{command}`.'
        else:
            command = server.command("executor", app="FILE")
            yield f'No executor serves "{name_in(run.app, pool)}". Start `{command}`, or with --mcp FILE.'
