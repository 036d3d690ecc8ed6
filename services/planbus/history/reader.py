"""Reads a run from its log, and keeps up with it."""

from collections import Counter
from collections.abc import AsyncIterator

from planbus.runs.apply import replay
from planbus.runs.state import Run
from planbus_bus.encoding.blobs import Blob
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.runlog import RunLog
from planbus_schemas.events import QuestionAsked, QuestionClosed, Record, RunStarted


def begins_run(record: Record) -> bool:
    """A later record does so if retention has freed the id for another run, or if it ends a run unread."""
    return bool(record.events) and isinstance(record.events[0], RunStarted)


class History:
    def __init__(self, log: RunLog, run_id: str, shared: SharedValues | None = None) -> None:
        self._log = log
        self.run = Run(run_id)
        self.seq = 0
        self.last: Record | None = None
        self.shared = SharedValues() if shared is None else shared
        #: The size of the large values in the open questions, each counted once.
        self.question_bytes = 0
        self._blobs_of: dict[str, set[Blob]] = {}
        self._uses: Counter[Blob] = Counter()

    async def read_new(self) -> AsyncIterator[Record]:
        """Apply each record that is new, and yield it."""
        async for seq, record in self._log.read(self.run.id, self.seq, self.shared):
            if record is None:
                self.seq = seq
                continue
            if self.last and begins_run(record):
                self.run = Run(self.run.id)
            replay(self.run, record)
            self.appended(seq, record)
            yield record

    def appended(self, seq: int, record: Record) -> None:
        """The record has been applied, and is the last that was read or written with `shared`."""
        self.seq, self.last = seq, record
        blobs, self.shared.by_event = self.shared.by_event, {}
        for index, event in enumerate(record.events) if blobs or self._blobs_of else ():
            if isinstance(event, QuestionAsked) and index in blobs:
                self._blobs_of[event.question.id] = blobs[index]
                for blob in blobs[index]:
                    self.question_bytes += 0 if self._uses[blob] else blob.size
                    self._uses[blob] += 1
            elif isinstance(event, QuestionClosed):
                for blob in self._blobs_of.pop(event.question, ()):
                    self._uses[blob] -= 1
                    if not self._uses[blob]:
                        del self._uses[blob]
                        self.question_bytes -= blob.size

    async def catch_up(self) -> bool:
        """Whether there was anything new."""
        before = self.seq
        async for _ in self.read_new():
            pass
        return self.seq != before
