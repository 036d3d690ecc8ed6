"""A schema as a graph of the subschemas that it applies. One that would be too costly is refused here.

The graph is built before the library sees the schema, so nothing in it is taken to be well-formed.
Compiling is counted in *parts*: one is a plain subschema, which takes some 30 µs and 2 KB.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import unquote

import msgspec

from planbus.common.json_values import KeyPath, canonical, members_in
from planbus.common.jsonschema.keywords import OF_ITEMS, OF_SAME_VALUE, follow_pointer
from planbus.common.jsonschema.patterns import Pattern, TooCostly
from planbus.common.text import path_text, preview

MAX_PARTS = 20_000
#: The most subschemas that may apply to one value, counting each as often as it is reached.
MAX_APPLIED = 5_000
#: The longest chain of subschemas on one value. The library's stack grows by this for each level of a value.
MAX_DEPTH = 32

_SAME_BY_NAME = ("dependentSchemas", "dependencies")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ANY_FIELD = ("additionalProperties", "unevaluatedProperties")
_QUOTED = ("enum", "const", "not", "pattern", "required", "dependentRequired", "dependencies")
_STEPS_PER_PART = 750
_MIN_ALTERNATIVES = 3
_ANCHORS = ("$anchor", "$dynamicAnchor")
_APPLICATORS = {
    *(*OF_SAME_VALUE, *_SAME_BY_NAME, *_REFERENCES, *OF_ITEMS, *_ANY_FIELD),
    *("properties", "patternProperties", "propertyNames"),
}


@dataclass(eq=False, slots=True)
class Subschema:
    path: KeyPath
    schema: Any
    #: What it applies to the same value, as written and by reference.
    same: list["Subschema"] = field(default_factory=list)
    targets: list["Subschema"] = field(default_factory=list)
    #: What it applies to one field or item, to any field, to any item, and to the name of any field.
    members: list[tuple[str | int, "Subschema"]] = field(default_factory=list)
    fields: list["Subschema"] = field(default_factory=list)
    items: list["Subschema"] = field(default_factory=list)
    names: list["Subschema"] = field(default_factory=list)
    pattern: Pattern | None = None
    #: Greater than the height of each subschema in `same` and `targets`.
    height: int = 0
    applied: int = 0
    #: The number of `members` that this and all that it applies to the same value have.
    breadth: int = 0
    #: The `copy_weight` of what its errors quote of it.
    quoted: float = 0

    @property
    def keywords(self) -> dict[str, Any]:
        return self.schema if isinstance(self.schema, dict) else {}

    @property
    def of_members(self) -> list["Subschema"]:
        return [*(each for _, each in self.members), *self.fields, *self.items, *self.names]

    def listed(self, keyword: str) -> Collection[Any]:
        """The keyword's list or object, or else nothing: one that the draft lacks may hold anything."""
        return found if isinstance(found := self.keywords.get(keyword), list | dict) else ()

    @property
    def repeats(self) -> int:
        """How often its subschemas are applied: `unevaluated…` makes the library apply them again."""
        return 3 if "unevaluatedProperties" in self.keywords or "unevaluatedItems" in self.keywords else 1


