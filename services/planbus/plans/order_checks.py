"""The checks that need the order of a plan's steps: the run's limits, and the tools' `requires`."""

from collections.abc import Iterator, Mapping

from planbus.common.text import preview
from planbus.plans.context import ValidationContext
from planbus.plans.fields import InvalidStep
from planbus.plans.graph import Needs
from planbus.plans.kinds import kind_of
from planbus.plans.problems import ProblemReport
from planbus_schemas.plans import Step
from planbus_schemas.tools import name_in, pool_of

# Three estimates of 0.1 must fit a limit of 0.3.
_ROUNDING = 1e-9
# Sets of required pools are bits of an integer. A step that is already reported as faulty might
# have been meant to supply any of them.
_EVERY_POOL = -1


def check_budgets(
    new: Mapping[str, Step],
    counts: Mapping[str, int],
    needs: Needs,
    ordered: list[str],
    context: ValidationContext,
    report: ProblemReport,
) -> None:
    """`counts` are each step's calls: 1, the items of a known list, or 0 if it may make none."""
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
        delay = step.delay if counts[name] else 0.0
        ends[name] = start + delay + (step.estimate.seconds * rounds if step.estimate else 0.0)
    last = max(ends, key=ends.__getitem__, default="")
    return ends.get(last, 0.0), last


def check_prerequisites(
    new: Mapping[str, Step],
    needs: Needs,
    ordered: list[str],
    context: ValidationContext,
    report: ProblemReport,
) -> None:
    requirements = {name: list(_requirements(step, context)) for name, step in new.items()}
    pools = {pool for wanted in requirements.values() for _, pool, _ in wanted}
    bits = {pool: 1 << index for index, pool in enumerate(pools)}
    upstream: dict[str, int] = {}
    for name in ordered:
        before = 0
        for other in needs[name]:
            before |= upstream[other] if other in upstream else _supplied_by_past(other, bits, context)
        upstream[name] = before | _supplied(new[name], bits, context)
        for tool, pool, undoing in requirements[name]:
            if not (upstream[name] if undoing else before) & bits[pool]:
                required = preview(name_in(context.app, pool))
                report.add(
                    "prerequisite",
                    f"{preview(tool)} may only run after a step of {required}. "
                    f'Add one if there is none, and name it in this step\'s "after".',
                    name,
                )


def _requirements(step: Step, context: ValidationContext) -> Iterator[tuple[str, str, bool]]:
    """For each unmet requirement: the step's tool, the pool that it requires, and whether it is the undo."""
    if isinstance(step, InvalidStep):
        return
    for action in (step, *step.fallbacks, step.undo):
        if action is not None and (tool := context.tool(action.tool)):
            for name in tool.requires:
                pool = pool_of(tool.app, name)
                if pool not in context.succeeded_pools:
                    yield action.tool, pool, action is step.undo


def _supplied(step: Step, bits: Mapping[str, int], context: ValidationContext) -> int:
    if isinstance(step, InvalidStep):
        return _EVERY_POOL
    supplied = 0
    # A child run's calls meet no prerequisite of its parent.
    for name in (*[step.tool] * (kind_of(step) == "tool"), *[fallback.tool for fallback in step.fallbacks]):
        pool = pool_of(context.app, name)
        supplied |= bits.get(pool, 0) if pool in context.tools else _EVERY_POOL
    return supplied


def _supplied_by_past(name: str, bits: Mapping[str, int], context: ValidationContext) -> int:
    past = context.past.get(name)
    if past is None or past.state == "failed":
        return _EVERY_POOL
    return 0 if past.state in ("tolerated", "skipped") else _supplied(past.step, bits, context)
