"""Reads a function's annotations, however the function was wrapped and wherever its types were defined."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import typing_extensions


def innermost(fn: Callable[..., Any]) -> Any:
    """The function as it was written, beneath decorators, partials and callable objects."""
    while True:
        fn = inspect.unwrap(fn)
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif inspect.isfunction(call := type(fn).__call__) and not inspect.isclass(fn):
            fn = call
        else:
            return fn


def is_async(fn: Callable[..., Any]) -> bool:
    # A plain decorator around an async function hands its coroutine on.
    return any(inspect.iscoroutinefunction(each) for each in (fn, type(fn).__call__, innermost(fn)))


def fixed_keywords(fn: Callable[..., Any]) -> set[str]:
    """What a partial has settled. These still show in its signature, but are no plan's to change."""
    fn = inspect.unwrap(fn)
    return {*fn.keywords, *fixed_keywords(fn.func)} if isinstance(fn, functools.partial) else set()


def resolve(annotation: Any, fn: Callable[..., Any], names: dict[str, Any]) -> Any:
    """The annotation with its strings evaluated, at any depth. Raises NameError."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    module = getattr(innermost(fn), "__globals__", {})
    found = typing.get_type_hints(holder, module, names, include_extras=True)["it"]
    if sys.version_info < (3, 12):
        _admit_typed_dicts(found, names, set())
    return found


def _admit_typed_dicts(annotation: Any, names: dict[str, Any], seen: set[type]) -> None:
    """Before Python 3.12 pydantic refuses `typing.TypedDict`, so each is pointed at a twin that it takes."""
    parts = list(typing.get_args(annotation))
    kind: Any = typing.get_origin(annotation) or annotation
    if isinstance(kind, type) and kind not in seen:
        seen.add(kind)
        if typing.is_typeddict(kind):
            hints = typing.get_type_hints(kind, localns={**names, kind.__name__: kind}, include_extras=True)
            _twin(kind, hints)
            parts += hints.values()
        elif dataclasses.is_dataclass(kind) or typing_extensions.is_typeddict(kind):
            # pydantic may know names that we do not, and it reports those that nobody knows.
            with contextlib.suppress(NameError):
                parts += typing.get_type_hints(kind, localns=names or None).values()
    for part in parts:
        _admit_typed_dicts(part, names, seen)


def _twin(kind: Any, hints: dict[str, Any]) -> None:
    marks: tuple[Any, Any] = (typing.NotRequired, typing.Required)
    fields = {
        key: hint if typing.get_origin(hint) in marks else marks[key in kind.__required_keys__][hint]
        for key, hint in hints.items()
    }
    variables = getattr(kind, "__parameters__", ())
    generic: Any = typing.Generic
    bases = (typing_extensions.TypedDict, *([generic[variables]] if variables else []))
    body = {"__annotations__": fields, "__doc__": kind.__doc__, "__module__": kind.__module__}
    twin: Any = types.new_class(kind.__name__, bases, exec_body=lambda namespace: namespace.update(body))

    def schema(source: Any, handler: Any) -> Any:
        arguments = typing.get_args(source)
        return handler.generate_schema(twin[arguments] if arguments else twin)

    kind.__get_pydantic_core_schema__ = staticmethod(schema)
