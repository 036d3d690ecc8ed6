"""Static types for plans. A *shape* is all that a value may turn out to be, before its step has run."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from planbus.common.jsonschema.normal_form import ALL_TYPES, ANY, Form, Forms, forms_of, type_of
from planbus.common.text import listing, preview
from planbus.plans.references import (
    BadReference,
    Reference,
    has_member,
    index_hint,
    member_name,
    no_field_text,
    no_member_text,
)

_MAX_DEPTH = 4
_TYPE_NAMES = {
    "object": "an object",
    "array": "a list",
    "string": "text",
    "number": "a number",
    "integer": "an integer",
    "boolean": "a boolean",
    "null": "null",
}


@dataclass(slots=True)
class Exact:
    """A value that already exists. A `certain` one is not an alternative: it will be used, so it must fit."""

    value: Any
    certain: bool = False


@dataclass(slots=True)
class ListOf:
    """The results of a `for_each`."""

    item: "Shape"
    never_empty: bool


Option = Form | Exact | ListOf
Shape = tuple[Option, ...]

NULL: Shape = (Exact(None),)
TEXT = forms_of({"type": "string"})
LIST = forms_of({"type": "array"})
OBJECT = forms_of({"type": "object"})


def follow(shape: Shape, reference: Reference) -> Shape:
    """The shape at the end of a reference's path, given that of its root."""
    for depth, key in enumerate(reference.path):
        found: list[Option] = []
        for option in shape:
            member = _member(option, key)
            if not member and isinstance(option, Exact) and option.certain:
                shape, found = (option,), []
                break
            found += member
        if not found:
            raise BadReference(f"{reference}: {reference.up_to(depth)} {_no_member_text(shape, key)}")
        # Without this, a path through a recursive union would double its options at each key.
        shape = tuple(found if len(found) == 1 else {id(option): option for option in found}.values())
    return shape


def _member(option: Option, key: str | int) -> Shape:
    if isinstance(option, Exact):
        return (Exact(option.value[key], option.certain),) if has_member(option.value, key) else ()
    if isinstance(option, ListOf):
        return option.item if isinstance(key, int) else ()
    if isinstance(key, int):
        return option.item(key) if "array" in option.types else ()
    if "object" not in option.types or (option.closed and key not in option.fields):
        return ()
    return option.field(key)


def _no_member_text(shape: Shape, key: str | int) -> str:
    if isinstance(shape[0], Exact):
        return no_member_text(shape[0].value, key)
    objects = [option for option in shape if isinstance(option, Form) and "object" in option.types]
    if objects:
        return no_field_text({name: None for form in objects for name in form.fields}, key)
    hint = index_hint(key) if could_fit(shape, LIST) else ""
    return f"is {describe(shape)}, which has no {member_name(key)}.{hint}"


def items_of(shape: Shape) -> Shape:
    """What an item of a list of this shape may be."""
    found: list[Option] = []
    for option in shape:
        if isinstance(option, Exact):
            found += map(Exact, option.value if isinstance(option.value, list) else ())
        elif isinstance(option, ListOf):
            found += option.item
        elif "array" in option.types:
            found += option.items()
    return tuple(found) or ANY


def shape_effort(shape: Shape) -> float:
    """What it takes to compare a shape with one form, in the units of `ProblemReport.affords`."""
    effort: float = len(shape)
    for option in shape:
        if isinstance(option, ListOf):
            effort += len(option.item)
        elif isinstance(option, Exact):
            effort += value_effort(option.value)
    return effort


def value_effort(value: Any) -> float:
    if isinstance(value, str):
        return len(value) / 1_000
    return len(msgspec.json.encode(value)) / 100 if isinstance(value, (dict, list)) else 0


def could_fit(shape: Shape, wanted: Forms, depth: int = 0) -> bool:
    """False only if the value will not fit, whatever it turns out to be."""
    possible = False
    for option in shape:
        for form in wanted:
            if _overlap(option, form, depth):
                possible = True
                break
        else:
            if isinstance(option, Exact) and option.certain:
                return False
    return possible


def _overlap(option: Option, form: Form, depth: int) -> bool:
    if isinstance(option, Form):
        return _forms_overlap(option, form, depth)
    if isinstance(option, Exact):
        return form.accepts(option.value)
    if "array" not in form.types:
        return False
    # Lists of different things still share the empty list.
    return not (option.never_empty or form.min_items) or could_fit(option.item, form.item(0), depth + 1)


@lru_cache(maxsize=4_096)
def _forms_overlap(given: Form, wanted: Form, depth: int) -> bool:
    if given.values is not None:
        return any(wanted.accepts(value) for value in given.values)
    if wanted.values is not None:
        return any(given.accepts(value) for value in wanted.values)
    shared = given.types & wanted.types
    if shared - {"array", "object"} or depth >= _MAX_DEPTH:
        return bool(shared)
    if "array" in shared:
        least = max(given.min_items, wanted.min_items)
        if least <= min(given.max_items, wanted.max_items) and all(
            could_fit(given.item(index), wanted.item(index), depth + 1) for index in range(min(least, 16))
        ):
            return True
    return "object" in shared and _clashing_field(given, wanted, depth) is None


def _clashing_field(given: Form, wanted: Form, depth: int) -> str | None:
    for name in (*wanted.required, *given.required):
        if not could_fit(_member(given, name), wanted.field(name), depth + 1):
            return name
    return None


def mismatch_text(shape: Shape, wanted: Forms) -> str:
    """Says why the shape cannot fit. The caller supplies the sentence's subject."""
    for option in shape:
        if isinstance(option, Exact) and (option.certain or len(shape) == 1):
            if could_fit((option,), wanted):
                continue
            near = [form for form in wanted if type_of(option.value) in form.types]
            if near:
                return f"does not fit: {'; '.join(near[0].violations(option.value, ()))}"
            return f"is {describe((option,))}, but must be {describe(wanted)}"
        for form in wanted:
            if not isinstance(option, Form) or "object" not in option.types & form.types:
                continue
            if (name := _clashing_field(option, form, 0)) is None:
                continue
            if not (member := _member(option, name)):
                return f"has no field {preview(name)}, which is required"
            if not form.field(name):
                return f"has the field {preview(name)}, which is not allowed"
            given, needed = describe(member), describe(form.field(name))
            return f"has {given} in the field {preview(name)}, which must be {needed}"
    return f"is {describe(shape)}, but must be {describe(wanted)}"


def describe(shape: Shape, depth: int = 0) -> str:
    words: dict[str, None] = {}
    for option in shape[:8]:
        if isinstance(option, Exact):
            words[preview(option.value, 60)] = None
        elif isinstance(option, ListOf):
            words[_describe_list(option.item, depth)] = None
        elif option.values is not None:
            words[("one of " if len(option.values) > 1 else "") + listing(option.values)] = None
        elif option.types == ALL_TYPES:
            return "anything"
        else:
            types = option.types - {"integer"} if "number" in option.types else option.types
            for name, word in _TYPE_NAMES.items():
                if name in types:
                    words[_describe_list(option.items(), depth) if name == "array" else word] = None
    return " or ".join(words) or "absent"


def _describe_list(item: Shape, depth: int) -> str:
    each = describe(item, depth + 1) if item and depth < 2 else "anything"
    return "a list" if each == "anything" else f"a list (each item {each})"
