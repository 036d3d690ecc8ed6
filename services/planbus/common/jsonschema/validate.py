"""Checking values against JSON Schemas, in bounded time and memory. A `$ref` is never fetched.

A schema is compiled once and remembered by identity, so it must not be changed after its first use.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

import jsonschema_rs
import msgspec

from planbus.common.json_values import KeyPath
from planbus.common.jsonschema.aliases import ALIASES, with_listed_names
from planbus.common.jsonschema.checker import Checker, explain
from planbus.common.jsonschema.costs import DEFAULT_BUDGET, Budget
from planbus.common.jsonschema.keywords import named
from planbus.common.jsonschema.patterns import TooCostly
from planbus.common.jsonschema.subschemas import MAX_PARTS, Graph
from planbus.common.text import path_text, preview, printable

T = TypeVar("T")

# What JSON text takes as Python's objects.
_BYTES_PER_CHARACTER = 8
_MAX_COPIED_BYTES = 20 << 20
_DRAFTS = {
    "draft-04": "http://json-schema.org/draft-04/schema#",
    "draft-06": "http://json-schema.org/draft-06/schema#",
    "draft-07": "http://json-schema.org/draft-07/schema#",
    "2019-09": "https://json-schema.org/draft/2019-09/schema",
    "": "https://json-schema.org/draft/2020-12/schema",
}
_BYTES_PER_PART = 2_000
_TYPES = "string, number, integer, boolean, null, array or object"


class Undecidable(Exception):
    """It cannot be decided whether a condition holds. The message says why, and quotes no argument."""


class SchemaCache(Generic[T]):
    """What `build` makes of a schema, found by identity and then by content. It empties when full.

    `size` bounds the memory that the schemas take, together with what `weigh` says of the things built.
    """

    def __init__(
        self,
        build: Callable[[Any], T],
        *,
        entries: int = 4_096,
        size: int = 64 << 20,
        weigh: Callable[[T], float] = lambda built: 0,
    ) -> None:
        self._build = build
        self._weigh = weigh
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
            self._held += int(self._weigh(built))
        self._by_identity[id(schema)] = (schema, built)
        self._held += len(content) * _BYTES_PER_CHARACTER
        return built


def _is_large_and_malformed(schema: dict[str, Any]) -> bool:
    """The library's error for a malformed schema has one for each fault, each with a copy of a part of it."""
    encoded = msgspec.json.encode(schema)
    if len(encoded) * (encoded.count(b",") + encoded.count(b"{")) <= _MAX_COPIED_BYTES:
        return False
    # Only with a draft that is built in, as this function has no offline mode.
    draft = next(uri for name, uri in _DRAFTS.items() if name in str(schema.get("$schema")))
    return not jsonschema_rs.meta.is_valid(schema | {"$schema": draft})


class _Compiled:
    """The graph is built at once. jsonschema-rs, which takes longer, compiles the schema on first use."""

    def __init__(self, schema: Any, formats: bool = False) -> None:
        self._formats = formats
        self.graph = Graph(schema)
        self.too_costly = False
        self._error: str | None = None
        try:
            if not isinstance(schema, dict | bool):
                raise ValueError(
                    f'a schema is an object such as {{"type": "string"}}, not {preview(schema, 60)}'
                )
            self.graph.build()
        except (TooCostly, TypeError, ValueError, RecursionError) as why:
            self._error, self.too_costly = printable(str(why), 300), isinstance(why, TooCostly)

    @cached_property
    def checker(self) -> Checker | str:
        try:
            if not self._error and _is_large_and_malformed(self.graph.root.keywords):
                return (
                    "it breaks the rules of its draft, and is too large to say where. Check its parts singly"
                )
            return self._error or Checker(self.graph, self._formats)
        except jsonschema_rs.ValidationError as error:
            if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing):
                if "meta-schema" in error.message:
                    return "$schema names no known draft. Leave it out"
                return f"{printable(error.message, 200)}. A $ref may only point inside its own schema"
            if error.instance_path[-1:] == ["type"] and isinstance(error.instance, str):
                return (
                    f"{path_text(error.instance_path)}: {preview(error.instance)} is not a type. Use {_TYPES}"
                )
            return next(explain(error, ()))
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            return printable(str(error), 200)

    def weight(self) -> float:
        return min(self.graph.parts, MAX_PARTS) * _BYTES_PER_PART


_compiled = SchemaCache(_Compiled, size=128 << 20, weigh=_Compiled.weight)
_compiled_with_formats = SchemaCache(partial(_Compiled, formats=True), weigh=_Compiled.weight)


def schema_error(schema: Any) -> str | None:
    """Why this is not a usable JSON Schema, or None if it is one. One that is too costly is not usable."""
    checker = _compiled.get(schema).checker
    return checker if isinstance(checker, str) else None


def is_too_costly(schema: Any) -> bool:
    return _compiled.get(schema).too_costly


def is_plain(schema: Any) -> bool:
    """Whether any value is checked quickly, with no need to work out the cost first."""
    checker = _compiled.get(schema).checker
    return not isinstance(checker, str) and checker.costs.is_plain


def compile_cost(schema: Any) -> float:
    """What it costs to find out whether a schema is usable, in the parts that `subschemas` defines."""
    return min(_compiled.get(schema).graph.parts, MAX_PARTS)


def fits(schema: Any, value: Any) -> bool:
    """Whether the value is known to fit. Where False would let something through, use `evaluate`."""
    try:
        return evaluate(schema, value)
    except Undecidable:
        return False


def evaluate(
    schema: Any, value: Any, *, formats: bool = False, part: KeyPath = (), budget: Budget = DEFAULT_BUDGET
) -> bool:
    """Whether the value fits the schema, or a `part` of it. Raises Undecidable if that is not known.

    With `formats`, the keyword `format` is a check and not only a note.
    """
    checker = (_compiled_with_formats if formats else _compiled).get(schema).checker
    if isinstance(checker, str):
        raise Undecidable(f"the schema is not usable: {checker}")
    try:
        return checker.fits(checker.part(part), value, budget)
    except TooCostly as why:
        raise Undecidable(str(why)) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise Undecidable(f"the value cannot be checked: {printable(str(error))}") from None


def violations(
    schema: Any,
    value: Any,
    *,
    at: Sequence[str | int] = (),
    formats: bool = False,
    part: KeyPath = (),
    budget: Budget = DEFAULT_BUDGET,
) -> list[str]:
    """The first few ways in which the value is not known to fit. `at` is where the value itself lies."""
    checker = (_compiled_with_formats if formats else _compiled).get(schema).checker
    if isinstance(checker, str):
        return [f"the schema is not usable: {checker}"]
    try:
        node = checker.part(part)
        return [] if checker.fits(node, value, budget) else checker.violations(node, value, tuple(at), budget)
    except TooCostly as why:
        return [f"{path_text(at) or 'it'} cannot be checked, as {why}"]
    except (TypeError, ValueError, RecursionError) as error:
        return [f"the value cannot be checked: {printable(str(error))}"]


_has_aliases = SchemaCache(lambda schema: ALIASES.encode() in msgspec.json.encode(schema))


def with_defaults(schema: Any, args: dict[str, Any]) -> dict[str, Any]:
    """A copy of `args` that also has the defaults of the schema's top-level properties.

    A field that is given under an alias is also put under its listed name.
    """
    filled = with_listed_names(schema, args) if _has_aliases.get(schema) else dict(args)
    for name, described in named(schema, "properties").items():
        if name not in filled and isinstance(described, dict) and "default" in described:
            filled[name] = deepcopy(described["default"])
    return filled
