"""Divides an activity into phases, using up to three clocks that need not agree.

Only the routers' clock positions a span. An agent's duration is always trusted, and its start time only if
that is possible. The server's clock gives the time that a message spent in the router's inbox.
"""

import math

from planbus_schemas.outcomes import Work

#: Clocks that differ by less than this count as one.
_TOLERANCE = 0.05


class Clocks:
    def __init__(self) -> None:
        #: The agents whose clocks are known to be off, with the least that they are ahead (negative: behind).
        self.skewed: dict[str, float] = {}
        #: The shortest stay in the inbox so far. The server's clock may be behind by that much.
        self.least_lag = math.inf
        self._lag: float | None = None

    def observe(self, at: float, stored_at: float | None) -> None:
        self._lag = None if stored_at is None else at - stored_at
        if self._lag is not None:
            self.least_lag = min(self.least_lag, self._lag)

    def lag(self) -> float:
        """How long the current record's message waited for a router, by the server's clock alone."""
        return 0.0 if self._lag is None else self._lag - self.least_lag

    def divide(self, start: float, end: float, work: Work) -> tuple[float, float]:
        """When the work began and ended. Before it the request was queued, and after it the reply was."""
        seconds = min(max(work.seconds, 0.0), end - start)
        early, late = start - work.began, work.began + work.seconds - end
        if max(early, late) > _TOLERANCE:
            self.skewed[work.agent] = late if late > early else -early
        if work.agent in self.skewed:
            lag = self.lag()
        elif self._lag is None:
            lag = -late
        else:
            # The router is blamed only for the lag that both clocks confirm.
            lag = min(-late, self._lag - min(self.least_lag, 0.0))
        ended = end - min(max(lag, 0.0), end - start - seconds)
        return max(start, ended - seconds), max(start, ended)
