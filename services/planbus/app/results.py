"""Turns what users' code returns into plain JSON data, or says why it cannot be."""

import math
import typing
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import msgspec
import pydantic
from pydantic import TypeAdapter

from planbus.plans.schemas import fits, violations
from planbus.plans.values import check_json
from planbus_schemas.errors import BadInput

_ANY: TypeAdapter[Any] = TypeAdapter(Any)


class BadResult(ValueError):
    pass


def describe(error: pydantic.ValidationError, limit: int = 5) -> str:
    found = error.errors(include_url=False, include_input=False)
    parts = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}".removeprefix(": ") for e in found[:limit]]
    return "; ".join(parts) + (f"; and {len(found) - limit} more" if len(found) > limit else "")


def to_json(value: Any, nesting: int = 64) -> Any:
    """`value` as plain JSON data. Models, dataclasses, dates and the like are converted."""
    if check_json(value, nesting=nesting) is None:
        return value
    return _dump(_ANY, value, (), nesting)


class ResultType:
    """A tool's return annotation."""

    def __init__(self, annotation: Any, names: dict[str, Any] | None = None) -> None:
        kind = typing.get_origin(annotation) or annotation
        if kind in (Iterator, Generator):
            raise BadInput("returns an iterator. Return a list.")
        if kind is Iterable:
            # pydantic would hand back an iterator, and check nothing until it is read.
            annotation = list[next(iter(typing.get_args(annotation)), Any)]  # type: ignore[misc]
        self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        self._adapter.rebuild(_types_namespace=names or {})
        self.schema = self._adapter.json_schema(mode="serialization")
        text = msgspec.json.encode(self.schema)
        sets: tuple[type, ...] = (set, frozenset) if b'"uniqueItems"' in text else ()
        raw: tuple[type, ...] = (bytes,) if b'"binary"' in text or b'"base64' in text else ()
        self._declared = sets + raw

    def dump(self, value: Any, nesting: int) -> Any:
        try:
            checked = self._adapter.validate_python(value, strict=True)
        except pydantic.ValidationError:
            # A dict may stand for a model and a list for a tuple, but "5" not for 5: JSON's rules.
            data = _dump(_ANY, value, self._declared, nesting)
            try:
                strict = not fits(self.schema, data)
                checked = self._adapter.validate_json(msgspec.json.encode(data), strict=strict)
            except pydantic.ValidationError as error:
                raise BadResult(f"does not fit the return annotation: {describe(error)}") from None
        data = _dump(self._adapter, checked, self._declared, nesting)
        # pydantic trusts an instance, though nothing has checked a dataclass's fields.
        if self.schema and (broken := violations(self.schema, data)) and self._misfilled(checked):
            raise BadResult(f"does not fit the return annotation: {'; '.join(broken)}")
        return data

    def _misfilled(self, value: Any) -> bool:
        """False where it is only a model's own serialiser that departs from the schema."""
        try:
            self._adapter.dump_python(value, fallback=_struct, warnings="error")
        except ValueError:
            return True
        return False


def _dump(adapter: TypeAdapter[Any], value: Any, declared: tuple[type, ...], nesting: int) -> Any:
    try:
        _refuse_lossy(adapter.dump_python(value, fallback=_struct, warnings=False), declared, nesting)
        data = adapter.dump_python(value, mode="json", by_alias=True, fallback=_struct, warnings=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise BadResult(f"is not JSON: {error}") from None
    if why := check_json(data, nesting=nesting):
        raise BadResult(f"is not JSON: {why}")
    return data


def _struct(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _refuse_lossy(value: Any, declared: tuple[type, ...], room: int) -> None:
    """pydantic would quietly turn NaN into null, bytes into text and a set into a list."""
    if room < 0:
        raise ValueError("it is nested too deeply, or holds itself")
    if isinstance(value, dict) and len(set(map(str, value))) < len(value):
        raise ValueError("two of its keys are the same as text")
    if isinstance(value, dict | list | tuple) or (isinstance(value, set | frozenset) and set in declared):
        for part in value.values() if isinstance(value, dict) else value:
            if type(part) not in (str, int):
                _refuse_lossy(part, declared, room - 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"it holds the number {value}")
    elif isinstance(value, set | frozenset | bytes | bytearray) and not isinstance(value, declared):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    elif isinstance(value, Iterator):
        raise TypeError("it holds an iterator; return a list")
