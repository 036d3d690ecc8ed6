"""Bounds what references add up to. Each result is bounded, but a plan may name it any number of times."""

from collections.abc import Callable
from typing import Any

import msgspec

from planbus.plans.references import BadReference, Reference, has_member, scan
from planbus_schemas.codes import Code
from planbus_schemas.outcomes import Failure


class TooLarge(BadReference):
    pass


def require_size(template: Any, lookup: Callable[[str], Any], most: int) -> None:
    """Counts before anything is built, and stops at the limit."""
    total = 0
    for part in scan(template):
        if isinstance(part, Reference):
            value = lookup(part.root)
            for key in part.path:
                value = value[key] if has_member(value, key) else None
            if (total := total + len(msgspec.json.encode(value))) > most:
                raise TooLarge(
                    f"the references up to {part} come to {total} bytes, and limits.value_bytes is {most}. "
                    "Pass less, such as the path of a file, or raise that limit in the policy"
                )


def failure_of(error: BadReference) -> Failure:
    return Failure(Code.TOO_LARGE if isinstance(error, TooLarge) else Code.BAD_REFERENCE, str(error))
