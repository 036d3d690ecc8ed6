"""Checks a plan's steps and estimates against what is left of its run's limits."""

from collections.abc import Mapping

from planbus.common.text import preview
from planbus.plans.context import ValidationContext
from planbus.plans.graph import Needs
from planbus.plans.problems import Report
from planbus_schemas.plans import Step

# Three estimates of 0.1 must fit a limit of 0.3.
_ROUNDING = 1e-9


def check_budgets(
    new: Mapping[str, Step],
    counts: Mapping[str, int],
    needs: Needs,
    ordered: list[str],
    context: ValidationContext,
    report: Report,
) -> None:
    """`counts` are the calls of each step: 1, or the items of a for_each whose list is known."""
    usd, tokens = 0.0, 0
    timed = False
    for name, step in new.items():
        if step.estimate is not None:
            usd += step.estimate.usd * counts[name]
            tokens += _bounded(step.estimate.tokens) * counts[name]
        timed = timed or step.estimate is not None or step.delay > 0
    seconds, last = _critical_path(new, counts, needs, ordered) if timed else (0.0, "")
    limits = context.limits
    for key, planned, used, limit in (
        ("steps", sum(counts.values()), context.steps_used, limits.steps),
        ("usd", usd, context.spent.usd, limits.usd),
        ("tokens", tokens, context.spent.tokens, limits.tokens),
        ("seconds", seconds, context.elapsed, limits.seconds),
    ):
        if limit is not None and planned > 0 and planned + used > limit + _ROUNDING:
            where = f" up to the end of step {preview(last)}" if key == "seconds" else ""
            before = f", the run has used {used:,.10g}" if used else ""
            report.add(
                "budget",
                f"the plan needs {planned:,.10g} {key}{where}{before}, and the limit is {limit:,.10g}. "
                f"Plan less, or raise limits.{key}.",
            )


def _bounded(count: int) -> int:
    """An estimate out of range is reported by parsing. Here it must only not overflow a float."""
    return max(0, min(count, 2**63))


def _critical_path(
    new: Mapping[str, Step], counts: Mapping[str, int], needs: Needs, ordered: list[str]
) -> tuple[float, str]:
    ends: dict[str, float] = {}
    for name in ordered:
        step = new[name]
        at_once = max(1, step.concurrency or counts[name])
        rounds = -(-counts[name] // at_once)
        start = max((ends.get(other, 0.0) for other in needs[name]), default=0.0)
        ends[name] = start + step.delay + (step.estimate.seconds * rounds if step.estimate else 0.0)
    last = max(ends, key=ends.__getitem__, default="")
    return ends.get(last, 0.0), last
