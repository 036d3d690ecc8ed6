"""Copies for users' code, which may edit what it is given."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from planbus_schemas.plans import Step

_decode_steps = msgspec.json.Decoder(list[Step]).decode


def copied(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


class CopiedOnUse(list[Step]):
    """Steps that are copied when one is first reached or the list is changed. Most planners do neither.

    Until then it holds the originals, so it is encoded, compared and printed as any list is.
    """

    _shared = False

    @classmethod
    def of(cls, steps: Iterable[Step]) -> list[Step]:
        self = cls(steps)
        self._shared = True
        return self

    def _own(self) -> None:
        if self._shared:
            list.__setitem__(self, slice(None), _decode_steps(msgspec.json.encode(self)))
            self._shared = False

    def __radd__(self, other: list[Step]) -> list[Step]:
        # A plain list on the left would take the originals. Once they are copied, it may go on.
        self._own()
        return NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _owning(name: str) -> Callable[..., Any]:
    def method(self: CopiedOnUse, *args: Any, **options: Any) -> Any:
        for each in (self, *args):
            if isinstance(each, CopiedOnUse):
                each._own()
        return getattr(list, name)(self, *args, **options)

    return method


_REACHING = (
    "__getitem__",
    "__iter__",
    "__reversed__",
    "__add__",
    "__mul__",
    "__rmul__",
    "copy",
    "pop",
    "sort",
)
_ADDING = ("__setitem__", "__iadd__", "__imul__", "append", "extend", "insert")
for _name in (*_REACHING, *_ADDING):
    setattr(CopiedOnUse, _name, _owning(_name))
