"""`agents`, `subscriptions` and `aside`. All the text that they show is untrusted."""

import logging

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.render.pages import emit_table
from planbus.client.client import Client
from planbus.common.json_values import abridged
from planbus.insight import display
from planbus_bus.admin.stats import collect_stats
from planbus_bus.admin.sweep import sweep
from planbus_bus.bus import Bus
from planbus_schemas.stored import SetAside

_SHOWN_POOLS = 4


def agents(server: ConnectionOptions, *, json: bool) -> int:
    stats = server.execute(collect_stats)
    if json:
        output.emit_json(stats)
        return 0
    if stats.agents:
        emit_table(
            ["AGENT", "ROLE", "SERVES"],
            ([a.id, a.role, abridged(a.serves, _SHOWN_POOLS)] for a in stats.agents),
        )
    else:
        output.note(f"Nobody is alive. `{server.command('up', app='FILE')}` starts every role.")
    if stats.pools:
        if stats.agents:
            output.emit("")
        emit_table(
            ["POOL", "ALIVE", "WAITING", "RUNNING", ""],
            (
                [
                    load.name if load.kind == "pool" else f"agent {load.name}",
                    *map(str, (load.alive, load.waiting, load.running)),
                    "nobody serves it" if load.waiting and not load.alive else "",
                ]
                for load in stats.pools
            ),
        )
    return 0


def subscriptions(server: ConnectionOptions, *, json: bool) -> int:
    found = server.execute(lambda bus: Client(bus).subscriptions())
    if json:
        output.emit_json(found)
    elif found:
        emit_table(["NAME", "BACKLOG", "TO"], ([each.name, str(each.backlog), str(each)] for each in found))
    else:
        output.note("There are no durable subscriptions. client.subscribe(durable=NAME) makes one.")
    return 0


def unsubscribe(server: ConnectionOptions, name: str, *, json: bool) -> int:
    server.execute(lambda bus: Client(bus).unsubscribe(name))
    output.emit_result({"removed": name}, f"Removed {display.one_line(name)}.", json=json)
    return 0


def aside(server: ConnectionOptions, limit: int, *, json: bool) -> int:
    async def read(bus: Bus) -> list[SetAside]:
        if not await sweep(bus):
            output.note("Not all that is stored has been looked at yet. Run this again to go on.")
        return await bus.dead_letters.newest(limit)

    # The sweep's warnings would only repeat the list.
    logging.disable(logging.WARNING)
    try:
        found = server.execute(read)
    finally:
        logging.disable(logging.NOTSET)
    if json:
        output.emit_json(found)
    elif found:
        output.emit("\n".join(map(_entry, found)))
    else:
        output.note("No message has been set aside.")
    return 0


def _entry(entry: SetAside) -> str:
    when = output.local_time(entry.at) if entry.at is not None and 0 <= entry.at < 1e11 else "(no time)"
    return (
        f"{when}  {display.one_line(entry.subject, 200)}\n"
        f"  {display.one_line(entry.reason)}\n"
        f"  {display.counted(entry.size, 'byte')}: {display.one_line(entry.data, 100)}"
    )
