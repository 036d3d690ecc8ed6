"""Several simulated runs that share one clock, one world and one set of workers."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self

from planbus.testing.harness import CoreHarness
from planbus.testing.simulation import Simulation
from planbus.testing.workers import TIMER, RecordedCall, SimulatedWorkers
from planbus.world.relay import SyncWorld
from planbus_schemas import messages as m


class SharedWorkers(SimulatedWorkers):
    """No run decides how far the clock goes: its owner moves it. `harness` is only the clock."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # A run and its child runs have one trace.
        self._by_trace: dict[str, SharedRun] = {}
        self.calls_by_trace: defaultdict[str, list[RecordedCall]] = defaultdict(list)
        self.close_with(self)

    def start(
        self, envelope: m.Envelope, world: SyncWorld, advance: Callable[[float], object]
    ) -> "SharedRun":
        submission = envelope.payload
        assert isinstance(submission, m.Submit) and envelope.run_id
        harness = self.harness.for_run(envelope.run_id)
        harness.trace_id = envelope.trace_id
        self.send(harness, envelope.sender, submission)
        run = self._by_trace[envelope.trace_id] = SharedRun(self, harness, submission, world, advance)
        return run

    def next_at(self) -> float:
        return self._schedule[0][0] if self._schedule else math.inf

    def run_due(self) -> None:
        """Do all that is due by now."""
        self.require_open()
        moved = {}
        while self._notify_watchers() or self.next_at() <= self.harness.now:
            at, rank, _, harness, action = heapq.heappop(self._schedule)
            if rank != TIMER or at == harness.run.timer_at:
                known = len(self.calls)
                action()
                self.calls_by_trace[harness.trace_id] += self.calls[known:]
                moved[harness.trace_id] = self._by_trace[harness.trace_id]
        for run in moved.values():
            run._report()


class SharedRun(Simulation):
    """One of those runs. Its methods let all the others go on too."""

    def __init__(
        self,
        workers: SharedWorkers,
        harness: CoreHarness,
        submission: m.Submit,
        world: SyncWorld,
        advance: Callable[[float], object],
    ) -> None:
        self._workers, self._harness, self._submission, self._advance = workers, harness, submission, advance
        self._calls, self._started_at, self._said = workers.calls_by_trace[harness.trace_id], harness.now, []
        self.id, self.input, self.world = harness.run.id, submission.input, world

    @property
    def calls(self) -> list[RecordedCall]:
        """Here `at` is in seconds since 1970."""
        return list(self._calls)

    @property
    def elapsed(self) -> float:
        return (
            self._harness.records[-1].at if self._harness.run.end else self._harness.now
        ) - self._started_at

    def close(self) -> None:
        """The workers are shared, so their owner closes them."""

    def _resume(self, payload: m.Inbound | None, seconds: float = 0.0) -> Self:
        if payload is not None and not self._harness.run.end:
            self._workers.send(self._harness, "client", payload)
        self._advance(seconds)
        return self
