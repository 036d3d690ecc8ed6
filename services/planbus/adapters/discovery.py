"""Finds the agents that a function refers to. No framework lists those that its tools call."""

import inspect
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 200
_THREADS = {"Thread", "ThreadPool", "ThreadPoolExecutor", "ProcessPoolExecutor", "run_in_executor"}


def referred_to(start: object, kind: type[T], depth: int = 5, *, by_name: bool = True) -> list[T]:
    """Follows closures, collections and, `by_name`, the code's globals and attributes. It calls nothing."""
    found: list[T] = []
    seen: dict[int, object] = {}
    queue = deque([(start, frozenset[str](), 0)])
    while queue and len(seen) < _MAX_OBJECTS:
        value, names, level = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), kind):
            found.append(value)  # type: ignore[arg-type]
        elif level < depth:
            function = value.__func__ if type(value) is MethodType else value
            if by_name and type(function) is FunctionType:
                names |= set(_names(function.__code__))
            queue += ((each, names, level + 1) for each in _children(value, names))
    return found


def loses_context(code: object) -> bool:
    """Whether a function that it refers to runs code without its context variables."""
    # Every LangChain tool refers to that library's own `run_in_executor`, which copies them.
    functions = (each for each in referred_to(code, FunctionType) if package_of(each) != "langchain_core")
    return any(map(_starts_bare_thread, functions))


def _starts_bare_thread(function: FunctionType) -> bool:
    """Follows the functions of its own package that it uses."""
    functions, names, package = [function], set[str](), package_of(function)
    for each in functions:
        names |= (own := frozenset(_names(each.__code__)))
        used = _children(each, own)
        used += [it for value in used if type(value) is not FunctionType for it in _children(value, own)]
        for value in used:
            if type(value) is ThreadPoolExecutor:
                names.add("ThreadPoolExecutor")
            elif type(value) is FunctionType and package_of(value) == package and value not in functions:
                functions.append(value)
    return bool(names & _THREADS) and "copy_context" not in names


def package_of(value: object) -> str:
    return str(value.__module__).partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _children(value: Any, names: frozenset[str]) -> list[Any]:
    kind = type(value)
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is FunctionType:
        named = (value.__globals__.get(name) for name in _names(value.__code__) if name in names)
        return [*closure_of(value), *named, *(value.__defaults__ or ())]
    if kind in (dict, list, tuple):
        return [] if len(value) > _MAX_ITEMS else list(value.values() if kind is dict else value)
    return [inspect.getattr_static(value, name, None) for name in sorted(names) if not name.startswith("__")]


def closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue  # Not assigned yet.
