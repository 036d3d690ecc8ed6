"""Ways to find runs without reading every log. The logs are the source of truth: an entry points at one."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from datetime import UTC, datetime

import msgspec

from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.claims import Claims
from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.inbox import Inbox
from planbus_bus.stores.run_entries import (
    UNSUCCESSFUL,
    Selection,
    entry_message,
    entry_run_token,
    open_run_entry,
)
from planbus_bus.stores.run_summaries import RunSummaries
from planbus_bus.stores.runlog import RunLog
from planbus_bus.subjects import text_of
from planbus_bus.transport.api import NOT_FOUND, Refused, Stored
from planbus_bus.transport.jetstream import JetStream, Outgoing
from planbus_schemas.codes import Code, RunStatus
from planbus_schemas.errors import StorageFull
from planbus_schemas.messages import Asked, Envelope
from planbus_schemas.outcomes import Summary

_PAGE = 500
# The newest runs are read in windows of sequences, each sized to hold up to about `_MAX_ENTRIES` matches.
_FIRST_WINDOW, _FIRST_WINDOW_OF_FAILURES, _WIDENING, _MAX_ENTRIES = 64, 16_384, 8, 8192
_READ_SINGLY = 16
_LOGS_AT_ONCE = 16
_MAX_RETRIES = 1000
_SKEW_SECONDS = 60
# A router whose clock is further than this from the server's takes no work.
_MAX_ROUTER_SKEW = 300
_UPGRADE_RETRY_SECONDS = 5
_ALL_RUNS = Selection()


class Indexes(Component):
    area = "run"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.summaries = RunSummaries(context)

    def run_message(self, summary: Summary) -> Outgoing:
        """The entry of a run's start or, if the summary has failed or is cancelled, that of its end."""
        return entry_message(self._subjects, summary)

    async def has_run(self, run_id: str) -> bool:
        subject = self._subjects.of("run", run_id)
        return any([await self._js.last(self._stream, each) for each in (f"{subject}.*.*", subject)])

    async def started_before(self, cutoff: float) -> AsyncIterator[list[str]]:
        """Pages of run ids, oldest first."""
        page: dict[str, None] = {}
        async for stored in self._js.read(self._stream, self._subjects.under("run")):
            with contextlib.suppress(MalformedMessage, UnsupportedVersion):
                # An entry from a clock that was far ahead must not hide the entries after it.
                if cutoff < (open_run_entry(stored).run.started_at or 0) < time.time() + _SKEW_SECONDS:
                    break
            if run_id := text_of(entry_run_token(stored)):
                page[run_id] = None
            if len(page) == _PAGE:
                yield list(page)
                page = {}
        yield list(page)

    async def newest_runs(
        self, before: int | None = None, selection: Selection = _ALL_RUNS, since: float | None = None
    ) -> AsyncGenerator[list[tuple[int, Summary]], None]:
        """Pages of runs, newest first. Each run comes with a position, which may be a later `before`.

        Entries from before `since` may be left out. A selection of failures is in the order of failing.
        """
        # The old entries first: an upgrade removes each only after it has stored the new ones.
        old = self._old_entries if await self._js.last(self._stream, self._old_entries) else None
        if old and selection.of_failures:
            # An old entry is from a run's start, however much later it failed.
            since = None
        state = (await self._js.api(f"STREAM.INFO.{self._stream}"))["state"]
        first = max(state["first_seq"], await self._first_since(since, state["last_seq"]))
        end = state["last_seq"] if before is None else min(before - 1, state["last_seq"])
        subjects = [selection.subject(self._subjects), *([old] if old else [])]
        width = _FIRST_WINDOW_OF_FAILURES if selection.of_failures and not old else _FIRST_WINDOW
        while state["messages"] and end >= first:
            after = max(end - width, first - 1)
            found = [stored for each in subjects for stored in await self._read(each, after, end)]
            found.sort(key=lambda stored: -stored.seq)
            for start in range(0, len(found), _PAGE // 2):
                yield await self._summaries(found[start : start + _PAGE // 2])
            # A filter, or retention behind a run that waits long for a person, leaves wide gaps.
            wanted = min(_WIDENING * max(len(found), _FIRST_WINDOW), _MAX_ENTRIES)
            end, width = after, max(min(width * _WIDENING, width * wanted // (len(found) or 1)), 1)

    async def _read(self, subject: str, after: int, end: int) -> list[Stored]:
        """As `JetStream.read`, in few batches: for each, the server counts the matches in all the stream."""
        js, found = self._js, list[Stored]()
        while after < end and (stored := await js.next(self._stream, subject, after)) and stored.seq <= end:
            found.append(stored)
            if len(found) >= _READ_SINGLY:
                count, size = end - stored.seq, self._connection.downloads.limit
                more, _ = await js.direct.batch(self._stream, subject, stored.seq, count, size, _MAX_ENTRIES)
                found += more
            after = found[-1].seq
        return [stored for stored in found if stored.seq <= end]

    @property
    def _old_entries(self) -> str:
        return f"{self._subjects.of('run')}.*"

    async def _first_since(self, since: float | None, last: int) -> int:
        """An entry is stored after its run starts, however long after, so this bounds only one side."""
        if since is None or since <= _MAX_ROUTER_SKEW:
            return 0
        query = {"start_time": datetime.fromtimestamp(since - _MAX_ROUTER_SKEW, UTC).isoformat()}
        query["next_by_subj"] = ">"
        try:
            return int((await self._js.api(f"STREAM.MSG.GET.{self._stream}", query))["message"]["seq"])
        except Refused as refusal:
            return last + 1 if refusal.code == NOT_FOUND else 0

    async def _summaries(self, entries: list[Stored]) -> list[tuple[int, Summary]]:
        """The log stands in for an entry that is incomplete, or that a malformed message has replaced."""
        found: dict[int, Summary] = {}
        incomplete = []
        for stored in entries:
            try:
                found[stored.seq] = (entry := open_run_entry(stored)).run
                if entry.complete:
                    continue
            except MalformedMessage as error:
                self._dead_letters.skip(stored, str(error))
            except UnsupportedVersion:
                pass
            incomplete.append(stored)

        async def complete(stored: Stored) -> None:
            known = found.get(stored.seq)
            run_id = known.run_id if known else text_of(entry_run_token(stored))
            if run_id and (run := await self.summaries.of(run_id)):
                if known:
                    # The first record may lack a plan's goal, or be one that stands for a lost history.
                    run.goal, run.started_at = known.goal, known.started_at
                found[stored.seq] = run

        for start in range(0, len(incomplete), _LOGS_AT_ONCE):
            await asyncio.gather(*map(complete, incomplete[start : start + _LOGS_AT_ONCE]))
        return [(stored.seq, found[stored.seq]) for stored in entries if stored.seq in found]

    async def error_of(self, run_id: str) -> Code | None:
        """The code with which a run has failed or was cancelled."""
        if stored := await self._js.last(self._stream, f"{self._subjects.of('run', run_id)}.*.*.*.*"):
            with contextlib.suppress(MalformedMessage, UnsupportedVersion):
                return open_run_entry(stored).run.error
        run = await self.summaries.of(run_id)
        return run.error if run else None

    async def upgrade_entries(self) -> None:
        """Replace the entries of store format 1, in their order. Readers need not wait for it."""
        entries, page = self._js.read(self._stream, self._old_entries), list[Stored]()
        # Retention frees storage only once the router has started, so the next start does the rest.
        with contextlib.suppress(StorageFull):
            async for stored in entries:
                page.append(stored)
                if len(page) == _PAGE:
                    await self._replace(page)
                    page = []
            if page:
                await self._replace(page)

    async def _replace(self, old: list[Stored]) -> None:
        messages: list[Outgoing] = []
        for _, run in await self._summaries(old):
            start = msgspec.structs.replace(run, status=RunStatus.PLANNING, error=None)
            messages += map(self.run_message, [start, run] if run.status in UNSUCCESSFUL else [start])
        js = JetStream(self._connection, _UPGRADE_RETRY_SECONDS)
        await js.store_all(messages)
        await js.purge(self._stream, self._old_entries, seq=old[-1].seq + 1)

    async def mark_retried(self, run_id: str, retry_id: str) -> bool:
        """False if it was marked already. The mark outlives the retry, and goes with the retried run."""
        claims = Claims(self.context)
        if await claims.swap("retry", run_id, value=retry_id, version=0):
            return True
        # A follow-up may have marked it since the caller looked.
        version, mark = await claims.get("retry", run_id)
        return not isinstance(mark, str) and bool(
            await claims.swap("retry", run_id, value=retry_id, version=version)
        )

    async def mark_followed(self, run_id: str, follow_up: str) -> None:
        """Marks the run or, if it has been retried, its latest retry. A mark is purged only with its run."""
        claims, log = Claims(self.context), RunLog(self.context)
        for _ in range(_MAX_RETRIES):
            # The inbox first: a submission leaves it only once it is in the log.
            if not await Inbox(self.context).has_submission(run_id):
                head = (await log.heads([run_id])).get(run_id)
                if head is None or head.deleted:
                    return
            if await claims.swap("retry", run_id, value={"followed_by": follow_up}, version=0):
                return
            if not isinstance(mark := (await claims.get("retry", run_id))[1], str):
                return
            run_id = mark

    async def follow_up_of(self, run_id: str) -> str | None:
        mark = (await Claims(self.context).get("retry", run_id))[1]
        return str(mark.get("followed_by")) if isinstance(mark, dict) else None

    async def retries_of(self, run_ids: list[str]) -> dict[str, str]:
        """For those of up to 1,000 runs that have been retried, the id of the retry."""
        claims, stream = Claims(self.context), self._subjects.stream("claim")
        wanted = {self._subjects.of("claim.retry", run_id): run_id for run_id in run_ids}
        marks = await self._js.last_of_each(stream, list(wanted)) if wanted else None
        cells = {wanted[stored.subject]: claims.decode_cell(stored) for stored in marks or ()}
        return {run_id: cell.value for run_id, cell in cells.items() if cell and isinstance(cell.value, str)}

    async def question_message(self, asked: Envelope, shared: SharedValues | None) -> Outgoing:
        assert isinstance(asked.payload, Asked)
        subject = self._subjects.of("question", asked.run_id or "", asked.payload.question.id)
        return Outgoing(subject, await self._codec.encode(asked, shared), {"Nats-Msg-Id": asked.id})

    async def close_question(self, run_id: str, question: str) -> None:
        subject = self._subjects.of("question", run_id, question)
        await self._js.purge(self._subjects.stream("question"), subject)

    async def close_questions(self, run_id: str) -> None:
        await self._js.purge(self._subjects.stream("question"), f"{self._subjects.of('question', run_id)}.>")

    async def count_questions(self) -> int:
        """How many questions may be open."""
        path = f"STREAM.INFO.{self._subjects.stream('question')}"
        if not self._subjects.merged:
            return int((await self._js.api(path))["state"]["messages"])
        # With an offset past the end of the list, the server sends only its length.
        query = {"subjects_filter": self._subjects.under("question"), "offset": 2**30}
        return int((await self._js.api(path, query))["total"])

    async def questions(self, after: int) -> AsyncIterator[tuple[int, str, str]]:
        """For each question that may be open, oldest first: a position to resume from, its run and its id."""
        stream = self._subjects.stream("question")
        async for stored in self._js.read(stream, self._subjects.under("question"), after):
            # By the subject alone, so that a malformed message in place of a question does not hide it.
            tokens = stored.subject.split(".")[3:]
            if len(tokens) == 2 and (run_id := text_of(tokens[0])):
                yield stored.seq, run_id, tokens[1]
