"""Plain JSON values: checking, comparing and hashing them."""

import hashlib
from collections.abc import Iterable
from math import isfinite
from typing import Any, NamedTuple

import msgspec

from planbus.common.text import MAX_INTEGER_BITS, path_text, preview

canonical = msgspec.json.Encoder(order="sorted").encode
_SCALARS = frozenset({str, int, float, bool, type(None)})

#: The keys and indexes that lead to a part of a value.
KeyPath = tuple[str | int, ...]


class Flaw(NamedTuple):
    message: str
    too_deep: bool = False


class _FlawFound(Exception):
    """Collects its path as it propagates, so that checking a valid value builds no paths."""

    def __init__(self, reason: str | None) -> None:
        self.reason = reason
        self.trail: list[tuple[int, str | int]] = []


def check_json(value: Any, *, nesting: int) -> str | None:
    """Why `value` is not plain JSON of at most `nesting` levels, or None if it is."""
    flaw = find_flaw(value, nesting=nesting)
    return flaw.message if flaw else None


def find_flaw(value: Any, *, nesting: int) -> Flaw | None:
    try:
        _inspect(value, nesting)
    except RecursionError:
        return Flaw("the value contains itself, or is nested too deeply to store", too_deep=True)
    except _FlawFound as found:
        trail = found.trail[::-1]
        path = [key for _, key in trail]
        if found.reason is not None:
            return Flaw(f"{path_text(path) or 'the value'} {found.reason}")
        seen = set()
        for depth, (container, _) in enumerate(trail):
            if container in seen:
                return Flaw(f"{path_text(path[:depth])} contains itself, which JSON cannot hold")
            seen.add(container)
        return Flaw(
            f"{path_text(path) or 'the value'} is nested more than {nesting} levels deep. "
            "Flatten it, or raise limits.nesting in the policy",
            too_deep=True,
        )
    return None


def _inspect(value: Any, levels_left: int) -> None:
    kind = type(value)
    members: Iterable[tuple[Any, Any]]
    if kind is dict:
        for key in value:
            if type(key) is not str or not (key.isascii() or _is_unicode(key)):
                raise _FlawFound(f"has the key {preview(key, 40)}, but keys must be valid text")
        members = value.items()
    elif kind is list:
        members = () if len(value) > 32 and _is_flat_json(value) else enumerate(value)
    else:
        if kind not in _SCALARS:
            raise _FlawFound(
                f"is of type {kind.__name__}, which is not JSON. "
                "Use text, a number, a boolean, None, a list or a dict"
            )
        if kind is float and not isfinite(value):
            raise _FlawFound(f"is {value}, which JSON cannot hold. Use None or a finite number")
        if kind is str and not _is_unicode(value):
            raise _FlawFound('holds a lone surrogate, which is not Unicode. Decode it with errors="replace"')
        if kind is int and value.bit_length() > MAX_INTEGER_BITS:
            raise _FlawFound("is an integer too long to store. Pass it as text")
        return
    if levels_left <= 0:
        raise _FlawFound(None)
    for key, member in members:
        if type(member) is not str or not member.isascii():
            try:
                _inspect(member, levels_left - 1)
            except _FlawFound as found:
                found.trail.append((id(value), key))
                raise


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _is_flat_json(items: list[Any]) -> bool:
    """A check at C speed. False only means that the list needs a closer look."""
    kinds = set(map(type, items))
    if not kinds <= _SCALARS:
        return False
    try:
        encoded = canonical(items)
    except ValueError:
        return False
    # msgspec writes NaN and the infinities as null.
    return float not in kinds or b"null" not in encoded


def members_in(value: Any) -> Iterable[tuple[Any, Any]]:
    """An object's keys or a list's indexes, each with its value. A scalar has none."""
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()


def compact(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def as_text(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else compact(value)


def json_copy(value: Any, kind: Any = Any) -> Any:
    """A copy that shares nothing with `value`: its JSON, decoded as a `kind`."""
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)


def digest(value: Any) -> str:
    """A hash of a value in 32 hex digits, whatever the order of its keys."""
    return hashlib.sha256(canonical(value)).hexdigest()[:32]


def same(a: Any, b: Any) -> bool:
    """JSON equality, of values or structs: 1 equals 1.0, but not true."""
    return a is b or (a == b and (canonical(a) == canonical(b) or _booleans_agree(a, b)))


def _booleans_agree(a: Any, b: Any) -> bool:
    if isinstance(a, msgspec.Struct):
        a, b = msgspec.structs.astuple(a), msgspec.structs.astuple(b)
    if isinstance(a, dict):
        return all(_booleans_agree(member, b[key]) for key, member in a.items())
    if isinstance(a, list | tuple):
        return all(map(_booleans_agree, a, b))
    return isinstance(a, bool) == isinstance(b, bool)


def is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool)
