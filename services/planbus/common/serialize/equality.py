"""Finds where a value differs from what a tool would receive in its place.

`==` is not enough: it takes 1 for True, ignores a time's zone, and does not say where. No message quotes
a value, since it may be a secret.
"""

import contextlib
import dataclasses
import math
from collections.abc import Container, Mapping, Sequence, Set
from datetime import datetime, time
from enum import Enum
from typing import Any, NamedTuple

import pydantic

from planbus.common.json_values import KeyPath, check_json
from planbus.common.serialize.scalars import SECRETS, from_numpy, has_zone_rules, zone_name
from planbus.common.text import path_text

_TEXT = (str, bytes, bytearray)
_ATOMS = frozenset({str, int, float, bool})
_MISSING = object()


class Comparison(NamedTuple):
    #: The ids of values that are annotated as `Any`, and so are meant to arrive in their JSON form.
    untyped: Container[int] = ()
    #: The annotation has no tuple or deque, so it promises no more of a sequence than its items.
    any_sequence: bool = False
    #: A value may have become one of another type, as when a dict stands for a model.
    converted: bool = False

    def difference(self, sent: Any, got: Any, path: KeyPath = ()) -> str | None:
        if sent is got or id(sent) in self.untyped:
            return None
        if type(sent) is type(got) and type(sent) in _ATOMS and sent == got:
            return None
        if isinstance(sent, datetime | time) and isinstance(got, datetime | time):
            return _of_times(sent, got, path)
        if type(sent) is type(got) and (
            isinstance(sent, pydantic.BaseModel) or dataclasses.is_dataclass(sent)
        ):
            exact = self._replace(converted=False) if self.converted else self
            return exact._of_instances(sent, got, path)
        sent = from_numpy(sent)
        if isinstance(sent, Mapping) and isinstance(got, Mapping):
            return self._of_mappings(sent, got, path)
        if isinstance(sent, Set) and isinstance(got, Set):
            return self._of_keys(sent, got, path, "an item")
        if self._are_sequences(sent, got):
            if len(sent) != len(got):
                return _located(path, f"has {len(sent)} items and would arrive with {len(got)}")
            pairs = enumerate(zip(sent, got, strict=True))
            return next(filter(None, (self.difference(a, b, (*path, i)) for i, (a, b) in pairs)), None)
        if isinstance(sent, Mapping) and sent and getattr(got, "model_fields_set", None) == set():
            return _located(path, f"has no key that is a field of {type(got).__name__}")
        if type(sent) is not type(got) and not _are_comparable(sent, got):
            change = f"is of type {type(sent).__name__} and would arrive as {type(got).__name__}"
            return None if self.converted else _located(path, change)
        if isinstance(sent, SECRETS):
            return self.difference(sent.get_secret_value(), got.get_secret_value(), path)
        # An object with no `==` of its own, such as a model's private lock, has no value to lose.
        if sent == got or not (isinstance(sent, Enum) or _defines_equality(type(sent))):
            return None
        both_nan = isinstance(sent, float) and math.isnan(sent) and math.isnan(got)
        return None if both_nan else _located(path, "would arrive with another value")

    def _of_instances(self, sent: Any, got: Any, path: KeyPath) -> str | None:
        ours, theirs = _attributes(sent), _attributes(got)
        private = getattr(sent, "__pydantic_private__", None) or {}
        ignored = {name for name in private if name in theirs and self._differs_per_instance(got, name)}
        # pydantic does not validate a default, so one such as text for a URL is converted only on arrival.
        converting = self._replace(converted=True)
        ignored |= {
            name for name in _raw_defaults(sent) if not converting.difference(ours[name], theirs[name])
        }
        return self._of_mappings(ours | {name: theirs[name] for name in ignored}, theirs, path)

    def _differs_per_instance(self, model: Any, name: str) -> bool:
        """Whether it is a private attribute whose factory gives each instance its own, such as a time."""
        private = getattr(model, "__private_attributes__", {}).get(name)
        if private and private.default_factory:
            with contextlib.suppress(TypeError):
                return self.difference(getattr(model, name), private.default_factory()) is not None
        return False

    def _are_sequences(self, sent: Any, got: Any) -> bool:
        if not isinstance(sent, Sequence) or not isinstance(got, Sequence) or isinstance(sent, _TEXT):
            return False
        loosely = (self.any_sequence or self.converted) and not isinstance(got, _TEXT)
        return loosely or isinstance(sent, type(got))

    def _of_mappings(self, sent: Mapping[Any, Any], got: Mapping[Any, Any], path: KeyPath) -> str | None:
        same_texts = sent.keys() == got.keys() and set(map(type, got)) == set(map(type, sent)) <= {str}
        if not same_texts and (why := self._of_keys(sent.keys(), got.keys(), path, "a key")):
            return why
        # A key that has been converted keeps its position.
        for (key, member), there in zip(sent.items(), got.values(), strict=False):
            if why := self.difference(member, got.get(key, there), (*path, _path_key(key))):
                return why
        return None

    def _of_keys(self, sent: Set[Any], got: Set[Any], path: KeyPath, what: str) -> str | None:
        got_keys = {key: key for key in got}
        samples = {type(key): key for key in got}

        def is_converted(key: Any) -> bool:
            alike = type(key) in samples or any(_are_comparable(key, each) for each in samples.values())
            return self.converted and not alike

        for key in sent:
            match = got_keys.get(key, _MISSING)
            if match is _MISSING and (id(key) in self.untyped or is_converted(key)):
                continue
            if match is _MISSING and what == "a key" and isinstance(key, str):
                return _located((*path, key), "would be lost")
            if match is _MISSING or self.difference(key, match):
                return _located(path, f"has {what} of type {type(key).__name__} that would arrive changed")
        if len(got) != len(sent) and not (self.converted and what == "a key" and len(got) > len(sent)):
            return _located(path, f"has {len(sent)} entries and would arrive with {len(got)}")
        return None


