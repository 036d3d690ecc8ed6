"""Converts a model's calls to a plan's steps, and steps back to what the model would have written."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from planbus.common.jsonschema.normal_form import forms_of
from planbus.models.chat import InvalidReply
from planbus.models.coercion import coerced
from planbus.models.functions import AGAIN, Names, parameter_names, renamed
from planbus.models.grounding import lookup_in, steps_of
from planbus.plans.fields import changed_fields
from planbus.plans.references import (
    INPUT,
    BadReference,
    Malformed,
    Reference,
    parts,
    resolve_part,
    roots,
    whole_reference,
)
from planbus_schemas.codes import StepStatus
from planbus_schemas.intents import State
from planbus_schemas.plans import Step
from planbus_schemas.tools import ToolSpec

Written = dict[str, Any]

# What a function call can say. A step with any other field needs the plan function.
_CALL_FIELDS = {"id", "tool", "args", "app", "goal", "why", "after", "fill", "observe", AGAIN}
_STARTED = (StepStatus.RUNNING, StepStatus.SUCCEEDED, StepStatus.UNKNOWN)


def steps_for_calls(calls: list[tuple[str, Written]], why: str, state: State, names: Names) -> list[Written]:
    steps: list[Written] = []
    numbers = _free_numbers(state)
    for function, args in calls:
        step = _with_target({"tool": function, "args": args}, state, names)
        earlier = [(name, each["id"]) for (name, _), each in zip(calls, steps, strict=False)]
        step |= {key: escaped(step[key], state, earlier) for key in ("args", "goal") if key in step}
        stem = re.sub(r"\W", "_", names.of_tool(step["tool"]) if "tool" in step else function)[:40]
        steps.append({"id": f"{stem}_{next(numbers)}", **step, **({"why": why} if why else {})})
    return steps


def _free_numbers(state: State) -> Iterator[int]:
    taken = {key.rpartition("_")[2] for key in (*state.statuses, *state.results, *steps_of(state))}
    return count(1 + max((int(each) for each in taken if re.fullmatch("[0-9]{1,9}", each)), default=0))


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Changes each text that may hold a reference, at any depth."""
    if isinstance(value, dict):
        return {key: _map_texts(member, change) for key, member in value.items()}
    if isinstance(value, list):
        return [_map_texts(member, change) for member in value]
    return change(value) if isinstance(value, str) and "${" in value else value


def escaped(value: Any, state: State, earlier: Sequence[tuple[str, str]] = ()) -> Any:
    """What a model writes outside a plan is plain text, such as ${HOME}, but for references that resolve.

    `earlier` are the reply's calls so far, as functions and ids. A model refers to one by its function.
    """

    def escape(found: re.Match[str]) -> str:
        reference = whole_reference(found[0])
        if reference is None:
            return f"${found[0]}"
        if _resolves(reference, state):
            return found[0]
        if _means_scalar(reference, state):
            return str(Reference(reference.root))
        ids = [key for function, key in earlier if function == reference.root]
        # A bare name within other text is more likely a variable.
        if not ids or not (reference.path or found[0] == found.string):
            return f"${found[0]}"
        if len(ids) > 1:
            raise InvalidReply(f"{reference} could mean several calls. Wait for their results first.")
        return found[0].replace(reference.root, ids[0], 1)

    return _map_texts(value, lambda text: re.sub(r"(?<!\$)\$\{[^${}]*\}|\$\{", escape, text))


def _resolves(reference: Reference, state: State) -> bool:
    if reference == Reference(INPUT):
        return False
    with suppress(BadReference):
        resolve_part(reference, lookup_in(state))
        return True
    return False


def _means_scalar(reference: Reference, state: State) -> bool:
    """The model is shown a scalar result as {"result": …}, and may refer to it so."""
    is_scalar = not isinstance(state.results.get(reference.root, {}), dict | list)
    return is_scalar and tuple(reference.path) == ("result",)


def step_for_plan(written: Written, state: State, names: Names) -> Written:
    """One step of the plan function. Malformed parts are passed on, for the validator to report."""
    step = {key: value for key, value in written.items() if value not in (None, "") and value is not False}
    if step.get("for_each") == "null":
        del step["for_each"]
    return _with_target(step, state, names) if isinstance(step.get("tool"), str) else step


def _with_target(step: Written, state: State, names: Names) -> Written:
    kind, name = names.target(step["tool"])
    args = step.get("args", {})
    if not isinstance(args, dict):
        return step | {"tool": name}
    tool = _tool_named(name, state) if kind == "tool" else None
    fields = _argument_names(tool)
    args = renamed(args, {stand_in: field for field, stand_in in parameter_names(fields).items()})
    if AGAIN not in fields and args.pop(AGAIN, None) in (True, "true"):
        step = step | {AGAIN: True}
    if kind == "app":
        rest = {key: value for key, value in step.items() if key not in ("tool", "args")}
        goal = args.pop("goal", "")
        if schema := state.app_inputs.get(name):
            args = coerced(
                args["input"] if args.keys() == {"input"} and isinstance(args["input"], dict) else args,
                schema,
            )
        return rest | {"app": name, "goal": goal} | ({"args": args} if args else {})
    return step | {"tool": name, "args": coerced(args, tool.args) if tool else args}


def _tool_named(name: str, state: State) -> ToolSpec | None:
    """A model may name its own app's tool in full."""
    app, _, bare = name.partition(":")
    own = state.tools.get(bare)
    return own if own and own.app == app else state.tools.get(name)


def _argument_names(tool: ToolSpec | None) -> list[str]:
    return [field for form in forms_of(tool.args) for field in form.fields] if tool else []


