"""JSON Schema ignores a keyword that it does not know, so a misspelt one accepts everything."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from planbus.plans.values import path_text, preview, suggest

_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_NAME_SCHEMAS = (
    *("properties", "patternProperties", "dependentSchemas", "dependencies"),
    *("$defs", "definitions"),
)
_KEYWORDS = (
    *_HOLD_SCHEMAS,
    *_NAME_SCHEMAS,
    *("type", "enum", "const", "required", "dependentRequired", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "contentEncoding", "contentMediaType"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$id", "$ref", "$anchor", "$comment", "$vocabulary"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
    # pydantic writes this one beside the oneOf that does the checking.
    "discriminator",
)
_KNOWN = frozenset(_KEYWORDS)
_SHORTHANDS = {"min": "minimum", "max": "maximum", "equals": "const", "eq": "const", "regex": "pattern"}
_MOST = 10


def misspelt_keywords(schema: Any) -> list[str]:
    """A message for each key that is not a keyword. Keys that start with `x-` are the user's own."""
    return list(islice(_unknown(schema, ()), _MOST))


def _unknown(schema: Any, path: tuple[str | int, ...]) -> Iterator[str]:
    if isinstance(schema, list):
        for index, member in enumerate(schema):
            yield from _unknown(member, (*path, index))
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in _HOLD_SCHEMAS:
                yield from _unknown(value, (*path, key))
            elif key in _NAME_SCHEMAS and isinstance(value, dict):
                for name, member in value.items():
                    yield from _unknown(member, (*path, key, name))
            elif key not in _KNOWN and not str(key).startswith("x-"):
                where = f" in {path_text(path)}" if path else ""
                yield (
                    f"{preview(key)}{where} is not a JSON Schema keyword, so it would check nothing."
                    + _fix(str(key), value)
                )


def _fix(key: str, value: Any) -> str:
    near = f' Did you mean "{_SHORTHANDS[key]}"?' if key in _SHORTHANDS else suggest(key, _KEYWORDS)
    if near and not (isinstance(value, dict) and _KNOWN.intersection(value)):
        return near
    field = {"properties": {key: value if isinstance(value, dict) else {"const": value}}}
    return f" To check a field of that name, write {preview(field)}.{near}"
