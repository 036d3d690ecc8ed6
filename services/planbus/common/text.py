"""Values, names and paths as short text for messages."""

import difflib
import heapq
import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

#: What is shown in place of a secret.
MASK = "***"
# Python refuses to write an integer of more than 4,300 digits.
MAX_INTEGER_BITS = 14_000
_MAX_SUGGESTION_OPTIONS = 1_000
# Fillers, the grapheme joiner, the blank Braille cell and variation selectors, which have other categories.
_BLANKS = frozenset("\u034f\u115f\u1160\u2800\u3164\uffa0") | set(map(chr, range(0xFE00, 0xFE10)))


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


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def printable(text: str, limit: int = 120) -> str:
    """Text cut to `limit` characters, with its control characters escaped."""
    text = text[: limit + 1]
    if not text.isprintable():
        text = "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)
    return shortened(text, limit)


def sendable(text: str) -> str:
    """Half of a surrogate pair could not be sent on the bus."""
    return text.encode(errors="replace").decode()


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
