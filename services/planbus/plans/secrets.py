"""Finds which values are secret. All code that displays a value passes it through a `Mask`.

A tool's schemas mark arguments and results. The values at those marks are then hidden wherever
they appear: in the input that they came from, in a message that quotes them, in a result that echoes them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from planbus.common.json_values import compact, is_scalar, members_in
from planbus.common.jsonschema.marks import Place, has_marks, marked_values
from planbus.common.redact import Redactor
from planbus.plans.references import BadReference, Reference, parts, resolve, resolve_part, whole_reference
from planbus_schemas.outcomes import LISTED_GOAL_LENGTH

#: Gives the value of a reference's root, or raises KeyError.
Lookup = Callable[[str], Any]

_MAX_DEPTH = 200
_MAX_JOINED_LENGTH = 16_384
# The fields of planbus's own documents that hold users' values, and those that identify things.
_VALUE_FIELDS = frozenset(
    ("args", "input", "value", "evidence", "answer", "answers", "for_each", "old", "new")
)
_NAME_FIELDS = frozenset(
    ("id", "run_id", "trace_id", "step", "tool", "app", "event", "kind", "status", "code")
)


class Mask(Redactor):
    """A redactor that learns its secrets from schemas."""

    def __init__(self) -> None:
        super().__init__()
        #: The secrets that a tool returned. No person wrote them, so no model ever has to repeat one.
        self.results = Redactor()

    @classmethod
    def of(cls, schema: Any, args: Any, secrets: Sequence[str] = ()) -> "Mask":
        """A mask for one call. `secrets` adds values that the schema does not mark."""
        mask = cls()
        mask.add(list(secrets))
        if has_marks(schema):
            mask.learn(schema, args)
        return mask

    def learn(self, schema: Any, args: Any, lookup: Lookup | None = None) -> bool:
        """Adds the marked arguments. With `lookup`, `args` is a template. False if a secret is unresolved."""
        return self._learn(Place(schema), args, lookup, _MAX_DEPTH, {})

    def learn_result(self, schema: Any, value: Any) -> None:
        for secret in marked_values(schema, value):
            self.include(secret)
            self.results.include(secret)

    def _learn(
        self,
        place: Place,
        value: Any,
        lookup: Lookup | None,
        left: int,
        followed: dict[tuple[Place, str], bool],
    ) -> bool:
        if not (left and place.schemas):
            return True
        if lookup and isinstance(value, str) and whole_reference(value):
            # A template may name one large value any number of times.
            if (place, value) not in followed:
                try:
                    followed[place, value] = self._learn(place, resolve(value, lookup), None, left, followed)
                except BadReference:
                    followed[place, value] = False
            return followed[place, value]
        if place.is_marked:
            return self.add(value, lookup)
        known = [
            self._learn(place.member(key), each, lookup, left - 1, followed)
            for key, each in members_in(value)
        ]
        return all(known)

    def add(self, value: Any, lookup: Lookup | None = None) -> bool:
        """Adds all of a value and, for a template, whatever it refers to. False if that is unresolved."""
        known, todo = True, [(value, lookup)]
        sizes: dict[Reference, int] = {}
        while todo:
            value, lookup = todo.pop()
            todo += [(member, lookup) for _, member in members_in(value)]
            if lookup and isinstance(value, str) and "${" in value:
                references = [part for part in parts(value) if isinstance(part, Reference)]
                for part in (part for part in references if part not in sizes):
                    try:
                        todo.append((found := resolve_part(part, lookup), None))
                        sizes[part] = len(compact(found))
                    except BadReference:
                        known, sizes[part] = False, 0
                # Each referenced value is hidden by itself, so a very long joined text need not be built.
                if whole_reference(value) or sum(sizes[part] for part in references) > _MAX_JOINED_LENGTH:
                    continue
                try:
                    todo.append((resolve(value, lookup), None))
                except BadReference:
                    todo += [] if references else [(value, None)]
            elif is_scalar(value):
                self.include(value)
        return known

    def listed_goal(self, goal: str) -> str:
        """A summary's goal is cut with no ellipsis, without which a secret's first characters would stay."""
        return self.text(goal) if len(goal) < LISTED_GOAL_LENGTH else self.text(f"{goal}…").removesuffix("…")

    def preview(self, value: Any, limit: int) -> str:
        """The start of a value as JSON. The work depends on `limit`, and not on the value's size."""
        left = limit

        def start_of(value: Any) -> Any:
            nonlocal left
            left -= 1
            if isinstance(value, dict | list):
                kept = {}
                for key, member in members_in(value):
                    if left <= 0:
                        break
                    name = start_of(key) if isinstance(key, str) else key
                    kept[name] = start_of(member)
                return kept if isinstance(value, dict) else list(kept.values())
            if not isinstance(value, str) or self.holds(value):
                return self.value(value)
            text = self.text(value, max(left, 0))
            left -= len(text)
            return text

        return compact(start_of(value))[:limit]

    def document(self, data: Any) -> Any:
        """Masks a report or a record, given as JSON data. Its ids and numbers stay, to keep it readable."""
        if isinstance(data, dict) and self:
            return {key: self._field(key, member) for key, member in data.items()}
        if isinstance(data, list | tuple) and self:
            return [self.document(member) for member in data]
        return self.text(data) if isinstance(data, str) else data

    def _field(self, key: str, member: Any) -> Any:
        if key in _NAME_FIELDS and isinstance(member, str):
            return member
        return self.value(member) if key in _VALUE_FIELDS else self.document(member)
