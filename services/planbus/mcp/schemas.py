"""A server's schema in a form that can be checked. What has to go for that only ever makes it admit more."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec

from planbus.common.json_values import path_text, printable
from planbus.common.jsonschema.keywords import resolve_pointer
from planbus.common.jsonschema.marks import has_marks
from planbus.common.jsonschema.subschemas import MAX_PARTS
from planbus.common.jsonschema.validate import compile_cost, is_too_costly, schema_error
from planbus.mcp.dialects import DEFINITIONS, HOLD_SCHEMAS, NAME_SCHEMAS, Path, children, nodes, standardise
from planbus.policy.unchecked import ALL_ARGUMENTS, UNCHECKED

Node = dict[str, Any]

# Keywords are compiled alone, in search of those at fault. Each try costs this much besides its own parts.
_PARTS_PER_PROBE = 10
_ROUNDS = 4
_ANNOTATIONS = {
    *("title", "description", "examples", "deprecated", "readOnly", "writeOnly", "format", "$comment"),
    *("$id", "id", "$schema", "contentEncoding", "contentMediaType"),
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# Keywords that would admit less, were the one before them to go or to admit more.
_GO_WITH = {
    "properties": ("additionalProperties",),
    "patternProperties": ("additionalProperties",),
    "prefixItems": ("items",),
    "if": ("then", "else"),
}
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies")
_OUTLINE = ("type", "description", "default", "enum", "writeOnly", "format")


@dataclass
class Mended:
    schema: Node
    #: The places of the keywords that were dropped.
    dropped: list[str] = field(default_factory=list)
    #: Each top-level property that lost a check, or `ALL_ARGUMENTS`, with the place of one that it lost.
    unchecked: dict[str, str] = field(default_factory=dict)


def mended(given: Node, room: int) -> Mended:
    """`given` is plain JSON of bounded depth. The result takes about `room` bytes at most."""
    encoded = msgspec.json.encode(given)
    root: Node = msgspec.json.decode(encoded)
    root.pop(UNCHECKED, None)
    if len(encoded) > room:
        return _outline(root, room)
    standardise(root)
    if not schema_error(root):
        return Mended(root)
    # A copy, since a schema that has been compiled must not change.
    pruning = _Pruning(_copy(root))
    if pruning.drop_keywords():
        if not pruning.lost and not schema_error(copy := _copy(pruning.root)):
            return Mended(copy, pruning.dropped)
        for _ in range(_ROUNDS):
            if not pruning.follow_up():
                if schema_error(pruning.root):
                    break
                return Mended(pruning.root, pruning.dropped, pruning.unchecked())
    return _outline(root, room)


def _copy(node: Node) -> Node:
    copy: Node = msgspec.json.decode(msgspec.json.encode(node))
    return copy


def _outline(root: Node, room: int) -> Mended:
    """For a schema that is too large or too costly as a whole: its top level, as far as that fits."""
    properties, required = root.get("properties"), root.get("required")
    properties = properties if isinstance(properties, dict) else {}
    # A secret may lie in what is cut away.
    secretive = has_marks(root)
    kept = {"type": root["type"]} if root.get("type") in ("object", "array") else {}
    base: Node = {"additionalProperties": {"writeOnly": True}} if secretive else {}
    if isinstance(required, list):
        kept["required"] = list(dict.fromkeys(name for name in required if isinstance(name, str)))
    for words in (_OUTLINE, ("type", "writeOnly", "format"), ()):
        fields = {}
        for name, each in properties.items():
            each = each if isinstance(each, dict) else {}
            fields[name] = {key: each[key] for key in words if each.get(key) is not None}
            if each.get("nullable") is True:
                fields[name].pop("type", None)
                fields[name].pop("enum", None)
            if secretive and (has_marks(each) or b'"$ref"' in msgspec.json.encode(each)):
                fields[name]["writeOnly"] = True
        outline = base | kept | {"properties": fields}
        if len(msgspec.json.encode(outline)) <= room and not schema_error(outline):
            break
    else:
        outline = base
    where = "all that lies below its top level"
    return Mended(outline, [where], {ALL_ARGUMENTS: where})


def _hollow(key: str, value: Any) -> Any:
    """A keyword's value with an empty schema for each that it holds."""
    if key in NAME_SCHEMAS and isinstance(value, dict):
        return {name: {} if isinstance(each, dict) else each for name, each in value.items()}
    if key in HOLD_SCHEMAS and isinstance(value, list):
        return [{} if isinstance(each, dict) else each for each in value]
    return {} if key in HOLD_SCHEMAS and isinstance(value, dict) else value


