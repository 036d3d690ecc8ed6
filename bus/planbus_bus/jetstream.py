"""The JetStream calls that planbus uses, retried through reconnects and leader changes."""

import asyncio
import base64
import contextlib
import hmac
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import msgspec
from nats.aio.msg import Msg

from planbus_bus.connection import Connection, Headers, Interrupted
from planbus_schemas.errors import PlanbusError, StorageFull, Unreachable

log = logging.getLogger("planbus.bus")

NOT_FOUND = 10037
WRONG_SEQUENCE = 10071
# No leader (two ways), a stream or a consumer whose nodes are down, an id or another write in flight.
_TRANSIENT = {10008, 10009, 10118, 10119, 10158, 10164}
# A cluster lists a new stream before its nodes have made it. The pauses of so many tries add up to 10 s.
_NO_STREAM, _NO_STREAM_TRIES = 10059, 25
# Longer than an election takes.
_MOVE_ON_SECONDS = 12.0
# The server picks the replica that answers a direct read, and may pick a frozen one.
_REPLICA_SECONDS, _SHUN_SECONDS = 0.5, 10.0
# A batch that lost a message, or met the server's limit on open batches.
_BATCH_DROPPED = {10176, 10210}
# The account's limit, the server's, and a write that the store refused.
_FULL, _NOT_STORED = {10002, 10023}, 10077
_FULL_PAUSE, _FULL_WARNING_SECONDS = 0.5, 60
_EXPECTED = "Nats-Expected-Last-Subject-Sequence"
_BATCH, _BATCH_BYTES = 512, 8 << 20
_ASKED_AT_ONCE = 32


class Refused(PlanbusError):
    def __init__(self, subject: str, code: int, description: str) -> None:
        super().__init__(
            f"JetStream refused a request on {subject}: {description} ({code}). "
            "Check the server's storage limits and this account's permissions."
        )
        self.code = code


class Stored(NamedTuple):
    subject: str
    seq: int
    data: bytes


class Outgoing(NamedTuple):
    subject: str
    data: bytes
    headers: Headers = None


class _Error(msgspec.Struct):
    err_code: int = 0
    description: str = ""


class _Ack(msgspec.Struct):
    seq: int = 0
    error: _Error | None = None


_decode_ack = msgspec.json.Decoder(_Ack).decode


