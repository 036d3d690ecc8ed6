"""Reads the logs of a run and its descendants, for `trace` and `explain`."""

import time
from typing import NamedTuple

from planbus.cli.connection import ConnectionOptions
from planbus.client.run_client import RunClient
from planbus.history.descendants import TimelineReader, read_family
from planbus.insight.pauses import PauseOf, no_pause
from planbus.insight.timeline import Timeline
from planbus_bus.bus import Bus
from planbus_schemas.events import Record


class Logs(NamedTuple):
    family: dict[str, Timeline]
    #: The records of the run itself.
    records: list[Record]
    now: float
    pause_of: PauseOf = no_pause


def read_logs(server: ConnectionOptions, run_id: str) -> Logs:
    async def main(bus: Bus) -> Logs:
        client = RunClient(bus, run_id)
        await client.require()
        own = await TimelineReader.load(bus.log, run_id)
        client.raise_if_deleted(own.timeline.run)
        family = await read_family(bus.log, own.timeline, {})
        await bus.registry.refresh()
        return Logs(family, own.records, time.time(), bus.registry.pause_of)

    return server.execute(main)
