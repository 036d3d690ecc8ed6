"""The runs whose questions a client has lately read or settled, so that each answer costs no replay."""

import asyncio

from planbus.history.cache import RunCache
from planbus.history.reader import History
from planbus.runs.state import Run
from planbus_bus.stores.runlog import RunLog

_MOST_RUNS = 64


class Histories:
    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._cache = RunCache[tuple[History, asyncio.Lock]](_MOST_RUNS)

    async def read(self, run_id: str) -> Run:
        """The run as it stands. It may change at any later `await`, and is not to be changed."""
        entry = history, lock = self._cache.get(run_id) or (History(self._log, run_id), asyncio.Lock())
        # Before the read too, so that those who come meanwhile share it.
        self._cache.put(run_id, entry, history.run, history.shared.memory)
        async with lock:
            await history.catch_up()
        self._cache.put(run_id, entry, history.run, history.shared.memory)
        return history.run
