"""JetStream's direct get. It needs no consumer, but any replica may answer it, and a replica may lag."""

import asyncio
import time
from typing import Any

import msgspec
from nats.aio.msg import Msg

from planbus_bus.transport import api
from planbus_bus.transport.api import Stored
from planbus_bus.transport.connection import Connection
from planbus_bus.transport.replies import NoReply, TimedOut

# The server may pick a frozen replica to answer. After such a timeout, reads go to the leader for a while.
REPLICA_SECONDS, _AVOID_SECONDS = 0.5, 10.0
_MAX_BATCH = 512


def parse_stored(reply: Msg, subject: str) -> Stored | None:
    """None if the reply is a status and not a message."""
    seq = (reply.headers or {}).get("Nats-Sequence", "")
    return Stored(subject, int(seq), reply.data) if seq.isdecimal() else None


class DirectGet:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._avoid_until = 0.0

    async def immutable(self, stream: str, subject: str) -> Stored | None:
        """A message that is never replaced. None if the replica lacks it, or does not answer."""
        if time.monotonic() < self._avoid_until:
            return None
        timeout = 2 * REPLICA_SECONDS if self._connection.clustered else api.TIMEOUT_SECONDS
        endpoint, query = f"$JS.API.DIRECT.GET.{stream}", msgspec.json.encode({"last_by_subj": subject})
        if not self._connection.may_publish(endpoint):
            # Permissions can match the subject only in this form.
            endpoint, query = f"{endpoint}.{subject}", b""
        try:
            return parse_stored(await self._connection.request(endpoint, query, None, timeout), subject)
        except NoReply as failure:
            if isinstance(failure, TimedOut) and self._connection.clustered:
                self._avoid_until = time.monotonic() + _AVOID_SECONDS
            return None

    async def batch(
        self, stream: str, subject: str, after: int, count: int, max_bytes: int, most: int = _MAX_BATCH
    ) -> list[Stored]:
        """Up to `count` messages that follow the sequence `after`, with no gap. It may end early."""
        count = min(count, most)
        query = {"seq": after + 1, "next_by_subj": subject, "batch": count, "max_bytes": max_bytes}
        if not count or time.monotonic() < self._avoid_until:
            return []
        found, end = await self.query(stream, query, REPLICA_SECONDS if self._connection.clustered else 3)
        if self._connection.clustered and not (found or end):
            self._avoid_until = time.monotonic() + _AVOID_SECONDS
        return found

    async def query(
        self, stream: str, query: dict[str, Any], timeout: float
    ) -> tuple[list[Stored], dict[str, str]]:
        """The messages, and the headers of the status that ends them, if one came."""
        await self._connection.require(endpoint := f"$JS.API.DIRECT.GET.{stream}")
        found: list[Stored] = []
        download = await self._connection.downloads.acquire(query["max_bytes"])
        try:
            found, end = await self._collect(endpoint, msgspec.json.encode(query), timeout)
        finally:
            self._connection.downloads.release(download, sum(len(stored.data) for stored in found))
        return found, end

    async def _collect(self, to: str, query: bytes, timeout: float) -> tuple[list[Stored], dict[str, str]]:
        found: list[Stored] = []
        end: asyncio.Future[dict[str, str]] = asyncio.get_running_loop().create_future()

        def finish(headers: dict[str, str] | None = None) -> None:
            if not end.done():
                end.set_result(headers or {})

        async def collect(message: Msg) -> None:
            headers = message.headers or {}
            if not (headers.get("Nats-Sequence", "").isdecimal() and "Nats-Subject" in headers):
                finish(headers)
            elif not end.done():
                subject, seq = headers["Nats-Subject"], int(headers["Nats-Sequence"])
                found.append(Stored(subject, seq, message.data, headers))

        subscription = await self._connection.subscribe(inbox := self._connection.new_inbox(), collect)
        self._connection.on_reconnect.append(finish)
        try:
            if await self._connection.publish(to, query, inbox):
                # The server sends the messages whether or not we wait, so wait for as long as they arrive.
                count = -1
                while not end.done() and (len(found) > count or self._connection.receiving):
                    count = len(found)
                    await asyncio.wait([end], timeout=timeout)
            finish()
        finally:
            self._connection.on_reconnect.remove(finish)
            await subscription.close()
        return found, end.result()
