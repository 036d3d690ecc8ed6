"""How secrets are hidden. Whatever displays a value asks here.

A tool's schema marks arguments. The values that stand at those marks are then hidden wherever they
appear: in the input that they came from, in a message that quotes them, in a result that echoes them.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus

from planbus.plans.marks import expanded, has_marks, is_marked, members_of
from planbus.plans.references import BadReference, Reference, parts, resolve, whole
from planbus.plans.values import printable

MASK = "***"

#: Gives the value of a reference's root, or raises KeyError.
Lookup = Callable[[str], Any]

# Anything shorter is in too many other words to be hidden as part of one.
_SHORTEST = 4
_DEEPEST = 200
# A number, however short, is known for a secret where it stands as the value of a field.
_FIELD = re.compile(r'(?<=": )-?[0-9][0-9.]*')
_CUTS = ("…", "...")
# The fields of planbus's own documents that hold users' values, and those that a reader goes by.
_VALUES = frozenset(("args", "input", "value", "answer", "answers", "for_each", "old", "new"))
_NAMES = frozenset(("id", "run_id", "trace_id", "step", "tool", "app", "event", "kind", "status", "code"))


class Mask:
    """The secrets that are known so far. It is false while there are none."""

    def __init__(self) -> None:
        self._values: set[str | int | float] = set()
        # The ways in which a secret may be written, by their first characters.
        self._forms: dict[str, set[str]] = {}
        self._numbers: set[str] = set()
        self._heads: re.Pattern[str] | None = None

    def __bool__(self) -> bool:
        return bool(self._values)

    @classmethod
    def of(cls, schema: Any, args: Any) -> "Mask":
        mask = cls()
        if has_marks(schema):
            mask.learn(schema, args)
        return mask

    def learn(self, schema: Any, args: Any, lookup: Lookup | None = None) -> bool:
        """With `lookup`, `args` is a template. False if a secret in it has no value yet."""
        return self._learn([schema], schema, args, lookup, _DEEPEST)

    def _learn(self, schemas: list[Any], root: Any, value: Any, lookup: Lookup | None, room: int) -> bool:
        if not (room and (places := expanded(schemas, root))):
            return True
        if is_marked(places):
            return self.add(value, lookup)
        if lookup and isinstance(value, str) and whole(value):
            try:
                value, lookup = resolve(value, lookup), None
            except BadReference:
                return False
        known = [self._learn(members_of(places, k), root, v, lookup, room - 1) for k, v in _items(value)]
        return all(known)

    def add(self, value: Any, lookup: Lookup | None = None) -> bool:
        """All of the value is secret. In a template, so is whatever it refers to."""
        known, waiting = True, [(value, lookup)]
        while waiting:
            value, lookup = waiting.pop()
            waiting += [(member, lookup) for _, member in _items(value)]
            if lookup and isinstance(value, str) and "${" in value:
                references = [part for part in parts(value) if isinstance(part, Reference)]
                for part in references:
                    try:
                        waiting.append((resolve(f"${{{_spelt(part)}}}", lookup), None))
                    except BadReference:
                        known = False
                try:
                    waiting.append((resolve(value, lookup), None))
                except BadReference:
                    waiting += [] if references else [(value, None)]
            elif _is_scalar(value) and value not in ("", MASK) and value not in self._values:
                self._values.add(value)
                self._numbers.update([] if isinstance(value, str) else [str(value)])
                for form in _forms_of(value):
                    self._forms.setdefault(form[:_SHORTEST], set()).add(form)
                self._heads = None
        return known

    def holds(self, value: Any) -> bool:
        return _is_scalar(value) and value in self._values

    def text(self, text: str) -> str:
        """Also hides a secret that has been escaped, or that a preview has cut short."""
        if self._numbers:
            text = _FIELD.sub(lambda found: MASK if found[0] in self._numbers else found[0], text)
        if not self._forms:
            return text
        if self._heads is None:
            self._heads = re.compile("|".join(map(re.escape, sorted(self._forms, key=len, reverse=True))))
        pieces, copied, at = [], 0, 0
        while head := self._heads.search(text, at):
            start = head.start()
            end = max(_reach(text, start, form) for form in self._forms[head[0]])
            if end > copied:
                # Secrets that overlap are hidden as one.
                pieces += [text[copied:start], MASK] if start >= copied else []
                copied = end
            at = start + 1
        return "".join([*pieces, text[copied:]])

    def message(self, text: str) -> str:
        """For a message about the very arguments, where even a short number is likely to be the secret."""
        text = self.text(text)
        for value in self._values:
            if len(short := str(value)) < _SHORTEST:
                text = re.sub(rf"(?<![\w\[]){re.escape(short)}(?!\w)", MASK, text)
        return text

    def value(self, value: Any) -> Any:
        """A copy of a JSON value, of the same shape."""
        if not self._values:
            return value
        if isinstance(value, dict):
            return {self.text(str(key)): self.value(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(member) for member in value]
        return MASK if self.holds(value) else self.text(value) if isinstance(value, str) else value

    def document(self, data: Any) -> Any:
        """A report or a record as JSON data. Its own names and numbers stay, so that it can still be read."""
        if isinstance(data, dict) and self._values:
            return {key: self._field(key, member) for key, member in data.items()}
        if isinstance(data, list | tuple) and self._values:
            return [self.document(member) for member in data]
        return self.text(data) if isinstance(data, str) else data

    def _field(self, key: str, member: Any) -> Any:
        if key in _NAMES and isinstance(member, str):
            return member
        return self.value(member) if key in _VALUES else self.document(member)


def _spelt(reference: Reference) -> str:
    return reference.root + "".join(f"[{json.dumps(key)}]" for key in reference.path)


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list):
        yield from enumerate(value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool)


def _forms_of(value: str | int | float) -> set[str]:
    if len(text := str(value)) < _SHORTEST:
        return {f'"{text}"', f"'{text}'"} if isinstance(value, str) else set()
    once = {text, text.replace("${", "$${"), " ".join(text.split()), repr(text)[1:-1]}
    once |= {json.dumps(text, ensure_ascii=ascii)[1:-1] for ascii in (True, False)}
    once |= {quote(text, safe="", errors="replace"), quote_plus(text, errors="replace")}
    twice = {json.dumps(form, ensure_ascii=False)[1:-1] for form in once}
    forms = {form for form in once | twice if len(form) >= _SHORTEST}
    return forms | {printable(form, 12 * len(form)) for form in forms}


def _reach(text: str, start: int, form: str) -> int:
    """Where the secret that starts here ends, or 0 if this is not it."""
    if text.startswith(form, start):
        end = start + len(form)
        # A number is not hidden within a longer one.
        inside = form.isdigit() and (text[start - 1 : start].isdigit() or text[end : end + 1].isdigit())
        return 0 if inside else end
    end = start + next(i for i, char in enumerate(form) if text[start + i : start + i + 1] != char)
    for cut in _CUTS:
        if text.startswith(cut, end):
            # pydantic keeps both ends of a long value.
            after = end + len(cut)
            tails = (
                size for size in range(min(len(form), 64), 2, -1) if text.startswith(form[-size:], after)
            )
            return after + size if (size := next(tails, 0)) else end
    return 0
