"""`agents`, `subscriptions` and `aside`. All the text that they show is untrusted."""

import logging

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.render.pages import emit_listing, emit_table
from planbus.client.client import Client
from planbus.common.text import abridged
from planbus.insight import display
from planbus_bus.admin.stats import collect_stats
from planbus_bus.admin.sweep import sweep
from planbus_bus.bus import Bus
from planbus_schemas.stored import SetAside

_SHOWN_POOLS = 4


def agents(server: ConnectionOptions, *, json: bool) -> None:
    stats = server.execute(collect_stats)
    if json:
        output.emit_json(stats)
        return
    if stats.agents:
        rows = ([agent.id, agent.role, abridged(agent.serves, _SHOWN_POOLS)] for agent in stats.agents)
        emit_table(["AGENT", "ROLE", "SERVES"], rows)
    else:
        output.note(f"No agent is running. `{server.command('up', app='FILE')}` starts every role.")
    if stats.pools:
        if stats.agents:
            output.emit("")
        emit_table(
            ["POOL", "ALIVE", "WAITING", "RUNNING", ""],
            (
                [
                    load.name if load.kind == "pool" else f"agent {load.name}",
                    *map(str, (load.alive, load.waiting, load.running)),
                    "paused"
                    if load.paused
                    else "nobody serves it"
                    if load.waiting and not load.alive
                    else "",
                ]
                for load in stats.pools
            ),
        )


def subscriptions(server: ConnectionOptions, *, json: bool) -> None:
    found = server.execute(lambda bus: Client(bus).subscriptions())
    rows = ([each.name, str(each.backlog), str(each)] for each in found)
    empty = "There are no durable subscriptions. client.subscribe(durable=NAME) makes one."
    emit_listing(found, ["NAME", "BACKLOG", "TO"], rows, empty, json=json)


def unsubscribe(server: ConnectionOptions, name: str, *, json: bool) -> None:
    server.execute(lambda bus: Client(bus).unsubscribe(name))
    output.emit_result({"removed": name}, f"Removed {display.one_line(name)}.", json=json)


def aside(server: ConnectionOptions, limit: int, *, json: bool) -> None:
    async def read(bus: Bus) -> list[SetAside]:
        if not await sweep(bus):
            output.note("Not every stored message has been checked yet. Run this again to continue.")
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


def _entry(entry: SetAside) -> str:
    when = output.local_time(entry.at) if entry.at is not None and 0 <= entry.at < 1e11 else "(no time)"
    return (
        f"{when}  {display.one_line(entry.subject, 200)}\n"
        f"  {display.one_line(entry.reason)}\n"
        f"  {display.counted(entry.size, 'byte')}: {display.one_line(entry.data, 100)}"
    )
