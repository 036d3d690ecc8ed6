"""A tool's arguments as a JSON Schema that every provider documents as valid.

It only guides the model: the validator decides. So it admits more than the tool does wherever it has to
choose. It has no `$ref`, no union at the top, and `items` for every array.
"""

from collections.abc import Iterable
from typing import Any

from planbus.common.json_values import compact
from planbus.common.jsonschema.normal_form import ALL_TYPES, Form, Forms, forms_of
from planbus.models.previews import length
from planbus.models.quoting import has_markup, size, summary
from planbus.models.signatures import SCALAR_TYPES, keywords_of, shape_key, types_of
from planbus_schemas.tools import ToolSpec

Json = dict[str, Any]

_BOUNDS = ("minimum", "maximum", "minItems", "maxItems")
# Not every provider takes these keywords, and some grammars fail on them, so they go in the description.
_NOTES = ("default", "format", "pattern", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength")
_MAX_VALUES = 200
# Bytes for a field's description, and levels of nesting. Each is tried until the schema fits.
_DETAIL = ((600, 8), (120, 5), (0, 3), (0, 1))


def parameters_of(tool: ToolSpec, budget: int, only: Iterable[str] | None = None) -> Json:
    """With `only`, the schema has just those arguments, and requires them."""
    forms = [form for form in forms_of(tool.args) if "object" in form.types]
    for notes, levels in _DETAIL:
        writer = _Writer(notes, levels, budget)
        if only is None:
            schema = writer.fields(forms, ())
        else:
            fields = {name: writer.value(field_of(forms, name), ()) for name in only}
            schema = object_schema(fields) | {"additionalProperties": False}
        if writer.budget >= 0 and size(compact(schema)) <= budget:
            break
    return schema


def object_schema(required: Json, optional: Json | None = None) -> Json:
    """A model writes the keys in this order."""
    schema: Json = {"type": "object", "properties": required | (optional or {})}
    return schema | ({"required": [*required]} if required else {})


def field_of(forms: Iterable[Form], name: str) -> Forms:
    """What a field may be, going by the alternatives that declare it if any do."""
    every = list(forms)
    declaring = [form for form in every if name in form.fields]
    return tuple(each for form in declaring or every for each in form.field(name))


class _Writer:
    def __init__(self, notes: int, levels: int, budget: int) -> None:
        self._notes = notes
        self._levels = levels
        #: Every field and alternative uses some up, so a huge schema takes bounded space and time.
        self.budget = budget

    def fields(self, forms: list[Form], within: tuple[Any, ...]) -> Json:
        """One object with the fields of all the alternatives. It requires what all of them do."""
        names = list(dict.fromkeys(name for form in forms for name in form.fields))
        required = [name for name in names if all(name in form.required for form in forms)]
        written: Json = {}
        for name in [*required, *(name for name in names if name not in required)]:
            if (field := field_of(forms, name)) and self.budget >= 0 and not has_markup(name):
                self.budget -= size(name) + 8
                written[name] = self.value(field, within)
        schema = object_schema({name: written.pop(name) for name in required if name in written}, written)
        if self.budget < 0:
            return schema | {"additionalProperties": True}
        if others := tuple(each for form in forms if not form.closed for each in form.field("")):
            schema["additionalProperties"] = self.value(others, within) or True
        return schema

    def value(self, forms: Forms, within: tuple[Any, ...]) -> Json:
        options = [option for form in forms[:16] for option in self._options(form, within)]
        distinct = [option for index, option in enumerate(options) if option not in options[:index]]
        schema = (
            {}
            if {} in distinct or not distinct
            else distinct[0]
            if len(distinct) == 1
            else {"anyOf": distinct}
        )
        description = self._description(forms)
        self.budget -= size(description)
        return schema | ({"description": description} if description else {})

    def _options(self, form: Form, within: tuple[Any, ...]) -> list[Json]:
        self.budget -= 16
        types, keywords = types_of(form), keywords_of(form)
        if types == ALL_TYPES:
            return [{}]
        bounds = {word: keywords[word] for word in _BOUNDS if type(keywords.get(word)) in (int, float)}
        options = [self._scalar(form, word, bounds) for word in SCALAR_TYPES if word in types]
        key = shape_key(form)
        # A recursive schema is written out once, and left open where it recurs.
        is_open = len(within) >= self._levels or self.budget < 0 or (bool(key) and key in within)
        if "object" in types:
            anything = {"type": "object", "additionalProperties": True}
            options.append(anything if is_open else self.fields([form], (*within, key)))
        if "array" in types:
            items = {} if is_open else self.value(form.items(), (*within, key))
            options.append(
                {"type": "array", "items": items} | {k: bounds[k] for k in _BOUNDS[2:] if k in bounds}
            )
        return options

    def _scalar(self, form: Form, word: str, bounds: Json) -> Json:
        schema: Json = {"type": word}
        if word in ("number", "integer"):
            schema |= {key: bounds[key] for key in _BOUNDS[:2] if key in bounds}
        kinds = {"string": (str,), "integer": (int,), "number": (int, float)}.get(word, ())
        values = [value for value in form.values or () if type(value) in kinds]
        if any(isinstance(value, str) and has_markup(value) for value in values):
            return schema
        if 0 < len(values) <= _MAX_VALUES and (taken := length(values, self.budget)) <= self.budget:
            self.budget -= taken
            schema["enum"] = values
        return schema

    def _description(self, forms: Forms) -> str:
        if not (self._notes and forms):
            return ""
        keywords = keywords_of(forms[0])
        about = summary(keywords.get("description"), self._notes)
        # Many descriptions give the default already.
        words = [
            word
            for word in _NOTES
            if keywords.get(word) is not None and not (word == "default" and word in about.lower())
        ]
        parts = [
            about,
            summary(", ".join(f"{word} {compact(keywords[word])}" for word in words), self._notes),
        ]
        return f"{parts[0]} ({parts[1]})" if all(parts) else "".join(parts)
