"""References: `${step.field[0]}` in a template, which is any JSON value that may hold them."""

import json
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from planbus.common.json_values import as_text
from planbus.common.text import is_name, listing, path_text, preview, printable, suggest
from planbus.plans.fields import templates
from planbus_schemas.plans import Step

INPUT = "input"
ITEM = "item"

_NAME = r"[A-Za-z0-9_\-\x80-\U0010ffff]++"
_KEY = re.compile(rf"""\.({_NAME})|\[(-?[0-9]{{1,18}})\]|\[("(?:[^"\\]|\\.)*+")\]|\['([^']*+)'\]""")
_AT_ITEM = f"[{ITEM}]"
_ROOT = re.compile(_NAME)
_OPENING = re.compile(r"\$?\$\{")
_CACHED_LENGTH = 256


#: What a lookup gives for a step or an item that was skipped. Any path into it reads as null.
SKIPPED: Any = object()


class BadReference(Exception):
    """A reference is malformed, or names something that is not there."""


class Reference(NamedTuple):
    root: str
    path: tuple[str | int, ...] = ()
    #: It is `${step[item]}`: that step's result at the position of the present item.
    at_item: bool = False

    @property
    def source(self) -> str:
        """What a lookup is asked for."""
        return self.root + _AT_ITEM if self.at_item else self.root

    def __str__(self) -> str:
        return f"${{{self.up_to(len(self.path))}}}"

    def up_to(self, depth: int) -> str:
        text = path_text((self.root, *self.path[:depth]))
        return self.source + text[len(self.root) :] if self.at_item else text


class Malformed(NamedTuple):
    """Text that opens a reference and is not one."""

    text: str

    def __str__(self) -> str:
        if "}" not in self.text:
            fix = 'Close it with "}"'
        else:
            fix = (
                "A reference is a path with no spaces or operators, such as ${step.field[0]} or "
                '${step["any key"]}. Compute values in a tool'
            )
        return f"{printable(self.text, 60)} is not a reference. {fix}, or write $${{ for a literal ${{."


Part = str | Reference | Malformed


def parts(text: str) -> tuple[Part, ...]:
    """Split text into references and the literal text between them."""
    return _split_cached(text) if len(text) <= _CACHED_LENGTH else _split(text)


def _split(text: str) -> tuple[Part, ...]:
    found: list[Part] = []
    at = 0
    while opening := _OPENING.search(text, at):
        if opening.start() > at:
            found.append(text[at : opening.start()])
        if opening[0] == "$${":
            found.append("${")
            at = opening.end()
        elif read := _parse_reference(text, opening.end()):
            reference, at = read
            found.append(reference)
        else:
            at = text.find("}", opening.end()) + 1 or len(text)
            found.append(Malformed(text[opening.start() : at]))
    if at < len(text):
        found.append(text[at:])
    return tuple(found)


_split_cached = lru_cache(maxsize=16_384)(_split)


def _parse_reference(text: str, at: int) -> tuple[Reference, int] | None:
    """The reference whose root starts at `at`, and where it ends."""
    root = _ROOT.match(text, at)
    if root is None or not is_name(root[0]):
        return None
    path: list[str | int] = []
    at_item = text.startswith(_AT_ITEM, root.end())
    at = root.end() + at_item * len(_AT_ITEM)
    while key := _KEY.match(text, at):
        name, index, quoted, single_quoted = key.groups()
        if name is not None and not is_name(name):
            return None
        try:
            path.append(int(index) if index else json.loads(quoted) if quoted else name or single_quoted)
        except ValueError:
            return None
        at = key.end()
    return (Reference(root[0], tuple(path), at_item), at + 1) if text.startswith("}", at) else None


def whole_reference(text: str) -> Reference | None:
    """The reference, if the text is exactly one."""
    found = parts(text) if text.startswith("${") else ()
    return found[0] if len(found) == 1 and isinstance(found[0], Reference) else None


def scan(template: Any) -> list[Part]:
    """The parts of every string that holds `${`. With none, the template is its own value."""
    found: list[Part] = []
    _scan(template.values() if type(template) is dict else (template,), found)
    return found


def _scan(members: Collection[Any], found: list[Part]) -> None:
    for member in members:
        kind = type(member)
        if kind is str:
            if "${" in member:
                found += parts(member)
        elif not member:
            continue
        elif kind is dict:
            _scan(member.values(), found)
        elif kind is list:
            _scan(member, found)


