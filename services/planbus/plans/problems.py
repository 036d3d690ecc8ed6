"""Collects the problems of one plan, and bounds both their number and the work of finding them."""

from planbus.common.text import printable
from planbus_schemas.plans import Problem

_MAX_SHOWN = 100
_MAX_COUNTED = 200
# Each unit is one comparison of a value's shape with a schema's, which takes a few microseconds.
_MAX_EFFORT = 150_000


class TooManyProblems(Exception):
    """Ends a check early: describing a problem costs far more than checking a valid step."""


class ProblemReport:
    """Distinct problems, in the order found. `add` raises TooManyProblems once there are enough."""

    def __init__(self) -> None:
        self._found: dict[Problem, None] = {}
        self._added = 0
        self._effort: float = _MAX_EFFORT

    def affords(self, effort: float) -> bool:
        """Spends `effort`. Unions of types multiply, so past the limit arguments are checked at dispatch."""
        self._effort -= effort
        return self._effort >= 0

    def add(self, kind: str, message: str, step: str | None = None) -> None:
        self._found[Problem(kind, message, step and printable(step, 128))] = None
        self._added += 1
        if self._added >= _MAX_COUNTED:
            raise TooManyProblems

    def problems(self) -> list[Problem]:
        found = list(self._found)
        if len(found) <= _MAX_SHOWN:
            return found
        count = f"{'at least ' if self._added >= _MAX_COUNTED else ''}{len(found) - _MAX_SHOWN}"
        return [*found[:_MAX_SHOWN], Problem("more", f"and {count} more. Fix these first.")]
