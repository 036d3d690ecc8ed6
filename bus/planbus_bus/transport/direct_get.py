"""JetStream's direct get. It needs no consumer, but any replica may answer it, and a replica may lag."""

import asyncio
import itertools
import time
from typing import Any, NamedTuple

import msgspec
from nats.aio.msg import Msg

from planbus_bus.transport import api
from planbus_bus.transport.api import Stored
from planbus_bus.transport.connection import Connection
from planbus_bus.transport.nats_patches import inline_handler
from planbus_bus.transport.replies import NoReply, TimedOut

# The server may pick a frozen replica to answer. After such a timeout, reads go to the leader for a while.
REPLICA_SECONDS, _AVOID_SECONDS = 0.5, 10.0
_MAX_BATCH = 512


def parse_stored(reply: Msg, subject: str) -> Stored | None:
    """None if the reply is a status and not a message."""
    seq = (reply.headers or {}).get("Nats-Sequence", "")
    return Stored(subject, int(seq), reply.data) if seq.isdecimal() else None


def is_complete(end: dict[str, str]) -> bool:
    """Whether the status that ends a reply says that no more messages match."""
    return end.get("Status") == "404" or (end.get("Status") == "204" and end.get("Nats-Num-Pending") == "0")


def _endpoint(stream: str) -> str:
    return f"$JS.API.DIRECT.GET.{stream}"


class _Reply(NamedTuple):
    found: list[Stored]
    end: asyncio.Future[dict[str, str]]

    def finish(self, headers: dict[str, str] | None = None) -> None:
        if not self.end.done():
            self.end.set_result(headers or {})


class DirectGet:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._avoid_until = 0.0
        # All queries share one subscription, which the first of them makes.
        self._inbox, self._numbers = connection.new_inbox(), itertools.count()
        self._subscribed, self._subscribing = False, asyncio.Lock()
        self._open: dict[str, _Reply] = {}

    async def immutable(self, stream: str, subject: str) -> Stored | None:
        """A message that is never replaced. None if the replica lacks it, or does not answer."""
        if time.monotonic() < self._avoid_until:
            return None
        timeout = 2 * REPLICA_SECONDS if self._connection.clustered else api.TIMEOUT_SECONDS
        endpoint, query = _endpoint(stream), msgspec.json.encode({"last_by_subj": subject})
        if not self._connection.may_publish(endpoint):
            # Permissions can match the subject only in this form.
            endpoint, query = f"{endpoint}.{subject}", b""
        try:
            return parse_stored(await self._connection.request(endpoint, query, None, timeout), subject)
        except NoReply as failure:
            if isinstance(failure, TimedOut) and self._connection.clustered:
                self._avoid_until = time.monotonic() + _AVOID_SECONDS
            return None

    def is_current(self, stream: str) -> bool:
        """Whether direct reads are possible now, and no replica that lags can answer them."""
        connection = self._connection
        return connection.up and not connection.clustered and connection.may_publish(_endpoint(stream))

    async def batch(
        self, stream: str, subject: str, after: int, count: int, max_bytes: int, max_count: int = _MAX_BATCH
    ) -> tuple[list[Stored], bool]:
        """Up to `count` messages that follow the sequence `after`, with no gap. It may end early.

        With them comes whether the server that answered has no more.
        """
        if not (count := min(count, max_count)):
            return [], False
        query = {"seq": after + 1, "next_by_subj": subject, "batch": count, "max_bytes": max_bytes}
        found, end = await self._try(stream, query)
        return found, is_complete(end)

    async def last_of_each(self, stream: str, subject: str, after: int, max_bytes: int) -> list[Stored]:
        """In order, the matching subjects' last messages that follow `after`. It may end early."""
        query = {"seq": after + 1, "multi_last": [subject], "max_bytes": max_bytes}
        return (await self._try(stream, query))[0]

    async def _try(self, stream: str, query: dict[str, Any]) -> tuple[list[Stored], dict[str, str]]:
        if time.monotonic() < self._avoid_until:
            return [], {}
        found, end = await self.query(stream, query, REPLICA_SECONDS if self._connection.clustered else 3)
        if self._connection.clustered and not (found or end):
            self._avoid_until = time.monotonic() + _AVOID_SECONDS
        return found, end

    async def query(
        self, stream: str, query: dict[str, Any], timeout: float
    ) -> tuple[list[Stored], dict[str, str]]:
        """The messages, and the headers of the status that ends them, if one came."""
        await self._connection.require(endpoint := _endpoint(stream))
        found: list[Stored] = []
        download = await self._connection.downloads.acquire(query["max_bytes"])
        try:
            found, end = await self._collect(endpoint, msgspec.json.encode(query), timeout)
        finally:
            self._connection.downloads.release(download, sum(len(stored.data) for stored in found))
        return found, end

    async def _collect(self, to: str, query: bytes, timeout: float) -> tuple[list[Stored], dict[str, str]]:
        if not self._subscribed:
            await self._subscribe()
        inbox = f"{self._inbox}.{next(self._numbers)}"
        found, end = reply = self._open[inbox] = _Reply([], asyncio.get_running_loop().create_future())
        try:
            if await self._connection.publish(to, query, inbox):
                # The server sends the messages whether or not we wait, so wait for as long as they arrive.
                count = -1
                while not end.done() and (len(found) > count or self._connection.receiving):
                    count = len(found)
                    await asyncio.wait([end], timeout=timeout)
            reply.finish()
        finally:
            del self._open[inbox]
        return found, end.result()

    async def _subscribe(self) -> None:
        async with self._subscribing:
            if not self._subscribed:
                await self._connection.subscribe(f"{self._inbox}.*", self._on_message)
                self._connection.on_reconnect.append(self._finish_all)
                self._subscribed = True

    @inline_handler
    async def _on_message(self, message: Msg) -> None:
        if (reply := self._open.get(message.subject)) is None or reply.end.done():
            return
        headers = message.headers or {}
        if headers.get("Nats-Sequence", "").isdecimal() and "Nats-Subject" in headers:
            reply.found.append(
                Stored(headers["Nats-Subject"], int(headers["Nats-Sequence"]), message.data, headers)
            )
        else:
            reply.finish(headers)

    def _finish_all(self) -> None:
        for reply in self._open.values():
            reply.finish()
