"""Turns users' values into plain JSON data that reads back equal, or says why that cannot be."""

import contextlib
import dataclasses
import functools
import math
import typing
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextvars import ContextVar
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, NoReturn
from uuid import UUID

import msgspec
import pydantic
import pydantic_core
from pydantic import TypeAdapter

from planbus.common.json_values import check_json
from planbus.common.jsonschema.marks import marked_values
from planbus.common.jsonschema.validate import fits, violations
from planbus.common.redact import Redactor
from planbus.common.serialize import coreschema
from planbus.common.serialize.equality import Comparison
from planbus.common.serialize.scalars import SECRETS, encode_bytes, encode_datetime, from_numpy, without_numpy
from planbus.common.serialize.schema_generator import SchemaGenerator, description_in
from planbus_schemas.errors import BadInput

_SCALARS = frozenset({str, int, bool, type(None)})
_WRITTEN_AS_TEXT = frozenset({date, timedelta, Decimal, UUID})
_MAX_DESCRIBED = 5
_ENCODING_ERRORS = (ValueError, TypeError, RecursionError)
_SETS, _BYTES = (set, frozenset), (bytes, bytearray)
_LISTS, _DECLARED_ONLY = (list, tuple, deque, *_SETS), (*SECRETS, *_SETS, *_BYTES)
# An annotation made only of these reads and writes plain JSON as it is.
_PLAIN_KINDS = frozenset(
    (
        *("any", "none", "bool", "int", "float", "str", "literal", "list", "dict", "nullable", "union"),
        *("typed-dict", "typed-dict-field", "definitions", "definition-ref"),
    )
)


class BadResult(ValueError):
    """The message has no subject. The caller puts one before it, such as "the tool's result"."""


def describe_errors(error: pydantic.ValidationError) -> str:
    errors = error.errors(include_url=False, include_input=False)
    found = [each for each in errors if each["type"] != coreschema.ADDED]
    # Of the two forms of one place, the second has an error only if the value was in that form.
    places = {tuple(str(key) for key in e["loc"] if key != coreschema.ADDED): e["msg"] for e in found}
    parts = [f"{'.'.join(place)}: {why}".removeprefix(": ") for place, why in places.items()]
    rest = len(parts) - _MAX_DESCRIBED
    return "; ".join(parts[:_MAX_DESCRIBED]) + (f"; and {rest} more" if rest > 0 else "")


def to_json(value: Any, nesting: int = 64) -> Any:
    """`value` as plain JSON data. Models, dataclasses, dates and the like are converted.

    An argument of the value's type reads the data back equal, or refuses it.
    """
    if check_json(value, nesting=nesting) is None:
        return value
    return _Encoder(nesting, reads_back=True).untyped(value)


def to_answer(value: Any) -> Any:
    """As `to_json`. No annotation reads an answer back, so a time has no zone's name."""
    return value if to_json(value) is value else _Encoder(64, zones=False).untyped(value)


def to_private_json(value: Any) -> Any:
    """For data that is never shown and is read back as JSON, so it may hold secrets."""
    return _Encoder(64, allowed=SECRETS).untyped(value)


