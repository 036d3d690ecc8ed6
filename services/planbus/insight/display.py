"""Text as a person is shown it: with no secret, and no character that could hide or move another."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from planbus.plans.secrets import Mask

# What moves the cursor, reorders text or hides in it. Joiners stay: scripts and emoji need them.
_HIDDEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ufff9-\ufffb"
    "\ud800-\udfff\U000e0000-\U000e007f]"
)


@dataclass
class _Process:
    mask: "Mask | None" = None


_process = _Process()
_borrowed: "ContextVar[Mask | None]" = ContextVar("mask", default=None)


def escape_char(char: str) -> str:
    return "\\u007f" if char == "\x7f" else json.dumps(char)[1:-1]


def process_mask() -> "Mask":
    """Whatever is in this mask is kept off the command line's two streams."""
    from planbus.plans.secrets import Mask

    if _process.mask is None:
        _process.mask = Mask()
    return _process.mask


@contextmanager
def masking_with(mask: "Mask") -> Iterator[None]:
    """For text that goes elsewhere than to the streams, and has secrets of its own."""
    earlier = _borrowed.set(mask)
    try:
        yield
    finally:
        _borrowed.reset(earlier)


def masked(text: str) -> str:
    mask = _borrowed.get() or _process.mask
    return mask.text(text) if mask else text


def masked_document(data: Any) -> Any:
    return _process.mask.document(data) if _process.mask else data


def visible(text: str) -> str:
    """Text with its lines and tabs, and with every other control character written as in JSON."""
    return escape_controls(masked(text))


def escape_controls(text: str) -> str:
    return _HIDDEN.sub(lambda found: escape_char(found[0]), text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 300) -> str:
    text = masked(text)
    shown = escape_controls(" ".join(text[: limit * 2].split("\n")).replace("\t", " "))
    return shown if len(shown) <= limit and len(text) <= limit * 2 else shown[: limit - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def local_time(at: float) -> str:
    """In local time. A stored time may be any number."""
    try:
        return time.strftime("%F %T", time.localtime(at))
    except (OverflowError, ValueError, OSError):
        return f"{at:g}"
