"""Writes to streams, conditional or not, and reads that are current even when replicas lag."""

import asyncio
import base64
import contextlib
import hmac
import re
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from planbus_bus.transport import api
from planbus_bus.transport.api import JetStreamApi, Refused, RetryBudget, Stored, decode_ack
from planbus_bus.transport.connection import Connection, Headers
from planbus_bus.transport.direct_get import REPLICA_SECONDS, DirectGet, is_complete, parse_stored
from planbus_bus.transport.replies import NoReply, TimedOut
from planbus_schemas.errors import Unreachable

#: It stays on the stored message, where it names the message before it on its subject.
EXPECTED = "Nats-Expected-Last-Subject-Sequence"
# An atomic batch that lost a message, or met the server's limit on open batches.
_BATCH_DROPPED = {10176, 10210}
# A read asks for few bytes at first, so that many small reads fit in the download window together.
_FIRST_BYTES = 16 << 10
_READS_AT_ONCE = 32
# How long a replica is given to catch up, where the leader cannot be asked.
_LAG_SECONDS = 3.0


class Outgoing(NamedTuple):
    subject: str
    data: bytes
    headers: Headers = None


def _parse_headers(block: bytes) -> dict[str, str]:
    lines = (line.partition(":") for line in block.decode(errors="replace").split("\r\n")[1:] if line)
    return {name: value.strip() for name, _, value in lines}


