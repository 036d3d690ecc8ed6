"""The JetStream calls that planbus uses, retried through reconnects and leader changes."""

import asyncio
import base64
import hmac
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import msgspec
from nats.aio.msg import Msg

from planbus_bus.transport.connection import Connection, Headers
from planbus_bus.transport.disk import Disk
from planbus_bus.transport.replies import NoReply, NoResponders, TimedOut
from planbus_schemas.errors import PlanbusError, StorageFull, Unreachable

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
_FULL_PAUSE = 0.5
_AS_WHEN_FULL = "as when the server's disk is full"
# Retrying is reported after this long. A cluster is first given the time for an election.
_REPORT_SECONDS, _CLUSTER_REPORT_SECONDS = 3.0, 10.0
_TIMEOUT_SECONDS = 5.0
_EXPECTED = "Nats-Expected-Last-Subject-Sequence"
# A read asks for few bytes at first, so that the many small ones leave each other room on the link.
_BATCH, _FIRST_BYTES = 512, 64 << 10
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


def stored_in(reply: Msg, subject: str) -> Stored | None:
    """What a direct read of one subject gave. None if the reply is a status."""
    seq = (reply.headers or {}).get("Nats-Sequence", "")
    return Stored(subject, int(seq), reply.data) if seq.isdecimal() else None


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
        self.retry_timeout = patience
        self.disk = Disk(connection)
        self._shun_until = 0.0
        self._salt = secrets.token_bytes(16)
        #: When a write last found storage full, by the monotonic clock.
        self.full_at = -math.inf

    @property
    def paused(self) -> bool:
        """Whether this is a service that must take no work, since its clock is far off."""
        return self.retry_timeout is None and self.connection.clock.paused

    async def _outwaited(self, subject: str, error: _Error) -> bool:
        """With storage full, a service keeps what it has to store and tries again. Anyone else is told."""
        over = error.err_code == _NOT_STORED and re.search(
            "maximum (bytes|messages) exceeded", error.description
        )
        if subject.startswith("$JS.") or not (over or error.err_code in _FULL):
            return False
        self.full_at, what = time.monotonic(), f"Storage at {self.connection.address} is full"
        if self.retry_timeout is not None or self.connection.closed:
            raise StorageFull(f"{what} ({error.description}), so this was not stored. {StorageFull.FIX}")
        text = f"{what} ({error.description}), and work waits until there is room. {StorageFull.FIX}"
        self.connection.problems.report(StorageFull, text, seconds=4 * _FULL_PAUSE)
        await asyncio.sleep(_FULL_PAUSE)
        return True

    def _refused(self, subject: str, error: _Error) -> Refused:
        """A service reports a refused write, unless it only lost a race. Callers judge the API's refusals."""
        raced = error.err_code == WRONG_SEQUENCE or "maximum messages per subject" in error.description
        if self.retry_timeout is None and not (raced or subject.startswith("$JS.")):
            text = str(Refused(area := _area(subject), error.err_code, error.description))
            self.connection.problems.report((area, error.err_code), text, seconds=_TIMEOUT_SECONDS)
        return Refused(subject, error.err_code, error.description)

    async def _cause(self, subject: str, failure: NoReply) -> str | None:
        """Why a request got no reply. None where that has been reported already."""
        if isinstance(failure, NoResponders):
            return "nothing serves that subject"
        if not isinstance(failure, TimedOut):
            return "the connection was lost"
        if subject.startswith("$JS."):
            return "no reply"
        if not (fault := await self.disk.fault(subject)):
            return f"no reply, {_AS_WHEN_FULL}"
        self.full_at = time.monotonic()
        if self.retry_timeout is not None:
            raise StorageFull(fault)
        return None

    def salted_id(self, message_id: str) -> str:
        """For a stream that others write too. Ids match across subjects, so a guess would shut a message out.

        It then tells only this process's repeats, and the reader must bear those of others.
        """
        if not self.connection.rights.restricted:
            return message_id
        return hmac.digest(self._salt, message_id.encode(), "sha256")[:16].hex()

    async def _exchange(
        self, subject: str, data: bytes, headers: Headers = None, part_of: int = 0
    ) -> tuple[bytes, _Ack]:
        patience, unfound = RetryBudget(self), 0
        while True:
            try:
                reply = (
                    await self.connection.request(subject, data, headers, _TIMEOUT_SECONDS, part_of)
                ).data
                ack = _decode_ack(reply)
                if ack.error is None:
                    return reply, ack
                if await self._outwaited(subject, ack.error):
                    continue
                early = ack.error.err_code == _NO_STREAM and self.connection.clustered
                if early and unfound < _NO_STREAM_TRIES:
                    unfound += 1
                elif ack.error.err_code not in _TRANSIENT:
                    raise self._refused(subject, ack.error)
                cause: str | None = ack.error.description
            except NoReply as failure:
                cause = await self._cause(subject, failure)
            await patience.pause(subject, cause)

    async def api(self, path: str, body: Any = None) -> dict[str, Any]:
        subject, patience = f"$JS.API.{path}", RetryBudget(self)
        while True:
            asked_at = time.monotonic()
            reply, _ = await self._exchange(subject, b"" if body is None else msgspec.json.encode(body))
            answer = msgspec.json.decode(reply, type=dict[str, Any])
            if path.startswith("STREAM.INFO."):
                self._learn_from(answer, asked_at)
            # While there is no leader, any replica describes a stream or a consumer as it last knew it.
            describes = self.connection.clustered and path.startswith(("STREAM.INFO.", "CONSUMER.INFO."))
            if not (describes and "cluster" in answer) or answer["cluster"].get("leader"):
                return answer
            await patience.pause(subject, "it has no leader")

    def _learn_from(self, stream: dict[str, Any], asked_at: float) -> None:
        cluster = stream.get("cluster") or {}
        leader = cluster.get("leader")
        # A lone server names no cluster, or as a leaf node names one after itself.
        if leader and cluster.get("name") in (None, leader) and "raft_group" not in cluster:
            self.connection.clustered = False
        if "ts" in stream:
            self.connection.clock.note(
                str(leader) if self.connection.clustered else "", stream["ts"], asked_at
            )

    async def store(self, subject: str, data: bytes, headers: Headers = None, part_of: int = 0) -> int:
        """Store a message. It may be sent twice, so it needs an id or must bear repeating.

        `part_of` is the size of the value that it is a piece of. Smaller values cross the link first.
        """
        return (await self._exchange(subject, data, headers, part_of))[1].seq

    async def store_all(self, messages: Sequence[Outgoing]) -> None:
        """Like `store`, with all of them under way at once."""
        replies = [await self.connection.start_request(*message) for message in messages]
        for message, reply in zip(messages, replies, strict=True):
            try:
                stored = _decode_ack((await reply).data).error is None
            except NoReply:
                stored = False
            if not stored:
                await self.store(*message)

    async def store_in_order(self, messages: Sequence[Outgoing]) -> None:
        """With no retry, which could reorder or repeat them. Raises unless all were stored."""
        replies = [await self.connection.start_request(*message, timeout=60) for message in messages]
        for message, reply in zip(messages, replies, strict=True):
            try:
                error = _decode_ack((await reply).data).error
            except NoReply:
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

    async def swap_nowait(self, subject: str, data: bytes, expected: int) -> None:
        """`swap` with no wait and no retry, for a write that this account may not be allowed."""
        if self.connection.may_publish(subject):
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
        size = _FIRST_BYTES
        while after < up_to and (first := await self.next(stream, subject, after)) and first.seq <= up_to:
            yield first
            after = first.seq
            for stored in await self._batch(stream, subject, after, up_to - after, size):
                if stored.seq > up_to:
                    return
                yield stored
                after = stored.seq
            size = min(4 * size, self.connection.downloads.limit)

    async def _batch(self, stream: str, subject: str, after: int, most: int, size: int) -> list[Stored]:
        """Some of what follows `after`, with no gap. A replica answers, so it may end early."""
        count = min(most, _BATCH)
        query = {"seq": after + 1, "next_by_subj": subject, "batch": count, "max_bytes": size}
        if not count or time.monotonic() < self._shun_until:
            return []
        found, end = await self._direct(stream, query, _REPLICA_SECONDS if self.connection.clustered else 3)
        if self.connection.clustered and not (found or end):
            self._shun_until = time.monotonic() + _SHUN_SECONDS
        return found

    async def only(self, stream: str, subject: str) -> Stored | None:
        """A message that is never replaced, from any replica. None if that one lacks it or is silent."""
        if time.monotonic() < self._shun_until:
            return None
        timeout = 2 * _REPLICA_SECONDS if self.connection.clustered else _TIMEOUT_SECONDS
        api, query = f"$JS.API.DIRECT.GET.{stream}", msgspec.json.encode({"last_by_subj": subject})
        if not self.connection.may_publish(api):
            # Permissions can see the subject only in this form.
            api, query = f"{api}.{subject}", b""
        try:
            reply = await self.connection.request(api, query, None, timeout)
        except NoReply as failure:
            if isinstance(failure, TimedOut) and self.connection.clustered:
                self._shun_until = time.monotonic() + _SHUN_SECONDS
            return None
        return stored_in(reply, subject)

    async def last_of_each(self, stream: str, subjects: list[str], up_to: int = 0) -> list[Stored] | None:
        """Each subject's last message as of a sequence. None if more than the server's 1,024 match."""
        clustered = self.connection.clustered
        if clustered and not up_to and not (up_to := await self.last_seq(stream)):
            return []
        found: dict[str, Stored] = {}
        after, timeout, patience = 0, _REPLICA_SECONDS if clustered else 30, RetryBudget(self)
        size = _FIRST_BYTES
        while True:
            query = {"multi_last": subjects, "up_to_seq": up_to, "max_bytes": size}
            more, end = await self._direct(stream, query | ({"seq": after + 1} if after else {}), timeout)
            size = min(4 * size, self.connection.downloads.limit)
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
                await patience.pause(f"a read of {stream}", "no replica has it all")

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
        found: list[Stored] = []
        download = await self.connection.downloads.acquire(query["max_bytes"])
        try:
            found, end = await self._collect(stream, query, timeout)
        finally:
            self.connection.downloads.release(download, sum(len(stored.data) for stored in found))
        return found, end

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
                # What was asked for comes whether or not we wait, so we wait for as long as it is coming.
                count = -1
                while not end.done() and (len(found) > count or self.connection.receiving):
                    count = len(found)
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
        patience = RetryBudget(self)
        while True:
            subject = writes[-1][0]
            try:
                ack = _decode_ack(await self._send_batch(writes))
                if ack.error is None:
                    return ack.seq
                if ack.error.err_code == WRONG_SEQUENCE:
                    return None
                if await self._outwaited(subject, ack.error):
                    continue
                if ack.error.err_code not in _TRANSIENT | _BATCH_DROPPED:
                    raise self._refused(subject, ack.error)
                cause: str | None = ack.error.description
                if ack.error.err_code in _BATCH_DROPPED and patience.is_long():
                    # A batch is staged on the disk, and dropped if that fails.
                    cause = await self._cause(subject, TimedOut()) and f"{cause}, {_AS_WHEN_FULL}"
            except NoReply as failure:
                cause = await self._cause(subject, failure)
            await patience.pause(subject, cause)

    async def _send_batch(self, writes: Sequence[tuple[str, bytes, int]]) -> bytes:
        batch, unanswered = secrets.token_hex(12), 0
        for number, (subject, data, expected) in enumerate(writes, 1):
            headers = {"Nats-Batch-Id": batch, "Nats-Batch-Sequence": str(number), _EXPECTED: str(expected)}
            if number == len(writes):
                break
            if (unanswered := unanswered + len(data)) < self.connection.uploads.limit:
                await self.connection.publish(subject, data, "", headers)
            # The server answers these with nothing, or an error. Waiting keeps the batch within the window.
            elif refusal := (await self.connection.request(subject, data, headers, 15)).data:
                return refusal
            else:
                unanswered = 0
        return (await self.connection.request(subject, data, headers | {"Nats-Batch-Commit": "1"}, 15)).data


