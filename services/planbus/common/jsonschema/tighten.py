"""Closes the loopholes in a schema that bounds a value, as in a rule, a grant or an `expect`."""

import sys
from decimal import Decimal
from typing import Any

from planbus.common.jsonschema.costs import PLAN_BUDGET, Budget
from planbus.common.jsonschema.keywords import DEFINITIONS, OF_ITEMS, OF_NUMBERS, applied, listed, named
from planbus.common.jsonschema.validate import SchemaCache, evaluate, schema_error, violations

# The keywords that JSON Schema applies to one type, and lets every other type pass.
_KEYWORDS_BY_TYPE = {
    "number": {*OF_NUMBERS},
    "string": {"pattern", "minLength", "maxLength"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"},
}
# Not `not` and `if`, where a tighter schema would make the whole looser.
_BOUNDING_SCHEMAS = {
    *(*OF_ITEMS, "additionalProperties", "unevaluatedProperties"),
    *("allOf", "anyOf", "oneOf", "then", "else"),
}
_BOUNDING_SCHEMAS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", *DEFINITIONS}


def tightened(schema: Any, *, present: bool = False) -> Any:
    """A permitting schema with the types that its keywords imply: `maximum` then passes numbers only.

    With `present`, what it names under `properties` must also be there. One that is not usable stays so.
    """
    return schema if schema_error(schema) else _tightened(schema, present=present)


def _tightened(schema: Any, *, present: bool) -> Any:
    if isinstance(schema, list):
        return [_tightened(part, present=present) for part in schema]
    if not isinstance(schema, dict):
        return schema
    tight = dict(schema)
    for key in schema.keys() & _BOUNDING_SCHEMAS:
        tight[key] = _tightened(schema[key], present=present)
    for key in schema.keys() & _BOUNDING_SCHEMAS_BY_NAME:
        tight[key] = {name: _tightened(part, present=present) for name, part in named(schema, key).items()}
    if present and (fields := [name for name, part in named(schema, "properties").items() if part]):
        tight["required"] = sorted({*fields, *schema.get("required", ())})
    if types := [kind for kind, keywords in _KEYWORDS_BY_TYPE.items() if keywords & schema.keys()]:
        tight.setdefault("type", types)
    return tight


_tight = SchemaCache(tightened)


def tight_violations(schema: Any, value: Any, budget: Budget = PLAN_BUDGET) -> list[str]:
    """`violations` of the tightened schema, so that `minimum`, for one, lets no null through."""
    return violations(_tight.get(schema), value, budget=budget)


def tight_fits(schema: Any, value: Any) -> bool:
    """Whether there are no `tight_violations`. Raises Undecidable where that cannot be told."""
    return evaluate(_tight.get(schema), value, budget=PLAN_BUDGET)


def restriction_matches(schema: Any, args: dict[str, Any]) -> bool:
    """Whether a restricting rule matches, on either reading by `with_numbers`. Raises Undecidable."""
    plain, eager = with_numbers(schema, args), with_numbers(schema, args, eager=True)
    return evaluate(schema, plain) or (eager != plain and evaluate(schema, eager))


def with_numbers(schema: Any, value: Any, *, eager: bool = False) -> Any:
    """`value` with "5000" read as 5000 where the schema bounds a number, as a Decimal parameter reads it.

    With `eager`, also where it lists a number, or may bound one by `patternProperties`.
    """
    if schema_error(schema):
        return value
    tops = _tops.get(schema)
    if eager not in tops or len(tops[eager].known) > _MAX_KEPT_PLACES:
        tops[eager] = _Place([schema], schema, eager, {})
    return tops[eager].read(value)


class _Place:
    """The subschemas that apply at one place in a value, worked out once for all the values there."""

    def __init__(
        self, schemas: list[Any], root: Any, eager: bool, known: dict[frozenset[int], "_Place"]
    ) -> None:
        self._here = applying = applied(schemas, root)
        self._root, self._eager, self.known = root, eager, known
        self._is_about_numbers = any(_is_about_numbers(each, eager) for each in applying)
        self._fields = {name for each in applying for name in named(each, "properties")}
        self._listed = max((len(listed(each, "prefixItems")) for each in applying), default=0)
        self._members: dict[str | int | None, _Place] = {}

    def read(self, value: Any) -> Any:
        if not self._here:
            return value
        if isinstance(value, dict):
            return {
                key: self._member(key if key in self._fields else None).read(v) for key, v in value.items()
            }
        if isinstance(value, list):
            return [self._member(min(index, self._listed)).read(v) for index, v in enumerate(value)]
        return _as_number(value) if isinstance(value, str) and self._is_about_numbers else value

    def _member(self, key: str | int | None) -> "_Place":
        if key not in self._members:
            here = self._here
            found = _of_item(here, key) if isinstance(key, int) else _of_field(here, key, self._eager)
            if (same := frozenset(map(id, found))) not in self.known:
                self.known[same] = _Place(found, self._root, self._eager, self.known)
            self._members[key] = self.known[same]
        return self._members[key]


# For each schema, the top place of its plain reading and of its eager one. Values decide which are below it.
_tops = SchemaCache[dict[bool, _Place]](lambda schema: {})
_MAX_KEPT_PLACES = 256


def _of_field(schemas: list[dict[str, Any]], name: Any, eager: bool) -> list[Any]:
    found = [named(each, "properties").get(name, each.get("additionalProperties")) for each in schemas]
    return found + [part for each in schemas if eager for part in named(each, "patternProperties").values()]


def _of_item(schemas: list[dict[str, Any]], index: int) -> list[Any]:
    firsts = ((each, listed(each, "prefixItems")) for each in schemas)
    found = [first[index] if index < len(first) else each.get("items") for each, first in firsts]
    return found + [each.get("contains") for each in schemas]


def _is_about_numbers(schema: dict[str, Any], eager: bool) -> bool:
    values = (schema.get("const"), *schema.get("enum", ())) if eager else ()
    return not schema.keys().isdisjoint(OF_NUMBERS) or any(type(each) in (int, float) for each in values)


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
