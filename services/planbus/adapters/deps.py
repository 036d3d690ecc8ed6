"""An agent's deps or context, which its planner and its tools each make in their own process.

Fields that hold plain data belong to the conversation, and their changes are stored with it. Any other
field, such as a connection, is shared by all the runs in a process.
"""

import dataclasses
import datetime
import inspect
import typing
from collections.abc import Mapping
from contextlib import suppress
from copy import copy, deepcopy
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from planbus.adapters.patches import diff, patch
from planbus.app.annotations import accepts
from planbus.common.json_values import json_copy, same
from planbus_schemas.errors import BadInput

#: JSON has these only as text or numbers.
_TYPED = (Enum, Decimal, UUID, PurePath, datetime.date, datetime.time, datetime.timedelta)
_SCALARS = (str, int, float, type(None), *_TYPED)
#: Among the changed fields, the keys that a dict has lost.
_REMOVED = "planbus.removed"
_MAX_DEPTH = 32


def check_source(source: Any) -> None:
    if _is_factory(source) and not (accepts(source, 0) or accepts(source, 1)):
        raise BadInput("`deps` is a value, or a function that takes the run's principal or nothing.")
    if isinstance(source, type) and not accepts(source, 0):
        raise BadInput(f"`deps` needs arguments: write deps=lambda principal: {source.__name__}(…).")


def _is_factory(source: Any) -> bool:
    return inspect.isroutine(source) or isinstance(source, partial)


class Deps:
    """`value` is what the framework is given."""

    def __init__(self, given: Any) -> None:
        fields = _fields(given)
        self.value = copy(given) if fields is not None else given
        self._shared: set[str] = set()
        for name, value in list((fields or {}).items()):
            if _is_plain(value):
                self._set(name, deepcopy(value))
            else:
                self._shared.add(name)
        self._initial = self.data()

    @classmethod
    async def make(cls, source: Any, principal: Mapping[str, Any], changed: Mapping[str, Any]) -> "Deps":
        if _is_factory(source):
            source = source(dict(principal)) if accepts(source, 1) else source()
            source = await source if inspect.isawaitable(source) else source
        elif isinstance(source, type):
            source = source()
        deps = cls(source)
        deps.update(changed)
        return deps

    def data(self) -> dict[str, Any]:
        fields = (_fields(self.value) or {}).items()
        own = {name: value for name, value in fields if name not in self._shared and _is_plain(value)}
        data: dict[str, Any] = to_jsonable_python(own, by_alias=True, inf_nan_mode="strings")
        return data

    def changed(self) -> dict[str, Any]:
        return _changed(self._initial, self.data())

    def edits(self, before: dict[str, Any]) -> list[Any]:
        """What a call has done to the data. A field that it has given a connection keeps its old value."""
        fields = _fields(self.value) or {}
        return list(diff(before, {k: v for k, v in before.items() if k in fields} | self.data(), merged=True))

    def apply(self, edits: list[Any]) -> None:
        # Of two parallel calls, one may have removed what the other changed.
        with suppress(LookupError, TypeError):
            self.update(_changed(self.data(), patch(self.data(), edits)))

    def update(self, data: Mapping[str, Any]) -> None:
        if not data or (fields := _fields(self.value)) is None:
            return
        hints, now = {}, self.data()
        with suppress(NameError, TypeError):
            hints = typing.get_type_hints(type(self.value), include_extras=True)
        for name, value in data.items():
            if name == _REMOVED:
                for key in now.keys() & value if isinstance(self.value, dict) else ():
                    del self.value[key]
            elif name not in self._shared and not (name in now and same(now[name], value)):
                self._set(
                    name, _read(hints[name], value) if name in hints else _like(fields.get(name), value)
                )

    def _set(self, name: str, value: Any) -> None:
        if isinstance(self.value, dict):
            self.value[name] = value
        else:
            object.__setattr__(self.value, name, value)


def _changed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    removed = {_REMOVED: gone} if (gone := sorted(old.keys() - new.keys())) else {}
    return {k: v for k, v in new.items() if k not in old or not same(v, old[k])} | removed


def _read(kind: Any, data: Any) -> Any:
    return TypeAdapter(kind).validate_json(msgspec.json.encode(data))


def _like(old: Any, data: Any) -> Any:
    """With no annotation to go by, a value has the type of the one that it replaces, if it fits that."""
    if isinstance(old, (set, frozenset, tuple, *_TYPED)) or _fields(old) is not None:
        with suppress(ValidationError):
            return _read(type(old), data)
    return json_copy(data)


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value if isinstance(value, dict) and all(isinstance(key, str) for key in value) else None


def _is_plain(value: Any, depth: int = 0) -> bool:
    if isinstance(value, _SCALARS):
        return True
    if isinstance(value, dict):
        value = [*value, *value.values()]
    elif (fields := _fields(value)) is not None:
        value = list(fields.values())
    is_collection = isinstance(value, list | tuple | set | frozenset)
    return is_collection and depth < _MAX_DEPTH and all(_is_plain(each, depth + 1) for each in value)
