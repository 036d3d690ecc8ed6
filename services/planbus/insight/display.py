"""Makes text safe to show: with no secret, and no character that could hide or move another."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from planbus.plans.secrets import Mask

# Characters that move the cursor, reorder text or are invisible. Joiners stay: scripts and emoji need them.
_HIDDEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ufff9-\ufffb"
    "\ud800-\udfff\U000e0000-\U000e007f]"
)


@dataclass
class _Process:
    mask: "Mask | None" = None


_process = _Process()
_override: "ContextVar[Mask | None]" = ContextVar("mask", default=None)


def escape_char(char: str) -> str:
    return "\\u007f" if char == "\x7f" else json.dumps(char)[1:-1]


def process_mask() -> "Mask":
    """The secrets in this mask are hidden in the command line's stdout and stderr."""
    from planbus.plans.secrets import Mask

    if _process.mask is None:
        _process.mask = Mask()
    return _process.mask


@contextmanager
def masking_with(mask: "Mask") -> Iterator[None]:
    """Uses `mask` in place of the process's, for text that goes elsewhere than stdout and stderr."""
    earlier = _override.set(mask)
    try:
        yield
    finally:
        _override.reset(earlier)


def masked(text: str) -> str:
    mask = _override.get() or _process.mask
    return mask.text(text) if mask else text


def masked_document(data: Any) -> Any:
    return _process.mask.document(data) if _process.mask else data


def visible(text: str) -> str:
    """Masks the text, and escapes every control character but newlines and tabs as JSON does."""
    return escape_controls(masked(text))


def escape_controls(text: str) -> str:
    return _HIDDEN.sub(lambda found: escape_char(found[0]), text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 300) -> str:
    text = masked(text)
    shown = escape_controls(" ".join(text[: limit * 2].split("\n")).replace("\t", " "))
    return shown if len(shown) <= limit and len(text) <= limit * 2 else shown[: limit - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
