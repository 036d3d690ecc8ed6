"""Copies the executor's context variables, such as those that the lifespan set, to an isolated call.

A variable is found again by the module and the name that hold it. The pickles go only from an executor to
the process that it has started.
"""

import contextlib
import contextvars
import decimal
import functools
import io
import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any, NoReturn

import msgspec

from planbus.common.errors import is_library


class Captured(msgspec.Struct):
    decimal: bytes
    #: The places that hold a variable, as (module, name), and its value if that can be copied.
    variables: list[tuple[list[tuple[str, str]], bytes | None]]


class _NotCopied:
    """A placeholder for a value that cannot be copied. Left unset, the variable would give its default."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f'the context variable "{self._name}" has a value that cannot be copied to an isolated tool. '
            "Make the value in the tool, or leave out isolated=True"
        )

    __getattr__ = __call__ = __bool__ = __str__ = __eq__ = __iter__ = __getitem__ = _refuse
    __enter__ = __exit__ = __aenter__ = __aexit__ = _refuse


def capture() -> Captured:
    found = ((_places(variable), value) for variable, value in contextvars.copy_context().items())
    variables = [(places, _copy_of(value)) for places, value in found if places]
    return Captured(pickle.dumps(decimal.getcontext()), variables)


def _copy_of(value: Any) -> bytes | None:
    """Only a value whose copy equals it can be in two processes. A connection cannot."""
    with contextlib.suppress(Exception):
        if pickle.loads(data := pickle.dumps(value)) == value:
            return data
    return None


def _is_user_module(module: Any) -> bool:
    file = _members(module).get("__file__")
    return isinstance(file, str) and not is_library(file)


def _members(holder: Any) -> dict[str, Any]:
    """Runs none of the holder's code: a proxy may raise when it is asked for anything."""
    try:
        return dict(
            vars(holder) if issubclass(type(holder), type) else object.__getattribute__(holder, "__dict__")
        )
    except (AttributeError, TypeError):
        return {}


def _named_values(module: Any) -> dict[str, Any]:
    """A module's globals, and in the user's own modules also their attributes, as `Class.name`."""
    values = _members(module)
    for key, member in list(values.items()) if _is_user_module(module) else ():
        if not issubclass(type(member), types.ModuleType):
            values |= {f"{key}.{name}": each for name, each in _members(member).items()}
    return values


@functools.lru_cache(maxsize=1024)
def _places(variable: contextvars.ContextVar[Any]) -> list[tuple[str, str]]:
    places = []
    for name, module in list(sys.modules.items()):
        # planbus's own variables describe the executor's work, not the call's.
        if name.partition(".")[0] not in ("planbus", "planbus_bus"):
            places += [(name, key) for key, member in _named_values(module).items() if member is variable]
    return places


def restore(captured: Captured, renamed: Mapping[str, str]) -> None:
    """`renamed` gives this process's names for modules, since the executor's `__main__` is not ours."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(renamed.get(module, module), name)

    decimal.setcontext(pickle.loads(captured.decimal))
    for places, data in captured.variables:
        for name, key in places:
            module = sys.modules.get(renamed.get(name, name))
            if not isinstance(variable := _named_values(module).get(key), contextvars.ContextVar):
                continue
            if data is not None:
                variable.set(Unpickler(io.BytesIO(data)).load())
                break
            # A value set at import is set again here, and a library makes its own state in a new process.
            if _is_user_module(module) and variable not in contextvars.copy_context():
                variable.set(_NotCopied(variable.name))
