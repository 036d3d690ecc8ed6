"""Measures the skew between this host's clock and the NATS servers'. Deadlines and timers depend on both."""

import time
from datetime import datetime
from typing import NamedTuple

from planbus_bus.transport.problems import Problems

# A skew above this many seconds is reported.
_REPORT_SKEW = 10.0
# Above this, a service takes no work: it would expire calls and questions, and delete runs, too soon.
_PAUSE_SKEW = 300.0
# An older reading is dropped, since its node may be gone.
_KEPT_SECONDS = 30.0


class _Reading(NamedTuple):
    at: float
    #: Each clock's time, minus the monotonic time.
    theirs: float
    ours: float


class Clock:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._readings: dict[str, _Reading] = {}

    def note(self, node: str, stamp: str, asked_at: float) -> None:
        """`stamp` is the node's time in its reply. `asked_at` is by the monotonic clock."""
        now, ours = time.monotonic(), _offset()
        if now - asked_at > _REPORT_SKEW / 2:
            return
        # The monotonic clock stops while a host sleeps, which makes earlier readings invalid.
        self._readings = {
            name: each
            for name, each in self._readings.items()
            if each.at > now - _KEPT_SECONDS and abs(each.ours - ours) < 1
        }
        theirs = datetime.fromisoformat(stamp).timestamp() - (asked_at + now) / 2
        self._readings[node] = _Reading(now, theirs, ours)
        skew = max(self._skews(), key=abs)
        if abs(skew) <= _REPORT_SKEW:
            return self._problems.clear(self)
        way = "ahead of" if skew > 0 else "behind"
        self._problems.report(
            self,
            f"This host's clock is {_format_skew(abs(skew))} {way} a NATS server's. "
            f"{'No service here takes work until they agree. ' if self.paused else ''}"
            "Set the one that is wrong, and run NTP on both.",
        )

    def _skews(self) -> list[float]:
        """A jump of this host's clock shows at once, with no new reading."""
        ours = _offset()
        return [ours - each.theirs for each in self._readings.values()]

    @property
    def skewed(self) -> bool:
        return any(abs(skew) > _REPORT_SKEW for skew in self._skews())

    @property
    def paused(self) -> bool:
        """One node that agrees is enough, so that a single node with a wrong clock pauses no service."""
        return min(map(abs, self._skews()), default=0) > _PAUSE_SKEW


def _offset() -> float:
    return time.time() - time.monotonic()


def _format_skew(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
