"""Everything that a run waits for, apart from its calls and its planner, in one collection."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

from planbus_schemas.events import Event


@dataclass(slots=True, eq=False)
class Wait:
    """Each kind is a subclass: `Timer`, `FactRead`, `FactWait`, `Fill`, `Child` and `OpenQuestion`."""

    #: Unique within its kind. It also orders equal deadlines.
    name: str
    #: The event that began the wait. A restore sends that event's commands again.
    event: Event
    _: KW_ONLY
    # Change these two only through `Waits`, which indexes them.
    deadline: float | None = None
    #: Only a person or a write to the world can end it, apart from its deadline.
    external: bool = False

    def cancel(self, *, ending: bool) -> Event | None:
        """The event that ends the wait as its run stops, or ends. None if it stays, or ends with its task."""
        return None


W = TypeVar("W", bound=Wait)


@dataclass(slots=True, eq=False)
class Waits:
    """Indexed by kind and by deadline, so that only iteration visits every wait."""

    # How many there are, and how many of them are not external.
    count: int = 0
    automatic: int = 0
    _by_kind: dict[type, dict[str, Any]] = field(default_factory=dict)
    # By kind, the sorted deadlines with the names of their waits.
    _deadlines: dict[type, list[tuple[float, str]]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Wait]:
        return (wait for waits in self._by_kind.values() for wait in waits.values())

    def of(self, kind: type[W]) -> Mapping[str, W]:
        """The waits of exactly that class, by name and oldest first."""
        return self._by_kind.get(kind, {})

    def add(self, wait: Wait) -> None:
        self._by_kind.setdefault(type(wait), {})[wait.name] = wait
        self.count += 1
        self.automatic += not wait.external
        deadline, wait.deadline = wait.deadline, None
        self.set_deadline(wait, deadline)

    def remove(self, wait: Wait) -> None:
        del self._by_kind[type(wait)][wait.name]
        self.count -= 1
        self.automatic -= not wait.external
        self.set_deadline(wait, None)

    def set_external(self, wait: Wait, external: bool) -> None:
        self.automatic += wait.external - external
        wait.external = external

    def set_deadline(self, wait: Wait, deadline: float | None) -> None:
        if wait.deadline is not None:
            deadlines = self._deadlines[type(wait)]
            del deadlines[bisect_left(deadlines, (wait.deadline, wait.name))]
        wait.deadline = deadline
        if deadline is not None:
            insort(self._deadlines.setdefault(type(wait), []), (deadline, wait.name))

    def next_deadline(self) -> float | None:
        return min((each[0][0] for each in self._deadlines.values() if each), default=None)

    def due(self, kind: type[W], now: float) -> W | None:
        """A wait of that class or a subclass whose deadline has come. Within a class, the earliest."""
        for each, deadlines in self._deadlines.items():
            if deadlines and deadlines[0][0] <= now and issubclass(each, kind):
                return self.of(each)[deadlines[0][1]]
        return None
