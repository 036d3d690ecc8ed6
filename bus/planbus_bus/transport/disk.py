"""Detects that the server's disk has failed a write.

The stream then drops every later write without a reply, until its server restarts. It reports the cause only
when it refuses a deletion, so the probe is a request to delete a message that cannot exist.
"""

import asyncio
import contextlib
import logging
import re
import time
from typing import Any

import msgspec

from planbus_bus.transport.connection import Connection
from planbus_bus.transport.replies import NoReply
from planbus_schemas.errors import NotGranted

log = logging.getLogger("planbus.bus")

# The format of Go's file errors: "write /a/b: no space left on device".
_FILE_ERROR = re.compile(r"\w+ .*[/\\].*: (.+)")
_FRESH_SECONDS, _REPLY_SECONDS = 2.0, 1.0
# Longer than a writer or `monitor` takes to probe again.
_REPORTED_SECONDS = 15.0


class Disk:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = asyncio.Lock()
        self._faults: dict[str, tuple[float, str | None]] = {}

    async def fault(self, subject: str) -> str | None:
        """The error message for the stream that stores a subject. None if it works, or may not be probed.

        The embedded server is restarted as soon as its disk has free space.
        """
        area = ".".join(subject.split(".")[:3])
        # All the writers of a stream time out together, and only one of them probes.
        async with self._lock:
            if area not in self._faults or time.monotonic() > self._faults[area][0] + _FRESH_SECONDS:
                fault = await self._probe(subject)
                self._faults[area] = time.monotonic(), fault
            return self._faults[area][1]

    async def _probe(self, subject: str) -> str | None:
        connection, server = self._connection, self._connection.server_name
        if not (streams := (await self._ask("STREAM.NAMES", subject=subject)).get("streams")):
            return None
        error = (await self._ask(f"STREAM.MSG.DELETE.{streams[0]}", seq=2**62)).get("error", {})
        if not (failure := _FILE_ERROR.fullmatch(error.get("description", ""))):
            return None
        restarted = await asyncio.to_thread(connection.restart, server) if connection.restart else False
        if restarted:
            log.info("Restarted the nats-server, whose disk has free space again.")
            return None
        fault = f"The nats-server at {connection.address} cannot write to its disk ({failure[1]}). " + (
            "Free some space there, and work goes on by itself."
            if connection.restart
            else "Free some space there and restart it, since it takes no more writes until then."
        )
        connection.problems.report(self, fault, seconds=_REPORTED_SECONDS)
        connection.next_reconnect().add_done_callback(lambda _: connection.problems.clear(self))
        return fault

    async def _ask(self, path: str, **query: object) -> dict[str, Any]:
        if self._connection.may_publish(subject := f"$JS.API.{path}"):
            with contextlib.suppress(NoReply, NotGranted):
                body = msgspec.json.encode(query)
                reply = await self._connection.request(subject, body, None, _REPLY_SECONDS)
                return msgspec.json.decode(reply.data, type=dict[str, Any])
        return {}