def _area(subject: str) -> str:
    """As much of a subject as names its stream, so that there is one report for all the runs in it."""
    return ".".join(subject.split(".")[: 5 if subject.startswith("$JS.") else 3])


class RetryBudget:
    """Spaces the tries of one operation, reports them if they go on, and ends them when the time is up."""

    def __init__(self, js: JetStream) -> None:
        self._js = js
        self._pause = 0.01
        self._made = self._last = time.monotonic()
        self._began: float | None = None

    def is_long(self) -> bool:
        wait = _CLUSTER_REPORT_SECONDS if self._js.connection.clustered else _REPORT_SECONDS
        return self._began is not None and time.monotonic() > self._made + wait

    async def pause(self, what: str, cause: str | None = "no reply") -> None:
        """`cause` is None where it has been reported already."""
        connection, patience, now = self._js.connection, self._js.retry_timeout, time.monotonic()
        self._began = self._began or now
        if connection.auth_failed.done():
            raise Unreachable(str(connection.auth_failed.exception()))
        if connection.closed or (patience is not None and now - self._began > patience):
            raise Unreachable(
                self._problem(what, cause if connection.up else " ".join(connection.problems.current()))
            )
        # The connection reports its own loss.
        if cause and connection.up and self.is_long():
            # The report lapses unless another try fails.
            area = _area(what)
            connection.problems.report(
                area, self._problem(area, cause), seconds=min(now - self._last, 30) + 1.5
            )
        if now - self._began > _MOVE_ON_SECONDS:
            await connection.fail_over(_MOVE_ON_SECONDS)
        self._last = now
        await asyncio.sleep(self._pause)
        self._pause = min(self._pause * 2, 0.5)

    def _problem(self, what: str, cause: str | None) -> str:
        connection = self._js.connection
        return (
            f"JetStream at {connection.address} does not answer on {what}{f' ({cause})' if cause else ''}. "
            f"Check that {'most of its nodes are' if connection.clustered else 'the server is'} up, "
            "and that this account may use that subject."
        )
