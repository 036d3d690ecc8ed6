"""The run log: one subject per run, to which only a router that has read all of it can append."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import Any, NamedTuple

import msgspec

from planbus_bus.encoding.codec import DECODE_ERRORS, MalformedMessage, UnsupportedVersion, peek_fields
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.component import Component
from planbus_bus.subjects import token
from planbus_bus.transport.api import Stored
from planbus_bus.transport.consumer import Delivery, PullConsumer
from planbus_bus.transport.consumer_api import consumer_config
from planbus_bus.transport.jetstream import EXPECTED
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import PlanbusError
from planbus_schemas.events import Record, RunDeleted, RunStarted

_STARTED, _DELETED = RunStarted.__struct_config__.tag, RunDeleted.__struct_config__.tag
# The last records of up to this many runs are read one by one from the leader, and not from a replica.
_FROM_THE_LEADER = 64
# A record may have 256 KiB, and this many are in memory together.
_HEADS_AT_ONCE = 250
# For how long a run's calls are assumed able to start, if their deadlines were purged with its log.
_UNKNOWN_SECONDS = 7 * 86_400


class Head(NamedTuple):
    """The state of a run at the last record of its log."""

    status: RunStatus
    at: float
    deleted: bool

    @property
    def ended(self) -> bool:
        return self.status.ended


class _Kind(msgspec.Struct, gc=False):
    event: str


class _Header(msgspec.Struct, gc=False):
    run_id: str
    commit: str
    status: RunStatus
    at: float
    events: list[_Kind] | None

    @property
    def first_event(self) -> str | None:
        return self.events[0].event if self.events else None


_decode_header = msgspec.json.Decoder(_Header).decode


class UnreadableLog(PlanbusError):
    pass


class RunLog(Component):
    area = "log"

    async def append(self, record: Record, after: int, shared: SharedValues | None = None) -> int | None:
        """The record's sequence, or None if the log has moved on from `after`."""
        subject = self._subjects.of("log", record.run_id)
        data = await self._codec.encode(record, shared)
        if seq := await self._js.swap(subject, data, after):
            return seq
        winner = await self._js.next(self._stream, subject, after)
        return winner.seq if winner and peek_fields(winner.data).get("commit") == record.commit else None

    async def open(self, subject: str, data: bytes) -> Record:
        """Decode a record and check it against its subject. Raises MalformedMessage, UnsupportedVersion."""
        record = await self._codec.decode(data, Record)
        if token(record.run_id) != subject.rpartition(".")[2]:
            raise MalformedMessage("it is a record of another run")
        return record

    async def head(self, run_id: str) -> tuple[int, RunStatus | None]:
        """The last sequence (0 for no log) and the status there, from the leader."""
        last = await self._js.last(self._stream, self._subjects.of("log", run_id))
        if last is None:
            return 0, None
        if (fields := record_fields(last)) is None:
            # The last message is malformed, so find the last record before it.
            async for stored in self._js.read(self._stream, last.subject):
                fields = (stored.seq < last.seq and record_fields(stored)) or fields
        status = fields and fields.get("status")
        return last.seq, RunStatus(status) if status in list(RunStatus) else None

    async def first_fields(self, run_id: str) -> dict[str, Any]:
        """The fields of the first record, with null in place of its large parts. Empty if there is none."""
        return await self._first_fields(self._subjects.of("log", run_id))

    async def run_id_of(self, subject: str) -> str | None:
        """Read from the log, since the subject of a long id holds only its hash."""
        return (await self._first_fields(subject)).get("run_id")

    async def _first_fields(self, subject: str) -> dict[str, Any]:
        async for stored in self._js.read(self._stream, subject):
            if fields := record_fields(stored):
                return fields
        return {}

    def consumer(
        self, name: str, slots: int, deliver: Callable[[Delivery], None], *, expire_after: int
    ) -> PullConsumer:
        """Delivers each new record to one of the processes that use `name`."""
        settings = {"deliver_policy": "new", "inactive_threshold": expire_after * 10**9}
        config = consumer_config(name, self._subjects.under("log"), **settings)
        return PullConsumer(self._js, self._stream, config, slots, deliver)

    async def next_record(self, delivery: Delivery, after: int, shared: SharedValues) -> Record | None:
        """The delivered record, if it is sure to be what `read` would give next. That saves the read."""
        if delivery.headers.get(EXPECTED) != str(after):
            return None
        try:
            record = await self._codec.decode(delivery.data, Record, shared)
        except (MalformedMessage, UnsupportedVersion):
            return None
        starts = bool(record.events) and isinstance(record.events[0], RunStarted)
        is_own = delivery.subject == self._subjects.of("log", record.run_id)
        return record if is_own and starts == (not after) else None

    async def is_caught_up(self, consumer: str) -> bool:
        info = await self._js.api(f"CONSUMER.INFO.{self._stream}.{consumer}")
        return not (info["num_pending"] or info["num_ack_pending"])

    async def heads(self, run_ids: list[str]) -> dict[str, Head]:
        """Runs with no log are left out."""
        wanted = {self._subjects.of("log", run_id): run_id for run_id in run_ids}
        subjects, heads = list(wanted), {}
        for start in range(0, len(subjects), _HEADS_AT_ONCE):
            for last in await self._last_of_each(subjects[start : start + _HEADS_AT_ONCE]):
                if (header := _header(last)) is None:
                    async for stored in self._js.read(self._stream, last.subject):
                        header = _header(stored) or header
                if header:
                    deleted = header.first_event == _DELETED
                    heads[wanted[last.subject]] = Head(header.status, header.at, deleted)
        return heads

    async def _last_of_each(self, subjects: list[str]) -> list[Stored]:
        if len(subjects) > _FROM_THE_LEADER:
            return await self._js.last_of_each(self._stream, subjects) or []
        found = await asyncio.gather(*(self._js.last(self._stream, each) for each in subjects))
        return [each for each in found if each]

    async def read(
        self, run_id: str, after: int = 0, shared: SharedValues | None = None
    ) -> AsyncGenerator[tuple[int, Record | None], None]:
        """Each sequence with its record, or with None where the stored message is not a record."""
        first, truncated, shared = not after, False, SharedValues() if shared is None else shared
        subject = self._subjects.of("log", run_id)
        if not after:
            if (last := await self._js.last(self._stream, subject)) is None:
                return
            # A run that no router can replay is ended by a record that replaces its whole history.
            if (header := _header(last)) and header.first_event == _STARTED:
                after = last.seq - 1
        async for stored in self._js.read(self._stream, subject, after):
            if truncated and not tombstone_in(stored):
                yield stored.seq, None
                continue
            if first and starts_midway(stored):
                first, truncated = False, True
                yield stored.seq, _implied_tombstone(stored)
                continue
            try:
                record = await self._codec.decode(stored.data, Record, shared)
                if record.run_id != run_id:
                    raise MalformedMessage("it is a record of another run")
            except (MalformedMessage, UnsupportedVersion) as error:
                # Skipping a real record would fork the run's history.
                if record_fields(stored):
                    newer = isinstance(error, UnsupportedVersion)
                    fix = "Upgrade planbus" if newer else "Restore the store from a backup"
                    raise UnreadableLog(
                        f'Record {stored.seq} of run "{run_id}" cannot be read: {error}. {fix}.'
                    ) from None
                self._dead_letters.skip(stored, f"it is not a record: {error}")
                yield stored.seq, None
            else:
                first = False
                yield stored.seq, record


