"""Answers the requests for the small model: a step's `fill` or its `prompt`. No I/O of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace as replace_fields
from typing import Any, Protocol

from msgspec.structs import replace

from planbus.app.definition import AppDefinition
from planbus.common.json_values import json_copy
from planbus.models.blanks import Blanks
from planbus.models.chat import ModelError
from planbus.models.planner import ModelEngine, ModelPlanner, engine_of
from planbus.models.prompt_steps import PromptCall
from planbus.planner.consultation import Caller, stumbled
from planbus.plans.kinds import NO_MODEL
from planbus.plans.references import (
    INPUT,
    Reference,
    dependencies,
    has_member,
    parts,
    references_at_item,
    references_in,
    resolve_part,
)
from planbus.runs.progress import Progress
from planbus.runs.state import Run
from planbus.runs.tasks import Task
from planbus.runs.views import state_of
from planbus_schemas.codes import Reason
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Answer, State, Trigger
from planbus_schemas.messages import Decided, Stumbled
from planbus_schemas.outcomes import Cost
from planbus_schemas.stored import ThreadEntry
from planbus_schemas.tools import ToolSpec

_LEFT_OUT = "(left out)"


class Filler(Protocol):
    """The router validates whatever it gives."""

    async def fill(self, blanks: Blanks, model: str | None) -> tuple[dict[str, Any], Cost]: ...

    async def reply(self, call: PromptCall, model: str | None) -> tuple[Any, Cost]: ...


def filler_of(app: AppDefinition) -> ModelEngine | None:
    """The engine for the app's own model. A policy may name another."""
    engine = engine_of(app.planner)
    own = None if app.fill_model is None else engine_of(ModelPlanner(app.fill_model))
    return replace_fields(engine, fill_model=own.model) if engine and own else engine or own


def job_of(
    run: Run,
    request: str,
    pools: Mapping[str, ToolSpec],
    progress: Progress,
    earlier: Sequence[ThreadEntry] = (),
) -> Blanks | PromptCall | Stumbled | None:
    """A copy that shares nothing with the run. None if the run no longer waits for it."""
    if (fill := run.fills.get(request)) is None or not fill.active:
        return None
    task, needs_price = fill.task, fill.event.needs_price
    if fill.event.prompt:
        lookup, written = run.scope(task), parts(task.step.prompt or "")
        resolved = [(json_copy(resolve_part(each, lookup)), isinstance(each, Reference)) for each in written]
        return PromptCall(task.key, resolved, task.step.expect, needs_price)
    if (tool := pools.get(run.pool(task))) is None:
        return Stumbled(request=request, message=f'"{task.tool}" is no longer in the registry')
    state = state_of(run, pools, progress, earlier)
    state.triggers = [Trigger(Reason.REJECTED, task.key, fault) for fault in task.filled.faults[-1:]]
    needs = list(task.inputs)
    if task.parent:
        needs = _narrow_to_item(state, task)
    args, item = json_copy([run.args(task), task.item])
    return Blanks(task.key, tool, list(task.step.fill), args, task.step.why, state, needs, item, needs_price)


def _narrow_to_item(state: State, task: Task) -> list[str]:
    """Leaves an item only what its step depends on, less the other items. Returns the keys of its sources."""
    step = task.step
    listed = references_in(step.for_each)
    by_position = {each.root for each in references_at_item(step)}
    # Such a result is the list, or in a list that is written out, one item.
    whole = {each.root for each in listed if not each.path}
    if isinstance(step.for_each, list):
        whole -= set(dependencies(replace(step, for_each=None)))
    needs = []
    for name, source in task.inputs.items():
        if source.fan_out and (name in by_position or source.step.for_each == step.for_each):
            needs.append(f"{name}[{task.position}]")
        elif name not in whole:
            needs.append(name)
    state.results = {key: state.results[key] for key in needs if key in state.results}
    shown = {**state.results, INPUT: state.input}
    for each in listed:
        _leave_out(shown, (each.root, *each.path))
    return needs


def _leave_out(value: Any, path: Sequence[str | int]) -> None:
    if has_member(value, path[0]) and len(path) == 1:
        value[path[0]] = _LEFT_OUT
    elif has_member(value, path[0]):
        _leave_out(value[path[0]], path[1:])


async def answer(
    filler: Filler | None, request: str, job: Blanks | PromptCall, model: str | None, call: Caller
) -> Decided | Stumbled:
    """`model` is the one that the policy names. It is used even if the app has no model of its own."""
    try:
        if filler is None:
            if model is None:
                return Stumbled(request=request, message=NO_MODEL, final=True)
            filler = engine_of(ModelPlanner(model))
        assert filler
        value, cost = await call(filler.fill if isinstance(job, Blanks) else filler.reply, job, model)
    except ModelError as error:
        return error.as_reply(request)
    except BadInput as error:
        return Stumbled(request=request, message=str(error), final=True)
    except Exception as error:
        return stumbled(request, error)
    return Decided(request=request, intent=Answer(value), cost=cost)
