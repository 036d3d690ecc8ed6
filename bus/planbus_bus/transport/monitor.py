"""What a service checks beside its work, since no request would show it: the clock, and the disk."""

import asyncio
import contextlib
import time

from planbus_bus.subjects import Subjects
from planbus_bus.transport.jetstream import JetStream
from planbus_schemas.errors import PlanbusError

_SECONDS, _SKEWED_SECONDS = 10.0, 1.0
# In a cluster these have their leaders on several nodes, as a rule.
_AREAS = ("registry", "inbox", "call", "log", "timer", "claim")


async def monitor(js: JetStream, subjects: Subjects) -> None:
    """Never returns. What it finds goes to the connection's problems."""
    connection, checked_at = js.connection, time.monotonic()
    streams = list(dict.fromkeys(map(subjects.stream, _AREAS)))
    while True:
        await asyncio.sleep(_SKEWED_SECONDS)
        with contextlib.suppress(PlanbusError):
            if due := time.monotonic() > checked_at + _SECONDS:
                checked_at = time.monotonic()
                # The server writes to this one by itself, so no unanswered request would show a fault.
                await js.disk.fault(subjects.of("timer.due", "RUN"))
            for stream in streams if due or connection.clock.skewed else ():
                if connection.may_publish(f"$JS.API.STREAM.INFO.{stream}"):
                    await js.api(f"STREAM.INFO.{stream}")
                    if not connection.clock.skewed:
                        break
