"""A run's calls that are in flight, and those whose outcome is unknown."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from planbus.runs.tasks import InFlightCall, Task
from planbus_schemas import events as e


@dataclass(slots=True, eq=False)
class Calls:
    dispatched: int = 0
    #: The latest time at which any of them may start.
    not_after: float = 0.0
    in_flight: dict[str, InFlightCall] = field(default_factory=dict)
    #: Those of them that are direct calls, each with the time at which it was last probed, or else sent.
    direct: dict[str, float] = field(default_factory=dict)
    #: How many of them are being withdrawn.
    withdrawing: int = 0
    #: By pool, the places taken in its window. An idle pool has no entry, so `len` counts the busy ones.
    window: Counter[str] = field(default_factory=Counter)
    #: The calls in flight, by pool and by their estimate of usd and tokens.
    estimates: Counter[tuple[str, float, int]] = field(default_factory=Counter)
    unknown: dict[Task, None] = field(default_factory=dict)
    succeeded_pools: set[str] = field(default_factory=set)
    #: By `StepFailed.fingerprint`, the plan versions in which a call has failed.
    failed: dict[str, set[int]] = field(default_factory=dict)

    def add_in_flight(self, task: Task, call: e.Dispatched, at: float) -> None:
        self.dispatched += 1
        if call.not_after > self.not_after:
            self.not_after = call.not_after
        # A child run is in no queue from which it could be withdrawn. Only a cancel reaches it.
        task.in_flight = self.in_flight[call.call] = InFlightCall(call, task, at, None, bool(call.child))
        if call.executor:
            self.direct[call.call] = at
        _increment(self.window, call.pool)
        _increment(self.estimates, _estimate(task, call))

    def remove_in_flight(self, sent: InFlightCall) -> None:
        del self.in_flight[sent.call.call]
        self.direct.pop(sent.call.call, None)
        sent.task.in_flight = None
        self.withdrawing -= sent.withdrawing is not None
        decrement(self.window, sent.call.pool)
        decrement(self.estimates, _estimate(sent.task, sent.call))

    def on_probing(self, event: e.Probing, at: float) -> None:
        self.direct.update(dict.fromkeys(event.calls, at))

    def on_withdrawing(self, event: e.Withdrawing) -> None:
        for call in event.calls:
            self.withdrawing += self.in_flight[call].withdrawing is None
            self.in_flight[call].withdrawing = event.why

    def on_found_started(self, event: e.FoundStarted) -> None:
        sent = self.in_flight[event.call]
        sent.withdrawing, sent.started = None, True
        self.withdrawing -= 1


# These avoid `+=` and `del`, which a Counter does in Python.
def _increment(counts: Counter[Any], key: object) -> None:
    counts[key] = counts.get(key, 0) + 1


def decrement(counts: Counter[Any], key: object) -> None:
    if left := counts[key] - 1:
        counts[key] = left
    else:
        counts.pop(key)


def _estimate(task: Task, call: e.Dispatched) -> tuple[str, float, int]:
    estimate = task.step.estimate
    return (call.pool, estimate.usd, estimate.tokens) if estimate else (call.pool, 0.0, 0)
