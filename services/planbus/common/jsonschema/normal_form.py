"""A JSON Schema as a union of forms, so that it can be reasoned about without a value.

Every approximation here admits more values than the schema does, never fewer.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from planbus.common.json_values import KeyPath
from planbus.common.jsonschema.costs import PLAN_BUDGET
from planbus.common.jsonschema.keywords import follow_pointer
from planbus.common.jsonschema.validate import (
    SchemaCache,
    Undecidable,
    evaluate,
    is_plain,
    schema_error,
    violations,
)

ALL_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})

_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_MAX_FORMS = 128
_MAX_DEPTH = 32
# With any of these, a schema may have fields that `properties` does not list.
_OPENERS = ("patternProperties", "if", "dependentSchemas", "dependencies", "$dynamicRef", "$recursiveRef")


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPE_OF.get(type(value), "object")


class Node:
    """One subschema, with its path from the root."""

    def __init__(self, schema: Any, root: "Node | None" = None, path: KeyPath = ()) -> None:
        self.keywords: dict[str, Any] = schema if isinstance(schema, dict) else {}
        self._never = schema is False
        self._root: Node = root or self
        self._path = path
        self._children: dict[str | int, Node] = {}
        self._schema = schema
        self._forms: Forms | None = None

    def child(self, *keys: str | int) -> "Node":
        node = self
        for key in keys:
            if key not in node._children:
                node._children[key] = Node(node._schema[key], self._root, (*node._path, key))
            node = node._children[key]
        return node

    def accepts(self, value: Any) -> bool:
        """True also if the check would be costly, since the value is checked again at dispatch."""
        try:
            return evaluate(self._root._schema, value, part=self._path, budget=PLAN_BUDGET)
        except Undecidable:
            return True

    def violations(self, value: Any, at: Sequence[str | int]) -> list[str]:
        if self.accepts(value):
            return []
        return violations(self._root._schema, value, at=at, part=self._path, budget=PLAN_BUDGET)

    def forms(self, depth: int = 0) -> "Forms":
        if self._forms is None:
            # A schema that is one of its own alternatives finds this value, which ends the recursion.
            self._forms = ANY
            if depth < _MAX_DEPTH and (self is self._root or "$id" not in self.keywords):
                self._forms = self._expand(depth + 1)
        return self._forms

    def _expand(self, depth: int) -> "Forms":
        if self._never:
            return ()
        unions: list[Forms] = [(Form((self,)),)]
        if "$ref" in self.keywords:
            target = self._target(self.keywords["$ref"])
            if target is None:
                return ANY
            if "draft-0" in self._root.keywords.get("$schema", ""):
                return target.forms(depth)
            unions.append(target.forms(depth))
        for keyword in ("allOf", "anyOf", "oneOf"):
            count = len(self.keywords.get(keyword, ()))
            members = [self.child(keyword, index).forms(depth) for index in range(count)]
            if keyword == "allOf":
                unions += members
            elif members:
                unions.append(tuple(form for member in members for form in member))
        return _intersect(unions)

    def _target(self, reference: str) -> "Node | None":
        if reference != "#" and not reference.startswith("#/"):
            return None
        found = follow_pointer(unquote(reference), self._root._schema)
        return self._root.child(*found[0]) if found else None


class Form:
    """One alternative of a schema: the values that fit all of its nodes. With no node, any value.

    A `vague` form replaces a schema, or part of one, that could not be followed.
    """

    def __init__(self, nodes: tuple[Node, ...], vague: bool = False) -> None:
        self.nodes = nodes
        self.vague = vague
        self._members: dict[str | int | None, Forms] = {}
        self.types = ALL_TYPES
        self.values: list[Any] | None = None
        self.required: list[str] = []
        self.fields: dict[str, None] = {}
        self.min_items = 0
        self.max_items: float = float("inf")
        self._prefix = 0
        for node in nodes:
            self._narrow(node.keywords)
        # If a schema declares fields and does not mention others, a result is taken to have only those.
        declared = any(node.keywords.get("properties") for node in nodes)
        self.closed = declared and not vague and not any(_is_open(node.keywords) for node in nodes)

    def _narrow(self, keywords: dict[str, Any]) -> None:
        if "type" in keywords:
            named = {keywords["type"]} if isinstance(keywords["type"], str) else set(keywords["type"])
            self.types &= named | {"integer"} if "number" in named else named
        values = [keywords["const"]] if "const" in keywords else keywords.get("enum")
        if values is not None:
            self.values = values
            self.types &= set(map(type_of, values))
        self.required += keywords.get("required", ())
        self.fields.update(dict.fromkeys([*keywords.get("properties", ()), *self.required]))
        self.min_items = max(self.min_items, int(keywords.get("minItems", 0)))
        self.max_items = min(self.max_items, keywords.get("maxItems", self.max_items))
        self._prefix = max(self._prefix, len(keywords.get(_item_keywords(keywords)[0], ())))

    @cached_property
    def effort(self) -> int:
        """The cost of `accepts`, in the units of `Report.affords`."""
        return sum(1 if is_plain(node._root._schema) else 10 for node in self.nodes) or 1

    def accepts(self, value: Any) -> bool:
        if len(self.nodes) == 1:
            return self.nodes[0].accepts(value)
        return all(node.accepts(value) for node in self.nodes)

    def violations(self, value: Any, at: Sequence[str | int]) -> list[str]:
        return [message for node in self.nodes for message in node.violations(value, at)]

    def field(self, name: str) -> "Forms":
        """What an object's field may be. Nothing, if the schema forbids it."""
        key = name if name in self.fields else None
        if key not in self._members:
            unions = []
            for node in self.nodes:
                if name in node.keywords.get("properties", ()):
                    unions.append(node.child("properties", name).forms())
                elif "additionalProperties" in node.keywords and "patternProperties" not in node.keywords:
                    unions.append(node.child("additionalProperties").forms())
            self._members[key] = _intersect(unions + [ANY] * self.vague)
        return self._members[key]

    def item(self, index: int) -> "Forms":
        """What a list's item may be. Nothing, if the list cannot be that long."""
        if not -self.max_items <= index < self.max_items:
            return ()
        if index < 0:
            return self.item(self.min_items + index) if self.min_items == self.max_items else self.items()
        index = min(index, self._prefix)
        if index not in self._members:
            unions = []
            for node in self.nodes:
                first, rest = _item_keywords(node.keywords)
                if index < len(node.keywords.get(first, ())):
                    unions.append(node.child(first, index).forms())
                elif rest in node.keywords:
                    unions.append(node.child(rest).forms())
            self._members[index] = _intersect(unions + [ANY] * self.vague)
        return self._members[index]

    def items(self) -> "Forms":
        """What any item of a list may be."""
        return tuple(form for index in range(self._prefix + 1) for form in self.item(index))


