"""Patterns of the world's keys."""

import re
from functools import lru_cache


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    *inner, last = map(re.escape, pattern.split("*"))
    # Atomic groups, so that no pattern can make matching slow.
    middle = "".join(f"(?>.*?{part})" for part in inner[1:])
    return re.compile(f"{inner[0]}{middle}.*{last}" if inner else last, re.S)


def matches(pattern: str, key: str) -> bool:
    """In a pattern, `*` stands for any text, slashes included, and nothing else is special."""
    return _compiled(pattern).fullmatch(key) is not None