@dataclasses.dataclass
class _Encoder:
    """The encoding of one value."""

    nesting: int
    #: Sets, bytes and secrets are refused where nothing declares them, unless they are listed here.
    allowed: tuple[type, ...] = ()
    #: Whether a model or a time that has no annotation over it must read back equal too.
    reads_back: bool = False
    #: Whether a time that has no annotation over it is written with its zone's name.
    zones: bool = True
    #: Whether a key that has no annotation over it must be text, since nothing will turn it back.
    text_keys: bool = False
    #: The times that were written with a zone's name, each with its form that has none.
    zoned: dict[str, str] = dataclasses.field(default_factory=dict)
    # The values that were annotated as `Any`, by id. Holding them keeps their ids from being used again.
    seen: dict[int, Any] = dataclasses.field(default_factory=dict)
    secrets: list[Any] = dataclasses.field(default_factory=list)
    # Kept and not raised, since a union would take an exception for a reason to try its next choice.
    problem: Exception | None = None
    #: True where the tool's return annotation describes what is being written.
    annotated: bool = False

    def untyped(self, value: Any) -> Any:
        return self._checked(self.write_unknown(value))

    def typed(self, codec: "_Codec", value: Any) -> Any:
        return self._checked(self._serialized(codec, value))

    def _checked(self, data: Any) -> Any:
        if isinstance(self.problem, BadResult):
            raise self.problem
        if why := self.problem or check_json(data, nesting=self.nesting):
            raise BadResult(f"is not JSON: {why}")
        return data

    def _serialized(self, codec: "_Codec", value: Any) -> Any:
        token = _encoder.set(self)
        try:
            return codec.serializer.to_python(
                value, mode="json", by_alias=True, fallback=self.write_unknown, warnings=False
            )
        except _ENCODING_ERRORS as error:
            self.problem = self.problem or error
        finally:
            _encoder.reset(token)

    def write_any(self, value: Any) -> Any:
        if type(value) in _SCALARS and value not in self.zoned:
            return value
        self.seen[id(value)] = value
        return self.write_unknown(value)

    def write_unknown(self, value: Any) -> Any:
        try:
            return self._plain(value, self.nesting)
        except _ENCODING_ERRORS as error:
            self.problem = self.problem or error

    def write_datetime(self, value: datetime) -> str:
        return encode_datetime(value) if self.annotated else self._untyped_datetime(value)

    def _untyped_datetime(self, value: datetime) -> str:
        plain: str = pydantic_core.to_jsonable_python(value)
        if not self.zones or (text := encode_datetime(value)) == plain:
            return plain
        self.zoned[text] = plain
        return text

    def write_subclass(self, value: Any) -> Any:
        if not isinstance(value, pydantic.BaseModel):
            return self.write_unknown(value)
        kind: Any = type(value)
        return self._serialized(_codec_of(kind), value)

    def write_secret(self, value: Any) -> Any:
        if not self.annotated:
            return self.write_unknown(value)
        try:
            return self._revealed(value)
        except BadResult as error:
            self.problem = self.problem or error

    def _revealed(self, secret: Any) -> Any:
        data = _Encoder(self.nesting, _DECLARED_ONLY).untyped(secret.get_secret_value())
        self.secrets.append(data)
        return data

    def _plain(self, value: Any, levels_left: int) -> Any:
        if (kind := type(value)) in _SCALARS:
            # A text in `zoned` is a time from an earlier encoding, which no annotation has read back.
            return value if self.zones else self.zoned.get(value, value)
        if kind in _WRITTEN_AS_TEXT:
            return pydantic_core.to_jsonable_python(value)
        if isinstance(value, float):
            if not math.isfinite(value):
                # pydantic would write null.
                raise ValueError(f"it holds the number {value}")
            return float(value)
        if levels_left < 0:
            raise ValueError("it is nested too deeply, or holds itself")
        if isinstance(value, dict):
            data = {self._key(key): self._plain(member, levels_left - 1) for key, member in value.items()}
            if len(data) < len(value):
                raise ValueError("two of its keys are the same as text")
            return data
        if isinstance(value, _DECLARED_ONLY) and not isinstance(value, self.allowed):
            _refuse(value)
        if isinstance(value, _LISTS):
            return [self._plain(member, levels_left - 1) for member in value]
        return self._object(value, levels_left)

    def _key(self, key: Any) -> Any:
        if type(key) is str:
            return key
        if self.text_keys and not isinstance(key, str):
            raise _loss_error(f"it has a key of type {type(key).__name__} that would arrive changed")
        data = self._plain(key, 2)
        return next(iter(pydantic_core.to_jsonable_python({tuple(data) if type(data) is list else data: 0})))

    def _object(self, value: Any, levels_left: int) -> Any:
        if isinstance(value, SECRETS):
            return self._revealed(value)
        if isinstance(value, _BYTES):
            return encode_bytes(value)
        if isinstance(value, datetime):
            if self.reads_back:
                _codec_of(datetime).require_equal(value, encode_datetime(value), self)
            return self._untyped_datetime(value)
        if isinstance(value, Enum):
            return self._plain(value.value, levels_left)
        if isinstance(value, pydantic.BaseModel) or pydantic.dataclasses.is_pydantic_dataclass(type(value)):
            return self._model(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._plain(
                {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, levels_left
            )
        if isinstance(value, msgspec.Struct):
            kept = (*_BYTES, datetime)
            hook = functools.partial(self._plain, levels_left=levels_left - 1)
            return self._plain(msgspec.to_builtins(value, builtin_types=kept, enc_hook=hook), levels_left)
        if isinstance(value, Iterator):
            raise TypeError("it holds an iterator; return a list")
        if type(number := from_numpy(value)) is not type(value):
            return self._plain(number, levels_left)
        return pydantic_core.to_jsonable_python(value, fallback=_refuse)

    def _model(self, value: Any) -> Any:
        kind: Any = type(value)
        codec = _codec_of(kind)
        # No schema describes this model, so none marks its secrets.
        annotated, self.annotated = self.annotated, False
        data = self._serialized(codec, value)
        self.annotated = annotated
        if self.reads_back and not self.problem:
            codec.require_equal(value, data, self)
        return data


_encoder: ContextVar[_Encoder] = ContextVar("encoder")
_WRITERS = coreschema.Writers(
    untyped=lambda value: _encoder.get().write_any(value),
    secret=lambda value: _encoder.get().write_secret(value),
    datetime=lambda value: _encoder.get().write_datetime(value),
    subclass=lambda value: _encoder.get().write_subclass(value),
)


def _refuse(value: Any) -> NoReturn:
    if isinstance(value, SECRETS):
        raise BadResult(
            f"holds a {type(value).__name__} that nothing marks as secret, so it would be shown. "
            "Declare it in a tool's return annotation, or pass its .get_secret_value()"
        )
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _loss_error(why: str) -> BadResult:
    return BadResult(f"would not arrive whole: {why}. Use a type that keeps it, or convert it yourself")


class _Codec:
    """Writes and reads the values of one annotation."""

    def __init__(self, schema: Any) -> None:
        self.kinds = coreschema.kinds_in(schema)
        self.validator = coreschema.validator(schema)
        self.serializer = coreschema.serializer(schema, _WRITERS)

    def read(self, data: Any, *, strict: bool | None = None) -> Any:
        return self.validator.validate_json(msgspec.json.encode(data), strict=strict)

    def require_equal(self, value: Any, data: Any, encoder: _Encoder) -> None:
        try:
            got = self.read(data)
        except Exception:
            # A type may be meant for output only. A tool that takes it refuses the data, and says why.
            return
        if why := self.difference(value, got, encoder):
            raise _loss_error(why)

    def difference(self, sent: Any, got: Any, encoder: _Encoder) -> str | None:
        # Without these kinds of node, `==` overlooks nothing. It raises ValueError for a numpy array.
        with contextlib.suppress(ValueError):
            if self.kinds.isdisjoint(("datetime", "time", "union", "serializer")) and (sent == got) is True:
                return None
        any_sequence = self.kinds.isdisjoint(("tuple", "named-tuple", "deque"))
        return Comparison(encoder.seen, any_sequence).difference(sent, got)


@functools.lru_cache(maxsize=256)
def _codec_of(kind: Any) -> _Codec:
    adapter = TypeAdapter(kind)
    adapter.rebuild()
    return _Codec(adapter.core_schema)


class ResultType:
    """A tool's return annotation."""

    def __init__(self, annotation: Any, names: dict[str, Any] | None = None) -> None:
        kind = typing.get_origin(annotation) or annotation
        if kind in (Iterator, Generator):
            raise BadInput("returns an iterator. Return a list.")
        if kind is Iterable:
            annotation = list[next(iter(typing.get_args(annotation)), Any)]  # type: ignore[misc]
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        adapter.rebuild(_types_namespace=names or {})
        self.schema = adapter.json_schema(mode="serialization", schema_generator=SchemaGenerator)
        if text := description_in(annotation):
            self.schema = {"description": text} | self.schema
        self._adapter, self._codec = adapter, _Codec(adapter.core_schema)
        kinds = self._codec.kinds
        if "secret key" in kinds:
            raise BadInput("returns a dict whose keys are secrets, and only values are masked. Return pairs.")
        self._is_plain = kinds <= _PLAIN_KINDS
        self._has_validators = any(kind.startswith("function-") for kind in kinds)
        sets = _SETS if kinds & {"set", "frozenset"} else ()
        self._declared = (*SECRETS, *sets, *(_BYTES if "bytes" in kinds else ()))

    def dump(self, value: Any, nesting: int) -> Any:
        """Data that an argument with this annotation reads back equal, or refuses. Raises BadResult."""
        if self._is_plain and check_json(value, nesting=nesting) is None:
            with contextlib.suppress(pydantic.ValidationError):
                checked = self._codec.validator.validate_python(value, strict=True)
                if checked == value and (not self.schema or fits(self.schema, value)):
                    # A copy, since the tool may go on to change what it has returned.
                    return msgspec.to_builtins(checked)
        if not self.schema and self._is_plain:
            return _Encoder(nesting, zones=False, text_keys=True).untyped(value)
        value = without_numpy(value)
        try:
            checked = self._codec.validator.validate_python(value, strict=True)
            return self._converted(value, checked, _Encoder(nesting))
        except (pydantic.ValidationError, BadResult) as error:
            # A validator that decodes, as that of `Base64Bytes` does, must not be given the decoded value.
            if self._has_validators and (written := self._dump_unvalidated(value, nesting)):
                return written[0]
            if isinstance(error, BadResult):
                raise
        # A dict may stand for a model and a list for a tuple, but "5" not for 5: JSON's rules.
        loose = _Encoder(nesting, self._declared)
        data = loose.untyped(value)
        try:
            checked = self._codec.read(data, strict=not fits(self.schema, data))
        except pydantic.ValidationError as error:
            raise BadResult(f"does not fit the return annotation: {describe_errors(error)}") from None
        return self._converted(value, checked, loose)

    def _dump_unvalidated(self, value: Any, nesting: int) -> list[Any]:
        """`[data]` if the value reads back equal, else `[]`."""
        with contextlib.suppress(Exception):
            if not isinstance(value, Iterator):
                data, encoder = self._write(value, nesting, {})
                if not Comparison(encoder.seen).difference(value, self._codec.read(data)):
                    return [data]
        return []

    def _converted(self, value: Any, checked: Any, loose: _Encoder) -> Any:
        """`checked` is what validation has made of `value`, or of the JSON that `loose` wrote for it."""
        data, encoder = self._write(checked, loose.nesting, loose.zoned)
        if any(secret not in encoder.secrets for secret in loose.secrets):
            raise BadResult("holds a secret where the return annotation has none. Declare it as SecretStr")
        if why := self._codec.difference(value, checked, encoder):
            # A value that already fits one choice of a union must not be converted to another.
            if "union" not in self._codec.kinds or self._has_wrong_types(value):
                why = Comparison(encoder.seen, converted=True).difference(value, checked)
            if why:
                raise _loss_error(why)
        self._codec.require_equal(checked, data, encoder)
        return data

    def _write(self, value: Any, nesting: int, zoned: dict[str, str]) -> tuple[Any, _Encoder]:
        encoder = _Encoder(nesting, zones=False, text_keys=True, zoned=zoned, annotated=True)
        data = encoder.typed(self._codec, value)
        if encoder.secrets and self._exposes_any(encoder.secrets, data):
            raise BadResult(
                "has a secret in a place that its schema does not mark, so it would be shown. "
                "Have its serialiser leave the secret in its field, or return a type that declares it"
            )
        # pydantic trusts an instance, though nothing has checked a dataclass's fields. A model's own
        # serialiser may depart from the schema.
        if self.schema and (broken := violations(self.schema, data)) and self._has_wrong_types(value):
            why = "it has a field of another type" if encoder.secrets else "; ".join(broken)
            raise BadResult(f"does not fit the return annotation: {why}")
        return data, encoder

    def _exposes_any(self, secrets: list[Any], data: Any) -> bool:
        """A serialiser may move a secret, and a subclass may add one."""
        marked, unmarked = set(marked_values(self.schema, data)), Redactor()
        for secret in set(marked_values({"writeOnly": True}, secrets)) - marked:
            unmarked.include(secret)
        return bool(unmarked.value(data) != data)

    def _has_wrong_types(self, value: Any) -> bool:
        """Whether any part of the value has another type than its annotation."""
        try:
            self._adapter.dump_python(value, fallback=lambda _: None, warnings="error")
        except (ValueError, TypeError):
            return True
        return False
