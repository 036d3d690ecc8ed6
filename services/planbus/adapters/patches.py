"""Keeps what is stored linear: a JSON value as its changes, and a list as a reference to another."""

from collections.abc import Iterable, Iterator
from typing import Any

from planbus.common.json_values import json_copy, same


def diff(
    old: Any, new: Any, path: tuple[str | int, ...] = (), *, merged: bool = False
) -> Iterator[list[Any]]:
    """Both are objects at the top. Each change is an operation, a path and perhaps a value.

    Changes that are `merged` with others go to a list whose items may have moved, so they avoid indexes.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        yield from (["remove", [*path, key]] for key in old if key not in new)
        for key, value in new.items():
            at = (*path, key)
            yield from diff(old[key], value, at, merged=merged) if key in old else [["set", list(at), value]]
    elif isinstance(old, list) and isinstance(new, list) and (not merged or _is_in_place(old, new)):
        for index, (before, after) in enumerate(zip(old, new, strict=False)):
            if not same(before, after):
                yield from diff(before, after, (*path, index), merged=merged)
        if len(new) > len(old):
            yield ["extend", list(path), new[len(old) :]]
        elif len(new) < len(old):
            yield ["truncate", list(path), len(new)]
    elif not same(old, new):
        yield ["set", list(path), new]


def _is_in_place(old: list[Any], new: list[Any]) -> bool:
    """Whether the list has only grown, or is of records that were edited. A set's order varies by process."""
    return same(old, new[: len(old)]) or (len(old) == len(new) and all(isinstance(it, dict) for it in old))


def patch(value: dict[str, Any], changes: Iterable[list[Any]]) -> dict[str, Any]:
    """Changes `value` in place, and gives it. It shares nothing with `changes`."""
    for operation, (*path, last), *rest in json_copy(list(changes)):
        parent: Any = value
        for key in path:
            parent = parent[key]
        if operation == "set":
            parent[last] = rest[0]
        elif operation == "remove":
            parent.pop(last, None)
        elif operation == "extend":
            parent[last] += rest[0]
        else:
            del parent[last][rest[0] :]
    return value


def fold(items: list[Any], history: list[Any]) -> dict[str, Any]:
    """The items, without the first stretch of them that is also in `history`.

    That is located from the history's end, since the oldest runs of a thread may be gone when it is read.
    """
    for at, item in enumerate(items):
        if item in history:
            start = end = history.index(item)
            while end < len(history) and items[at + end - start : at + end - start + 1] == [history[end]]:
                end += 1
            span = [start - len(history) if start else None, end - len(history) or None]
            return {"before": items[:at], "span": span, "after": items[at + end - start :]}
    return {"before": [], "span": [0, 0], "after": items}


def unfold(folded: dict[str, Any], history: list[Any]) -> list[Any]:
    return [*folded["before"], *history[slice(*folded["span"])], *folded["after"]]
