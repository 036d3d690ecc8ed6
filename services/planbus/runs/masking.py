"""Finds the secrets of a run, which are the values that its plans pass to marked arguments."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from planbus.plans.marks import has_marks, secret_names
from planbus.plans.masking import Lookup, Mask
from planbus.plans.references import INPUT, ITEM, BadReference, Reference, literal, resolve
from planbus.plans.schemas import SchemaCache
from planbus.runs.state import Run
from planbus_schemas import events as e
from planbus_schemas.codes import StepStatus
from planbus_schemas.intents import State
from planbus_schemas.tools import ToolSpec, pool_of

#: The schema of the arguments of a plan's tool, if it marks any.
Schemas = Callable[[str], Any]

_marked = SchemaCache(has_marks)
_names = SchemaCache(secret_names)


def marked(pools: Mapping[str, ToolSpec]) -> dict[str, Any]:
    """The schemas that mark an argument, under the keys of their tools."""
    return {pool: spec.args for pool, spec in pools.items() if _marked.get(spec.args)}


class Secrets:
    """Give `notice` each record of one run, and call `learn` before anything of the run is shown."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        # Calls as plans write them, until the values of their secrets are known.
        self._calls: list[dict[str, Any]] = []

    def notice(self, run: Run, record: e.Record) -> None:
        """The record has been applied."""
        for event in record.events:
            match event:
                case e.PlanAccepted():
                    self._calls += _calls_of(msgspec.to_builtins(event))
                case e.PlanProposed():
                    self._calls += _calls_of(event.plan)
                case e.PlanRejected(intent=dict(intent)):
                    self._calls += _calls_of(intent.get("plan"))
                case e.RunEnded(planned=True):
                    self._calls += _calls_of(event.answer)
                case e.StepReused():
                    self._calls += _calls_of({"steps": [msgspec.to_builtins(event.definition)]})
                case e.Filled() if task := run.tasks.get(event.step):
                    self._calls.append({"tool": task.step.tool, "args": literal(event.args)})

    def learn(self, run: Run, schemas: Mapping[str, Any]) -> None:
        def lookup(root: str) -> Any:
            if root == INPUT:
                return run.submission.input
            if not ((task := run.tasks[root]).released or task.status is StepStatus.SUCCEEDED):
                raise KeyError(root)
            return task.value

        def schema_of(tool: str) -> Any:
            return schemas.get(pool_of(run.app, tool))

        own = [schema for pool, schema in schemas.items() if pool.startswith(f"{run.app}:")]
        _learn_input(self._mask, run.submission.input, own)
        self._calls = [call for call in self._calls if not _learn_call(self._mask, call, schema_of, lookup)]


def mask_of_plan(plan: Any, schema_of: Schemas, known: Mapping[str, Any], mask: Mask | None = None) -> Mask:
    """`plan` is data, and need not be valid. `known` has the values of its references' roots."""
    mask = Mask() if mask is None else mask
    for call in _calls_of(plan):
        _learn_call(mask, call, schema_of, known.__getitem__)
    return mask


def mask_of_state(state: State) -> Mask:
    mask = Mask()
    if schemas := marked(state.tools):
        _learn_input(mask, state.input, list(schemas.values()))
        plans = msgspec.to_builtins([state.plan, {"steps": state.earlier}])
        for plan in (*plans, (state.rejected or {}).get("plan")):
            mask_of_plan(plan, schemas.get, {**state.results, INPUT: state.input}, mask)
    return mask


def for_a_model(state: State, mask: Mask) -> State:
    """A secret that a plan can refer to is shown as its reference, so that a model may safely copy it.

    The goal, the conversation and the plan stay, since the model may have to repeat what they say.
    """

    def hidden(value: Any, at: Reference) -> Any:
        if isinstance(value, dict):
            return {key: hidden(each, at._replace(path=(*at.path, key))) for key, each in value.items()}
        if isinstance(value, list):
            return [hidden(each, at._replace(path=(*at.path, i))) for i, each in enumerate(value)]
        if mask.value(value) == value:
            return value
        return str(at) if mask.holds(value) and "[" not in at.root else mask.value(value)

    if not mask:
        return state
    replace = msgspec.structs.replace
    return replace(
        state,
        input=hidden(state.input, Reference(INPUT)),
        results={key: hidden(value, Reference(key)) for key, value in state.results.items()},
        unexpected=mask.value(state.unexpected),
        failures={key: replace(it, message=mask.text(it.message)) for key, it in state.failures.items()},
        triggers=[replace(it, message=mask.text(it.message)) for it in state.triggers],
    )


def _learn_input(mask: Mask, given: Mapping[str, Any], schemas: list[Any]) -> None:
    """Before there is a plan, only its name can tell what an input is for."""
    for name in {name for schema in schemas for name in _names.get(schema)} & given.keys():
        mask.add(given[name])


def _calls_of(plan: Any) -> Iterator[dict[str, Any]]:
    steps = plan.get("steps") if isinstance(plan, dict) else None
    for step in steps if isinstance(steps, list) else ():
        if isinstance(step, dict):
            fallbacks = step.get("fallbacks")
            for call in (step, step.get("undo"), *(fallbacks if isinstance(fallbacks, list) else ())):
                if isinstance(call, dict) and isinstance(call.get("tool"), str) and call.get("args"):
                    yield {"tool": call["tool"], "args": call["args"], "for_each": step.get("for_each")}


def _learn_call(mask: Mask, call: dict[str, Any], schema_of: Schemas, lookup: Lookup) -> bool:
    """Whether there is nothing more to learn from it."""
    if (schema := schema_of(call["tool"])) is None:
        return True
    if mask.learn(schema, call["args"], lookup):
        return True
    try:
        items = resolve(call.get("for_each"), lookup)
    except BadReference:
        return False

    def of_item(item: Any) -> bool:
        return mask.learn(schema, call["args"], lambda root: item if root == ITEM else lookup(root))

    return isinstance(items, list) and all(list(map(of_item, items)))