Forms = tuple[Form, ...]
ANY: Forms = (Form((), vague=True),)


def _item_keywords(keywords: dict[str, Any]) -> tuple[Any, str]:
    """The keywords for a tuple's members and for the rest, which older drafts name differently."""
    if isinstance(keywords.get("items"), list):
        return "items", "additionalItems"
    # In drafts before 2020-12, `prefixItems` is no keyword, so its value may be of any type.
    return "prefixItems" if isinstance(keywords.get("prefixItems"), list) else None, "items"


def _is_open(keywords: dict[str, Any]) -> bool:
    return any(keyword in keywords for keyword in _OPENERS) or any(
        keywords.get(keyword, False) is not False
        for keyword in ("additionalProperties", "unevaluatedProperties")
    )


def _intersect(unions: list[Forms]) -> Forms:
    if all(union is ANY for union in unions):
        return ANY
    forms = unions[0]
    for union in unions[1:]:
        if len(forms) * len(union) > _MAX_FORMS:
            return ANY
        pairs = ((one, other) for one in forms for other in union)
        forms = tuple(Form(tuple(dict.fromkeys(a.nodes + b.nodes)), a.vague or b.vague) for a, b in pairs)
    return tuple(form for form in forms if form.types)


_forms = SchemaCache(lambda schema: ANY if schema_error(schema) else Node(schema).forms())


def forms_of(schema: Any) -> Forms:
    """The alternatives of a schema. One that is not usable tells nothing, so it admits any value."""
    return _forms.get(schema)
