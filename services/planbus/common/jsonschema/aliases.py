"""Arguments in the spelling that their reader expects, where a tool's result has another."""

import re
from collections.abc import Callable
from typing import Any

from planbus.common.jsonschema.marks import Place

#: In the schema of an object: the other names of its fields, each with the name that is listed first.
ALIASES = "x-aliases"

_ZONE_NAME = re.compile(r"\[[\w/+-]{1,64}\]\Z")

_Change = Callable[[list[dict[str, Any]], Any], Any]


def aliases_in(places: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """Each other name of a field, with its listed one."""
    tables = [place[ALIASES] for place in places if isinstance(place.get(ALIASES), dict)]
    return [(alias, str(name)) for table in tables for alias, name in table.items()]


def with_listed_names(schema: Any, args: dict[str, Any]) -> dict[str, Any]:
    """Each field that goes by an alias is also under its listed name, so that no rule overlooks it."""

    def change(places: list[dict[str, Any]], value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: value[alias] for alias, name in aliases_in(places) if alias in value} | value

    changed: dict[str, Any] = _walk(Place(schema), args, change)
    return changed


def without_zone_names(schema: Any, args: dict[str, Any]) -> dict[str, Any]:
    """For another program, `format: date-time` means RFC 3339, which has no place for a zone's name."""

    def change(places: list[dict[str, Any]], value: Any) -> Any:
        is_time = isinstance(value, str) and any(place.get("format") == "date-time" for place in places)
        return _ZONE_NAME.sub("", value) if is_time else value

    changed: dict[str, Any] = _walk(Place(schema), args, change)
    return changed


def _walk(place: Place, value: Any, change: _Change) -> Any:
    if not place.schemas:
        return value
    if isinstance(value, dict):
        value = {key: _walk(place.member(key), each, change) for key, each in value.items()}
    elif isinstance(value, list):
        value = [_walk(place.member(index), each, change) for index, each in enumerate(value)]
    return change(place.schemas, value)
