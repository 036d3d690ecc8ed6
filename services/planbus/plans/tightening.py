"""Makes a schema that bounds arguments, in a policy or a grant, mean what it seems to."""

import sys
from decimal import Decimal
from typing import Any

# The keywords that JSON Schema applies to one type, and lets every other type pass.
_SPEAK_OF = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"pattern", "minLength", "maxLength"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"},
}


def tightened(schema: Any, *, present: bool = False) -> Any:
    """A schema that permits something, made to mean what it seems to: `maximum` passes numbers only.

    With `present`, what it names under `properties` must also be there.
    """
    if isinstance(schema, list):
        return [tightened(part, present=present) for part in schema]
    if not isinstance(schema, dict):
        return schema
    tight = dict(schema)
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", "allOf", "anyOf"}:
        tight[key] = tightened(schema[key], present=present)
    for key in schema.keys() & {"properties", "patternProperties", "$defs"}:
        tight[key] = {name: tightened(part, present=present) for name, part in schema[key].items()}
    if present and (named := [name for name, part in schema.get("properties", {}).items() if part]):
        tight["required"] = sorted({*named, *schema.get("required", ())})
    if types := [kind for kind, keywords in _SPEAK_OF.items() if keywords & schema.keys()]:
        tight.setdefault("type", types)
    return tight


def with_numbers(schema: Any, value: Any) -> Any:
    """`value` with "5000" read as 5000 where the schema bounds a number, as a Decimal parameter reads it."""
    if not isinstance(schema, dict):
        return value
    for part in (*schema.get("allOf", ()), *schema.get("anyOf", ()), *schema.get("oneOf", ())):
        value = with_numbers(part, value)
    for key in ("not", "if", "then", "else"):
        value = with_numbers(schema.get(key), value)
    if isinstance(value, dict):
        named, rest = schema.get("properties", {}), schema.get("additionalProperties")
        return {key: with_numbers(named.get(key, rest), part) for key, part in value.items()}
    if isinstance(value, list) and "items" in schema:
        return [with_numbers(schema["items"], part) for part in value]
    if isinstance(value, str) and _SPEAK_OF["number"] & schema.keys():
        try:
            number = Decimal(value)
        except ArithmeticError:
            return value
        if not number.is_nan():
            return max(-sys.float_info.max, min(float(number), sys.float_info.max))
    return value
