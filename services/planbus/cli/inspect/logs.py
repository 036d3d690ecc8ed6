"""Reads the logs of a run and its descendants, for `trace` and `explain`."""

import time
from typing import NamedTuple

from planbus.cli.connection import ConnectionOptions
from planbus.history.descendants import TimelineReader, read_family
from planbus.insight.timeline import Timeline
from planbus_schemas.events import Record


class Logs(NamedTuple):
    family: dict[str, Timeline]
    #: The records of the run itself.
    records: list[Record]
    now: float


async def read(server: ConnectionOptions, run_id: str) -> Logs:
    async with server.connect() as client:
        handle = client.run(run_id)
        await handle._require()
        await (own := TimelineReader(client._bus.log, run_id)).catch_up()
        handle._refuse_deleted(own.timeline.run)
        family = await read_family(client._bus.log, own.timeline, {})
    return Logs(family, own.records, time.time())