def without_invented_paths(template: Any, plain: dict[str, str]) -> Any:
    """Drops a made-up path such as "result" from a reference to a scalar. `plain` maps steps to tools."""

    def corrected(text: str) -> str:
        reference = whole_reference(text)
        if reference and reference.root in plain and len(reference.path) == 1:
            means_whole_value = reference.path[0] in ("result", "value", "output", plain[reference.root])
            return f"${{{reference.root}}}" if means_whole_value else text
        return text

    return _map_texts(template, corrected)


def in_written_order(steps: list[Written], state: State) -> list[Written]:
    """Adds `after`, so that reads run together, and a side effect runs alone where it is written."""
    known, listed = steps_of(state), {step["id"] for step in steps}
    ordered: list[Written] = []
    barrier: list[str] = []
    reads: list[str] = []
    # What the first of a row of waits comes after. They all wait at once.
    before_waits: list[str] | None = None
    for step in _sources_first(steps):
        old, joins_waits = known.get(step["id"]), before_waits is not None and bool(step.get("wait"))
        if not joins_waits:
            before_waits = (reads or barrier) if step.get("wait") else None
        is_kept = old is not None and _is_same(step, old)
        if old and is_kept and state.statuses.get(old.id) in _STARTED:
            step = msgspec.to_builtins(old)
        elif isinstance(after := step.get("after", old.after if old and is_kept else []), list):
            after = [key for key in after if "after" in step or key in listed or key in state.results]
            # Arguments that a model fills are written from the results of the steps that come before.
            earlier = [each["id"] for each in ordered] if step.get("fill") and not after else []
            waits = earlier + ((reads or barrier) if has_effect(step, state) else barrier)
            waits = waits if before_waits is None else before_waits
            implied = roots([step.get(key) for key in ("args", "goal", "for_each", "prompt", "wait")])
            implied += roots(conditions_of(step))
            after += [key for key in dict.fromkeys(waits) if key not in after and key not in implied]
            step = step | {"after": after} if after else step
        ordered.append(step)
        if joins_waits:
            barrier = [*barrier, step["id"]]
        elif step["id"] not in state.results:
            barrier, reads = (
                ([step["id"]], []) if has_effect(step, state) else (barrier, [*reads, step["id"]])
            )
    return ordered


def _sources_first(steps: list[Written]) -> list[Written]:
    """The written order, except that no step comes before one that it needs. A cycle stays as written."""
    by_id = {step["id"]: at for at, step in enumerate(steps)}
    placed: dict[int, None] = {}
    seen: set[int] = set()
    pending = [(at, False) for at in reversed(range(len(steps)))]
    while pending:
        at, is_ready = pending.pop()
        if is_ready:
            placed[at] = None
        elif at not in seen:
            seen.add(at)
            after = steps[at].get("after")
            needs = [
                *roots([steps[at], conditions_of(steps[at])]),
                *(after if isinstance(after, list) else ()),
            ]
            sources = sorted({by_id[key] for key in needs if isinstance(key, str) and key in by_id})
            pending += [(at, True), *((source, False) for source in reversed(sources))]
    return [steps[at] for at in placed]


def conditions_of(step: Written) -> list[Any]:
    return list(step["when"]) if isinstance(step.get("when"), dict) else []


def _is_same(written: Written, old: Step) -> bool:
    try:
        return set(changed_fields(msgspec.convert(written, Step), old)) <= {"after"}
    except msgspec.ValidationError:
        return False


def has_effect(step: Written, state: State) -> bool:
    name = step.get("tool")
    if step.get("prompt") and not (name or step.get("fallbacks")):
        return False
    # What is written after a wait is meant to follow it, as with a side effect.
    tool = _tool_named(name, state) if isinstance(name, str) else None
    return tool is None or tool.effect != "read"


def is_plain_call(step: Step, siblings: set[str]) -> bool:
    """Whether a function call can say all of the step. `siblings` are the ids of its version's steps."""
    # A read added beside pending steps was a call, though it is made optional.
    fields = msgspec.to_builtins(step).keys() - ({"optional"} if step.observe else set())
    return fields <= _CALL_FIELDS and siblings.isdisjoint(roots([step.args, step.goal]))


def _call_for(step: Step, state: State, names: Names) -> tuple[str, Written]:
    """The function and its arguments, with references left as they are."""
    if step.app is not None:
        args = {"input": step.args} if step.args and step.app in state.app_inputs else step.args
        return names.of_app(step.app), {"goal": step.goal, **args}
    fields = _argument_names(state.tools.get(step.tool))
    return names.of_tool(step.tool), renamed(step.args, parameter_names(fields))


def written_step(step: Step, state: State, names: Names) -> Written:
    """As the plan function takes it. `after` is left out, as the order of the steps says that."""
    function, args = _call_for(step, state, names)
    said = ("id", "tool", "args", "app", "goal", "after", *["why"] * (not step.fill))
    options = {key: value for key, value in msgspec.to_builtins(step).items() if key not in said}
    if step.prompt is not None or step.wait:
        return {"id": step.id, **options}
    return {"id": step.id, "tool": function, "args": args, **options}


def written_call(step: Step, state: State, names: Names) -> tuple[str, Written]:
    """A plain call as the model wrote it."""
    function, args = _call_for(step, state, names)
    return function, _map_texts(args, _unescaped) | dict.fromkeys(step.fill, "(written from the results)")


def _unescaped(text: str) -> str:
    return "".join(part.text if isinstance(part, Malformed) else str(part) for part in parts(text))
