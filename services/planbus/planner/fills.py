"""Has a model fill the arguments that a step left open. The router validates the result."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import msgspec

from planbus.app.definition import AppDefinition
from planbus.models.blanks import Blanks
from planbus.models.chat import ModelError
from planbus.planner.consultation import Caller, stumbled
from planbus.plans.kinds import NO_MODEL
from planbus.runs.progress import Progress
from planbus.runs.state import Run
from planbus.runs.views import state_of
from planbus_schemas.codes import Reason
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Answer, Trigger
from planbus_schemas.messages import Decided, Stumbled
from planbus_schemas.outcomes import Cost
from planbus_schemas.tools import ToolSpec


@runtime_checkable
class Filler(Protocol):
    async def _fill(self, blanks: Blanks, model: str | None) -> tuple[dict[str, Any], Cost]: ...


def filler_of(app: AppDefinition | Any) -> Filler | None:
    app = getattr(app, "_definition", app)  # SHIM
    return app.planner if isinstance(app.planner, Filler) else None


def blanks_of(
    run: Run, request: str, pools: Mapping[str, ToolSpec], progress: Progress | None = None
) -> Blanks | Stumbled | None:
    """A copy that shares nothing with the run. None if the run no longer waits for it."""
    if (fill := run.fills.get(request)) is None or run.filling.get(task := fill.task) is not fill:
        return None
    if (tool := pools.get(run.pool(task))) is None:
        return Stumbled(request=request, message=f'"{task.tool}" is no longer in the registry')
    state = state_of(run, pools, progress)
    state.triggers = [Trigger(Reason.REJECTED, task.key, fault) for fault in task.fill_faults[-1:]]
    args, item = msgspec.json.decode(msgspec.json.encode([run.args(task), task.item]))
    names, needs = list(task.step.fill), list(task.inputs)
    return Blanks(task.key, tool, names, args, task.step.why, state, needs, item, fill.event.needs_price)


async def fill(
    filler: Filler | None, request: str, blanks: Blanks, model: str | None, call: Caller
) -> Decided | Stumbled:
    """`model` is the one that the policy names. It is used even if the app has no model of its own."""
    try:
        if filler is None:
            if model is None:
                return Stumbled(request=request, message=NO_MODEL, final=True)
            from planbus.models.planner import ModelPlanner

            filler = ModelPlanner(model)
        args, cost = await call(filler._fill, blanks, model)
    except ModelError as error:
        return error.as_reply(request)
    except BadInput as error:
        return Stumbled(request=request, message=str(error), final=True)
    except Exception as error:
        return stumbled(request, error)
    return Decided(request=request, intent=Answer(args), cost=cost)
