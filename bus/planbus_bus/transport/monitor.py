"""A service's background checks of the clock and the server's disk, whose faults no request would show."""

import asyncio
import contextlib
import time

from planbus_bus.subjects import Subjects
from planbus_bus.transport.api import JetStreamApi
from planbus_schemas.errors import PlanbusError

_SECONDS, _SKEWED_SECONDS = 10.0, 1.0
# In a cluster these streams usually have their leaders on different nodes, so several clocks are read.
_AREAS = ("registry", "inbox", "call", "log", "timer", "claim")


async def monitor(js: JetStreamApi, subjects: Subjects) -> None:
    """Never returns. It reports to `connection.problems`."""
    connection, checked_at = js.connection, time.monotonic()
    streams = list(dict.fromkeys(map(subjects.stream, _AREAS)))
    while True:
        await asyncio.sleep(_SKEWED_SECONDS)
        with contextlib.suppress(PlanbusError):
            if due := time.monotonic() > checked_at + _SECONDS:
                checked_at = time.monotonic()
                # The server writes to this stream by itself, so no unanswered request would show a fault.
                await js.disk.fault(subjects.of("timer.due", "RUN"))
            for stream in streams if due or connection.clock.skewed else ():
                if connection.may_publish(f"$JS.API.STREAM.INFO.{stream}"):
                    await js.api(f"STREAM.INFO.{stream}")
                    if not connection.clock.skewed:
                        break