def references_in(template: Any) -> list[Reference]:
    return [part for part in scan(template) if isinstance(part, Reference)]


def roots(template: Any) -> list[str]:
    """What the template refers to, in order: step ids, `input` and `item`."""
    return list({part.root: None for part in references_in(template)})


def is_per_item(template: Any) -> bool:
    """Whether its value may differ from item to item."""
    return any(part.at_item or part.root == ITEM for part in references_in(template))


def step_at_item(source: str) -> str | None:
    """The step's id, if a lookup is asked for `step[item]`."""
    return source.removesuffix(_AT_ITEM) if source.endswith(_AT_ITEM) else None


def references_to_steps(step: Step) -> list[Reference]:
    """A step's references to the results of other steps."""
    found: list[Part] = []
    _scan(templates(step), found)
    if step.undo is not None:
        found += [part for part in references_in(step.undo.args) if part.root != step.id]
    return [part for part in found if isinstance(part, Reference) and part.root not in (INPUT, ITEM)]


def references_at_item(step: Step) -> list[Reference]:
    """Its `${step[item]}`. This is asked for each item, so it does not go through a long `for_each`."""
    return [each for each in references_to_steps(replace(step, for_each=None)) if each.at_item]


def list_reference(step: Step) -> Reference | None:
    """The reference that gives a step its items, unless those are written out."""
    return whole_reference(step.for_each) if isinstance(step.for_each, str) else None


def dependencies(step: Step) -> list[str]:
    """The ids of the steps that must end before this one starts."""
    found = dict.fromkeys(step.after)
    for part in references_to_steps(step):
        found[part.root] = None
    return list(found)


def resolve(template: Any, lookup: Callable[[str], Any]) -> Any:
    """The template with its references replaced. `lookup` gives the value of a reference's source.

    A whole reference yields the referenced value itself, not a copy.
    """
    kind = type(template)
    if kind is str:
        if "${" not in template:
            return template
        if len(found := parts(template)) == 1:
            return resolve_part(found[0], lookup)
        values = [resolve_part(part, lookup) for part in found]
        return "".join([as_text(value) for value in values])
    if kind is dict:
        return {key: resolve(member, lookup) for key, member in template.items()}
    if kind is list:
        return [resolve(member, lookup) for member in template]
    return template


def resolve_part(part: Part, lookup: Callable[[str], Any]) -> Any:
    if not isinstance(part, Reference):
        if isinstance(part, Malformed):
            raise BadReference(str(part))
        return part
    try:
        value = lookup(part.source if part.at_item else part.root)
    except KeyError:
        raise BadReference(f"{part}: there is no value for {preview(part.source)}.") from None
    if value is SKIPPED:
        return None
    if not part.path:
        return value
    for depth, key in enumerate(part.path):
        if not has_member(value, key):
            raise BadReference(f"{part}: {part.up_to(depth)} {no_member_text(value, key)}")
        value = value[key]
    return value


def has_member(value: Any, key: str | int) -> bool:
    if isinstance(key, str):
        return isinstance(value, dict) and key in value
    return isinstance(value, list) and -len(value) <= key < len(value)


def no_member_text(value: Any, key: str | int) -> str:
    """Says what the value has in place of `key`. The caller supplies the sentence's subject."""
    if isinstance(value, dict):
        return no_field_text(value, key)
    if isinstance(value, list):
        count = "1 item" if len(value) == 1 else f"{len(value)} items"
        return f"is a list of {count}, so it has no {member_name(key)}.{index_hint(key)}"
    return f"is {preview(value, 60)}, so it has no {member_name(key)}."


def no_field_text(fields: Collection[str], key: str | int) -> str:
    there = f"It has {listing(fields)}." if fields else "It has no fields."
    if isinstance(key, int):
        return f"is an object, so it has no item [{key}]. {there}"
    return f"has no field {preview(key)}.{suggest(key, fields)} {there}"


def member_name(key: str | int) -> str:
    return f"item [{key}]" if isinstance(key, int) else f"field {preview(key)}"


def index_hint(key: str | int) -> str:
    return " Pick an item as in [0], or use for_each." if isinstance(key, str) else ""


def literal(value: Any) -> Any:
    """A template that resolves to `value`, whatever its text holds."""
    if isinstance(value, str):
        return value.replace("${", "$${")
    if isinstance(value, dict):
        return {key: literal(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [literal(member) for member in value]
    return value
