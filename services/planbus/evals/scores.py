"""What comes of an evaluation."""

from typing import Any

from msgspec import Struct

from planbus_schemas.outcomes import Cost


class Trial(Struct, kw_only=True):
    """One attempt at one case."""

    case: str
    passed: bool
    faults: list[str]
    #: The model gave no reply, so the trial says nothing of how well it plans.
    error: str | None
    intent: str | None
    #: The answer, the question, or the reason for giving up.
    said: Any
    #: The last plan that the router accepted.
    plan: dict[str, Any] | None
    repairs: int
    cost: Cost
    seconds: float
    transcript: str


class Scorecard(Struct, kw_only=True):
    """`str` gives the report that `planbus eval` prints."""

    #: The pass rate has reached the threshold, and no trial had an error.
    ok: bool
    passed: int
    #: Includes the trials that were skipped after repeated errors.
    total: int
    pass_rate: float
    threshold: float
    cost: Cost
    trials: list[Trial]

    def __str__(self) -> str:
        from planbus.evals.scorecard import report

        return report(self)

    # What pytest shows of `assert scorecard.ok`.
    __repr__ = __str__

    def __bool__(self) -> bool:
        return self.ok
