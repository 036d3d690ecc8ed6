"""Which parts of a value a schema marks as secret, by `writeOnly` or by `format: password`."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from planbus.common.json_values import is_scalar, members_in
from planbus.common.jsonschema.keywords import named, resolve_pointer

_ALTERNATIVES = ("allOf", "anyOf", "oneOf", "then", "else")


def has_marks(schema: Any) -> bool:
    """False only if the schema marks nothing."""
    encoded = msgspec.json.encode(schema)
    return b'"writeOnly":true' in encoded or b'"format":"password"' in encoded


def secret_names(schema: Any) -> list[str]:
    """The arguments that are secret as a whole."""
    top = Place(schema)
    return [name for name in argument_names(schema) if top.member(name).is_marked]


def nested_secret_names(schema: Any) -> set[str]:
    """The fields that are secret as a whole, at any depth."""
    names: set[str] = set()
    todo = [schema]
    while todo:
        if isinstance(part := todo.pop(), dict):
            fields = named(part, "properties")
            names |= {name for name, field in fields.items() if is_marked(with_alternatives([field], schema))}
        todo += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    return names


def argument_names(schema: Any) -> list[str]:
    return [name for place in with_alternatives([schema], schema) for name in named(place, "properties")]


def is_marked(places: list[dict[str, Any]]) -> bool:
    return any(place.get("writeOnly") is True or place.get("format") == "password" for place in places)


def with_alternatives(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """These schemas, with their `$ref` targets and all their alternatives. It empties `schemas`."""
    found: dict[int, dict[str, Any]] = {}
    while schemas:
        if isinstance(schema := schemas.pop(), list):
            schemas += schema
        elif isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
                schemas.append(resolve_pointer(reference, root))
            schemas += map(schema.get, _ALTERNATIVES)
    return list(found.values())


class Place:
    """The subschemas that may apply at one place in a value, worked out once for all the values there."""

    def __init__(
        self, root: Any, schemas: list[Any] | None = None, known: dict[Any, "Place"] | None = None
    ) -> None:
        self.schemas = with_alternatives([root] if schemas is None else schemas, root)
        self.is_marked = is_marked(self.schemas)
        self._root = root
        self._known = {} if known is None else known
        self._fields = {name for each in self.schemas for name in named(each, "properties")}
        firsts = (each.get("prefixItems", each.get("items")) for each in self.schemas)
        self._listed = max((len(first) for first in firsts if isinstance(first, list)), default=0)
        self._members: dict[str | int | None, Place] = {}

    def member(self, key: str | int) -> "Place":
        alike = min(key, self._listed) if isinstance(key, int) else key if key in self._fields else None
        if alike not in self._members:
            found = members_of(self.schemas, key)
            if (same := frozenset(map(id, found))) not in self._known:
                self._known[same] = Place(self._root, found, self._known)
            self._members[alike] = self._known[same]
        return self._members[alike]


def members_of(places: list[dict[str, Any]], key: str | int) -> list[Any]:
    found: list[Any] = []
    for place in places:
        if isinstance(key, int):
            first = place.get("prefixItems", place.get("items"))
            # A negative index may mean any of the listed items.
            listed = (first[key : key + 1] if key >= 0 else first) if isinstance(first, list) else []
            found += listed or [place.get("items"), place.get("additionalItems")]
        elif key in named(place, "properties"):
            found.append(place["properties"][key])
        else:
            found += [place.get("additionalProperties"), *named(place, "patternProperties").values()]
    return found


def marked_values(root: Any, value: Any, path: Sequence[str | int] = ()) -> Iterator[str | int | float]:
    """The secrets in `value`, which is the part at `path` of what the schema `root` describes."""
    place = Place(root)
    for key in path:
        place = place if place.is_marked else place.member(key)
    todo = [(place, value)]
    while todo:
        place, value = todo.pop()
        if place.is_marked:
            todo += [(place, member) for _, member in members_in(value)]
            if is_scalar(value):
                yield value
        elif place.schemas:
            todo += [(place.member(key), member) for key, member in members_in(value)]
