"""Dead letters: the unusable messages that `planbus aside` lists, each with the reason."""

import hashlib
import json
import logging
import re
import secrets
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import msgspec
from nats.aio.msg import Msg

from planbus_bus.encoding.codec import DECODE_ERRORS, peek_fields
from planbus_bus.provisioning.streams import DEAD_LETTER_DAYS
from planbus_bus.subjects import Subjects
from planbus_bus.transport.api import Stored
from planbus_bus.transport.connection import is_inbox
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.jetstream import JetStream
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import PlanbusError
from planbus_schemas.names import principal_value
from planbus_schemas.stored import SetAside

log = logging.getLogger("planbus.bus")

KEPT_BYTES = 4096
_KEPT_WHEN_MERGED = 1000
_MAX_WRITING = 256
_MAX_RECENT = 1024
_MAX_RUN_ID, _MAX_DIGESTS = 128, 256
_REFUSAL = b'{"error":{"code":400,"description":"the inbox is planbus.NAMESPACE.inbox.KIND.SENDER.RUN"}}'


class DeadLetter(SetAside, kw_only=True):
    """Adds the message's run and principal, which may lie beyond the start of it that is kept."""

    run_id: str | None = None
    #: The `principal_digests` of its payload.
    principal: list[str] = msgspec.field(default_factory=list)


class DeadLetters:
    def __init__(self, js: JetStream, subjects: Subjects) -> None:
        self._js = js
        self._subjects = subjects
        self._recent: OrderedDict[str, None] = OrderedDict()
        self._writing = 0
        self.tasks = Tasks()

    async def put(self, subject: str, data: bytes, reason: str, key: str | None = None) -> None:
        """Only the first entry with a given `key` is stored."""
        log.warning("Set aside a message on %.200r: %.300r", subject, reason)
        entry = attributed(_entry(subject, data, reason, at=time.time()), data)
        entry_subject = self._subjects.of("aside", key or secrets.token_hex(12))
        expiry = {"Nats-TTL": f"{DEAD_LETTER_DAYS * 24}h"} if self._subjects.merged else None
        await self._js.swap(entry_subject, msgspec.json.encode(entry), 0, expiry)

    async def reject(self, delivery: Delivery, reason: str) -> None:
        """Move a delivery from its queue to this list, under the subject that its sender used."""
        root = self._subjects.root
        subject = re.sub(rf"^{root}\.part\.\d+\.", f"{root}.inbox.", delivery.subject)
        await self.put(subject, delivery.data, reason)
        await delivery.ack()

    @asynccontextmanager
    async def catching_misrouted(self) -> AsyncIterator[None]:
        """List and refuse messages to the inbox on subjects that its stream does not store."""
        connection = self._js.connection

        async def catch(message: Msg) -> None:
            self.put_nowait(message.subject, message.data, "the inbox's subjects end in KIND.SENDER.RUN")
            if is_inbox(message.reply):
                await connection.publish(message.reply, _REFUSAL)

        async with AsyncExitStack() as stack:
            for tail in "inbox", "inbox.*", "inbox.*.*", "inbox.*.*.*.>":
                subscription = await connection.subscribe(f"{self._subjects.root}.{tail}", catch)
                stack.push_async_callback(subscription.close)
            yield

    async def trim(self) -> None:
        """For a router. Where this list shares the claims' stream, the server cannot bound it."""
        if self._subjects.merged:
            stream, subject = self._subjects.stream("aside"), self._subjects.under("aside")
            await self._js.purge(stream, subject, keep=_KEPT_WHEN_MERGED)

    def skip(self, stored: Stored, reason: str) -> None:
        """`put_nowait` of a message that stays in its stream."""
        self.put_nowait(stored.subject, stored.data, reason, stored.seq)

    def put_nowait(self, subject: str, data: bytes, reason: str, seq: int | None = None) -> None:
        """For a reader that skips a message and must not wait. It is listed once, however many readers do.

        With no `seq` the message was never stored, and its repeats are listed once a minute.
        """
        key = dedup_key(subject, data, -int(time.time() // 60) if seq is None else seq)
        if key in self._recent or self._writing >= _MAX_WRITING:
            return
        self._recent[key] = None
        if len(self._recent) > _MAX_RECENT:
            self._recent.popitem(last=False)
        self._writing += 1
        self.tasks.spawn(self._put_in_background(subject, data, reason, key))

    async def _put_in_background(self, subject: str, data: bytes, reason: str, key: str) -> None:
        try:
            await self.put(subject, data, reason, key)
        except PlanbusError as error:
            log.warning("Cannot list the message on %.200r: %s", subject, error)
        finally:
            self._writing -= 1

    async def newest(self, limit: int) -> list[SetAside]:
        stream = self._subjects.stream("aside")
        end = await self._js.last_seq(stream)
        entries, after = [], 0 if self._subjects.merged else max(end - limit, 0)
        async for stored in self._js.read(stream, self._subjects.under("aside"), after):
            if stored.seq > end:
                break
            try:
                entries.append(msgspec.json.decode(stored.data, type=SetAside))
            except DECODE_ERRORS as error:
                reason = f"it is not an entry of this list: {error}"
                entries.append(_entry(stored.subject, stored.data, reason))
        return entries[::-1][:limit]


def _entry(subject: str, data: bytes, reason: str, at: float | None = None) -> SetAside:
    text = data[:KEPT_BYTES].decode(errors="replace")
    return SetAside(v=1, subject=subject, reason=reason[:1000], size=len(data), data=text, at=at)


def attributed(entry: SetAside, data: bytes) -> DeadLetter:
    fields = peek_fields(data)
    run_id, payload = fields.get("run_id"), fields.get("payload")
    principal = payload.get("principal") if isinstance(payload, dict) else None
    return DeadLetter(
        **{name: getattr(entry, name) for name in SetAside.__struct_fields__},
        run_id=run_id if isinstance(run_id, str) and len(run_id) <= _MAX_RUN_ID else None,
        principal=principal_digests(principal)[:_MAX_DIGESTS] if isinstance(principal, dict) else [],
    )


def principal_digests(principal: Mapping[str, Any]) -> list[str]:
    """One for each entry. They match a principal without holding its names."""
    entries = (json.dumps([key, principal_value(principal, key)]) for key in principal)
    return sorted(hashlib.sha256(entry.encode()).hexdigest()[:32] for entry in entries)


def dedup_key(subject: str, data: bytes, when: int) -> str:
    return hashlib.sha256(f"{when} {subject} ".encode() + data[:KEPT_BYTES]).hexdigest()[:24]
