"""Reads a run from its log, and keeps up with it."""

from collections.abc import AsyncIterator

from planbus.runs.apply import replay
from planbus.runs.state import Run
from planbus_bus.runlog import RunLog
from planbus_schemas.events import Record, RunStarted


class History:
    def __init__(self, log: RunLog, run_id: str) -> None:
        self._log = log
        self.run = Run(run_id)
        self.seq = 0
        self.last: Record | None = None

    async def step(self) -> AsyncIterator[Record]:
        """Apply each record that is new, and yield it."""
        async for seq, record in self._log.read(self.run.id, self.seq):
            if record:
                if self.last and record.events and isinstance(record.events[0], RunStarted):
                    # Retention has freed the id since, and this is another run.
                    self.run = Run(self.run.id)
                replay(self.run, record)
                self.last = record
            self.seq = seq
            if record:
                yield record

    async def catch_up(self) -> bool:
        """Whether there was anything new."""
        before = self.seq
        async for _ in self.step():
            pass
        return self.seq != before
