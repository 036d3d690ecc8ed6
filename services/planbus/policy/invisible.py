"""Finds invisible characters in a policy or a grant, which would keep a rule from matching."""

import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import Any

from planbus.common.json_values import KeyPath
from planbus.common.text import is_invisible, path_text, preview
from planbus_schemas.errors import BadInput

_NOTES = ("title", "description", "$comment")
# Persian, Japanese and emoji are spelt with these, though never after an ASCII character.
_PARTS_OF_WORDS = "\u200c\u200d\u3000\ufe0e\ufe0f"
_OPENING_QUOTES, _CLOSING_QUOTES = "\u201c\u2018\u201e", "\u201d\u2019\u201c"


def refuse_invisible(data: Any, source: str) -> None:
    """Raises BadInput. `data` has been parsed already, so it is finite."""
    if problems := list(islice(_problems(data, ()), 20)):
        raise BadInput("\n".join(f"{source}, {path_text(path)}: {why}." for path, why in problems))


def _problems(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, dict):
        for key, member in value.items():
            if why := _problem(key, is_name=path[-1:] != ("patternProperties",)):
                yield path, f"the key {why}"
            if not ("args" in path and isinstance(member, str) and (key in _NOTES or key.startswith("x-"))):
                yield from _problems(member, (*path, key))
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield from _problems(member, (*path, index))
    elif isinstance(value, str):
        is_name = "args" not in path or path[-2] == "required"
        if why := _problem(value, is_name=is_name) or (None if is_name else _never_equal(value, path)):
            yield path, why


def _never_equal(text: str, path: KeyPath) -> str | None:
    """Why no argument that looks the same would match."""
    if path[-1] == "pattern" and text.endswith("\n") and text.strip():
        return f"{preview(text)} ends in a line break. In YAML, write `|-` in place of `|` or `>`"
    if (path[-1] == "const" or path[-2] == "enum") and text.strip() not in (text, ""):
        return f"{preview(text)} starts or ends with white space. Remove it, or match it with a `pattern`"
    if len(unicodedata.normalize("NFC", text)) < len(text):
        return (
            f"{preview(text)} has an accent as a character of its own. Retype it, or escape it in a `pattern`"
        )
    return None


def _problem(text: str, *, is_name: bool) -> str | None:
    """Text that an argument is compared with may have lines and tabs. A name may not."""
    for index, char in enumerate("" if text.isascii() and text.isprintable() else text):
        in_word = char in _PARTS_OF_WORDS and not text[index - 1 : index].isascii()
        if is_invisible(char) and not in_word and (is_name or char not in "\t\n\r"):
            return f"{preview(text)} holds U+{ord(char):04X} {_advice(char, is_name)}"
    if is_name and text != text.strip():
        return f"{preview(text)} starts or ends with a space. Remove it"
    if len(text) > 2 and text[0] in _OPENING_QUOTES and text[-1] in _CLOSING_QUOTES:
        return f"{preview(text)} is in curly quotes, which count as part of it. Use straight ones"
    return None


def _advice(char: str, is_name: bool) -> str:
    if char == "\b":
        return "(a backspace). For a word boundary, write \\\\b, or put the pattern in single quotes"
    meant = "" if is_name else f". To match it, write \\u{ord(char):04x} in a single-quoted `pattern`"
    return (
        f"({unicodedata.name(char, 'a control character').lower()}), which cannot be seen. Retype it{meant}"
    )
