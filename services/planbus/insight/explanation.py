"""Everything that `explain` reports about a run, as data."""

from msgspec import Struct

from planbus.insight.critical_path import Family, Part, critical_path, horizon
from planbus.insight.delays import slowest, totals
from planbus.insight.failures import root_cause
from planbus.insight.findings import Finding
from planbus.insight.pauses import PauseOf, no_pause, waiting_for_pause
from planbus.insight.spans import Party
from planbus.insight.timeline import Timeline
from planbus_schemas.codes import RunStatus
from planbus_schemas.outcomes import Cost, RunError
from planbus_schemas.plans import Limits


class Spending(Struct, kw_only=True):
    """`planner` and `steps` add up to `total`. A child run's cost is part of its step's."""

    total: Cost
    planner: Cost
    steps: dict[str, Cost]
    children: dict[str, Cost]
    #: How much of each limit the run has used, by the limit's name.
    used: dict[str, float]
    limits: Limits | None


class Explanation(Struct, kw_only=True):
    """`error` is the last error, and `failure` its root cause.

    `delay` is the pause that the run waits for, or else where most of the time went.
    """

    run_id: str
    trace_id: str
    status: RunStatus
    seconds: float
    error: RunError | None
    failure: Finding | None
    delay: Finding | None
    #: The optional steps and items that failed.
    skipped: list[str]
    layers: dict[Party, float]
    critical_path: list[Part]
    cost: Spending


def explain(family: Family, run_id: str, now: float, pause_of: PauseOf = no_pause) -> Explanation:
    """`now` matters only for a run that has not ended."""
    timeline = family[run_id]
    run, root = timeline.run, timeline.root
    path = critical_path(family, run_id, now)
    seconds = horizon(timeline, now) - root.start if root else 0.0
    delay = slowest(family, run_id, path)[0] if root else _not_started(run_id)
    return Explanation(
        run_id=run_id,
        trace_id=run.trace_id,
        status=run.status,
        seconds=seconds,
        error=run.end.error if run.end else run.stop.error if run.stop else None,
        failure=root_cause(family, run_id),
        delay=waiting_for_pause(family, run_id, now, pause_of) or delay,
        skipped=[key for key, task in run.tasks.items() if task.tolerated],
        layers=dict.fromkeys(Party, 0.0) | totals(path, lambda part: part.layer),
        critical_path=path,
        cost=spending(timeline, seconds),
    )


def _not_started(run_id: str) -> Finding:
    return Finding(
        layer=Party.ROUTER,
        cause="no_router",
        summary="No router has seen this run yet.",
        evidence=["Its submission is stored, and its log is empty."],
        advice="Start a router with `planbus router`, or go on with `planbus wait RUN --app FILE`.",
        run_id=run_id,
    )


def spending(timeline: Timeline, seconds: float) -> Spending:
    run = timeline.run
    return Spending(
        total=run.usage.spent,
        planner=timeline.costs.get(None, Cost()),
        steps={step: cost for step, cost in timeline.costs.items() if step is not None},
        children={child.id: child.reported.cost for child in run.children.values()},
        used={
            "usd": run.usage.spent.usd,
            "tokens": run.usage.spent.tokens,
            "calls": run.usage.calls,
            "steps": run.usage.steps,
            "replans": max(run.version - 1, 0),
            "seconds": seconds,
        },
        limits=timeline.limits,
    )
