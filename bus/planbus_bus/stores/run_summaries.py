"""What a listing needs of logs and submissions. It replays nothing, and fetches a blob only if it must."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

import msgspec

from planbus_bus.encoding.codec import DECODE_ERRORS, MalformedMessage, UnsupportedVersion, peek_fields
from planbus_bus.stores.component import Component
from planbus_bus.stores.inbox import Inbox
from planbus_bus.stores.run_entries import UNSUCCESSFUL
from planbus_bus.stores.runlog import RunLog, record_fields
from planbus_schemas.codes import Code, RunStatus
from planbus_schemas.events import Record
from planbus_schemas.messages import Envelope, Submit
from planbus_schemas.outcomes import LISTED_GOAL_LENGTH, Summary

_LISTED_FIELDS = ("app", "goal", "parent", "principal", "retry_of")
_UNREADABLE = (*DECODE_ERRORS, MalformedMessage, UnsupportedVersion, LookupError, TypeError, AttributeError)
_Fields = dict[str, Any]


def summarize(submission: Submit, run_id: str, trace_id: str, started_at: float | None) -> Summary:
    return Summary(
        run_id=run_id,
        trace_id=trace_id,
        app=submission.app,
        goal=submission.goal and submission.goal[:LISTED_GOAL_LENGTH],
        started_at=started_at,
        parent=submission.parent.run_id if submission.parent else None,
        principal=submission.principal,
        retry_of=submission.retry_of,
    )


def _summary_of(fields: _Fields, submission: _Fields, started_at: float | None) -> Summary:
    kept = {name: submission[name] for name in _LISTED_FIELDS if submission.get(name) is not None}
    run_id, trace_id = msgspec.convert([fields["run_id"], fields["trace_id"]], tuple[str, str])
    return summarize(msgspec.convert(kept, Submit), run_id, trace_id, started_at)


def _has_whole_principal(submission: _Fields | None) -> bool:
    """A part that is in a blob reads as null."""
    return submission is not None and b"null" not in msgspec.json.encode(submission.get("principal", {}))


class RunSummaries(Component):
    area = "log"

    async def queued(self) -> AsyncIterator[Summary]:
        """The submissions in the inbox, oldest first. One may be for a run that exists."""
        async for stored in Inbox(self.context).pending("submit", None):
            run = None
            with contextlib.suppress(*_UNREADABLE):
                if not _has_whole_principal((fields := peek_fields(stored.data))["payload"]):
                    fields = msgspec.to_builtins(await self._codec.decode(stored.data, Envelope))
                run = _summary_of(fields, fields["payload"], None)
            if run:
                yield run

    async def of(self, run_id: str) -> Summary | None:
        """None if the run is deleted or unreadable. `status` is set only if it failed or was cancelled."""
        run = None
        with contextlib.suppress(*_UNREADABLE):
            async with contextlib.aclosing(self._records(run_id)) as records:
                async for fields, events in records:
                    if run is None:
                        # A tombstone has no submission.
                        run = _summary_of(fields, events[0]["submission"], float(fields["at"]))
                        if (await RunLog(self.context).head(run_id))[1] not in UNSUCCESSFUL:
                            break
                    if end := next((each for each in events if each["event"] == "run_ended"), None):
                        run.status = msgspec.convert(end["status"], RunStatus)
                        run.error = msgspec.convert(end["error"]["code"], Code)
                        break
        return run

    async def ended_at(self, run_id: str) -> float | None:
        """A log may go on after the run's end, as with a late result."""
        with contextlib.suppress(*_UNREADABLE):
            async with contextlib.aclosing(self._records(run_id)) as records:
                async for fields, events in records:
                    if any(each["event"] == "run_ended" for each in events):
                        return float(fields["at"])
        return None

    async def has_called(self, run_id: str, is_wanted: Callable[[str], bool]) -> bool:
        """Whether it has called a pool that is wanted. An index of calls would cost every step a write."""
        with contextlib.suppress(*_UNREADABLE):
            async with contextlib.aclosing(self._records(run_id)) as records:
                async for _, events in records:
                    if any(each["event"] == "dispatched" and is_wanted(each["pool"]) for each in events):
                        return True
        return False

    async def _records(self, run_id: str) -> AsyncGenerator[tuple[_Fields, list[_Fields]], None]:
        async for stored in self._js.read(self._stream, self._subjects.of("log", run_id)):
            if fields := record_fields(stored):
                if not (fields["events"] is not None and all(map(_has_listed_parts, fields["events"]))):
                    fields = msgspec.to_builtins(await self._codec.decode(stored.data, Record))
                yield fields, fields["events"]


def _has_listed_parts(event: _Fields | None) -> bool:
    if event is None:
        return False
    if event["event"] == "run_started":
        return _has_whole_principal(event["submission"])
    return event["event"] != "run_ended" or event["status"] == RunStatus.SUCCEEDED or bool(event.get("error"))
