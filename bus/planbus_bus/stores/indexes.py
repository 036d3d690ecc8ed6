"""Ways to find runs without reading every log. The logs are the source of truth: an entry points at one."""

import contextlib
import time
from collections.abc import AsyncIterator

import msgspec

from planbus_bus.encoding.codec import DECODE_ERRORS, MalformedMessage, UnsupportedVersion, peek_fields
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.component import Component
from planbus_bus.stores.runlog import record_fields
from planbus_bus.subjects import text_of, token
from planbus_bus.transport.api import Stored
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas.messages import Asked, Envelope
from planbus_schemas.outcomes import Summary

_PAGE, _MAX_PAGE = 64, 1000
_SKEW_SECONDS = 60


class _Entry(msgspec.Struct):
    v: int
    run: Summary


_decode_entry = msgspec.json.Decoder(_Entry).decode


def open_summary(stored: Stored) -> Summary:
    """Raises MalformedMessage or UnsupportedVersion."""
    try:
        entry = _decode_entry(stored.data)
        version, summary = entry.v, entry.run
    except DECODE_ERRORS as error:
        if type(version := peek_fields(stored.data).get("v", 0)) is not int or version < 2:
            raise MalformedMessage(f"it is not an entry of the index of runs: {error}") from None
    if version > 1:
        raise UnsupportedVersion(f"it has version {version}")
    if stored.subject.split(".")[3:] != [token(summary.run_id)] or not 0 <= (summary.started_at or 0) < 1e11:
        raise MalformedMessage("its run is not the one that its subject names, or its time is impossible")
    return summary


class Indexes(Component):
    def run_message(self, summary: Summary) -> Outgoing:
        subject = self._subjects.of("run", summary.run_id)
        # The message id includes the start time, since a purged run's id may be used again.
        headers = {"Nats-Msg-Id": f"{subject}@{summary.started_at}"}
        return Outgoing(subject, msgspec.json.encode(_Entry(1, summary)), headers)

    async def has_run(self, run_id: str) -> bool:
        return await self._js.last(self._subjects.stream("run"), self._subjects.of("run", run_id)) is not None

    async def started_before(self, cutoff: float) -> AsyncIterator[list[str]]:
        """Pages of run ids, oldest first."""
        page = []
        async for stored in self._js.read(self._subjects.stream("run"), self._subjects.under("run")):
            with contextlib.suppress(MalformedMessage, UnsupportedVersion):
                # An entry from a clock that was far ahead must not hide the entries after it.
                if cutoff < (open_summary(stored).started_at or 0) < time.time() + _SKEW_SECONDS:
                    break
            if run_id := text_of(stored.subject.split(".", 3)[3]):
                page.append(run_id)
            if len(page) == _MAX_PAGE // 2:
                yield page
                page = []
        yield page

    async def newest_runs(self, before: int | None = None) -> AsyncIterator[list[tuple[int, Summary]]]:
        """Pages of runs, newest first. Each run comes with a position, which may be a later `before`."""
        stream = self._subjects.stream("run")
        state = (await self._js.api(f"STREAM.INFO.{stream}"))["state"]
        end, width = state["last_seq"] if before is None else min(before - 1, state["last_seq"]), _PAGE
        while state["messages"] and end >= state["first_seq"]:
            page = []
            async for stored in self._js.read(stream, self._subjects.under("run"), max(end - width, 0), end):
                try:
                    page.append((stored.seq, open_summary(stored)))
                except (MalformedMessage, UnsupportedVersion) as error:
                    if isinstance(error, MalformedMessage):
                        self._dead_letters.skip(stored, str(error))
                    page += [(stored.seq, it) for it in await self._from_log(stored.subject.split(".", 3)[3])]
            yield page[::-1]
            # Retention leaves wide gaps behind a run that waits long for a person.
            end, width = end - width, width * 2 if len(page) < _MAX_PAGE // 2 else _MAX_PAGE

    async def _from_log(self, run_token: str) -> list[Summary]:
        """A malformed message may have replaced the entry of a real run."""
        if (run_id := text_of(run_token)) is not None:
            first = await self._js.next(self._subjects.stream("log"), self._subjects.of("log", run_id), 0)
            with contextlib.suppress(*DECODE_ERRORS, LookupError, TypeError):
                if first and (record := record_fields(first)):
                    fields = {"app": "default", "goal": None, **record["events"][0]["submission"], **record}
                    return [msgspec.convert({**fields, "started_at": record["at"]}, Summary)]
        return []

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
