"""The results of an evaluation, and their report as text."""

from collections.abc import Sequence
from itertools import groupby
from textwrap import indent
from typing import Any

from msgspec import Struct

from planbus.common.cost import cost_parts, total_cost
from planbus.common.documents import yaml_text
from planbus.common.text import printable
from planbus_schemas.outcomes import Cost

_MAX_LINES = 60
_MAX_FAILURES = 3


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
        cases = [list(trials) for _, trials in groupby(self.trials, lambda trial: trial.case)]
        return "\n".join([*map(case_report, cases), summary(self)])

    # What pytest shows of `assert scorecard.ok`.
    __repr__ = __str__

    def __bool__(self) -> bool:
        return self.ok


def case_report(trials: Sequence[Trial]) -> str:
    """A line for the case, and below it each distinct way in which it failed."""
    passed = sum(trial.passed for trial in trials)
    verdict = "ERROR" if any(t.error for t in trials) else "pass" if passed == len(trials) else "FAIL"
    notes = [f"{passed} of {len(trials)}"] if len(trials) > 1 else []
    notes += [f"{repairs} repaired"] if (repairs := sum(trial.repairs for trial in trials)) else []
    notes += cost_parts(total_cost(trial.cost for trial in trials))
    line = f"{verdict:<6}{trials[0].case}" + (f"  ({', '.join(notes)})" if notes else "")
    failures = {(trial.error, *trial.faults): trial for trial in reversed(trials) if not trial.passed}
    details = [indent(_failure(trial), " " * 6) + "\n" for trial in list(failures.values())[:_MAX_FAILURES]]
    return "\n".join([line, *details])


def _failure(trial: Trial) -> str:
    if trial.error:
        return _clipped(trial.error)
    parts = [f"- {fault}" for fault in trial.faults]
    if trial.plan is not None:
        parts += ["The plan:", indent(_clipped(yaml_text(trial.plan)), "  ")]
    # If the plan was accepted at once and nothing ran, the transcript would only repeat it.
    if trial.repairs or trial.intent != "plan":
        parts += ["What happened:", indent(_clipped(trial.transcript), "  ")]
    return "\n".join(parts)


def _clipped(text: str) -> str:
    lines = [printable(line, 1000) for line in text.rstrip("\n").split("\n")]
    if (more := len(lines) - _MAX_LINES) > 1:
        lines[_MAX_LINES // 2 : -_MAX_LINES // 2] = [f"… {more:,} more lines"]
    return "\n".join(lines)


def summary(card: Scorecard) -> str:
    # Rounded down, so that a rate which misses the threshold never reads as if it met it.
    rate = card.passed * 1000 // card.total / 10
    parts = [f"{card.passed:,} of {card.total:,} passed ({rate:g}%)."]
    if card.threshold < 1:
        met = card.pass_rate >= card.threshold
        parts.append(f"That {'meets' if met else 'misses'} the threshold of {card.threshold * 100:g}%.")
    if errors := sum(trial.error is not None for trial in card.trials):
        untried = card.total - len(card.trials)
        rest = f", and the last {untried:,} were not tried" if untried else ""
        parts.append(f"The model gave no reply in {errors:,}{rest}.")
    if spent := cost_parts(card.cost):
        parts.append(f"Cost: {', '.join(spent)}.")
    return " ".join(parts)
