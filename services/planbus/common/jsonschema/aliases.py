"""Rewrites arguments for their reader: fields that go by an alias, and times that name a zone."""

import re
from collections.abc import Callable
from typing import Any

from planbus.common.jsonschema.keywords import named
from planbus.common.jsonschema.marks import Place

#: In the schema of an object: maps each alias of a field to the name under which the field is listed.
ALIASES = "x-aliases"

_ZONE_NAME = re.compile(r"\[[\w/+-]{1,64}\]\Z")

_Transform = Callable[[list[dict[str, Any]], Any], Any]


def aliases_in(places: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """Each alias of a field, with the field's listed name."""
    return [(alias, str(name)) for place in places for alias, name in named(place, ALIASES).items()]


def with_listed_names(schema: Any, args: dict[str, Any]) -> dict[str, Any]:
    """Copies each field that is given by an alias to its listed name, so that no rule overlooks it."""

    def change(places: list[dict[str, Any]], value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: value[alias] for alias, name in aliases_in(places) if alias in value} | value

    changed: dict[str, Any] = _walk(Place(schema), args, change)
    return changed


def without_zone_names(schema: Any, args: dict[str, Any]) -> dict[str, Any]:
    """Strips zone names: to other programs, `format: date-time` means RFC 3339, which has none."""

    def change(places: list[dict[str, Any]], value: Any) -> Any:
        is_time = isinstance(value, str) and any(place.get("format") == "date-time" for place in places)
        return _ZONE_NAME.sub("", value) if is_time else value

    changed: dict[str, Any] = _walk(Place(schema), args, change)
    return changed


def _walk(place: Place, value: Any, change: _Transform) -> Any:
    if not place.schemas:
        return value
    if isinstance(value, dict):
        value = {key: _walk(place.member(key), each, change) for key, each in value.items()}
    elif isinstance(value, list):
        value = [_walk(place.member(index), each, change) for index, each in enumerate(value)]
    return change(place.schemas, value)
