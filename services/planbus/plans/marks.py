"""Which places of a schema are secret: those with `writeOnly` or a password's format."""

from typing import Any

import msgspec

from planbus.plans.keywords import pointed_at

_ALTERNATIVES = ("allOf", "anyOf", "oneOf", "then", "else")


def has_marks(schema: Any) -> bool:
    """False only if the schema marks nothing."""
    encoded = msgspec.json.encode(schema)
    return b'"writeOnly":true' in encoded or b'"format":"password"' in encoded


def secret_names(schema: Any) -> list[str]:
    """The arguments that are secret as a whole."""
    places = expanded([schema], schema)
    names = argument_names(schema)
    return [name for name in names if is_marked(expanded(members_of(places, name), schema))]


def nested_secret_names(schema: Any) -> set[str]:
    """The fields that are secret as a whole, at any depth."""
    names: set[str] = set()
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            fields = _mapping(part.get("properties"))
            names |= {name for name, field in fields.items() if is_marked(expanded([field], schema))}
        waiting += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    return names


def argument_names(schema: Any) -> list[str]:
    return [name for place in expanded([schema], schema) for name in _mapping(place.get("properties"))]


def is_marked(places: list[dict[str, Any]]) -> bool:
    return any(place.get("writeOnly") is True or place.get("format") == "password" for place in places)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def expanded(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """These schemas, and all that they may stand for. A mark in any alternative counts."""
    found: dict[int, dict[str, Any]] = {}
    while schemas:
        if isinstance(schema := schemas.pop(), list):
            schemas += schema
        elif isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            schemas += [_target(schema.get("$ref"), root), *map(schema.get, _ALTERNATIVES)]
    return list(found.values())


def _target(reference: Any, schema: Any) -> Any:
    return pointed_at(reference, schema) if isinstance(reference, str) and reference.startswith("#") else None


def members_of(places: list[dict[str, Any]], key: str | int) -> list[Any]:
    found: list[Any] = []
    for place in places:
        if isinstance(key, int):
            first = place.get("prefixItems", place.get("items"))
            # Counted from the end, it may be any of them.
            listed = (first[key : key + 1] if key >= 0 else first) if isinstance(first, list) else []
            found += listed or [place.get("items"), place.get("additionalItems")]
        elif key in _mapping(place.get("properties")):
            found.append(place["properties"][key])
        else:
            found += [place.get("additionalProperties"), *_mapping(place.get("patternProperties")).values()]
    return found
