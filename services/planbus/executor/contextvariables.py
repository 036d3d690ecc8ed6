"""Hands an isolated call the executor's context variables, such as those that the lifespan has set.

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
from collections.abc import Mapping
from typing import Any

import msgspec


class Captured(msgspec.Struct):
    decimal: bytes
    #: The places that hold a variable, as (module, name), and its value.
    variables: list[tuple[list[tuple[str, str]], bytes]]


def capture() -> Captured:
    variables = []
    for variable, value in contextvars.copy_context().items():
        # Only a value whose copy equals it can be in two processes. A connection cannot.
        with contextlib.suppress(Exception):
            if (places := _places(variable)) and pickle.loads(data := pickle.dumps(value)) == value:
                variables.append((places, data))
    return Captured(pickle.dumps(decimal.getcontext()), variables)


@functools.lru_cache(maxsize=1024)
def _places(variable: contextvars.ContextVar[Any]) -> list[tuple[str, str]]:
    places = []
    for name, module in list(sys.modules.items()):
        # planbus's own are about the executor's work, and not the call's.
        if name.partition(".")[0] not in ("planbus", "planbus_bus"):
            members = list(getattr(module, "__dict__", {}).items())
            places += [(name, key) for key, member in members if member is variable]
    return places


def restore(captured: Captured, renamed: Mapping[str, str]) -> None:
    """`renamed` gives this process's names for modules, since the executor's `__main__` is not ours."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(renamed.get(module, module), name)

    decimal.setcontext(pickle.loads(captured.decimal))
    for places, data in captured.variables:
        found = (getattr(sys.modules.get(renamed.get(module, module)), key, None) for module, key in places)
        if variable := next((each for each in found if isinstance(each, contextvars.ContextVar)), None):
            variable.set(Unpickler(io.BytesIO(data)).load())
