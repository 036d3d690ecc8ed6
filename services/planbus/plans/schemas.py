"""Checking values against JSON Schemas. A `$ref` is never fetched, from the network or from a file.

A schema is compiled once and remembered by identity, so it must not be changed after its first use.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

import jsonschema_rs
import msgspec

from planbus.plans.keywords import misspelt_keywords
from planbus.plans.spellings import ALIASES, with_listed_names
from planbus.plans.values import listing, path_text, preview, printable

__all__ = [
    "SchemaCache",
    "Undecidable",
    "evaluate",
    "fits",
    "misspelt_keywords",
    "schema_error",
    "violations",
    "with_defaults",
]

T = TypeVar("T")

_MOST = 5
# The library builds every error before it yields the first, which takes seconds on a large value.
_FULL_REPORT_BYTES = 16_384
# Stands for the value in the library's messages, which would otherwise quote all of it.
_MASK = "\x00"
_TYPES = "string, number, integer, boolean, null, array or object"


class Undecidable(Exception):
    """Whether a condition holds cannot be told. The message says why, and quotes no argument."""


class SchemaCache(Generic[T]):
    """What `build` makes of a schema, found by identity and then by content. It empties when full."""

    def __init__(self, build: Callable[[Any], T], *, entries: int = 4_096, size: int = 16 << 20) -> None:
        self._build = build
        self._entries = entries
        self._size = size
        self._held = 0
        # An entry keeps its schema alive, or another object could take its id.
        self._by_identity: dict[int, tuple[Any, T]] = {}
        self._by_content: dict[bytes, T] = {}

    def get(self, schema: Any) -> T:
        if known := self._by_identity.get(id(schema)):
            return known[1]
        try:
            content = msgspec.json.encode(schema)
        except (TypeError, ValueError, RecursionError):
            return self._build(schema)
        if len(self._by_identity) >= self._entries or self._held > self._size:
            self._by_identity, self._by_content, self._held = {}, {}, 0
        built = self._by_content.get(content)
        if built is None:
            built = self._by_content[content] = self._build(schema)
        self._by_identity[id(schema)] = (schema, built)
        self._held += len(content)
        return built


def _compile(schema: Any, formats: bool = False) -> jsonschema_rs.Validator | str:
    if not isinstance(schema, dict | bool):
        return f'a schema is an object such as {{"type": "string"}}, not {preview(schema, 60)}'
    try:
        return jsonschema_rs.validator_for(schema, offline=True, mask=_MASK, validate_formats=formats)
    except jsonschema_rs.ValidationError as error:
        if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing):
            if "meta-schema" in error.message:
                return "$schema names no known draft. Leave it out"
            return f"{printable(error.message, 200)}. A $ref may only point inside its own schema"
        if error.instance_path[-1:] == ["type"] and isinstance(error.instance, str):
            return f"{path_text(error.instance_path)}: {preview(error.instance)} is not a type. Use {_TYPES}"
        return next(_explain(error, ()))
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return printable(str(error), 200)


_validators = SchemaCache(_compile)
_format_validators = SchemaCache(partial(_compile, formats=True))


def schema_error(schema: Any) -> str | None:
    """Why this is not a usable JSON Schema, or None if it is one."""
    validator = _validators.get(schema)
    return validator if isinstance(validator, str) else None


def fits(schema: Any, value: Any) -> bool:
    """Whether the value is known to fit. Where False would let something through, use `evaluate`."""
    validator = _validators.get(schema)
    try:
        return not isinstance(validator, str) and validator.is_valid(value)
    except ValueError:
        return False


def evaluate(schema: Any, value: Any, *, formats: bool = False) -> bool:
    """Whether the value fits. Raises Undecidable where `fits` would say no without knowing.

    With `formats`, the keyword `format` is a check and not only a note.
    """
    validator = (_format_validators if formats else _validators).get(schema)
    if isinstance(validator, str):
        raise Undecidable(f"the schema is not usable: {validator}")
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        # The library reports this, from any depth, only if the verdict depends on that pattern.
        if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded):
            raise Undecidable(_gave_up(error)) from None
        return False
    except ValueError as error:
        raise Undecidable(f"the value cannot be checked: {printable(str(error))}") from None
    return True


def _gave_up(error: jsonschema_rs.ValidationError) -> str:
    return (
        f"the pattern at {path_text(error.schema_path)} takes too many steps on this text. "
        "Shorten the text, or write the pattern with no look-around or back-reference"
    )


def violations(schema: Any, value: Any, *, at: Sequence[str | int] = (), formats: bool = False) -> list[str]:
    """The first few ways in which the value is not known to fit. `at` is where the value itself lies."""
    validator = (_format_validators if formats else _validators).get(schema)
    if isinstance(validator, str):
        return [f"the schema is not usable: {validator}"]
    try:
        if validator.is_valid(value):
            return []
        if len(msgspec.json.encode(value)) > _FULL_REPORT_BYTES:
            validator.validate(value)
        errors = list(islice(validator.iter_errors(value), _MOST))
    except jsonschema_rs.ValidationError as first:
        errors = [first]
    except (TypeError, ValueError, RecursionError) as error:
        return [f"the value cannot be checked: {printable(str(error))}"]
    return list(islice((message for error in errors for message in _explain(error, at)), _MOST))


def _explain(error: jsonschema_rs.ValidationError, at: Sequence[str | int]) -> Iterator[str]:
    kinds = jsonschema_rs.ValidationErrorKind
    message = error.message
    if isinstance(error.kind, kinds.AnyOf | kinds.OneOfNotValid) and error.kind.context:
        # Alternatives of another type say nothing of what is wrong; the nearest of the rest does.
        types: dict[str, None] = {}
        near = []
        for branch in error.kind.context:
            for cause in branch:
                if isinstance(cause.kind, kinds.Type) and cause.instance_path == error.instance_path:
                    types.update(dict.fromkeys(cause.kind.types))
                    break
            else:
                near.append(branch)
        if near and all(near):
            for cause in min(near, key=len):
                yield from _explain(cause, at)
            return
        message = f"{_MASK} is not of type {' or '.join(map(preview, types))}" if types else message
    elif isinstance(error.kind, kinds.Enum) and isinstance(error.kind.options, list):
        message = f"{_MASK} is not one of {listing(error.kind.options)}"
    elif isinstance(error.kind, kinds.Constant):
        message = f"{_MASK} is not {preview(error.kind.expected_value, 60)}"
    elif isinstance(error.kind, kinds.BacktrackLimitExceeded):
        message = f"it cannot be checked, as {_gave_up(error)}"
    if _MASK in message:
        message = message.replace(_MASK, preview(error.instance, 60), 1)
    where = path_text([*at, *error.instance_path])
    yield printable(f"{where}: {message}" if where else message, 300)


_has_aliases = SchemaCache(lambda schema: ALIASES.encode() in msgspec.json.encode(schema))


def with_defaults(schema: Any, args: dict[str, Any]) -> dict[str, Any]:
    """A copy of `args` that also has the defaults of the schema's top-level properties.

    A field that is given under an alias is also put under its listed name.
    """
    filled = with_listed_names(schema, args) if _has_aliases.get(schema) else dict(args)
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if isinstance(properties, dict):
        for name, described in properties.items():
            if name not in filled and isinstance(described, dict) and "default" in described:
                filled[name] = deepcopy(described["default"])
    return filled