class _Pruning:
    def __init__(self, root: Node) -> None:
        self.root = root
        self.dropped: list[str] = []
        self._draft = {"$schema": root["$schema"]} if "$schema" in root else {}
        self._marked = has_marks(root)
        self._verdicts: dict[bytes, bool] = {}
        self._parts_left: float = MAX_PARTS
        # The nodes that have lost a check, by their ids, which they are kept alive for.
        self.lost: dict[int, tuple[Node, str]] = {}

    def _compiles(self, node: Node) -> bool:
        if (known := self._verdicts.get(key := msgspec.json.encode(node))) is None:
            probe = _copy(node) | self._draft
            self._parts_left -= _PARTS_PER_PROBE + (0 if is_too_costly(probe) else compile_cost(probe))
            known = self._verdicts[key] = not schema_error(probe)
        return known

    def _note(self, path: Path, node: Node, *keys: str) -> None:
        self.dropped.append(where := printable(path_text([*path, *keys]), 120))
        if keys[0] not in _ANNOTATIONS:
            self.lost.setdefault(id(node), (node, where))

    def _drop(self, path: Path, node: Node, key: str) -> None:
        if key not in node:
            return
        self._note(path, node, key)
        value = node.pop(key)
        if self._marked and (has_marks({key: value}) or key in _REFERENCES):
            node["writeOnly"] = True
        for other in _GO_WITH.get(key, ()):
            self._drop(path, node, other)

    def drop_keywords(self) -> bool:
        """Those that do not compile even alone. False if there are too many to try."""
        for path, node in nodes(self.root):
            for key in ("properties", *DEFINITIONS):
                for name, each in node[key].items() if isinstance(node.get(key), dict) else ():
                    if not isinstance(each, dict | bool):
                        node[key][name] = blank = dict[str, Any]()
                        self._note(path, blank, key, name)
            # Texts are nearly all that tells one node from another, and are never at fault.
            own = {
                key: _hollow(key, value)
                for key, value in node.items()
                if key not in (*_REFERENCES, "default")
                and not (key in ("title", "description") and isinstance(value, str))
            }
            for key, value in () if self._compiles(own) else own.items():
                if self._parts_left >= 0 and not self._compiles({key: value}):
                    self._drop(path, node, key)
            if self._parts_left < 0:
                return False
        return True

    def _target(self, node: Node) -> Any:
        reference = node.get("$ref")
        local = isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))
        return resolve_pointer(node["$ref"], self.root) if local else None

    def follow_up(self) -> bool:
        """Drops references that lead nowhere, and what a lost check made stricter. True if it did."""
        before = len(self.dropped)
        for path, node in nodes(self.root):
            for key in _REFERENCES:
                if key != "$ref" or not isinstance(self._target(node), dict | bool):
                    self._drop(path, node, key)
        looser = self._looser()
        for path, node in nodes(self.root):
            if id(node) not in looser:
                continue
            for key in {str(way[0]): None for way, child in children(node) if id(child) in looser}:
                if key == "oneOf" and "anyOf" not in node:
                    self._note(path, node, "oneOf")
                    node["anyOf"] = node.pop("oneOf")
                elif key in ("oneOf", "not", "if", "contains"):
                    self._drop(path, node, "maxContains" if key == "contains" else key)
            for key in ("unevaluatedProperties", "unevaluatedItems"):
                self._drop(path, node, key)
        return len(self.dropped) > before

    def _looser(self) -> dict[int, str]:
        """The nodes that have lost a check, or that hold or refer to one that has."""
        users = defaultdict[int, list[int]](list)
        for _, node in nodes(self.root):
            for used in (
                self._target(node),
                *(each for way, each in children(node) if way[0] not in DEFINITIONS),
            ):
                users[id(used)].append(id(node))
        found = {key: where for key, (_, where) in self.lost.items()}
        todo = list(found)
        while todo:
            for user in users.pop(used_id := todo.pop(), ()):
                if user not in found:
                    found[user] = found[used_id]
                    todo.append(user)
        return found

    def unchecked(self) -> dict[str, str]:
        looser, found = self._looser(), dict[str, str]()
        todo, seen = [self.root], set[int]()
        while todo:
            if not isinstance(node := todo.pop(), dict) or id(node) not in looser or id(node) in seen:
                continue
            seen.add(id(node))
            if id(node) in self.lost:
                found.setdefault(ALL_ARGUMENTS, self.lost[id(node)][1])
            todo.append(self._target(node))
            for way, child in children(node):
                if way[0] in _SAME_VALUE:
                    todo.append(child)
                elif way[0] not in DEFINITIONS and id(child) in looser:
                    found.setdefault(
                        str(way[1]) if way[0] == "properties" else ALL_ARGUMENTS, looser[id(child)]
                    )
        return found
