"""A run and its steps, as the page shows them."""

import time
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from planbus.common.json_values import compact
from planbus.common.text import preview
from planbus.console.access import READER
from planbus.console.api.questions import OpenQuestion, first_of, opened
from planbus.console.backend import Backend
from planbus.console.routing import PAGE, NotFound, Position, Routes, masked
from planbus.console.run_cache import CachedRun
from planbus.insight.critical_path import horizon
from planbus.insight.explanation import Spending, spending
from planbus.insight.failures import root_cause
from planbus.insight.findings import Finding
from planbus.insight.spans import Span
from planbus.plans.references import BadReference
from planbus.plans.secrets import Mask
from planbus.runs.private import visible_pools
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus_schemas.codes import Effect, RunStatus, StepStatus
from planbus_schemas.messages import Progress
from planbus_schemas.outcomes import Cost, Failure, RunError

routes = Routes()

_QUESTIONS, _ITEMS, _ATTEMPTS = 20, 20, 100
_MAX_VALUE_LENGTH, _PREVIEW_LENGTH = 100_000, 10_000


class Shown(Struct):
    """If it is `cut`, `value` is the start of its JSON. `size` is the length of the complete JSON."""

    value: Any
    size: int
    cut: bool


def shown(mask: Mask, value: Any, *, whole: bool = False) -> Shown:
    """Masked before it is cut, so that no cut goes through a secret."""
    text = compact(value := mask.value(value))
    if whole or len(text) <= _MAX_VALUE_LENGTH:
        return Shown(value, len(text), False)
    return Shown(text[:_PREVIEW_LENGTH], len(text), True)


class Node(Struct, kw_only=True, omit_defaults=True):
    """A step with all its items, or an undo. `needs` are the steps that it waits for."""

    step: str
    tool: str
    status: StepStatus
    needs: list[str] = []
    why: str = ""
    attempts: int = 0
    items: dict[StepStatus, int] | None = None
    error: Failure | None = None
    tolerated: bool = False
    reused: bool = False
    fallback: bool = False
    undo: bool = False
    #: A later version of the plan has taken its id.
    retired: bool = False
    child: str | None = None
    wake_at: float | None = None
    progress: Progress | None = None


class Overview(Struct, kw_only=True):
    run_id: str
    trace_id: str
    status: RunStatus
    stopping: bool
    app: str
    goal: str | None
    started_at: float | None
    seconds: float
    plan_version: int
    parent: str | None
    forked_from: str | None
    input: Shown
    principal: Shown
    result: Shown | None
    error: RunError | None
    #: The root cause, which may lie in another layer than the last error.
    failure: Finding | None
    cost: Spending
    #: The first few, of `open_questions`.
    questions: list[OpenQuestion]
    open_questions: int
    nodes: list[Node]


class StepDetail(Struct, kw_only=True):
    """Until they are `resolved`, the arguments are as the plan has them."""

    node: Node
    parent: str | None
    effect: Effect | None
    description: str
    definition: Shown
    arguments: Shown
    resolved: bool
    result: Shown | None
    cost: Cost | None
    question: OpenQuestion | None
    #: Its last calls, waits and questions, in order.
    attempts: list[Span]
    #: One page of its items that have the status asked for, of `matching`.
    items: list[Node]
    matching: int


def _node(backend: Backend, run: Run, task: Task) -> Node:
    items = task.fan_out.items if task.fan_out else None
    sources: Iterable[Task] = (
        [task.undoes.root] if task.undoes else () if task.parent else task.inputs.values()
    )
    return Node(
        step=task.key,
        tool=task.tool,
        status=task.status,
        needs=[source.key for source in sources if run.tasks.get(source.key) is source],
        why=task.step.why,
        attempts=task.attempts if items is None else sum(item.attempts for item in items),
        items=None if items is None else dict(Counter(item.status for item in items)),
        error=task.failure,
        tolerated=task.tolerated,
        reused=task.reused,
        fallback=bool(task.fallback_index),
        undo=task.undoes is not None,
        retired=task.retired,
        child=task.child_id,
        wake_at=task.wake_at if task.status is StepStatus.DELAYED else None,
        progress=backend.changes.progress(run.id, task.key, task.in_flight.at) if task.in_flight else None,
    )


