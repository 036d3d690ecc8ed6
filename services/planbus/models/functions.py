"""The functions that a model is offered: tools, other apps, and the planner's own."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from planbus.common.jsonschema.keywords import as_field
from planbus.models.chat import Function
from planbus.models.parameters import Json, object_schema, parameters_of
from planbus.models.quoting import summary
from planbus.models.signatures import result_outline
from planbus_schemas.intents import State
from planbus_schemas.tools import ToolSpec

PLAN, ASK, GIVE_UP, FIND_TOOLS, VIEW = "plan", "ask_user", "no_matching_function", "find_tools", "view_result"
#: The argument by which a model says that it means to repeat a call.
AGAIN = "again"

# The most that OpenAI, Anthropic and Gemini all take, for a function's name and a parameter's.
_NAME_LENGTH = 64
_PARAMETER = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_TEXT: Json = {"type": "string"}
_FLAG: Json = {"type": "boolean"}
# A client may add empty `properties`, and a grammar would then admit only an empty object.
_ANY_OBJECT: Json = {"type": "object", "additionalProperties": True}
_AGAIN: Json = _FLAG | {"description": "True only if the user wants this done a second time."}

ASK_FUNCTION = Function(ASK, "For a missing value.", object_schema({}, {"question": _TEXT}))
GIVE_UP_FUNCTION = Function(
    GIVE_UP,
    "The request is about something that no function here does.",
    object_schema({}, {"reason": _TEXT}),
)
FIND_TOOLS_FUNCTION = Function(
    FIND_TOOLS, "Find more functions, by name or by what they do.", object_schema({"query": _TEXT})
)
VIEW_FUNCTION = Function(
    VIEW,
    "Read more of a result that was cut. start is the first item or character to show.",
    object_schema({"reference": _TEXT}, {"start": {"type": "integer"}}),
)


class Names:
    """Gives each tool and app a name that providers take, and that nothing else has."""

    def __init__(self, state: State) -> None:
        targets = [("tool", name) for name in state.tools] + [("app", name) for name in state.apps]
        # A name that is valid as it stands is never changed for another's sake.
        targets.sort(key=lambda target: (valid_name(target[1]) != target[1], target[0] == "app", target[1]))
        taken = {PLAN, ASK, GIVE_UP, FIND_TOOLS, VIEW}
        self._functions = {target: unique_name(target[1], taken) for target in targets}
        self._targets = {function: target for target, function in self._functions.items()}

    def of_tool(self, name: str) -> str:
        return self._functions.get(("tool", name)) or valid_name(name)

    def of_app(self, name: str) -> str:
        return self._functions.get(("app", name)) or valid_name(name)

    def target(self, function: str) -> tuple[str, str]:
        """The kind, "tool" or "app", and the name. An unknown function is taken for a tool's own name."""
        return self._targets.get(function, ("tool", function))


def valid_name(name: str) -> str:
    return re.sub(r"^(?=[0-9-]|$)|[^A-Za-z0-9_-]", "_", name)[:_NAME_LENGTH]


def unique_name(name: str, taken: set[str]) -> str:
    unique, number = valid_name(name), 1
    while unique in taken:
        number += 1
        unique = f"{valid_name(name)[: _NAME_LENGTH - 8]}_{number}"
    taken.add(unique)
    return unique


def parameter_names(names: Iterable[str]) -> dict[str, str]:
    """Stand-ins for the arguments whose names a provider would refuse, such as `$filter`."""
    every = list(names)
    taken = set(every)
    return {name: unique_name(name, taken) for name in every if not _PARAMETER.fullmatch(name)}


def renamed(members: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in members.items()}


def tool_function(name: str, tool: ToolSpec, budget: int, *, outline: bool, again: bool) -> Function:
    """With `outline`, it says what fields the result has, so that a plan can refer to them."""
    about = [summary(tool.description, min(budget // 3, 1_000))]
    if outline and (fields := result_outline(tool, budget // 4)):
        about.append(f"Returns {fields}")
    if tool.requires:
        about.append(summary(f"Call {', '.join(map(valid_name, tool.requires))} first.", 300))
    description = "\n".join(filter(None, about))
    schema = parameters_of(tool, budget - len(description))
    if names := parameter_names(schema["properties"]):
        schema["properties"] = renamed(schema["properties"], names)
        schema["required"] = [names.get(each, each) for each in schema.get("required", ())]
    if again:
        schema["properties"].setdefault(AGAIN, _AGAIN)
    return Function(name, description, schema)


def app_arguments(given: Json | None) -> Json:
    """A goal, and the app's `input` if it declares one."""
    schema: Json = as_field("input", given) if given else {"type": "object", "properties": {}}
    required = ["goal", *["input"] * bool(given and given.get("required"))]
    return schema | {"properties": {"goal": _TEXT} | schema["properties"], "required": required}


def app_function(name: str, about: str, given: Json | None, budget: int, *, again: bool) -> Function:
    description, schema = f"Give a goal to another agent. {summary(about, 300)}".strip(), app_arguments(given)
    if given:
        schema = parameters_of(ToolSpec(name=name, args=schema), budget)
    if again:
        schema["properties"][AGAIN] = _AGAIN
    return Function(name, description, schema)


def plan_function(
    *, detailed: bool, again: bool, tools: Sequence[str] = (), every_kind: bool = False
) -> Function:
    """A step's options are told in words, since a small model sets every one that the schema lists.

    With `tools`, a step can name no other. A model would otherwise put the planner's own functions there.
    `every_kind` is for a model with examples: without any, a small one adds prompts that nobody needs.
    """
    if not (detailed or again):
        about = (
            'Chain steps {id, tool, args}. In args, "${id.field}" is a result. Rarely, a step has for_each, '
            "when {reference: schema}, or in place of a tool, prompt or wait {fact, timeout}."
        )
        return Function(PLAN, about, object_schema({}, {"steps": {"type": "array", "items": _ANY_OBJECT}}))
    about = (
        'Run steps. In args, "${id}" is an earlier step\'s result, and "${id.field[0]}" a part of it. '
        'Write $${ for a plain ${. Rarely, a step also needs "for_each": a reference to a list, whose items '
        'are "${item}"; "fill": a list of the arguments to be written from results; or "why": a short note.'
    )
    fields = {
        "id": _TEXT | {"description": "s1, s2 and so on"},
        "tool": _TEXT | {"enum": list(tools)} if tools else _TEXT,
        "args": _ANY_OBJECT,
    }
    step = object_schema(fields, {AGAIN: _AGAIN} if again else None) | _ANY_OBJECT
    if every_kind:
        others = {"id": _TEXT, "prompt": _TEXT}, {"id": _TEXT, "wait": _ANY_OBJECT}
        step = {"anyOf": [step, *(object_schema(each) | _ANY_OBJECT for each in others)]}
        about += (
            ' "${id[item]}" is an earlier step\'s result for that item. "when": {reference: JSON Schema} '
            'skips a step unless that fits. In place of a tool, a step may have "prompt": a question about '
            'results, for a model, whose reply fits the JSON Schema in "expect"; or "wait": {"fact": key, '
            '"until": JSON Schema, "timeout": seconds}.'
        )
    answer = _TEXT | {"description": "A reference, if a result is itself the answer."}
    return Function(
        PLAN, about, object_schema({"steps": {"type": "array", "items": step}}, {"answer": answer})
    )
