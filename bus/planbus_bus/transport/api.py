"""Requests to JetStream, retried through reconnects, leader elections and full storage."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from planbus_bus.subjects import Subjects
from planbus_bus.transport.connection import Connection, Headers
from planbus_bus.transport.disk import Disk
from planbus_bus.transport.replies import NoReply, NoResponders, TimedOut
from planbus_schemas.errors import PlanbusError, StorageFull, Unreachable

NOT_FOUND, NAME_IN_USE, WRONG_SEQUENCE = 10037, 10058, 10071
# No leader (two codes), a stream or a consumer whose nodes are down, a message id or another write in flight.
TRANSIENT = {10008, 10009, 10118, 10119, 10158, 10164}
# A cluster lists a new stream before its nodes have created it. The pauses of these tries add up to 10 s.
_NO_STREAM, _NO_STREAM_TRIES = 10059, 25
# The account's storage limit, the server's, and a write that the stream refused.
_FULL, _NOT_STORED = {10002, 10023}, 10077
_OVER_STREAM_LIMIT = re.compile("maximum (bytes|messages) exceeded")
AS_WHEN_FULL = "as when the server's disk is full"
TIMEOUT_SECONDS, _FULL_PAUSE = 5.0, 0.5
# Retrying is reported after this long. A cluster is first given the time for an election.
_REPORT_SECONDS, _CLUSTER_REPORT_SECONDS = 3.0, 10.0
# Longer than an election takes.
_FAIL_OVER_SECONDS = 12.0
_MONITOR_SECONDS, _MONITOR_SKEWED_SECONDS = 10.0, 1.0
# In a cluster these streams usually have their leaders on different nodes, so several clocks are read.
_MONITORED = ("registry", "inbox", "call", "log", "timer", "claim")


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
    headers: Mapping[str, str] = {}


class _Error(msgspec.Struct):
    err_code: int = 0
    description: str = ""


class _Ack(msgspec.Struct):
    seq: int = 0
    error: _Error | None = None


decode_ack = msgspec.json.Decoder(_Ack).decode


class JetStreamApi:
    """An operation raises Unreachable after `retry_timeout` seconds. A service has None, for no limit."""

    def __init__(self, connection: Connection, retry_timeout: float | None) -> None:
        self.connection = connection
        self.retry_timeout = retry_timeout
        self._disk = Disk(connection)
        #: When a write last found storage full, by the monotonic clock.
        self.full_at = -math.inf

    @property
    def paused(self) -> bool:
        """Whether this is a service that must take no work, since its clock is far off."""
        return self.retry_timeout is None and self.connection.clock.paused

    async def api(self, path: str, body: Any = None) -> dict[str, Any]:
        subject, budget = f"$JS.API.{path}", RetryBudget(self)
        while True:
            asked_at = time.monotonic()
            reply, _ = await self._exchange(subject, b"" if body is None else msgspec.json.encode(body))
            answer = msgspec.json.decode(reply, type=dict[str, Any])
            if path.startswith("STREAM.INFO."):
                self._note_stream_info(answer, asked_at)
            # While there is no leader, any replica describes a stream or a consumer as it last knew it.
            is_info = self.connection.clustered and path.startswith(("STREAM.INFO.", "CONSUMER.INFO."))
            if not (is_info and "cluster" in answer) or answer["cluster"].get("leader"):
                return answer
            await budget.pause(subject, "it has no leader")

    async def streams_of(self, subject: str) -> list[str]:
        """The names of the streams whose subjects overlap this one."""
        return (await self.api("STREAM.NAMES", {"subject": subject})).get("streams") or []

    async def monitor(self, subjects: Subjects) -> None:
        """Check the clock and the server's disk for ever, since no request would show their faults."""
        clock, checked_at = self.connection.clock, time.monotonic()
        streams = list(dict.fromkeys(map(subjects.stream, _MONITORED)))
        while True:
            await asyncio.sleep(_MONITOR_SKEWED_SECONDS)
            with contextlib.suppress(PlanbusError):
                if due := time.monotonic() > checked_at + _MONITOR_SECONDS:
                    checked_at = time.monotonic()
                    # The server writes to this stream by itself, so no request would time out on a fault.
                    await self._disk.fault(subjects.of("timer.due", "RUN"))
                for stream in streams if due or clock.skewed else ():
                    if self.connection.may_publish(f"$JS.API.STREAM.INFO.{stream}"):
                        await self.api(f"STREAM.INFO.{stream}")
                        if not clock.skewed:
                            break

    def _note_stream_info(self, info: dict[str, Any], asked_at: float) -> None:
        connection, cluster = self.connection, info.get("cluster") or {}
        leader = cluster.get("leader")
        # A single server names no cluster, or as a leaf node names one after itself.
        if leader and cluster.get("name") in (None, leader) and "raft_group" not in cluster:
            connection.clustered = False
        if "ts" in info:
            connection.clock.note(str(leader) if connection.clustered else "", info["ts"], asked_at)

    async def _exchange(
        self, subject: str, data: bytes, headers: Headers = None, part_of: int = 0
    ) -> tuple[bytes, _Ack]:
        """Repeat a request until its reply has no error. Raises Refused for an error that is permanent."""
        budget, no_stream_tries = RetryBudget(self), 0
        while True:
            try:
                reply = (await self.connection.request(subject, data, headers, TIMEOUT_SECONDS, part_of)).data
                if (error := (ack := decode_ack(reply)).error) is None:
                    return reply, ack
                if await self._wait_if_full(subject, error):
                    continue
                too_early = error.err_code == _NO_STREAM and self.connection.clustered
                if too_early and no_stream_tries < _NO_STREAM_TRIES:
                    no_stream_tries += 1
                elif error.err_code not in TRANSIENT:
                    raise self._refusal(subject, error)
                cause: str | None = error.description
            except NoReply as failure:
                cause = await self._explain_no_reply(subject, failure)
            await budget.pause(subject, cause)

    async def _wait_if_full(self, subject: str, error: _Error) -> bool:
        """If storage is full, a service pauses and gets True, to try again. A client gets StorageFull."""
        over = error.err_code == _NOT_STORED and _OVER_STREAM_LIMIT.search(error.description)
        if subject.startswith("$JS.") or not (over or error.err_code in _FULL):
            return False
        self.full_at, what = time.monotonic(), f"Storage at {self.connection.address} is full"
        if self.retry_timeout is not None or self.connection.closed:
            raise StorageFull(f"{what} ({error.description}), so this was not stored. {StorageFull.FIX}")
        text = f"{what} ({error.description}), and work waits until storage is freed. {StorageFull.FIX}"
        self.connection.problems.report(StorageFull, text, seconds=4 * _FULL_PAUSE)
        await asyncio.sleep(_FULL_PAUSE)
        return True

    def _refusal(self, subject: str, error: _Error) -> Refused:
        """A service also reports a refused write, unless it only lost a race. API errors are the caller's."""
        raced = error.err_code == WRONG_SEQUENCE or "maximum messages per subject" in error.description
        if self.retry_timeout is None and not (raced or subject.startswith("$JS.")):
            text = str(Refused(area := _area(subject), error.err_code, error.description))
            self.connection.problems.report((area, error.err_code), text, seconds=TIMEOUT_SECONDS)
        return Refused(subject, error.err_code, error.description)

    async def _explain_no_reply(self, subject: str, failure: NoReply) -> str | None:
        """None if the cause is a disk fault, which has been reported already."""
        if isinstance(failure, NoResponders):
            return "nothing serves that subject"
        if not isinstance(failure, TimedOut):
            return "the connection was lost"
        if subject.startswith("$JS."):
            return "no reply"
        if not (fault := await self._disk.fault(subject)):
            return f"no reply, {AS_WHEN_FULL}"
        self.full_at = time.monotonic()
        if self.retry_timeout is not None:
            raise StorageFull(fault)
        return None


