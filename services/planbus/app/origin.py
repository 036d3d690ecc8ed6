"""Tells a definition that is run again, as in a notebook's cell, from a second one of the same name."""

import inspect
import sys
from dataclasses import dataclass
from types import CodeType


@dataclass(frozen=True, eq=False)
class Origin:
    """The top-level statement that made a definition, directly or through any functions."""

    namespace: int
    code: CodeType
    line: int
    #: It is from a cell or a prompt, where each statement is compiled separately, and not from a file.
    is_cell: bool
    is_interactive: bool

    def is_same_place(self, other: "Origin") -> bool:
        return (self.code.co_filename, self.line) == (other.code.co_filename, other.line)


def current_origin() -> Origin | None:
    """None in a thread, which runs no top-level code."""
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_flags & inspect.CO_OPTIMIZED or frame.f_locals is not frame.f_globals):
        frame = frame.f_back
    if frame is None:
        return None
    names, code = frame.f_globals, frame.f_code
    is_cell = code.co_filename != names.get("__file__")
    is_interactive = is_cell and hasattr(sys, "ps1") and names.get("__name__") == "__main__"
    return Origin(id(names), code, frame.f_lineno, is_cell, is_interactive)


def supersedes(new: Origin | None, old: Origin | None) -> bool:
    """True for a later cell, and for a module that is reloaded. One cell or file, run once, is neither."""
    if new is None or old is None or new.code is old.code:
        return False
    if new.namespace != old.namespace:
        return new.is_interactive
    same_cell = new.is_cell and new.code.co_filename == old.code.co_filename
    return not same_cell or new.line == old.line