def _header(stored: Stored) -> _Header | None:
    try:
        header = _decode_header(stored.data)
    except DECODE_ERRORS:
        try:
            header = msgspec.convert(peek_fields(stored.data), _Header)
        except DECODE_ERRORS:
            return None
    return header if stored.subject.split(".", 3)[3] == token(header.run_id) else None


def starts_midway(stored: Stored) -> bool:
    """Whether it is an ended run's record that cannot open a log. A log that starts so was truncated."""
    header = _header(stored)
    return header is not None and header.status.ended and header.first_event not in (None, _STARTED, _DELETED)


def _implied_tombstone(stored: Stored) -> Record:
    fields = peek_fields(stored.data)
    deleted = RunDeleted(by="a deletion while storage was full", not_after=fields["at"] + _UNKNOWN_SECONDS)
    record = msgspec.convert({"v": 1, "trace_id": "", **fields, "events": []}, Record)
    return msgspec.structs.replace(record, events=[deleted])


def tombstone_in(stored: Stored) -> tuple[float, RunDeleted] | None:
    """The time and the event of a deletion, if the message is a tombstone."""
    if (header := _header(stored)) is None or header.first_event != _DELETED:
        return None
    try:
        return header.at, msgspec.convert(peek_fields(stored.data)["events"][0], RunDeleted)
    except DECODE_ERRORS:
        return None


def record_fields(stored: Stored) -> dict[str, Any] | None:
    """The top-level fields of a message that looks like a record of the run whose log it is in."""
    fields = peek_fields(stored.data)
    run_id = fields.get("run_id")
    matches = isinstance(run_id, str) and stored.subject.split(".")[3:] == [token(run_id)]
    return fields if matches and "commit" in fields else None
