"""Replays a run's log, and keeps up with it."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Self

from planbus.runs.apply import replay
from planbus.runs.state import Run
from planbus_bus.encoding.blobs import Blob
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.runlog import RunLog
from planbus_schemas.events import QuestionAsked, QuestionClosed, Record, RunStarted


async def first_record(log: RunLog, run_id: str, shared: SharedValues | None = None) -> Record | None:
    """None for a run with no log."""
    async with aclosing(log.read(run_id, 0, shared)) as records:
        return await anext((record async for _, record in records if record), None)


class LogReader(ABC):
    """A position in a run's log. A subclass builds its own state from the records."""

    def __init__(self, log: RunLog, run_id: str, shared: SharedValues | None = None) -> None:
        self._log, self._run_id = log, run_id
        self.seq = 0
        self.last: Record | None = None
        self.shared = SharedValues() if shared is None else shared
        self.reset(run_id)

    @classmethod
    async def load(cls, log: RunLog, run_id: str, shared: SharedValues | None = None) -> Self:
        await (reader := cls(log, run_id, shared)).catch_up()
        return reader

    @abstractmethod
    def reset(self, run_id: str) -> None:
        """Starts from an empty run."""

    @abstractmethod
    def apply(self, seq: int, record: Record) -> None: ...

    def advance(self, seq: int, record: Record | None) -> None:
        """Moves past the log's next message, and applies it if it is a record."""
        if record:
            # A log starts again when its id is reused after retention, or a run is ended with no replay.
            if self.last and record.events and isinstance(record.events[0], RunStarted):
                self.reset(self._run_id)
            self.apply(seq, record)
        self.seq, self.last = seq, record or self.last

    async def read_new(self, up_to: float = math.inf) -> AsyncIterator[Record]:
        """Applies and yields each new record, up to the sequence `up_to`."""
        async for seq, record in self._log.read(self._run_id, self.seq, self.shared):
            self.advance(seq, record)
            if record:
                yield record
            if seq >= up_to:
                return

    async def catch_up(self) -> bool:
        """Returns whether there was anything new."""
        before = self.seq
        async for _ in self.read_new():
            pass
        return self.seq != before


class History(LogReader):
    """Builds the run's state."""

    def reset(self, run_id: str) -> None:
        self.run = Run(run_id)
        #: How many records the run has. Unlike a sequence, it is the same after a restore.
        self.records = 0
        #: The size of the large values in the open questions, each counted once.
        self.question_bytes = 0
        self._blobs_of: dict[str, set[Blob]] = {}
        self._uses: Counter[Blob] = Counter()

    def apply(self, seq: int, record: Record) -> None:
        replay(self.run, record)
        self.appended(seq, record)

    def appended(self, seq: int, record: Record) -> None:
        """Notes a record that is already applied. It must be the last one read or written with `shared`."""
        self.seq, self.last, self.records = seq, record, self.records + 1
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
