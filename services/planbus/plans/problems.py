"""Gathering the problems of one plan, within bounds."""

from types import TracebackType

from planbus.common.json_values import printable
from planbus_schemas.plans import Problem

_SHOWN = 100
_COUNTED = 200
# Each unit is one comparison of a value's shape with a schema's, which takes a few microseconds.
_EFFORT = 150_000


class _Enough(Exception):
    pass


class Report:
    """Distinct problems, in the order found.

    Wording a problem costs far more than passing a sound step, so a `with` block on the report
    ends early once there are too many to count.
    """

    def __init__(self) -> None:
        self._found: dict[Problem, None] = {}
        self._added = 0
        self._effort: float = _EFFORT

    def affords(self, effort: float) -> bool:
        """Shapes multiply, so past a bound the types of a plan's arguments are left to dispatch."""
        self._effort -= effort
        return self._effort >= 0

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        return isinstance(error, _Enough)

    def add(self, kind: str, message: str, step: str | None = None) -> None:
        self._found[Problem(kind, message, step and printable(step, 128))] = None
        self._added += 1
        if self._added >= _COUNTED:
            raise _Enough

    def problems(self) -> list[Problem]:
        found = list(self._found)
        if len(found) <= _SHOWN:
            return found
        count = f"{'at least ' if self._added >= _COUNTED else ''}{len(found) - _SHOWN}"
        return [*found[:_SHOWN], Problem("more", f"and {count} more. Mend these first.")]
