"""Shortens a value to a budget of bytes, keeping its shape. The time depends on the budget, not the value."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from planbus.models.quoting import quote, size

_MAX_DEPTH = 12
# The least that is worth showing of a field, and of a list's item.
_FIELD = 24
_ITEM = 240
_NOTE = 28


def length(value: Any, most: int) -> int:
    """The bytes that the quoted value takes, or some number over `most`."""
    total, pending = 0, [value]
    while pending and total <= most:
        one = pending.pop()
        if isinstance(one, dict | list):
            total += 1 + max(len(one), 1) * (2 if one and isinstance(one, dict) else 1)
            if total <= most:
                pending += [*one, *one.values()] if isinstance(one, dict) else one
        else:
            total += size(quote(one[: most + 1] if isinstance(one, str) else one))
    return total


def shares(needs: Sequence[int], budget: int) -> list[int]:
    """Equal shares of the budget. What one does not need goes to the others."""
    given = [0] * len(needs)
    for served, index in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        given[index] = min(needs[index], max(budget, 0) // (len(needs) - served))
        budget -= given[index]
    return given


def shown(value: Any, budget: int, depth: int = 0) -> str:
    """The value as JSON if that fits. If not, each cut is marked with … outside any quotes."""
    if length(value, budget) <= budget:
        return quote(value)
    text = "…"
    if isinstance(value, str):
        text = _text(value, budget)
    elif isinstance(value, dict) and depth < _MAX_DEPTH:
        text = _fields(value, budget, depth + 1)
    elif isinstance(value, list) and depth < _MAX_DEPTH:
        text = _items(value, budget, depth + 1)
    return text if size(text) <= budget else "…"


def _text(value: str, budget: int) -> str:
    note = f"…({len(value):,} characters)"
    note = note if budget >= 3 * size(note) else "…"
    budget -= size(note)
    head = value[: max(budget, 0)]
    while head and (taken := size(quote(head))) > budget:
        head = head[: len(head) * budget // taken]
    return quote(head) + note


def _fields(value: dict[str, Any], budget: int, depth: int) -> str:
    """Names come before values: a reference needs the name alone."""
    names: dict[str, str] = {}
    budget -= 2
    for name in islice(value, max(budget, 0)):
        label = shown(name, 140) + ":"
        spare = 0 if len(names) + 1 == len(value) else _NOTE
        least = 4 if len(value) <= 40 else _FIELD
        if size(label) + 1 + least * (len(names) + 1) + spare > budget:
            break
        names[name] = label
        budget -= size(label) + 1
    rest = [f"…({len(value):,} fields)"] if len(names) < len(value) else []
    # Three bytes each are held back for the … of a value that gets no more.
    budget -= sum(map(size, rest)) + 3 * len(names)
    given = shares([max(length(value[name], budget) - 3, 0) for name in names], budget)
    pairs = zip(names.items(), given, strict=True)
    return (
        "{" + ",".join([label + shown(value[name], 3 + n, depth) for (name, label), n in pairs] + rest) + "}"
    )


def _items(value: list[Any], budget: int, depth: int) -> str:
    note = f"…({len(value):,} items)"
    left = budget - 2 - size(note)
    needs: list[int] = []
    taken = 0
    for item in value:
        need = max(length(item, left), 3)
        taken += min(need, _ITEM) + 1
        if taken > left and (needs or left < _FIELD):
            break
        needs.append(need)
    given = shares(needs, left - len(needs))
    items = [shown(item, share, depth) for item, share in zip(value, given, strict=False)]
    return "[" + ",".join(items + [note] * (len(items) < len(value))) + "]"
