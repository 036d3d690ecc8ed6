"""Reads a function's annotations, however the function was wrapped and wherever its types were defined."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

import typing_extensions

_LOOP_RUNNERS = {"run", "run_until_complete", "run_sync", "run_coroutine_threadsafe", "async_to_sync"}
_MAX_CALL_DEPTH = 3


def _layers(fn: Any) -> Iterator[Any]:
    """From the outside in: decorators, partials and callable objects, and last the function itself."""
    # This raises for wrappers that form a cycle.
    inspect.unwrap(fn)
    yield fn
    call = type(fn).__call__
    is_object = inspect.isfunction(call) and not inspect.isclass(fn)
    if is_object:
        yield from _layers(call)
    if hasattr(fn, "__wrapped__"):
        yield from _layers(fn.__wrapped__)
    elif isinstance(fn, functools.partial):
        yield from _layers(fn.func)


def innermost(fn: Callable[..., Any]) -> Any:
    """The function as it was written, beneath decorators, partials and callable objects."""
    return list(_layers(fn))[-1]


def is_async(fn: Callable[..., Any]) -> bool:
    """Whether to call it on the event loop. The outermost layer that is async or runs a loop decides."""
    for layer in _layers(fn):
        if inspect.iscoroutinefunction(layer):
            return True
        # Most plain decorators hand a coroutine on, and some need the running loop to do so.
        if _runs_a_loop(layer):
            return False
    return False


def _runs_a_loop(fn: Any, depth: int = _MAX_CALL_DEPTH) -> bool:
    """Whether the code of a plain function, or of a helper that it uses, waits for a coroutine.

    The bytecode is searched for known names, since calling it to find out would repeat its side effects. If
    it returns a coroutine after all, that is still awaited.
    """
    fn = fn.__func__ if isinstance(fn, types.MethodType | staticmethod | classmethod) else fn
    if not inspect.isfunction(fn) or inspect.iscoroutinefunction(fn):
        return False
    if _LOOP_RUNNERS & (names := _names_in(fn.__code__)):
        return True
    # The search does not follow calls made by a helper of another module.
    return depth > 0 and any(
        _runs_a_loop(helper, depth - 1 if helper.__module__ == fn.__module__ else 0)
        for helper in _helpers(fn, names)
    )


def _names_in(code: types.CodeType) -> set[str]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*nested)


def _helpers(fn: Any, names: set[str]) -> Iterator[Any]:
    """The functions among its globals and closure, and those of their attributes that it names."""
    held = [fn.__globals__[name] for name in names if name in fn.__globals__]
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):
            held.append(cell.cell_contents)
    for owner in held:
        if owner is not getattr(fn, "__wrapped__", None):
            found = [owner, *(inspect.getattr_static(owner, name, None) for name in (*names, "__call__"))]
            kinds = (types.FunctionType, types.MethodType, staticmethod, classmethod)
            yield from (each for each in found if type(each) in kinds)


def accepts(fn: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with this many positional arguments."""
    try:
        inspect.signature(fn).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:
        # Some built-ins have no signature.
        return True
    return True


def required_names(fn: Callable[..., Any]) -> set[str]:
    """The parameters that some layer has no default for, though the function within may have one."""
    names: set[str] = set()
    for layer in _layers(fn):
        # Some built-in wrappers have no signature.
        with contextlib.suppress(ValueError):
            own = inspect.signature(layer, follow_wrapped=False).parameters.values()
            named = (each for each in own if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
            names |= {each.name for each in named if each.default is each.empty}
    return names


def wants_positions(fn: Callable[..., Any]) -> bool:
    """Whether a decorator cannot take by name the arguments of the function that it wraps."""
    if not hasattr(fn, "__wrapped__"):
        return False
    if hasattr(fn, "dispatch") and hasattr(fn, "registry"):
        # functools.singledispatch goes by its first positional argument.
        return True
    try:
        inspect.signature(fn, follow_wrapped=False).bind(**inspect.signature(fn).parameters)
    except TypeError:
        return True
    except ValueError:
        # Some built-in wrappers, such as lru_cache, have no signature.
        return False
    # pydantic.validate_call knows a parameter that has an alias only by that, or by its position.
    return hasattr(fn, "raw_function")


def fixed_keywords(fn: Callable[..., Any]) -> set[str]:
    """The keywords that a partial binds. They still show in its signature, but a plan may not set them."""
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
        _adapt_typed_dicts(found, names, set())
    return found


def _adapt_typed_dicts(annotation: Any, names: dict[str, Any], seen: set[type]) -> None:
    """Before Python 3.12 pydantic refuses `typing.TypedDict`, so each gets a `typing_extensions` twin."""
    parts = list(typing.get_args(annotation))
    kind: Any = typing.get_origin(annotation) or annotation
    if isinstance(kind, type) and kind not in seen:
        seen.add(kind)
        if typing.is_typeddict(kind):
            hints = typing.get_type_hints(kind, localns={**names, kind.__name__: kind}, include_extras=True)
            _attach_twin(kind, hints)
            parts += hints.values()
        elif dataclasses.is_dataclass(kind) or typing_extensions.is_typeddict(kind):
            # pydantic may know names that we do not, and it reports any that stay unresolved.
            with contextlib.suppress(NameError):
                parts += typing.get_type_hints(kind, localns=names or None).values()
    for part in parts:
        _adapt_typed_dicts(part, names, seen)


def _attach_twin(kind: Any, hints: dict[str, Any]) -> None:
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
