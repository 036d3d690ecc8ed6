"""Keeping providers' keys out of what is shown and stored."""

import os
import re

from planbus.models.naming import KEY_VARIABLE

# Anything shorter is a placeholder such as "none", and hiding it would spoil ordinary words.
_SHORTEST = 8
# Providers quote the ends of a key that they refuse.
_PARTLY_HIDDEN = re.compile(r"(?<![\w-])[\w-]{2,}\*{4,}[\w-]*")


def without_keys(text: str) -> str:
    """The text, with the name of each variable that holds a key in place of its value."""
    held = {value.strip(): name for name, value in os.environ.items() if KEY_VARIABLE.fullmatch(name)}
    for key in sorted(held, key=len, reverse=True):
        if len(key) >= _SHORTEST:
            text = text.replace(key, f"<{held[key]}>")
    return text


def without_traces_of_keys(text: str) -> str:
    return _PARTLY_HIDDEN.sub("<key>", without_keys(text))
