"""Makes a schema that bounds a value, as in a rule, a grant or an `expect`, mean what it seems to."""

import sys
from decimal import Decimal
from typing import Any

from planbus.plans.keywords import OF_ITEMS, applied
from planbus.plans.schemas import SchemaCache, evaluate, schema_error, violations

# The keywords that JSON Schema applies to one type, and lets every other type pass.
_SPEAK_OF = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"pattern", "minLength", "maxLength"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"},
}
# Not `not` and `if`, where a tighter schema would make the whole looser.
_HOLD_BOUNDS = {
    *(*OF_ITEMS, "additionalProperties", "unevaluatedProperties"),
    *("allOf", "anyOf", "oneOf", "then", "else"),
}
_NAME_BOUNDS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


def tightened(schema: Any, *, present: bool = False) -> Any:
    """A schema that permits something, made to mean what it seems to: `maximum` passes numbers only.

    With `present`, what it names under `properties` must also be there.
    """
    if isinstance(schema, list):
        return [tightened(part, present=present) for part in schema]
    if not isinstance(schema, dict):
        return schema
    tight = dict(schema)
    for key in schema.keys() & _HOLD_BOUNDS:
        tight[key] = tightened(schema[key], present=present)
    for key in schema.keys() & _NAME_BOUNDS:
        tight[key] = {name: tightened(part, present=present) for name, part in schema[key].items()}
    if present and (named := [name for name, part in schema.get("properties", {}).items() if part]):
        tight["required"] = sorted({*named, *schema.get("required", ())})
    if types := [kind for kind, keywords in _SPEAK_OF.items() if keywords & schema.keys()]:
        tight.setdefault("type", types)
    return tight


_tight = SchemaCache(lambda schema: schema if schema_error(schema) else tightened(schema))


def breaches(schema: Any, value: Any) -> list[str]:
    """The ways in which a value breaks what is expected of it: `minimum` lets no null through."""
    return violations(_tight.get(schema), value)


def catches(schema: Any, args: dict[str, Any]) -> bool:
    """Whether a rule that restricts calls matches these arguments, on either reading. Raises Undecidable."""
    plain, eager = with_numbers(schema, args), with_numbers(schema, args, eager=True)
    return evaluate(schema, plain) or (eager != plain and evaluate(schema, eager))


def with_numbers(schema: Any, value: Any, *, eager: bool = False) -> Any:
    """`value` with "5000" read as 5000 where the schema bounds a number, as a Decimal parameter reads it.

    With `eager`, also where it lists a number, or may bound one by `patternProperties`.
    """

    def read(here: list[dict[str, Any]], value: Any) -> Any:
        if not here:
            return value
        if isinstance(value, dict):
            return {
                key: read(applied(_of_field(here, key, eager), schema), part) for key, part in value.items()
            }
        if isinstance(value, list):
            listed = max(len(each.get("prefixItems", ())) for each in here)
            kinds = [applied(_of_item(here, index), schema) for index in range(listed + 1)]
            return [read(kinds[min(index, listed)], part) for index, part in enumerate(value)]
        if isinstance(value, str) and any(_is_about_numbers(each, eager) for each in here):
            return _as_number(value)
        return value

    return read(applied([schema], schema), value)


def _of_field(schemas: list[dict[str, Any]], name: str, eager: bool) -> list[Any]:
    found = [each.get("properties", {}).get(name, each.get("additionalProperties")) for each in schemas]
    return found + [part for each in schemas if eager for part in each.get("patternProperties", {}).values()]


def _of_item(schemas: list[dict[str, Any]], index: int) -> list[Any]:
    found = [each.get("prefixItems", [])[index : index + 1] or each.get("items") for each in schemas]
    return found + [each.get("contains") for each in schemas]


def _is_about_numbers(schema: dict[str, Any], eager: bool) -> bool:
    listed = (schema.get("const"), *schema.get("enum", ())) if eager else ()
    return not _SPEAK_OF["number"].isdisjoint(schema) or any(type(each) in (int, float) for each in listed)


def _as_number(text: str) -> str | int | float:
    try:
        number = Decimal(text)
    except ArithmeticError:
        return text
    if number.is_nan():
        return text
    rounded = max(-sys.float_info.max, min(float(number), sys.float_info.max))
    # A float would lose the last digits of a long id.
    return int(number) if 2**53 <= abs(rounded) < 1e40 and number == int(number) else rounded
