"""Answers the requests for the small model: a step's `fill` or its `prompt`. No I/O of its own."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from planbus.common.json_values import json_copy
from planbus.models.blanks import Blanks
from planbus.models.chat import ModelError
from planbus.models.planner import ModelPlanner, engine_of
from planbus.models.prompt_steps import PromptCall
from planbus.planner.consultation import Caller, stumbled
from planbus.plans.kinds import NO_MODEL
from planbus.plans.references import (
    INPUT,
    Reference,
    parts,
    references_to_steps,
    resolve_part,
    whole_reference,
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


class Filler(Protocol):
    """The router validates whatever it gives."""

    async def fill(self, blanks: Blanks, model: str | None) -> tuple[dict[str, Any], Cost]: ...

    async def reply(self, call: PromptCall, model: str | None) -> tuple[Any, Cost]: ...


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
    step, listed = task.step, whole_reference(str(task.step.for_each))
    by_position = {each.root for each in references_to_steps(step) if each.at_item}
    results: dict[str, Any] = {}
    needs = []
    for name, source in task.inputs.items():
        if source.fan_out and (name in by_position or source.step.for_each == step.for_each):
            name = f"{name}[{task.position}]"
        elif listed and name == listed.root and not listed.path:
            continue
        elif isinstance(step.for_each, list) and name not in step.after:
            # Such a list may take each item from another step, and the rest are in the arguments.
            continue
        needs.append(name)
        if name in state.results:
            results[name] = state.results[name]
    if listed and listed.root == INPUT:
        state.input = _without(state.input, listed.path)
    elif listed and listed.root in results:
        results[listed.root] = _without(results[listed.root], listed.path)
    state.results = results
    return needs


def _without(value: Any, path: Sequence[str | int]) -> Any:
    """A copy of a list or an object without the member at that path."""
    copy = value.copy()
    if len(path) == 1:
        del copy[path[0]]
    else:
        copy[path[0]] = _without(value[path[0]], path[1:])
    return copy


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
