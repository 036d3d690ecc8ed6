"""Writes a tool's schemas as a short signature, which a small model reads better than JSON Schema."""

import re
from collections.abc import Container
from typing import Any

from planbus.common.jsonschema.normal_form import ALL_TYPES, Form, Forms, forms_of
from planbus.models.previews import shown
from planbus.models.quoting import quote, size
from planbus_schemas.tools import ToolSpec

_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
SCALAR_TYPES = ("string", "number", "integer", "boolean", "null")
_BOUNDS = ("default", "format", "pattern", "minimum", "maximum", "maxLength", "minItems", "maxItems")
_SHAPING = ("properties", "required", "items", "prefixItems", "additionalProperties")
# Bytes for a description and for a field's, and levels of nesting. Each is tried until the tool fits.
_DETAIL = ((2_000, 600, 10), (500, 120, 5), (200, 0, 3), (100, 0, 1))


def shape_key(form: Form) -> tuple[int, ...]:
    """The same for every way to reach one place in a schema, so that recursion can be seen."""
    return tuple(id(node) for node in form.nodes if any(word in node.keywords for word in _SHAPING))


def types_of(form: Form) -> frozenset[str]:
    """A schema that has fields or items and names no type means an object or a list."""
    if form.types == ALL_TYPES and shape_key(form):
        is_array = any("items" in node.keywords or "prefixItems" in node.keywords for node in form.nodes)
        return frozenset({"array" if is_array else "object"})
    return form.types - {"integer"} if "number" in form.types and form.types != ALL_TYPES else form.types


def keywords_of(form: Form) -> dict[str, Any]:
    return {word: it for node in form.nodes[::-1] for word, it in node.keywords.items()}


def result_outline(tool: ToolSpec, budget: int) -> str:
    """The names of a result's fields, which is all that a reference needs. Empty for a plain value.

    A field that is named as a required argument is left out, since the model has that value.
    """
    given = {name for form in forms_of(tool.args) for name in form.required}

    def outline(forms: Forms, levels: int, without: Container[str] = ()) -> str:
        if not levels:
            return ""
        for form in forms[:16]:
            if names := [name for name in form.fields if _WORD.fullmatch(name) and name not in without][:40]:
                inner = ((name, outline(form.field(name), levels - 1)) for name in names)
                return "{" + ", ".join(f"{name}: {text}" if text else name for name, text in inner) + "}"
            if types_of(form) == {"array"}:
                return f"[{outline(form.items(), levels - 1)}]"
        return ""

    texts = (outline(forms_of(tool.result), levels, given) for levels in (3, 2, 1))
    return next((text for text in texts if size(text) <= budget), "")


def signature(name: str, tool: ToolSpec, budget: int) -> str:
    for summary, notes, levels in _DETAIL:
        lines = [f"{quote(name)} ({tool.effect}) {_excerpt(tool.description, summary)}".rstrip()]
        writer = _Writer(notes, levels, budget - size(lines[0]))
        lines.append(f"  args: {writer.union(forms_of(tool.args), 0)}")
        if (result := writer.union(forms_of(tool.result), 0)) != "any":
            lines.append(f"  result: {result}")
        if tool.requires:
            lines.append(f"  must come after a step of: {shown(tool.requires, 500)}")
        if size(text := "\n".join(lines)) <= budget:
            break
    return text


def _excerpt(text: Any, budget: int) -> str:
    return shown(" ".join(text[: 2 * budget].split()), budget) if isinstance(text, str) and text else ""


class _Writer:
    def __init__(self, notes: int, levels: int, budget: int) -> None:
        self._notes = notes
        self._levels = levels
        # Every field and alternative uses up budget, so a huge schema ends in … and takes bounded time.
        self._budget = budget
        self._names: dict[tuple[int, ...], str] = {}

    def union(self, forms: Forms, depth: int) -> str:
        return " | ".join(dict.fromkeys(self._form(form, depth) for form in forms[:16])) or "never"

    def _form(self, form: Form, depth: int) -> str:
        self._budget -= 12
        if form.values is not None:
            return " | ".join(
                [shown(value, 100) for value in form.values[:50]] + ["…"] * (len(form.values) > 50)
            )
        types = types_of(form)
        if types == ALL_TYPES:
            return "any"
        words = [self._object(form, depth)] if "object" in types else []
        if "array" in types:
            deep = depth >= self._levels or self._budget < 0
            words.append("[…]" if deep else f"[{self.union(form.items(), depth + 1)}]")
        return " | ".join(words + [word for word in SCALAR_TYPES if word in types])

    def _object(self, form: Form, depth: int) -> str:
        key = shape_key(form)
        if key in self._names:
            return self._names[key]
        if depth >= self._levels or self._budget < 0:
            return "{…}"
        if not form.fields:
            values = self.union(form.field(""), depth + 1)
            return {"any": "object", "never": "{}"}.get(values, f"{{any key: {values}}}")
        label = self._label(form, key)
        fields = []
        for name in form.fields:
            if self._budget < 0:
                fields.append("…")
                break
            if forms := form.field(name):
                word = name if _WORD.fullmatch(name) else shown(name, 140)
                note = self._note(forms)
                self._budget -= size(word + note)
                mark = "" if name in form.required else "?"
                fields.append(f"{word}{mark}: {self.union(forms, depth + 1)}{note}")
        return f"{label}{{{', '.join(fields)}}}"

    def _label(self, form: Form, key: tuple[int, ...]) -> str:
        """The target of a `$ref` is written out once, and referred to by name after that."""
        pointers = [node.keywords["$ref"] for node in form.nodes if "$ref" in node.keywords]
        if not pointers:
            return ""
        name = pointers[-1].rpartition("/")[2]
        if not _WORD.fullmatch(name) or name in self._names.values():
            name = f"Type{len(self._names) + 1}"
        self._names[key] = name
        return f"{name} "

    def _note(self, forms: Forms) -> str:
        if not self._notes:
            return ""
        keywords = keywords_of(forms[0])
        notes = [f"{word} {shown(keywords[word], 80)}" for word in _BOUNDS if keywords.get(word) is not None]
        notes += filter(None, [_excerpt(keywords.get("description"), self._notes)])
        return f" ({', '.join(notes)})" if notes else ""
