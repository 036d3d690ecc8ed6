"""A run and its steps, as the page shows them."""

import time
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from planbus.common.json_values import compact
from planbus.common.text import preview
from planbus.console.access import READER
from planbus.console.api.confined import confined_pause
from planbus.console.api.nodes import Node, Nodes
from planbus.console.api.questions import OpenQuestion, first_of, opened
from planbus.console.backend import Backend
from planbus.console.routing import PAGE, NotFound, Position, Routes, masked
from planbus.console.run_cache import CachedRun
from planbus.insight.critical_path import horizon
from planbus.insight.explanation import Spending, spending
from planbus.insight.failures import root_cause
from planbus.insight.findings import Finding
from planbus.insight.pauses import waiting_for_pause
from planbus.insight.spans import Span
from planbus.insight.states import State
from planbus.insight.timeline import Timeline
from planbus.plans.references import BadReference
from planbus.plans.secrets import Mask
from planbus.runs.private import visible_pools
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus.triggers.firings import trigger_of
from planbus_schemas.codes import Code, Effect, RunStatus, StepStatus
from planbus_schemas.outcomes import Cost, RunError

routes = Routes()

_QUESTIONS, _ITEMS, _ATTEMPTS, _EARLIER = 20, 20, 100, 5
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
    retry_of: str | None
    retried_as: str | None
    thread: str | None
    #: The name of the run trigger that started it.
    trigger: str | None
    #: The plan that came with it was rejected.
    rejected: bool
    input: Shown
    principal: Shown
    result: Shown | None
    error: RunError | None
    #: The root cause, which may lie in another layer than the last error.
    failure: Finding | None
    #: The pause that one of its requests waits for.
    paused: Finding | None
    cost: Spending
    #: The first few, of `open_questions`.
    questions: list[OpenQuestion]
    open_questions: int
    nodes: list[Node]


class Calls(Struct, kw_only=True):
    """What a step did under one definition. Until they are `resolved`, the arguments are as in the plan."""

    version: int
    tool: str
    arguments: Shown
    resolved: bool
    #: Its last calls, waits and questions, in order.
    attempts: list[Span]


class StepDetail(Calls, kw_only=True):
    node: Node
    #: The step that it is an item of, and the step or item that it undoes.
    parent: str | None
    undoes: str | None
    #: The step in the graph that it belongs to.
    root: str
    undo: Node | None
    effect: Effect | None
    description: str
    definition: Shown
    #: If an approver has changed the arguments: what they were before, and who changed them.
    planned: Shown | None
    corrected_by: list[str]
    #: The JSON Schema that the fact of a `wait` must fit.
    fits: Shown | None
    result: Shown | None
    cost: Cost | None
    question: OpenQuestion | None
    earlier: list[Calls]
    #: One page of its items that are in the state asked for, of `matching`.
    items: list[Node]
    matching: int


@routes.get(f"{PAGE}/runs/{{run}}", READER)
async def get_overview(backend: Backend, run: str, whole: bool = False) -> Overview:
    """Get a run with its graph, in which the items of a step are only counted.

    With `whole`, no value is cut.
    """
    async with backend.open_run(run, family=lambda it: it.stop) as cached:
        state, root, mask = cached.run, cached.timeline.root, cached.mask
        given, end = state.submission, state.end
        seconds = horizon(cached.timeline, time.time()) - root.start if root else 0.0
        error = end.error if end else state.stop.error if state.stop else None
        retries = await backend.bus.indexes.retries_of([run]) if end and error else {}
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
            retry_of=given.retry_of,
            retried_as=retries.get(run),
            thread=given.thread.id if given.thread else None,
            trigger=trigger_of(run, state.trace_id, given),
            rejected=bool(error and error.code is Code.INVALID_PLAN and not state.planning.planned),
            input=shown(mask, given.input, whole=whole),
            principal=shown(mask, given.principal, whole=whole),
            result=shown(mask, end.answer, whole=whole) if end and not end.error else None,
            error=error,
            failure=root_cause(cached.family, run),
            paused=waiting_for_pause(cached.family, run, time.time(), partial(confined_pause, backend)),
            cost=spending(cached.timeline, seconds),
            questions=[
                opened(cached, each) for each in first_of(islice(state.questions.values(), _QUESTIONS))
            ],
            open_questions=len(state.questions),
            nodes=Nodes(backend, cached).graph(),
        )
        return masked(mask, overview)


