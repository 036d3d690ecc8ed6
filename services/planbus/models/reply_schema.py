"""The JSON Schema of a reply, built from the tools that the model is shown.

It only guides the model: the validator decides. So it uses only keywords that providers and grammars share,
and admits more than a tool does wherever it has to choose.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from planbus.common.jsonschema.normal_form import ALL_TYPES, Form, Forms, forms_of
from planbus.models import grounding
from planbus.models.dialect import BLANK, PATH, REFERENCE
from planbus.models.signatures import SCALAR_TYPES, shape_key, types_of
from planbus_schemas.intents import State
from planbus_schemas.tools import ToolSpec

Json = dict[str, Any]

_TEXT: Json = {"type": "string"}
_TEXTS: Json = {"type": "array", "items": _TEXT}
_FLAG: Json = {"type": "boolean"}
_ID: Json = {"$ref": "#/$defs/id"}
_REFERENCE: Json = {"$ref": "#/$defs/reference"}
_BLANK: Json = {"$ref": "#/$defs/blank"}
_ANY: Json = {"$ref": "#/$defs/any"}
_NAME = "^[A-Za-z_][A-Za-z0-9_-]*$"
# Past these, a part of a tool's schema is left open.
_MAX_DEPTH = 12
_MAX_FORMS = 600
_MAX_VALUES = 200


def _object(required: Json, optional: Json | None = None) -> Json:
    """A model writes the keys in this order."""
    properties = required | (optional or {})
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


def _either(options: Sequence[Json]) -> Json:
    distinct = [option for index, option in enumerate(options) if option not in options[:index]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _choice(*words: str) -> Json:
    return {"type": "string", "enum": list(words)}


def _step(call: Json, again: bool) -> Json:
    each = _either([_REFERENCE, {"type": "array", "items": _ANY}])
    options = {"for_each": each, "after": _TEXTS, "observe": _FLAG, "optional": _FLAG}
    return _object({"id": _ID, "why": _TEXT, **call}, options | ({"again": _FLAG} if again else {}))


def reply_schema(state: State, tools: Iterable[str], apps: Sequence[str], intents: Collection[str]) -> Json:
    builder = _Builder([_REFERENCE])
    again = grounding.may_repeat(state)
    steps = [builder.step(name, state.tools[name], again) for name in tools]
    if apps:
        steps.append(_step({"app": _choice(*apps), "goal": _TEXT}, again))
    grounds = grounding.grounds(state)
    ground = _choice(*grounds) if 0 < len(grounds) <= _MAX_VALUES else _TEXT
    fields: dict[str, tuple[Json, Json]] = {
        "plan": (
            {
                "steps": {"type": "array", "items": _either(steps), "minItems": 1},
                "answer": _either([_REFERENCE, {"type": "null"}]),
            },
            {},
        ),
        "answer": ({"based_on": {"type": "array", "items": ground, "minItems": 1}, "answer": _ANY}, {}),
        "continue": ({}, {}),
        "ask": ({"question": _TEXT}, {}),
        "find_tools": ({"query": _TEXT}, {}),
        "look": ({"at": _TEXT}, {"start": {"type": "integer"}}),
        "give_up": ({"reason": _TEXT}, {}),
    }
    replies = [
        _object({"intent": _choice(intent), **required}, optional)
        for intent, (required, optional) in fields.items()
        if intent in intents
    ]
    # A plan that a person wrote may have ids in any script.
    name = (
        _TEXT | {"pattern": _NAME}
        if all(re.match(_NAME, key) for key in state.statuses if "[" not in key)
        else _TEXT
    )
    builder.defs |= {
        "id": name,
        "reference": _object({REFERENCE: _ID}, {PATH: _TEXT}),
        "blank": _object({BLANK: _TEXT}),
    }
    return _object({"reply": _either(replies)}) | {"$defs": builder.defs}


def blanks_schema(tool: ToolSpec, names: Sequence[str]) -> Json:
    """Just the named arguments, as plain values."""
    builder = _Builder([])
    forms = forms_of(tool.args)
    wanted = {name: tuple(each for form in forms for each in form.field(name)) for name in names}
    return _object({name: builder.value(each, 0) for name, each in wanted.items()}) | {"$defs": builder.defs}


class _Builder:
    """Each object and list gets a definition under a name of ours, so tools' own names cannot clash."""

    def __init__(self, anywhere: list[Json]) -> None:
        self._anywhere = anywhere
        self._names: dict[tuple[Any, ...], str] = {}
        self._forms = 0
        # Keeps alive the nodes whose ids are keys.
        self._seen: list[Form] = []
        anything: list[Json] = [{"type": word} for word in SCALAR_TYPES if word != "integer"]
        anything += [{"type": "array", "items": _ANY}, {"type": "object", "additionalProperties": _ANY}]
        self.defs: Json = {"any": {"anyOf": anything}}

    def step(self, name: str, tool: ToolSpec, again: bool) -> Json:
        self._forms = 0
        forms = [form for form in forms_of(tool.args) if "object" in form.types]
        args = [self._fields(form, 0, [_BLANK]) for form in forms] or [_object({})]
        return _step({"tool": _choice(name), "args": _either(args)}, again and not tool.idempotent)

    def value(self, forms: Forms, depth: int, also: Sequence[Json] = ()) -> Json:
        options = [option for form in forms for option in self._options(form, depth)]
        return _ANY if _ANY in options or not options else _either([*options, *self._anywhere, *also])

    def _options(self, form: Form, depth: int) -> list[Json]:
        self._forms += 1
        types = types_of(form)
        if types == ALL_TYPES or depth > _MAX_DEPTH or self._forms > _MAX_FORMS:
            return [_ANY]
        if form.values and len(form.values) <= _MAX_VALUES and not types & {"object", "array"}:
            return [_choice(*form.values) if types == {"string"} else {"enum": form.values}]
        options: list[Json] = [{"type": word} for word in SCALAR_TYPES if word in types]
        return options + [self._defined(form, kind, depth) for kind in ("object", "array") if kind in types]

    def _defined(self, form: Form, kind: str, depth: int) -> Json:
        key = (kind, form.vague, *shape_key(form))
        if key not in self._names:
            name = self._names[key] = f"{kind}{len(self._names) + 1}"
            self._seen.append(form)
            self.defs[name] = (
                self._fields(form, depth + 1)
                if kind == "object"
                else {"type": "array", "items": self.value(form.items(), depth + 1)}
            )
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _fields(self, form: Form, depth: int, also: Sequence[Json] = ()) -> Json:
        fields = {name: self.value(form.field(name), depth, also) for name in form.fields if form.field(name)}
        required = {name: fields.pop(name) for name in list(fields) if name in form.required}
        schema = _object(required, fields)
        if not form.closed and (others := form.field("")):
            schema["additionalProperties"] = self.value(others, depth, also)
        return schema
