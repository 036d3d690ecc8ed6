"""Finds typos in a rule or a grant: names and values that nearly match a tool's, and so restrict nothing.

`suggest` only gives a hint, so it matches loosely. A typo found here is refused, so matching is stricter.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any

from planbus.common.jsonschema.keywords import FieldPath, places
from planbus.common.jsonschema.normal_form import Forms, forms_of
from planbus.common.jsonschema.validate import schema_error
from planbus.common.text import is_invisible, path_text, preview
from planbus_schemas.tools import ToolSpec

_SEPARATORS = re.compile(r"[\W_]+")
_BETWEEN_WORDS = re.compile(r"[./-]|(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[a-z0-9]+")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def is_near_miss(a: str, b: str) -> bool:
    """Whether two names differ, and only in case, separators, one letter, or the order of two letters."""
    if a == b:
        return False
    a, b = (_SEPARATORS.sub("", each.casefold()) for each in (a, b))
    if a == b:
        return bool(a)
    if max(len(a), len(b)) < 3 or abs(len(a) - len(b)) > 1:
        return False
    start = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = sorted((a[start:], b[start:]), key=len)
    # `v1` beside `v2`, and `get_user` beside `set_user`, are two names.
    if b[0].isdigit() and (len(a) < len(b) or a[0].isdigit()):
        return False
    if len(a) < len(b):
        return a == b[1:]
    return {a[:3], b[:3]} != {"get", "set"} and (a[1:] == b[1:] or a == b[1::-1] + b[2:])


def _misspells(a: str, b: str) -> bool:
    """`is_near_miss`, for tools' names. One letter often makes another word, as in `drop` and `crop`."""
    if not is_near_miss(a, b):
        return False
    ours, theirs = (_WORD.findall(_snake_case(each)) for each in (a, b))
    short, long = sorted(("".join(ours), "".join(theirs)), key=len)
    if sorted(short) == sorted(long) or long == f"{short}s":
        return True
    initials = [[word[0] for word in words] for words in (ours, theirs)]
    if short[:1] != long[:1] or (len(ours) == len(theirs) and initials[0] != initials[1]):
        return False
    return len(short) > 4 and long not in (f"{short}d", f"{short}r")


def matches_tool(pattern: str, spec: ToolSpec) -> bool:
    """Whether the `tool` of a rule, or an entry of a grant, matches a tool."""
    return fnmatchcase(spec.pool if ":" in pattern else spec.name, pattern)


def nearly_matches_tool(pattern: str, spec: ToolSpec) -> bool:
    """Whether a pattern misses a tool only by a typo, or by leaving out its server's name."""
    if "[" in pattern or not _WORD.search(pattern.lower()) or matches_tool(pattern, spec):
        return False
    app = f"{spec.app}:" if ":" in pattern else ""
    own = {app + spec.name, app + re.split(r"[./]", spec.name)[-1]}
    if "*" not in pattern and "?" not in pattern:
        return pattern in own or any(_misspells(pattern, name) for name in (*own, spec.pool))
    # Word by word, since one letter less in `*drop*` would find `get_property`.
    wanted, own = _snake_case(pattern), set(map(_snake_case, own))
    corrected = {
        wanted[: word.start()] + other + wanted[word.end() :]
        for word in _WORD.finditer(wanted)
        for name in own
        for other in _WORD.findall(name)
        if _misspells(word[0], other)
    }
    return any(fnmatchcase(name, each) for name in own for each in (wanted, *corrected))


def _snake_case(name: str) -> str:
    return _BETWEEN_WORDS.sub("_", name).lower()


def tool_typo_message(pattern: str, spec: ToolSpec) -> str:
    """The error for a pattern that matches no tool, and nearly matches this one."""
    meant = re.sub(r"([A-Za-z0-9])([^A-Za-z0-9]*)$", r"[\1]\2", pattern)
    name = spec.pool if ":" in pattern or is_near_miss(pattern, spec.pool) else spec.name
    return (
        f'{preview(pattern)} matches no tool. Did you mean "{name}"? '
        f"If it is for a tool that is not deployed yet, put a letter in brackets: {preview(meant, 200)}"
    )


