"""Users' values, which may be far too large for a page."""

from typing import Any

from msgspec import Struct

from planbus.common.json_values import compact
from planbus.plans.secrets import Mask

_MAX_VALUE_LENGTH, _PREVIEW_LENGTH = 100_000, 10_000


class Shown(Struct):
    """If it is `cut`, `value` is the start of its JSON. `size` is the length of the complete JSON."""

    value: Any
    size: int
    cut: bool


def shown(mask: Mask, value: Any, *, whole: bool = False) -> Shown:
    """Masked before it is cut, so that no cut goes through a secret."""
    text = compact(value := mask.value(value))
    if whole or len(text) <= _MAX_VALUE_LENGTH:
        return Shown(value, len(text), False)
    return Shown(text[:_PREVIEW_LENGTH], len(text), True)
