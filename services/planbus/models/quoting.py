"""Quotes untrusted text for a prompt, so that a model reads it as data."""

import json
import re
from collections.abc import Iterable
from typing import Any

# What could end a line or a data block, or be read as a chat template's token: `<|im_end|>`, `[INST]`.
_ACTIVE = re.compile(r"[<\x7f-\x9f\u2028\u2029\ud800-\udfff\U000e0000-\U000e007f]|\[(?=/?[A-Z_]{3,}\])")
_TOKEN = r"<(?=\||/?(?:tools|tool_call|tool_response)>)|\[(?=/?(?:INST|TOOL_[A-Z]+|AVAILABLE_TOOLS)\])"
_MARKUP = re.compile(rf"{_TOKEN}|(?i:<(?=/?data\b))")
_INVISIBLE = re.compile(r"[\U000e0000-\U000e007f]")

#: Prose takes about four bytes a token, and JSON about three.
BYTES_PER_TOKEN = 3


def quote(value: Any) -> str:
    """One line of JSON that decodes to the value, and has no `<` in it."""
    return quote_json(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def quote_json(text: str) -> str:
    """The same, for JSON or the start of it."""
    return _ACTIVE.sub(_escape, text)


def _escape(found: re.Match[str]) -> str:
    return json.dumps(found[0])[1:-1] if ord(found[0]) > 0xFFFF else f"\\u{ord(found[0]):04x}"


def data(title: str, lines: Iterable[str]) -> str:
    """A data block, or "" if there is no line. Untrusted text in the lines must have gone through `quote`."""
    body = "\n".join(lines)
    return f"{title}\n<data>\n{body}\n</data>" if body else ""


def paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))


def prose(text: str, budget: int) -> str:
    """A goal or a model's own text: shown as written, but unable to open or close a block or a turn."""
    head = cut(text, budget)
    rest = f"… ({len(text) - len(head):,} more characters)" if len(head) < len(text) else ""
    return _MARKUP.sub(r"\g<0> ", head) + rest


def inline(value: Any) -> str:
    """A value inside other text, marked as data. Text is not escaped as JSON, which would cost tokens."""
    if isinstance(value, bool | int | float | None):
        return quote(value)
    if not isinstance(value, str):
        return f"<data>{quote(value)}</data>"
    return f"<data>{_INVISIBLE.sub(_escape, prose(value, size(value)))}</data>"


def has_markup(text: str) -> bool:
    """Whether text that cannot be escaped, such as a choice in a schema, holds a chat template's token."""
    return bool(_MARKUP.search(text))


def summary(text: Any, budget: int) -> str:
    """A description on one line, in which nothing can pass for a chat template's token."""
    if not isinstance(text, str):
        return ""
    line = " ".join(text[: 2 * budget].split())
    head = cut(line, budget)
    return _ACTIVE.sub(lambda found: f"{found[0]} " * (found[0] in "<["), head) + "…" * (head != line)


def size(text: str) -> int:
    return len(text.encode(errors="replace"))


def cut(text: str, budget: int) -> str:
    """The longest start of the text that takes at most `budget` bytes."""
    budget = max(budget, 0)
    return text[:budget].encode(errors="replace")[:budget].decode(errors="ignore")