@dataclass(frozen=True)
class Typo:
    """A field that a schema names at `place` or, if `value` is not None, a value that it lists there."""

    place: FieldPath
    value: Any
    message: str

    def is_valid_for(self, spec: ToolSpec) -> bool:
        """Whether this tool has the field or the value as written, so that it is no typo after all."""
        forms = _forms_at(spec, self.place)
        return any(self.value is None or form.accepts(self.value) for form in forms)


def typos_in(schema: Any, spec: ToolSpec) -> Iterator[Typo]:
    """The fields and values in a schema for arguments that are near misses of this tool's own."""
    for place, schemas in () if schema_error(schema) else places(schema):
        if not (forms := _forms_at(spec, place)):
            continue
        named = {
            name: 0 for each in schemas for name in (*each.get("properties", ()), *each.get("required", ()))
        }
        fields = {name: 0 for form in forms for name in form.fields}
        for name in (name for name in named if name not in fields):
            if near := _find_near_miss(name, (field for field in fields if field not in named)):
                message = (
                    f'"{spec.name}" has no argument "{_text((*place, name))}". Did you mean {preview(near)}? '
                    f"If that argument is still to come, add {preview(near)}: {{}} to `properties` too"
                )
                yield Typo((*place, name), None, message)
        listed = [value for each in schemas for value in (each.get("const"), *each.get("enum", ()))]
        for value in (value for value in listed if isinstance(value, str | bool)):
            if not any(form.accepts(value) for form in forms) and (
                fix := _value_advice(value, forms, listed)
            ):
                message = f'"{_text(place)}" of "{spec.name}" is never {preview(value)}. {fix}'
                yield Typo(place, value, message)


def _forms_at(spec: ToolSpec, place: FieldPath) -> Forms:
    forms = forms_of(spec.args)
    for key in place:
        if key is None:
            forms = tuple(item for form in forms if "array" in form.types for item in form.items())
        else:
            forms = tuple(field for form in forms if key in form.fields for field in form.field(key))
    return forms


def _find_near_miss(name: str, options: Iterable[str]) -> str | None:
    return next((option for option in options if is_near_miss(name, option)), None)


def _text(place: FieldPath) -> str:
    return path_text([key for key in place if key is not None])


def _value_advice(value: str | bool, forms: Forms, listed: list[Any]) -> str | None:
    """How to fix a value that the tool never takes, if it is nearly one that it does."""
    types = {kind for form in forms for kind in form.types}
    if any(
        each is not value and looks_like(value, each) and type(each) is not type(value) for each in listed
    ):
        return None
    if isinstance(value, bool):
        return "It is text, so put the value in quotes" if types - {"null"} == {"string"} else None
    taken = (each for form in forms for each in form.values or () if isinstance(each, str))
    if near := _find_near_miss(value, (each for each in taken if each not in listed)):
        return f"Did you mean {preview(near)}? For a value that is still to come, use `pattern`"
    if "string" not in types and "boolean" in types and value.lower() in _BOOLEANS:
        return "Write true or false, with no quotes"
    if "string" not in types and "integer" in types and _number(value) is not None:
        return "It is a number, so write it with no quotes or leading zeros"
    return None


def looks_like(a: Any, b: Any) -> bool:
    """Whether two values differ at most in white space, in invisible characters, or in that one is text."""
    text, other = (a, b) if isinstance(a, str) else (b, a)
    if not isinstance(text, str):
        return False
    if isinstance(other, str):
        return _visible(text) == _visible(other)
    if isinstance(other, bool):
        return _BOOLEANS.get(_visible(text).lower()) is other
    return isinstance(other, int | float) and _number(_visible(text)) == Decimal(repr(other))


def is_one_word(text: str) -> bool:
    """Whether it is printable ASCII with no space. Two such texts look alike only if they are equal."""
    return text.isascii() and text.isprintable() and " " not in text


def _visible(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        kept = (char for char in text if char.isspace() or not is_invisible(char))
        text = unicodedata.normalize("NFKC", "".join(kept))
    return " ".join(text.split())


def _number(text: str) -> Decimal | None:
    try:
        return number if (number := Decimal(text)).is_finite() else None
    except ArithmeticError:
        return None
