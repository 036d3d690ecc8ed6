"""Metrics of latency, retries, replans and cost from runs' logs, and of each pool's backlog."""

from collections.abc import Iterator, Mapping

from opentelemetry.metrics import CallbackOptions, Histogram, Meter, Observation

from planbus.insight.span_builder import ROOT
from planbus.insight.spans import Kind, Span
from planbus.insight.timeline import Timeline
from planbus.telemetry import names as n
from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.tools import CHECK, FILL, PLANNER, PROMPT, ToolSpec, pool_of

_BUCKET_SECONDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 21_600, 86_400]
_PLANNER_POOLS = {Kind.CONSULT: PLANNER, Kind.CHECK: CHECK, Kind.FILL: FILL, Kind.PROMPT: PROMPT}
_MAX_NAMES = 1000
_OTHER = "other"

#: By pool, as a router of this process last saw it. A gauge keeps only the first callback that it is given.
backlog: dict[str, int] = {}


def _observe(_: CallbackOptions) -> Iterator[Observation]:
    for pool, waiting in list(backlog.items())[:_MAX_NAMES]:
        yield Observation(waiting, {n.POOL: pool})


class Metrics:
    """No submitter or planner can add label values: the name of an unregistered app becomes `other`."""

    def __init__(self, meter: Meter, pools: Mapping[str, ToolSpec]) -> None:
        def histogram(name: tuple[str, str, str]) -> Histogram:
            return meter.create_histogram(*name, explicit_bucket_boundaries_advisory=_BUCKET_SECONDS)

        self._pools = pools
        self._named: set[str] = set()
        self._runs, self._calls, self._queues = map(
            histogram, (n.RUN_DURATION, n.CALL_DURATION, n.QUEUE_DURATION)
        )
        self._retries, self._replans, self._usd, self._tokens = (
            meter.create_counter(*name) for name in (n.RETRIES, n.REPLANS, n.COST, n.TOKENS_SPENT)
        )
        meter.create_observable_gauge(n.BACKLOG[0], [_observe], *n.BACKLOG[1:])

    def add(self, timeline: Timeline, record: e.Record, ended: list[Span]) -> None:
        run = timeline.run
        app = {n.APP: self._label(run.app)}
        for span in ended:
            seconds, outcome = span.until(0) - span.start, {n.OUTCOME: span.outcome or ""}
            if span.kind is Kind.RUN:
                self._runs.record(seconds, app | outcome)
            elif pool := self._pool(timeline, span):
                self._calls.record(seconds, pool | outcome)
            elif span.kind in (Kind.QUEUE, Kind.THROTTLE) and span.parent not in (None, ROOT):
                self._queues.record(seconds, self._pool(timeline, timeline.spans[span.parent or ""]))
        for event in record.events:
            task = run.tasks.get(getattr(event, "step", None) or "")
            if isinstance(event, e.Retrying) and task:
                pool = {n.POOL: self._label(run.pool(task))}
                self._retries.add(1, pool | {n.OUTCOME: event.failure.code.value})
            elif isinstance(event, e.ConsultFailed | e.FillFailed) and event.retry_at is not None:
                consulted = CHECK if run.planning.proposal else PLANNER
                target = FILL if isinstance(event, e.FillFailed) else consulted
                code = Code.FILL_FAILED if target == FILL else Code.PLANNER_ERROR
                self._retries.add(1, {n.POOL: self._label(pool_of(run.app, target)), n.OUTCOME: code.value})
            elif isinstance(event, e.PlanAccepted) and event.version > 1:
                self._replans.add(1, app)
            # What a child run spends is counted in its own log.
            elif isinstance(event, e.Spent) and not (task and task.step.app and not task.fallback_index):
                self._usd.add(event.cost.usd, app)
                self._tokens.add(min(event.cost.tokens, 2**40), app)

    def _pool(self, timeline: Timeline, span: Span) -> dict[str, str]:
        tool = span.name if span.kind in (Kind.ATTEMPT, Kind.SETTLE) else _PLANNER_POOLS.get(span.kind)
        return {n.POOL: self._label(pool_of(timeline.run.app, tool))} if tool else {}

    def _label(self, name: str) -> str:
        """The label value for an app or a pool."""
        if name not in self._named and len(self._named) < _MAX_NAMES:
            app = name.partition(":")[0]
            if any(spec.app == app for spec in self._pools.values()):
                self._named.add(name)
        return name if name in self._named else _OTHER