class Graph:
    """Where a reference could mean several subschemas, it is taken to apply them all."""

    def __init__(self, schema: Any) -> None:
        self.parts = 0.0
        self._longest_id = 0
        self.nodes: dict[KeyPath, Subschema] = {}
        self.patterns: dict[str, Pattern] = {}
        self._schema = schema
        self._todo: list[Subschema] = []
        self._resources: dict[KeyPath, Any] = {(): schema}
        self._named: dict[str, list[tuple[KeyPath, Any]]] = {}
        self._meta: Subschema | None = None
        self.root = self._node((), schema)

    def build(self) -> None:
        """Raises TooCostly, or ValueError for a reference to nothing. `parts` then shows how far it got."""
        encoded = msgspec.json.encode(self._schema)
        self._spend(1 + len(encoded) / 200 + encoded.count(b"{") / 8 + encoded.count(b",") / 32)
        if isinstance(self._schema, dict):
            self._index(self._schema, ())
        while self._todo:
            self._link(self._todo.pop())
        for node in self.nodes.values():
            self._measure(node, 0)
        if len(self._resources) > 1:
            self._count_scopes()

    def _spend(self, parts: float) -> None:
        self.parts += parts
        if self.parts > MAX_PARTS:
            raise TooCostly(
                f"it is too large to compile, with more than {MAX_PARTS:,} parts. "
                "Use fewer subschemas, and fewer or shorter patterns"
            )

    def _index(self, value: Any, path: KeyPath) -> None:
        if isinstance(value, list) and len(value) > 8:
            # The library checks the schema against its draft's, where some lists must have unique items.
            self._spend(uniqueness_steps(value) / _STEPS_PER_PART)
        for key, member in members_in(value):
            if isinstance(member, dict | list):
                self._index(member, (*path, key))
            elif key in ("$id", "id") and isinstance(member, str):
                address, _, anchor = member.partition("#")
                self._named.setdefault(f"#{anchor}" if anchor else _file(address), []).append((path, value))
                self._longest_id = max(self._longest_id, len(member))
                if address:
                    self._resources[path] = value
            elif key in (*_ANCHORS, "$recursiveAnchor"):
                self._named.setdefault(f"#{member}" if key in _ANCHORS else "#", []).append((path, value))
                if key != "$anchor":
                    self._named.setdefault("#/", []).append((path, value))

    def _node(self, path: KeyPath, schema: Any) -> Subschema:
        if path not in self.nodes:
            # The library keeps the address of each in full.
            self._spend(1 + len(path) // 8 + (self._longest_id + len(str(path))) // 500)
            self.nodes[path] = Subschema(path, schema)
            self._todo.append(self.nodes[path])
        return self.nodes[path]

    def _link(self, node: Subschema) -> None:
        for key, value in node.keywords.items():
            if key in _QUOTED:
                node.quoted += copy_weight(value)
            if key == "pattern" and isinstance(value, str):
                node.pattern = self._pattern(value)
            elif key not in _APPLICATORS:
                continue
            elif key in _REFERENCES and isinstance(value, str):
                node.targets += self._targets(node.path, key, value)
            elif key in ("properties", "patternProperties", *_SAME_BY_NAME):
                for name, member in value.items() if isinstance(value, dict) else ():
                    self._attach(node, key, name, self._node((*node.path, key, name), member))
            elif isinstance(value, list):
                for index, member in enumerate(value):
                    self._attach(node, key, index, self._node((*node.path, key, index), member))
            else:
                self._attach(node, key, None, self._node((*node.path, key), value))

    def _attach(self, node: Subschema, key: str, name: str | int | None, child: Subschema) -> None:
        if key in OF_SAME_VALUE or key in _SAME_BY_NAME:
            node.same.append(child)
        elif key == "propertyNames":
            node.names.append(child)
        elif key == "patternProperties":
            node.fields.append(child)
            node.names.append(Subschema(child.path[:-1], {}, pattern=self._pattern(str(name))))
        elif name is not None:
            node.members.append((name, child))
        else:
            (node.fields if key in _ANY_FIELD else node.items).append(child)

    def _pattern(self, source: str) -> Pattern:
        if source not in self.patterns:
            self._spend(len(source) / 4)
            self.patterns[source] = Pattern(source)
            self._spend(self.patterns[source].parts)
        return self.patterns[source]

    def _targets(self, at: KeyPath, keyword: str, reference: str) -> list[Subschema]:
        address, _, fragment = reference.partition("#")
        if fragment and not (fragment := unquote(fragment)).startswith("/"):
            found = list(self._named.get(f"#{fragment}", ()))
        else:
            found = list(self._pointer_targets(at, address, fragment))
        if keyword == "$recursiveRef":
            found += self._named.get("#", ())
        self._spend(len(found) / 4)
        targets = list(dict.fromkeys(self._node(*each) for each in found))
        if "//json-schema.org/" in address:
            return [*targets, self._meta_schema()]
        if not targets:
            raise ValueError(
                f"{preview(reference)} is not found. A $ref may only point inside its own schema"
            )
        return targets

    def _pointer_targets(self, at: KeyPath, address: str, pointer: str) -> Iterator[tuple[KeyPath, Any]]:
        if not address:
            around = (at[:end] for end in range(len(at) + 1 if len(self._resources) > 1 else 1))
            starts = [(path, self._resources[path]) for path in around if path in self._resources]
        else:
            starts = self._named.get(name, []) if (name := _file(address)) else list(self._resources.items())
        self._spend(len(starts) / 16)
        for path, value in starts:
            if found := follow_pointer(pointer, value):
                yield path + found[0], found[1]

    def _meta_schema(self) -> Subschema:
        """Stands for a draft's own schema, which the library has built in, and for what extends it."""
        if self._meta is None:
            self._spend(200)
            self._meta = meta = Subschema(("$schema",), {"uniqueItems": True})
            meta.fields = meta.items = [meta, *(self._node(*each) for each in self._named.get("#/", ()))]
        return self._meta

    def _measure(self, node: Subschema, depth: int) -> None:
        if node.applied:
            return
        if node.height < 0:
            raise TooCostly(
                f"the subschema {_where(node)} applies itself to the same value, without end. "
                "Put that $ref under `properties` or `items`"
            )
        node.height, below = -1, node.same + node.targets
        for each in below if depth < MAX_DEPTH else ():
            self._measure(each, depth + 1)
        node.height = 1 + max((each.height for each in below), default=0)
        node.applied = 1 + node.repeats * sum(each.applied for each in below)
        node.breadth = len(node.members) + sum(each.breadth for each in below)
        if depth + node.height > MAX_DEPTH:
            raise TooCostly(
                f"$ref, allOf, anyOf and the like are nested more than {MAX_DEPTH} deep {_where(node)}. "
                "Flatten them"
            )
        if node.applied > MAX_APPLIED:
            raise TooCostly(
                f"through $ref, allOf, anyOf and the like, more than {MAX_APPLIED:,} "
                f"subschemas would apply to one value {_where(node)}. Use fewer alternatives"
            )
        if node.repeats > 1 or "allOf" in node.keywords:
            # The library merges what these apply.
            self._spend((node.applied + node.breadth) // 200)

    def _count_scopes(self) -> None:
        """The library compiles a subschema again for each chain of `$id`s by which it is reached."""
        todo: list[tuple[Subschema, tuple[KeyPath, ...]]] = [(self.root, ((),))]
        seen = set(todo)
        while todo:
            node, scope = todo.pop()
            for each in (*node.same, *node.targets, *node.of_members):
                around = (each.path[:end] for end in range(len(each.path), -1, -1))
                base = next(path for path in around if path in self._resources)
                if (reached := (each, scope if base in scope else (*scope, base))) not in seen:
                    seen.add(reached)
                    todo.append(reached)
                self._spend(1 + each.quoted + (each.pattern is not None))


def uniqueness_steps(items: list[Any]) -> float:
    """The cost of `uniqueItems`. Numbers hash as floats and lists as flat, and collisions are compared."""
    steps = 4.0 * len(items) + len(canonical(items)) / 2
    kinds = set(map(type, items))
    if kinds <= {str, float} or (kinds == {int} and max(map(abs, items)) <= 2**53):
        return steps
    distinct = list(set(map(canonical, items)))
    rounded = json.loads(b"[" + b",".join(distinct) + b"]", parse_int=float)
    hashes = Counter(canonical(item).translate(None, b"[],") for item in rounded)
    return steps + max(map(len, distinct)) * 3 * sum(count * (count - 1) for count in hashes.values())


def copy_weight(value: Any) -> float:
    """The cost, in plain errors, of copying a value. Each error holds a copy of its value and keyword."""
    encoded = msgspec.json.encode(value)
    return len(encoded) / 20_000 + (encoded.count(b",") + encoded.count(b"[") + 4 * encoded.count(b"{")) / 200


def _where(node: Subschema) -> str:
    return f"at {path_text(node.path)}" if node.path else "at the top"


def _file(address: str) -> str:
    """The last part of an address, which is the same however the address is spelt."""
    name = unquote(address).partition("?")[0].replace(":", "/").rpartition("/")[2].casefold()
    return name.strip(".")


def tags_in(graph: Graph) -> dict[Subschema, tuple[str, str]]:
    """The name and the value of the tag of each alternative of a discriminated union.

    For some unions, the library reads an object's tag and skips the alternatives that have another.
    This must find only those unions, as a skipped alternative is counted as costing nothing.
    """
    nodes = graph.nodes.values()
    # To learn what is unevaluated it tries every alternative, and draft 4 has no `const`.
    if any(node.repeats > 1 or "draft-04" in str(node.keywords.get("$schema")) for node in nodes):
        return {}
    first_choice, tags = cache(_first_choice), dict[Subschema, tuple[str, str]]()
    for node, key in ((node, key) for node in nodes for key in ("anyOf", "oneOf") if key in node.keywords):
        found = {
            each: choice
            for each in node.same
            if each.path[len(node.path)] == key
            and (choice := first_choice(each.targets[0] if len(each.targets) == 1 else each))
        }
        tagged = {each: (name, tag) for each, (name, tag) in found.items() if tag is not None}
        if len(tagged) == len(found) >= _MIN_ALTERNATIVES and len({name for name, _ in tagged.values()}) == 1:
            tags |= tagged
    return tags


def _first_choice(model: Subschema) -> tuple[str, str | None] | None:
    """The first field, by name, that may have listed values, with its text if it has just one."""
    fields = {name: each for name, each in model.members if isinstance(name, str) and _may_list(each)}
    if not fields:
        return None
    field = fields[name := min(fields)]
    tag = field.keywords.get("const")
    return name, tag if isinstance(tag, str) and not (field.targets or model.targets) else None


def _may_list(field: Subschema) -> bool:
    return any(each.targets for each in field.targets) or any(
        "const" in each.keywords or "enum" in each.keywords for each in (field, *field.targets)
    )
