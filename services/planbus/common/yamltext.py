"""JSON data as YAML that is easy to edit, and that reads back as exactly the same data."""

import json
import re
from collections.abc import Iterator
from typing import Any

# No number, date or indicator starts so, and nothing in it can open a comment or a mapping.
_PLAIN = re.compile(r"(?:[^\W\d]|[$/]|\.\.?/)(?:[^:#]|:(?=\S)|(?<=\S)#)*+(?<! )")
# With those of YAML 1.1, which other programs still read.
_WORDS = {"null", "true", "false", "yes", "no", "on", "off", "y", "n"}
# A reader looks for the colon of a key within 1,024 characters, or bytes.
_LONGEST_KEY = 200


def yaml_text(value: Any) -> str:
    return "".join(f"{line}\n" for line in _lines(value))


def _lines(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, member in value.items():
            name = _scalar(key)
            if len(name) > _LONGEST_KEY:
                yield f"? {name}"
                name = ""
            yield from _member(f"{name}:", member, below=isinstance(member, dict | list) and bool(member))
    elif isinstance(value, list) and value:
        for member in value:
            yield from _member("-", member, below=False)
    elif isinstance(value, str) and _is_prose(value):
        yield "|" if value.endswith("\n") else "|-"
        yield from value.removesuffix("\n").split("\n")
    else:
        yield _scalar(value)


def _member(label: str, value: Any, *, below: bool) -> Iterator[str]:
    lines = _lines(value)
    yield label if below else f"{label} {next(lines)}"
    for line in lines:
        yield line and f"  {line}"


def _is_prose(text: str) -> bool:
    """Whether it has several lines, which an editor that trims spaces would leave as they are."""
    lines = text.removesuffix("\n").split("\n")
    return (
        len(lines) > 1
        and bool(lines[0][:1].strip() and lines[-1])
        and all(line.isprintable() and not line.endswith(" ") for line in lines)
    )


def _scalar(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value)
    if value.isprintable() and _PLAIN.fullmatch(value) and value.lower() not in _WORDS:
        return value
    return "".join(c if c.isprintable() else _escape(c) for c in json.dumps(value, ensure_ascii=False))


def _escape(char: str) -> str:
    return f"\\U{ord(char):08x}" if ord(char) > 0xFFFF else f"\\u{ord(char):04x}"
