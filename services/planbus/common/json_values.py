"""Plain JSON values: checking, comparing, hashing and showing them."""

import difflib
import hashlib
import heapq
import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from math import isfinite
from typing import Any, NamedTuple

import msgspec

_canonical = msgspec.json.Encoder(order="sorted").encode
_SCALARS = frozenset({str, int, float, bool, type(None)})
# Python refuses to write an integer of more than 4,300 digits.
MAX_INTEGER_BITS = 14_000
_MAX_SUGGESTION_OPTIONS = 1_000
# Fillers, the grapheme joiner, the blank Braille cell and variation selectors, which have other categories.
_BLANKS = frozenset("\u034f\u115f\u1160\u2800\u3164\uffa0") | set(map(chr, range(0xFE00, 0xFE10)))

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
        encoded = _canonical(items)
    except ValueError:
        return False
    # msgspec writes NaN and the infinities as null.
    return float not in kinds or b"null" not in encoded


def compact(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def digest(value: Any) -> str:
    """A hash of a value in 32 hex digits, whatever the order of its keys."""
    return hashlib.sha256(_canonical(value)).hexdigest()[:32]


def same(a: Any, b: Any) -> bool:
    """JSON equality, of values or structs: 1 equals 1.0, but not true."""
    return a is b or (a == b and (_canonical(a) == _canonical(b) or _booleans_agree(a, b)))


def _booleans_agree(a: Any, b: Any) -> bool:
    if isinstance(a, msgspec.Struct):
        a, b = msgspec.structs.astuple(a), msgspec.structs.astuple(b)
    if isinstance(a, dict):
        return all(_booleans_agree(member, b[key]) for key, member in a.items())
    if isinstance(a, list | tuple):
        return all(map(_booleans_agree, a, b))
    return isinstance(a, bool) == isinstance(b, bool)


def preview(value: Any, limit: int = 120) -> str:
    """The start of a value as JSON: one line of at most `limit` characters, safe on a terminal."""
    text = ""
    for piece in _pieces(value, limit):
        text += piece
        if len(text) > limit:
            break
    return printable(text, limit)


def _pieces(value: Any, limit: int) -> Iterator[str]:
    if isinstance(value, str):
        yield json.dumps(value[:limit], ensure_ascii=False)
    elif isinstance(value, dict):
        yield "{"
        for index, (key, member) in enumerate(value.items()):
            yield ", " if index else ""
            yield from _pieces(key, limit)
            yield ": "
            yield from _pieces(member, limit)
        yield "}"
    elif isinstance(value, list | tuple):
        yield "["
        for index, member in enumerate(value):
            yield ", " if index else ""
            yield from _pieces(member, limit)
        yield "]"
    elif isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        yield "<a huge integer>"
    elif value is None or isinstance(value, int | float):
        yield json.dumps(value)
    else:
        yield f"<{type(value).__name__}>"


def printable(text: str, limit: int = 120) -> str:
    """Text cut to `limit` characters, with its control characters escaped."""
    text = text[: limit + 1]
    if not text.isprintable():
        text = "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def is_invisible(char: str) -> bool:
    """Whether a character shows as nothing, or passes for a plain space."""
    return char != " " and (char in _BLANKS or unicodedata.category(char) in ("Cc", "Cf", "Zs", "Zl", "Zp"))


def listing(values: Iterable[Any], most: int = 12) -> str:
    """The first few values, for a message."""
    first = list(islice(values, most + 1))
    return ", ".join(preview(value, 60) for value in first[:most]) + (", …" if len(first) > most else "")


def abridged(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def is_name(text: str) -> bool:
    """Whether text is letters, digits, `_` and `-`. Unlike `\\w`, this takes the marks of Indic scripts."""
    return bool(text) and f"_{text.replace('-', '_')}".isidentifier()


def path_text(path: Sequence[str | int]) -> str:
    """A path as a reference spells it: `hits[0].path`."""
    text = ""
    for key in path[:12]:
        if isinstance(key, str) and is_name(key):
            text += f".{printable(key, 128)}" if text else printable(key, 128)
        else:
            text += f"[{preview(key, 60)}]"
    return text + "…" if len(path) > 12 else text


def _ends(word: str) -> str:
    return word if len(word) <= 40 else word[:20] + word[-20:]


def suggest(word: str, options: Iterable[str]) -> str:
    """` Did you mean "x"?` for the option nearest to `word`, or nothing if none is near."""
    wanted = word[:128].casefold()
    letters = set(wanted)
    pool = {
        option[:128].casefold(): option
        for option in islice(options, _MAX_SUGGESTION_OPTIONS)
        if option != word
    }
    # difflib is slow, so it sees only the options that share most of their letters with the word.
    # Its time grows with up to the cube of their length, so of long ones it sees fewer, and only their ends.
    most = 16 if len(wanted) <= 24 else 4
    shortlist = heapq.nsmallest(most, pool, key=lambda option: len(letters.symmetric_difference(option)))
    ends = {_ends(option): pool[option] for option in reversed(shortlist)}
    nearest = difflib.get_close_matches(_ends(wanted), ends, n=1, cutoff=0.65)
    return f" Did you mean {preview(ends[nearest[0]])}?" if nearest else ""
