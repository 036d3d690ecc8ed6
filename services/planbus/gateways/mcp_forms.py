"""A clarification as an elicitation's form, which is a flat object of simple fields."""

import json
from contextlib import suppress
from typing import Any

from planbus.common.json_values import compact
from planbus.common.jsonschema.validate import fits
from planbus_schemas.plans import Schema

_FIELD = "answer"


def form_for(schema: Schema | None) -> dict[str, Any]:
    if isinstance(schema, dict) and _is_form(schema):
        return {"type": "object", "properties": schema["properties"], "required": schema.get("required", [])}
    field = {"type": "string"} if schema is None else _as_field(schema)
    field = field or {"type": "string", "description": f"JSON that fits {compact(schema)}"}
    return {"type": "object", "properties": {_FIELD: field}, "required": [_FIELD]}


def answer_from(schema: Schema | None, content: dict[str, Any]) -> Any:
    if isinstance(schema, dict) and _is_form(schema):
        return content
    return as_answer(schema, content.get(_FIELD))


def as_answer(schema: Schema | None, value: Any) -> Any:
    """Text that does not fit may be the JSON of a value that does."""
    if schema is not None and isinstance(value, str) and not fits(schema, value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _is_form(schema: dict[str, Any]) -> bool:
    fields = schema.get("properties")
    return bool(fields) and all(_as_field(each) == each for each in schema["properties"].values())


def _as_field(schema: Schema) -> dict[str, Any] | None:
    if not isinstance(schema, dict) or "$ref" in schema:
        return None
    if "type" not in schema and all(isinstance(each, str) for each in schema.get("enum", [None])):
        return schema | {"type": "string"}
    items = schema.get("items") if schema.get("type") == "array" else None
    is_choice = isinstance(items, dict) and ("enum" in items or "anyOf" in items)
    return schema if is_choice or schema.get("type") in ("string", "number", "integer", "boolean") else None