@routes.get(f"{PAGE}/runs/{{run}}/step", READER)
async def get_step(
    backend: Backend,
    run: str,
    step: str,
    status: State | None = None,
    offset: Position = 0,
    whole: bool = False,
) -> StepDetail:
    """Get a step, an item or an undo, with its arguments, result and attempts."""
    async with backend.open_run(run) as cached:
        state, mask = cached.run, cached.mask
        if (task := state.tasks.get(step)) is None:
            raise NotFound(f"The plan has no step {preview(step)} now. A later version may have dropped it.")
        pools, nodes = (
            visible_pools(state.submission.private, backend.bus.registry.pools),
            Nodes(backend, cached),
        )

        def calls_of(each: Task) -> Calls:
            args, resolved = _arguments(state, each)
            if resolved and (spec := pools.get(state.pool(each))):
                mask.learn(spec.args, args)
            return Calls(
                version=each.version,
                tool=each.tool,
                arguments=shown(mask, args, whole=whole),
                resolved=resolved,
                attempts=_attempts(cached.timeline, each),
            )

        spec, calls = pools.get(state.pool(task)), calls_of(task)
        all_items = task.fan_out.items if task.fan_out else ()
        items = [item for item in all_items if status in (None, nodes.states.of(item))]
        undo, wait = nodes.states.undos.get(task), task.step.wait
        has_result = task.took_effect or task.status in (StepStatus.SUCCEEDED, StepStatus.UNDONE)
        detail = StepDetail(
            **msgspec.structs.asdict(calls),
            planned=calls_of(replace(task, corrections={})).arguments if task.correction else None,
            corrected_by=_correctors(cached, task) if task.correction else [],
            earlier=[calls_of(each) for each in _replaced_by(cached.timeline, task)],
            node=nodes.of(task),
            parent=task.parent.key if task.parent else None,
            undoes=task.undoes.key if task.undoes else None,
            root=(task.undoes or task).root.key,
            undo=nodes.of(undo) if undo else None,
            fits=shown(mask, wait.until) if wait and wait.until is not None else None,
            effect=task.last_call.effect if task.last_call else spec.effect if spec else None,
            description=spec.description if spec else "",
            definition=shown(mask, msgspec.to_builtins(task.step), whole=whole),
            result=shown(mask, task.value, whole=whole) if has_result else None,
            cost=cached.timeline.costs.get(step),
            question=opened(cached, task.question) if task.question else None,
            items=[nodes.of(item) for item in items[offset : offset + _ITEMS]],
            matching=len(items),
        )
        return masked(mask, detail)


def _arguments(run: Run, task: Task) -> tuple[dict[str, object], bool]:
    ready = task.last_call or all(source.released for source in task.inputs.values())
    if ready and not task.skipped and (task.parent or task.step.for_each is None):
        try:
            return run.args(task), True
        except BadReference:
            pass
    return task.template(task.fallback_index), False


def _correctors(cached: CachedRun, task: Task) -> list[str]:
    closings = (each.closed for each in cached.asked.values() if each.question.step == task.key)
    return list(dict.fromkeys(closed.by for closed in closings if closed and closed.args and closed.by))


def _attempts(timeline: Timeline, task: Task) -> list[Span]:
    own = (span for span, each in timeline.tasks.items() if each is task)
    return [span for parent in own for span in timeline.children.get(parent, ()) if span.layer][-_ATTEMPTS:]


def _replaced_by(timeline: Timeline, task: Task) -> list[Task]:
    """The last few tasks that had its key in earlier versions. They often explain why it was redefined."""
    same_key = (each for span, each in timeline.tasks.items() if timeline.spans[span].name == task.key)
    return [each for each in dict.fromkeys(same_key) if each.version < task.version][-_EARLIER:]