def _located(path: KeyPath, words: str) -> str:
    return f"{path_text(path) or 'it'} {words}"


def _path_key(key: Any) -> str | int:
    return key if isinstance(key, str | int) else type(key).__name__


def _are_comparable(sent: Any, got: Any) -> bool:
    """Whether `==` may judge two values of different types, such as a `StrEnum` and its text."""
    if isinstance(sent, bool) or isinstance(got, bool):
        return False
    kinds = (int, float), (str,), (bytes, bytearray)
    return any(isinstance(sent, kind) and isinstance(got, kind) for kind in kinds)


def _defines_equality(kind: type) -> bool:
    return any("__eq__" in vars(base) for base in kind.__mro__[:-1])


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, pydantic.BaseModel):
        own = {name: value.__dict__.get(name) for name in type(value).model_fields}
        return own | (value.model_extra or {}) | (value.__pydantic_private__ or {})
    return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value) if each.compare}


def _raw_defaults(value: Any) -> list[str]:
    """The fields that are left at a default which may stand for a value of their type."""
    if isinstance(value, pydantic.BaseModel):
        names = [name for name in type(value).model_fields if name not in value.model_fields_set]
        if value.model_config.get("use_enum_values"):
            return names
    else:
        fields = dataclasses.fields(value)
        names = [
            each.name for each in fields if each.compare and getattr(value, each.name, None) is each.default
        ]
    return [name for name in names if check_json(getattr(value, name, None), nesting=64) is None]


def _of_times(sent: datetime | time, got: datetime | time, path: KeyPath) -> str | None:
    if sent.tzinfo is None and got.tzinfo is None and sent == got:
        return None
    if has_zone_rules(sent) and (zone_name(sent) is None or zone_name(sent) != zone_name(got)):
        return _located(path, "would lose its time zone, which is kept only for a datetime with a ZoneInfo")
    same = sent.replace(tzinfo=None) == got.replace(tzinfo=None) and sent.utcoffset() == got.utcoffset()
    return None if same else _located(path, "would arrive as another time")