class JetStream(JetStreamApi):
    def __init__(self, connection: Connection, retry_timeout: float | None) -> None:
        super().__init__(connection, retry_timeout)
        self.direct = DirectGet(connection)
        self._salt = secrets.token_bytes(16)

    def salted_id(self, message_id: str) -> str:
        """A message id that other writers of the stream cannot guess, and so cannot use first to block ours.

        Ids match across subjects. A salted id removes only this process's repeats: readers get the rest.
        """
        if not self.connection.rights.restricted:
            return message_id
        return hmac.digest(self._salt, message_id.encode(), "sha256")[:16].hex()

    async def store(self, subject: str, data: bytes, headers: Headers = None, part_of: int = 0) -> int:
        """Returns the sequence. The message may be sent twice, so it needs an id or must be idempotent.

        `part_of` is the size of the value that it is a piece of. Smaller values are sent first.
        """
        return (await self._exchange(subject, data, headers, part_of))[1].seq

    async def store_all(self, messages: Sequence[Outgoing]) -> None:
        """Like `store`, with all of them in flight at once."""
        replies = [await self.connection.start_request(*message) for message in messages]
        for message, reply in zip(messages, replies, strict=True):
            try:
                stored = decode_ack((await reply).data).error is None
            except NoReply:
                stored = False
            if not stored:
                await self.store(*message)

    async def store_in_order(self, messages: Sequence[Outgoing]) -> None:
        """With no retry, which could reorder or repeat them. Raises unless all were stored."""
        replies = [await self.connection.start_request(*message, timeout=60) for message in messages]
        for message, reply in zip(messages, replies, strict=True):
            try:
                error = decode_ack((await reply).data).error
            except NoReply:
                raise Unreachable(f"JetStream at {self.connection.address} stopped answering.") from None
            if error:
                raise Refused(message.subject, error.err_code, error.description)

    async def swap(self, subject: str, data: bytes, expected: int, headers: Headers = None) -> int | None:
        """Compare and swap: store only if `expected` is the subject's last sequence (0 for none).

        None means a conflict. After a lost ack, a write conflicts with its own first try, so read back.
        """
        try:
            return await self.store(subject, data, {EXPECTED: str(expected), **(headers or {})})
        except Refused as refusal:
            if refusal.code != api.WRONG_SEQUENCE:
                raise
            return None

    async def swap_nowait(self, subject: str, data: bytes, expected: int) -> None:
        """`swap` with no ack and no retry. It does nothing if this user may not write the subject."""
        if self.connection.may_publish(subject):
            await self.connection.publish(subject, data, "", {EXPECTED: str(expected)})

    async def swap_all(self, writes: Sequence[tuple[str, bytes, int]]) -> int | None:
        """`swap` for several subjects of one stream, all or none. Returns the last one's sequence."""
        if len(writes) == 1:
            return await self.swap(*writes[0])
        subject, budget = writes[-1][0], RetryBudget(self)
        while True:
            try:
                if (error := (ack := decode_ack(await self._send_batch(writes))).error) is None:
                    return ack.seq
                if error.err_code == api.WRONG_SEQUENCE:
                    return None
                if await self._wait_if_full(subject, error):
                    continue
                if error.err_code not in api.TRANSIENT | _BATCH_DROPPED:
                    raise self._refusal(subject, error)
                cause: str | None = error.description
                if error.err_code in _BATCH_DROPPED and budget.worth_reporting():
                    # The server stages a batch on its disk, and drops the batch if that fails.
                    unreported = await self._explain_no_reply(subject, TimedOut())
                    cause = unreported and f"{cause}, {api.AS_WHEN_FULL}"
            except NoReply as failure:
                cause = await self._explain_no_reply(subject, failure)
            await budget.pause(subject, cause)

    async def _send_batch(self, writes: Sequence[tuple[str, bytes, int]]) -> bytes:
        batch, unanswered = secrets.token_hex(12), 0
        for number, (subject, data, expected) in enumerate(writes, 1):
            headers = {"Nats-Batch-Id": batch, "Nats-Batch-Sequence": str(number), EXPECTED: str(expected)}
            if number == len(writes):
                break
            if (unanswered := unanswered + len(data)) < self.connection.uploads.limit:
                await self.connection.publish(subject, data, "", headers)
            # The reply to these is empty, or an error. Awaiting it keeps the batch within the upload window.
            elif refusal := (await self.connection.request(subject, data, headers, 15)).data:
                return refusal
            else:
                unanswered = 0
        return (await self.connection.request(subject, data, headers | {"Nats-Batch-Commit": "1"}, 15)).data

    async def purge(self, stream: str, subject: str, **bound: int) -> None:
        await self.api(f"STREAM.PURGE.{stream}", {"filter": subject, **bound})

    async def delete(self, stream: str, seq: int) -> bool:
        """False if the server refuses, as it does when a consumer has already removed the message."""
        with contextlib.suppress(Refused):
            await self.api(f"STREAM.MSG.DELETE.{stream}", {"seq": seq, "no_erase": True})
            return True
        return False

    async def last_seq(self, stream: str) -> int:
        return int((await self.api(f"STREAM.INFO.{stream}"))["state"]["last_seq"])

    async def last(self, stream: str, subject: str) -> Stored | None:
        """From the leader, not from a replica that may lag."""
        return await self._get(stream, {"last_by_subj": subject})

    async def last_literal(self, stream: str, subject: str) -> Stored | None:
        """`last` of a subject with no wildcard, also for a user that may read only its own subjects.

        The leader's read has its subject in the body, where permissions cannot match it. A direct get has it
        in the request's subject, but any replica may answer. So the leader names the sequence to wait for.
        """
        if self.connection.may_publish(f"$JS.API.STREAM.MSG.GET.{stream}"):
            return await self.last(stream, subject)
        budget, give_up = RetryBudget(self), time.monotonic() + _LAG_SECONDS
        while (newest := await self._probe_last_seq(subject)) != 0:
            with contextlib.suppress(NoReply):
                reply = await self.connection.request(f"$JS.API.DIRECT.GET.{stream}.{subject}")
                if (stored := parse_stored(reply, subject)) and stored.seq >= (newest or 0):
                    return stored
                if newest is None and time.monotonic() > give_up:
                    break
            await budget.pause(subject)
        return None

    async def _probe_last_seq(self, subject: str) -> int | None:
        """Try a write that expects an impossible sequence, since the error names the real one."""
        if self.connection.may_publish(subject):
            try:
                await self.store(subject, b"", {EXPECTED: str(2**62)})
            except Refused as refusal:
                if found := re.search(r"wrong last sequence: (\d+)", str(refusal)):
                    return int(found[1])
        return None

    async def next(self, stream: str, subject: str, after: int) -> Stored | None:
        return await self._get(stream, {"next_by_subj": subject, "seq": after + 1})

    async def get(self, stream: str, seq: int) -> Stored | None:
        return await self._get(stream, {"seq": seq})

    async def count_by_subject(self, stream: str, subject: str) -> dict[str, int]:
        counts: dict[str, int] = {}
        while True:
            page = await self.api(
                f"STREAM.INFO.{stream}", {"subjects_filter": subject, "offset": len(counts)}
            )
            before = len(counts)
            counts |= page["state"].get("subjects") or {}
            if len(counts) == before or len(counts) >= page.get("total", 0):
                return counts

    async def _get(self, stream: str, query: dict[str, Any]) -> Stored | None:
        try:
            message = (await self.api(f"STREAM.MSG.GET.{stream}", query))["message"]
        except Refused as refusal:
            if refusal.code != api.NOT_FOUND:
                raise
            return None
        data, headers = (base64.b64decode(message.get(part, "")) for part in ("data", "hdrs"))
        return Stored(message["subject"], message["seq"], data, _parse_headers(headers))

    async def read(
        self, stream: str, subject: str, after: int = 0, up_to: int = 2**63
    ) -> AsyncIterator[Stored]:
        """Every message after `after`. Replicas supply most, but only the leader's reply can end the read."""
        size, is_current = _FIRST_BYTES, True
        while after < up_to:
            # A single server is its own leader, so its direct reply can end the read.
            if not (is_current := is_current and self.direct.is_current(stream)):
                if (first := await self.next(stream, subject, after)) is None or first.seq > up_to:
                    return
                yield first
                after = first.seq
            found, is_all = await self.direct.batch(stream, subject, after, up_to - after, size)
            for stored in found:
                if stored.seq > up_to:
                    return
                yield stored
                after = stored.seq
            if is_current and is_all:
                return
            is_current = is_current and bool(found)
            size = min(4 * size, self.connection.downloads.limit)

    async def read_sparse(
        self, stream: str, subject: str, after: int = 0, newest: Stored | None = None
    ) -> AsyncIterator[Stored]:
        """`read` of a wildcard that matches few of a stream's subjects, which have one message each.

        For `read` the server would scan all the messages in between, and here it looks the subjects up.
        `newest` is the wildcard's `last`, if the caller has read it.
        """
        if (newest := newest or await self.last(stream, subject)) is None or newest.seq <= after:
            return
        for stored in await self.direct.last_of_each(stream, subject, after, 4 * _FIRST_BYTES):
            yield stored
            after = stored.seq
        # The reply was too long, or came from a replica that lags.
        if after < newest.seq:
            async for stored in self.read(stream, subject, after):
                yield stored

    async def last_of_each(self, stream: str, subjects: list[str], up_to: int = 0) -> list[Stored] | None:
        """Each subject's last message as of a sequence. None if more than the server's 1,024 match."""
        clustered = self.connection.clustered
        if clustered and not up_to and not (up_to := await self.last_seq(stream)):
            return []
        found: dict[str, Stored] = {}
        after, size, budget = 0, _FIRST_BYTES, RetryBudget(self)
        timeout = REPLICA_SECONDS if clustered else api.TIMEOUT_SECONDS
        while True:
            query = {"multi_last": subjects, "up_to_seq": up_to, "max_bytes": size}
            query |= {"seq": after + 1} if after else {}
            more, end = await self.direct.query(stream, query, timeout)
            size = min(4 * size, self.connection.downloads.limit)
            for stored in more:
                # This replaces any older message that a lagging replica gave for the subject.
                found[stored.subject], after = stored, stored.seq
            if end.get("Status") == "413":
                return None
            if is_complete(end) and not (
                clustered and await self._leader_has_more(stream, subjects, after, up_to)
            ):
                return sorted(found.values(), key=lambda stored: stored.seq)
            up_to = up_to or int(end.get("Nats-UpTo-Sequence", 0))
            if not more:
                timeout = timeout if end else min(timeout * 1.5, 30)
                await budget.pause(f"a read of {stream}", "no replica has it all")

    async def _leader_has_more(self, stream: str, subjects: list[str], after: int, up_to: int) -> bool:
        """A replica that gave the sequence `after` has all before it, so only later ones are checked."""
        for start in range(0, len(subjects) if after < up_to else 0, _READS_AT_ONCE):
            reads = (self.next(stream, each, after) for each in subjects[start : start + _READS_AT_ONCE])
            if any(stored and stored.seq <= up_to for stored in await asyncio.gather(*reads)):
                return True
        return False
