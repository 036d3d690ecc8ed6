"""JSON Schema's keywords: which there are, and which part of a value each applies to.

JSON Schema ignores a keyword that it does not know, so a misspelt one accepts everything.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from planbus.common.json_values import KeyPath
from planbus.common.text import path_text, preview, suggest

OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
OF_ITEMS = ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains")
OF_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
HOLD_SCHEMAS = (
    *OF_ITEMS,
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
    *OF_SAME_VALUE,
)
DEFINITIONS = ("$defs", "definitions")
SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS)
_KEYWORDS = (
    *HOLD_SCHEMAS,
    *SCHEMAS_BY_NAME,
    *("type", "enum", "const", "required", "dependentRequired", "minProperties", "maxProperties"),
    *OF_NUMBERS,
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
_MAX_MESSAGES = 10
_MAX_DEPTH = 12
_MAX_PLACES = 2_000
_MAX_SUBSCHEMAS = 50_000

#: Where a part of a value lies: the names of fields, and None for any item of a list.
FieldPath = tuple[str | None, ...]


def misspelt_keywords(schema: Any) -> list[str]:
    """A message for each key that is not a keyword. Keys that start with `x-` are the user's own."""
    return list(islice(_unknown(schema, ()), _MAX_MESSAGES))


def _unknown(schema: Any, path: KeyPath) -> Iterator[str]:
    if isinstance(schema, list):
        for index, member in enumerate(schema):
            yield from _unknown(member, (*path, index))
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in HOLD_SCHEMAS:
                yield from _unknown(value, (*path, key))
            elif key in SCHEMAS_BY_NAME and isinstance(value, dict):
                for name, member in value.items():
                    yield from _unknown(member, (*path, key, name))
            elif key not in _KNOWN and not str(key).startswith("x-"):
                where = f" in {path_text(path)}" if path else ""
                yield (
                    f"{preview(key)}{where} is not a JSON Schema keyword, so it would check nothing."
                    + _advice(str(key), value)
                )


def _advice(key: str, value: Any) -> str:
    near = f' Did you mean "{_SHORTHANDS[key]}"?' if key in _SHORTHANDS else suggest(key, _KEYWORDS)
    if near and not (isinstance(value, dict) and _KNOWN.intersection(value)):
        return near
    field = {"properties": {key: value if isinstance(value, dict) else {"const": value}}}
    return f" To check a field of that name, write {preview(field)}.{near}"


def named(schema: Any, keyword: str) -> dict[str, Any]:
    """The subschemas under a keyword such as `properties`. One that the draft lacks may hold anything."""
    return found if isinstance(schema, dict) and isinstance(found := schema.get(keyword), dict) else {}


def listed(schema: Any, keyword: str) -> list[Any]:
    return found if isinstance(schema, dict) and isinstance(found := schema.get(keyword), list) else []


def applied(schemas: Iterable[Any], root: Any) -> list[dict[str, Any]]:
    """These schemas, and those that they apply to the same value, as by `anyOf`, `not` or `$ref`."""
    found: dict[int, dict[str, Any]] = {}
    todo = list(schemas)
    while todo:
        schema = todo.pop()
        if isinstance(schema, list):
            todo += schema
        elif isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            todo += (schema[key] for key in OF_SAME_VALUE if key in schema)
            todo += named(schema, "dependentSchemas").values()
            todo.append(local_target(schema, root))
    return list(found.values())


def local_target(schema: dict[str, Any], root: Any) -> Any:
    """What the schema's `$ref` names, if that is a JSON Pointer into the root. Else None."""
    reference = str(schema.get("$ref"))
    return resolve_pointer(reference, root) if reference == "#" or reference.startswith("#/") else None


def resolve_pointer(reference: str, root: Any) -> Any:
    """What the JSON Pointer in a local `$ref` names, or None."""
    return (found := follow_pointer(unquote(reference), root)) and found[1]


def follow_pointer(pointer: str, value: Any) -> tuple[KeyPath, Any] | None:
    """The path that a JSON Pointer spells and the value there, or None if there is none."""
    path: KeyPath = ()
    try:
        for token in pointer.split("/")[1:]:
            key = int(token) if isinstance(value, list) else token.replace("~1", "/").replace("~0", "~")
            path, value = (*path, key), value[key]
    except (LookupError, TypeError, ValueError):
        return None
    return path, value


def places(schema: Any) -> Iterator[tuple[FieldPath, list[dict[str, Any]]]]:
    """Each part of a value that a usable schema names, outermost first, with the subschemas for it."""
    todo: deque[tuple[FieldPath, list[Any]]] = deque([((), [schema])])
    left = _MAX_SUBSCHEMAS
    for _ in range(_MAX_PLACES):
        if not todo or left < 0:
            return
        place, schemas = todo.popleft()
        yield place, (here := applied(schemas, schema))
        left -= sum(1 + len(named(each, "properties")) for each in here)
        members: dict[str | None, list[Any]] = {}
        for each in here if len(place) < _MAX_DEPTH else ():
            for name, member in named(each, "properties").items():
                members.setdefault(name, []).append(member)
            if items := [each[key] for key in OF_ITEMS if key in each]:
                members.setdefault(None, []).extend(items)
        todo += (((*place, key), parts) for key, parts in members.items())


def as_field(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    """An object with that one field. References are from the top, so what they point at stays there."""
    top = {key: schema[key] for key in DEFINITIONS if key in schema}
    inner = {key: part for key, part in schema.items() if key not in top}
    return {"type": "object", "properties": {name: inner}, "required": [name], **top}