class RetryBudget:
    """Backs off between the tries of one operation, reports a lasting failure, and enforces the timeout."""

    def __init__(self, js: JetStreamApi) -> None:
        self._js = js
        self._pause = 0.01
        self._started_at = self._last_failure = time.monotonic()
        self._first_failure: float | None = None

    def worth_reporting(self) -> bool:
        wait = _CLUSTER_REPORT_SECONDS if self._js.connection.clustered else _REPORT_SECONDS
        return self._first_failure is not None and time.monotonic() > self._started_at + wait

    async def pause(self, what: str, cause: str | None = "no reply") -> None:
        """Call this after a failed try. `cause` is None if it has been reported already."""
        connection, timeout, now = self._js.connection, self._js.retry_timeout, time.monotonic()
        self._first_failure = self._first_failure or now
        if connection.auth_failed.done():
            raise Unreachable(str(connection.auth_failed.exception()))
        if connection.closed or (timeout is not None and now - self._first_failure > timeout):
            cause = cause if connection.up else " ".join(connection.problems.current())
            raise Unreachable(self._problem(what, cause))
        # The connection reports its own loss.
        if cause and connection.up and self.worth_reporting():
            # The report expires unless another try fails.
            area, seconds = _area(what), min(now - self._last_failure, 30) + 1.5
            connection.problems.report(area, self._problem(area, cause), seconds=seconds)
        if now - self._first_failure > _FAIL_OVER_SECONDS:
            await connection.fail_over(_FAIL_OVER_SECONDS)
        self._last_failure = now
        await asyncio.sleep(self._pause)
        self._pause = min(self._pause * 2, 0.5)

    def _problem(self, what: str, cause: str | None) -> str:
        connection = self._js.connection
        return (
            f"JetStream at {connection.address} does not answer on {what}{f' ({cause})' if cause else ''}. "
            f"Check that {'most of its nodes are' if connection.clustered else 'the server is'} up, "
            "and that this account may use that subject."
        )


def _area(subject: str) -> str:
    """As much of a subject as names its stream, so that there is one report for all the runs in it."""
    return ".".join(subject.split(".")[: 5 if subject.startswith("$JS.") else 3])