@routes.get(f"{PAGE}/runs/{{run}}", READER)
async def get_overview(backend: Backend, run: str, whole: bool = False) -> Overview:
    """Get a run with its graph, in which the items of a step are only counted.

    With `whole`, no value is cut.
    """
    async with backend.open_run(run, family=lambda it: it.stop) as cached:
        state, root, mask = cached.run, cached.timeline.root, cached.mask
        given, end = state.submission, state.end
        seconds = horizon(cached.timeline, time.time()) - root.start if root else 0.0
        overview = Overview(
            run_id=run,
            trace_id=state.trace_id,
            status=state.status,
            stopping=bool(state.stop and not end),
            app=state.app,
            goal=state.goal,
            started_at=root.start if root else None,
            seconds=seconds,
            plan_version=state.version,
            parent=given.parent.run_id if given.parent else None,
            forked_from=given.fork.run_id if given.fork else None,
            input=shown(mask, given.input, whole=whole),
            principal=shown(mask, given.principal, whole=whole),
            result=shown(mask, end.answer, whole=whole) if end and not end.error else None,
            error=end.error if end else state.stop.error if state.stop else None,
            failure=root_cause(cached.family, run),
            cost=spending(cached.timeline, seconds),
            questions=[
                opened(cached, each) for each in first_of(islice(state.questions.values(), _QUESTIONS))
            ],
            open_questions=len(state.questions),
            nodes=[_node(backend, state, task) for task in state.tasks.values() if task.parent is None],
        )
        return masked(mask, overview)


@routes.get(f"{PAGE}/runs/{{run}}/step", READER)
async def get_step(
    backend: Backend,
    run: str,
    step: str,
    status: StepStatus | None = None,
    offset: Position = 0,
    whole: bool = False,
) -> StepDetail:
    """Get a step, an item or an undo, with its arguments, result and attempts."""
    async with backend.open_run(run) as cached:
        state, mask = cached.run, cached.mask
        if (task := state.tasks.get(step)) is None:
            raise NotFound(f"The plan has no step {preview(step)} now. A later version may have dropped it.")
        spec = visible_pools(state.submission.private, backend.bus.registry.pools).get(state.pool(task))
        args, resolved = _arguments(state, task)
        if spec and resolved:
            mask.learn(spec.args, args)
        items = [
            item for item in (task.fan_out.items if task.fan_out else ()) if status in (None, item.status)
        ]
        has_result = task.took_effect or task.status in (StepStatus.SUCCEEDED, StepStatus.UNDONE)
        detail = StepDetail(
            node=_node(backend, state, task),
            parent=task.parent.key if task.parent else None,
            effect=task.last_call.effect if task.last_call else spec.effect if spec else None,
            description=spec.description if spec else "",
            definition=shown(mask, msgspec.to_builtins(task.step), whole=whole),
            arguments=shown(mask, args, whole=whole),
            resolved=resolved,
            result=shown(mask, task.value, whole=whole) if has_result else None,
            cost=cached.timeline.costs.get(step),
            question=opened(cached, task.question) if task.question else None,
            attempts=_attempts(cached, step),
            items=[_node(backend, state, item) for item in items[offset : offset + _ITEMS]],
            matching=len(items),
        )
        return masked(mask, detail)


def _arguments(run: Run, task: Task) -> tuple[dict[str, object], bool]:
    ready = task.last_call or all(source.released for source in task.inputs.values())
    if ready and (task.parent or task.step.for_each is None):
        try:
            return run.args(task), True
        except BadReference:
            pass
    return task.template(task.fallback_index), False


def _attempts(cached: CachedRun, step: str) -> list[Span]:
    """Includes the attempts of an earlier definition, which often explain why the step was redefined."""
    timeline = cached.timeline
    step_spans = [span for span in timeline.spans.values() if span.name == step and span.layer is None]
    spans = [span for step_span in step_spans for span in timeline.children.get(step_span.id, ())]
    return [span for span in spans if span.step == step and span.layer][-_ATTEMPTS:]