class JetStream:
    """`patience` is how long to go on trying before raising Unreachable. None is for ever."""

    def __init__(self, connection: Connection, patience: float | None) -> None:
        self.connection = connection
        self.patience = patience
        # The server cuts a connection off once 64 MB wait for it.
        self._bulk = asyncio.Semaphore(3)
        self._shun_until = 0.0
        self._salt = secrets.token_bytes(16)
        #: When a write last found storage full, by the monotonic clock.
        self.full_at = self._warned_at = -math.inf

    async def _outwaited(self, subject: str, error: _Error) -> bool:
        """With storage full, a service keeps what it has to store and tries again. Anyone else is told."""
        over = error.err_code == _NOT_STORED and "maximum bytes" in error.description
        if subject.startswith("$JS.") or not (over or error.err_code in _FULL):
            return False
        self.full_at, what = time.monotonic(), f"Storage at {self.connection.address} is full"
        if self.patience is not None or self.connection.closed:
            raise StorageFull(f"{what} ({error.description}), so this was not stored. {StorageFull.FIX}")
        if self.full_at > self._warned_at + _FULL_WARNING_SECONDS:
            self._warned_at = self.full_at
            log.warning("%s, and work waits until there is room. %s", what, StorageFull.FIX)
        await asyncio.sleep(_FULL_PAUSE)
        return True

    def unguessable(self, message_id: str) -> str:
        """For a stream that others write too. Ids match across subjects, so a guess would shut a message out.

        It then tells only this process's repeats, and the reader must bear those of others.
        """
        if not self.connection.rights.listed:
            return message_id
        return hmac.digest(self._salt, message_id.encode(), "sha256")[:16].hex()

    async def _exchange(self, subject: str, data: bytes, headers: Headers = None) -> tuple[bytes, _Ack]:
        patience, unfound = Patience(self), 0
        while True:
            try:
                reply = (await self.connection.request(subject, data, headers)).data
                ack = _decode_ack(reply)
                if ack.error is None:
                    return reply, ack
                if await self._outwaited(subject, ack.error):
                    continue
                early = ack.error.err_code == _NO_STREAM and self.connection.clustered
                if early and unfound < _NO_STREAM_TRIES:
                    unfound += 1
                elif ack.error.err_code not in _TRANSIENT:
                    raise Refused(subject, ack.error.err_code, ack.error.description)
            except Interrupted:
                pass
            await patience.pause(subject)

    async def api(self, path: str, body: Any = None) -> dict[str, Any]:
        subject, patience = f"$JS.API.{path}", Patience(self)
        while True:
            reply, _ = await self._exchange(subject, b"" if body is None else msgspec.json.encode(body))
            answer = msgspec.json.decode(reply, type=dict[str, Any])
            # While there is no leader, any replica describes a stream or a consumer as it last knew it.
            describes = self.connection.clustered and path.startswith(("STREAM.INFO.", "CONSUMER.INFO."))
            if not describes or answer.get("cluster", {}).get("leader"):
                return answer
            await patience.pause(subject)

    async def store(self, subject: str, data: bytes, headers: Headers = None) -> int:
        """Store a message. It may be sent twice, so it needs an id or must bear repeating."""
        return (await self._exchange(subject, data, headers))[1].seq

    async def store_all(self, messages: Sequence[Outgoing]) -> None:
        """Like `store`, with all of them under way at once."""
        replies = [await self.connection.begin(*message) for message in messages]
        for message, reply in zip(messages, replies, strict=True):
            try:
                stored = _decode_ack((await reply).data).error is None
            except Interrupted:
                stored = False
            if not stored:
                await self.store(*message)

    async def store_in_order(self, messages: Sequence[Outgoing]) -> None:
        """With no retry, which could reorder or repeat them. Raises unless all were stored."""
        replies = [await self.connection.begin(*message, timeout=60) for message in messages]
        for message, reply in zip(messages, replies, strict=True):
            try:
                error = _decode_ack((await reply).data).error
            except Interrupted:
                raise Unreachable(f"JetStream at {self.connection.address} stopped answering.") from None
            if error:
                raise Refused(message.subject, error.err_code, error.description)

    async def swap(self, subject: str, data: bytes, expected: int, headers: Headers = None) -> int | None:
        """Store if `expected` is the subject's last sequence (0 for none).

        None means that it is not, which may be this very write's doing after a lost ack: read back.
        """
        try:
            return await self.store(subject, data, {_EXPECTED: str(expected), **(headers or {})})
        except Refused as refusal:
            if refusal.code != WRONG_SEQUENCE:
                raise
            return None

    async def offer(self, subject: str, data: bytes, expected: int) -> None:
        """`swap` with no wait and no retry, for a write that this account may not be allowed."""
        if self.connection.may(subject):
            await self.connection.publish(subject, data, "", {_EXPECTED: str(expected)})

    async def last(self, stream: str, subject: str) -> Stored | None:
        """From the leader, not from a replica that may lag."""
        return await self._get(stream, {"last_by_subj": subject})

    async def next(self, stream: str, subject: str, after: int) -> Stored | None:
        return await self._get(stream, {"next_by_subj": subject, "seq": after + 1})

    async def _get(self, stream: str, query: dict[str, Any]) -> Stored | None:
        try:
            message = (await self.api(f"STREAM.MSG.GET.{stream}", query))["message"]
        except Refused as refusal:
            if refusal.code != NOT_FOUND:
                raise
            return None
        return Stored(message["subject"], message["seq"], base64.b64decode(message.get("data", "")))

    async def read(
        self, stream: str, subject: str, after: int = 0, up_to: int = 2**63
    ) -> AsyncIterator[Stored]:
        """Every message after `after`, with no consumer. Only the leader may say that there are no more."""
        while after < up_to and (first := await self.next(stream, subject, after)) and first.seq <= up_to:
            yield first
            after = first.seq
            for stored in await self._batch(stream, subject, after, up_to - after) if after < up_to else ():
                if stored.seq > up_to:
                    return
                yield stored
                after = stored.seq

    async def _batch(self, stream: str, subject: str, after: int, most: int) -> list[Stored]:
        """Some of what follows `after`, with no gap. A replica answers, so it may end early."""
        count = min(most, _BATCH)
        query = {"seq": after + 1, "next_by_subj": subject, "batch": count, "max_bytes": _BATCH_BYTES}
        if time.monotonic() < self._shun_until:
            return []
        found, end = await self._direct(stream, query, _REPLICA_SECONDS if self.connection.clustered else 3)
        if self.connection.clustered and not (found or end):
            self._shun_until = time.monotonic() + _SHUN_SECONDS
        return found

    async def lasts(self, stream: str, subjects: list[str], up_to: int = 0) -> list[Stored] | None:
        """Each subject's last message as of a sequence. None if more than the server's 1,024 match."""
        clustered = self.connection.clustered
        if clustered and not up_to and not (up_to := await self.last_seq(stream)):
            return []
        found: dict[str, Stored] = {}
        after, timeout, patience = 0, _REPLICA_SECONDS if clustered else 30, Patience(self)
        while True:
            query = {"multi_last": subjects, "up_to_seq": up_to, "max_bytes": _BATCH_BYTES}
            more, end = await self._direct(stream, query | ({"seq": after + 1} if after else {}), timeout)
            for stored in more:
                # A replica that lagged may have given an earlier one.
                found[stored.subject], after = stored, stored.seq
            status = end.get("Status")
            if status == "413":
                return None
            whole = status == "404" or (status == "204" and end.get("Nats-Num-Pending") == "0")
            if whole and not (clustered and await self._any_between(stream, subjects, after, up_to)):
                return sorted(found.values(), key=lambda stored: stored.seq)
            up_to = up_to or int(end.get("Nats-UpTo-Sequence", 0))
            if not more:
                timeout = timeout if end else min(timeout * 1.5, 30)
                await patience.pause(f"a read of {stream}")

    async def _any_between(self, stream: str, subjects: list[str], after: int, up_to: int) -> bool:
        """Whether the leader has more. A replica that gave sequence `after` has all that came before it."""
        for start in range(0, len(subjects) if after < up_to else 0, _ASKED_AT_ONCE):
            asked = (self.next(stream, each, after) for each in subjects[start : start + _ASKED_AT_ONCE])
            if any(stored and stored.seq <= up_to for stored in await asyncio.gather(*asked)):
                return True
        return False

    async def last_seq(self, stream: str) -> int:
        return int((await self.api(f"STREAM.INFO.{stream}"))["state"]["last_seq"])

    async def _direct(
        self, stream: str, query: dict[str, Any], timeout: float
    ) -> tuple[list[Stored], dict[str, str]]:
        """The messages, and the headers of the status that ends them, if one came."""
        await self.connection.require(f"$JS.API.DIRECT.GET.{stream}")
        async with self._bulk:
            return await self._collect(stream, query, timeout)

    async def _collect(
        self, stream: str, query: dict[str, Any], timeout: float
    ) -> tuple[list[Stored], dict[str, str]]:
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
                found.append(Stored(headers["Nats-Subject"], int(headers["Nats-Sequence"]), message.data))

        inbox = self.connection.new_inbox()
        subscription = await self.connection.subscribe(inbox, collect)
        self.connection.on_reconnect.append(finish)
        try:
            if await self.connection.publish(
                f"$JS.API.DIRECT.GET.{stream}", msgspec.json.encode(query), inbox
            ):
                await asyncio.wait([end], timeout=timeout)
            finish()
        finally:
            self.connection.on_reconnect.remove(finish)
            await subscription.close()
        return found, end.result()

    async def swap_all(self, writes: Sequence[tuple[str, bytes, int]]) -> int | None:
        """`swap` for several subjects of one stream, all or none. Gives the last one's sequence."""
        if len(writes) == 1:
            return await self.swap(*writes[0])
        patience = Patience(self)
        while True:
            batch = secrets.token_hex(12)
            for number, (subject, data, expected) in enumerate(writes, 1):
                headers = {
                    "Nats-Batch-Id": batch,
                    "Nats-Batch-Sequence": str(number),
                    _EXPECTED: str(expected),
                }
                if number < len(writes):
                    await self.connection.publish(subject, data, "", headers)
            with contextlib.suppress(Interrupted):
                reply = await self.connection.request(subject, data, headers | {"Nats-Batch-Commit": "1"}, 15)
                ack = _decode_ack(reply.data)
                if ack.error is None:
                    return ack.seq
                if ack.error.err_code == WRONG_SEQUENCE:
                    return None
                if await self._outwaited(subject, ack.error):
                    continue
                if ack.error.err_code not in _TRANSIENT | _BATCH_DROPPED:
                    raise Refused(subject, ack.error.err_code, ack.error.description)
            await patience.pause(subject)


class Patience:
    """Spaces the tries of one operation, and ends them when the time for it is up."""

    def __init__(self, js: JetStream) -> None:
        self._js = js
        self._pause = 0.01
        self._began: float | None = None

    async def pause(self, what: str) -> None:
        connection, patience = self._js.connection, self._js.patience
        now = asyncio.get_running_loop().time()
        self._began = self._began or now
        if connection.shut_out.done():
            raise Unreachable(str(connection.shut_out.exception()))
        if connection.closed or (patience is not None and now - self._began > patience):
            raise Unreachable(
                f"JetStream at {connection.address} does not answer on {what}. "
                f"Check that {'most of its nodes are' if connection.clustered else 'the server is'} up, "
                "and that this account may use that subject."
            )
        if now - self._began > _MOVE_ON_SECONDS:
            await connection.move_on(_MOVE_ON_SECONDS)
        await asyncio.sleep(self._pause)
        self._pause = min(self._pause * 2, 0.5)
