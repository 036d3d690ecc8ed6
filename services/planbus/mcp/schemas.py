"""Repairs a server's schema so that it compiles. A dropped part only ever makes the schema admit more."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec

from planbus.common.json_values import KeyPath, json_copy
from planbus.common.jsonschema.keywords import (
    DEFINITIONS,
    HOLD_SCHEMAS,
    OF_SAME_VALUE,
    SCHEMAS_BY_NAME,
    local_target,
    named,
)
from planbus.common.jsonschema.marks import has_marks
from planbus.common.jsonschema.subschemas import MAX_PARTS
from planbus.common.jsonschema.validate import compile_cost, is_too_costly, schema_error
from planbus.common.text import path_text, printable
from planbus.mcp.dialects import children, nodes, standardise
from planbus.policy.unchecked import ALL_ARGUMENTS, UNCHECKED

Node = dict[str, Any]

# Keywords are compiled one by one to find the invalid ones. Each try costs this much plus its own size.
_PARTS_PER_PROBE = 10
_ROUNDS = 4
_ANNOTATIONS = {
    *("title", "description", "examples", "deprecated", "readOnly", "writeOnly", "format", "$comment"),
    *("$id", "id", "$schema", "contentEncoding", "contentMediaType"),
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# When a key is dropped or loosened, the keywords listed for it would become stricter, so they are dropped.
_DROPPED_WITH = {
    "properties": ("additionalProperties",),
    "patternProperties": ("additionalProperties",),
    "prefixItems": ("items",),
    "if": ("then", "else"),
}
_SAME_VALUE = (*OF_SAME_VALUE, "dependentSchemas", "dependencies")
_OUTLINE = ("type", "description", "default", "enum", "writeOnly", "format")


@dataclass
class RepairedSchema:
    schema: Node
    #: The paths of the keywords that were dropped.
    dropped: list[str] = field(default_factory=list)
    #: Each top-level property that lost a check, or `ALL_ARGUMENTS`, with the path of one such check.
    unchecked: dict[str, str] = field(default_factory=dict)


def repair_schema(given: Node, max_bytes: int) -> RepairedSchema:
    """`given` is plain JSON of bounded depth. The result takes about `max_bytes` bytes at most."""
    encoded = msgspec.json.encode(given)
    root: Node = msgspec.json.decode(encoded)
    root.pop(UNCHECKED, None)
    if len(encoded) > max_bytes:
        return _outline(root, max_bytes)
    standardise(root)
    if not schema_error(root):
        return RepairedSchema(root)
    # A copy, since a schema that has been compiled must not change.
    pruner = _Pruner(json_copy(root))
    if pruner.drop_keywords():
        if not pruner.weakened and not schema_error(copy := json_copy(pruner.root)):
            return RepairedSchema(copy, pruner.dropped)
        for _ in range(_ROUNDS):
            if not pruner.drop_dependents():
                if schema_error(pruner.root):
                    break
                return RepairedSchema(pruner.root, pruner.dropped, pruner.unchecked())
    return _outline(root, max_bytes)


def _outline(root: Node, max_bytes: int) -> RepairedSchema:
    """For a schema that is too large or too costly as a whole: its top level, as far as that fits."""
    properties, required = named(root, "properties"), root.get("required")
    # A secret may lie in what is cut away.
    has_secrets = has_marks(root)
    kept = {"type": root["type"]} if root.get("type") in ("object", "array") else {}
    base: Node = {"additionalProperties": {"writeOnly": True}} if has_secrets else {}
    if isinstance(required, list):
        kept["required"] = list(dict.fromkeys(name for name in required if isinstance(name, str)))
    for keywords in (_OUTLINE, ("type", "writeOnly", "format"), ()):
        fields = {}
        for name, each in properties.items():
            each = each if isinstance(each, dict) else {}
            fields[name] = {key: each[key] for key in keywords if each.get(key) is not None}
            if each.get("nullable") is True:
                fields[name].pop("type", None)
                fields[name].pop("enum", None)
            if has_secrets and (has_marks(each) or b'"$ref"' in msgspec.json.encode(each)):
                fields[name]["writeOnly"] = True
        outline = base | kept | {"properties": fields}
        if len(msgspec.json.encode(outline)) <= max_bytes and not schema_error(outline):
            break
    else:
        outline = base
    where = "all that lies below its top level"
    return RepairedSchema(outline, [where], {ALL_ARGUMENTS: where})


def _without_subschemas(key: str, value: Any) -> Any:
    """A keyword's value with an empty schema for each that it holds."""
    if key in SCHEMAS_BY_NAME and isinstance(value, dict):
        return {name: {} if isinstance(each, dict) else each for name, each in value.items()}
    if key in HOLD_SCHEMAS and isinstance(value, list):
        return [{} if isinstance(each, dict) else each for each in value]
    return {} if key in HOLD_SCHEMAS and isinstance(value, dict) else value


class _Pruner:
    def __init__(self, root: Node) -> None:
        self.root = root
        self.dropped: list[str] = []
        self._draft = {"$schema": root["$schema"]} if "$schema" in root else {}
        self._has_secrets = has_marks(root)
        self._compiled: dict[bytes, bool] = {}
        self._parts_left: float = MAX_PARTS
        # The nodes that have lost a check, by `id()`. Holding each node keeps its id from being reused.
        self.weakened: dict[int, tuple[Node, str]] = {}

    def _compiles(self, node: Node) -> bool:
        if (known := self._compiled.get(key := msgspec.json.encode(node))) is None:
            probe = json_copy(node) | self._draft
            self._parts_left -= _PARTS_PER_PROBE + (0 if is_too_costly(probe) else compile_cost(probe))
            known = self._compiled[key] = not schema_error(probe)
        return known

    def _record_drop(self, path: KeyPath, node: Node, *keys: str) -> None:
        self.dropped.append(where := printable(path_text([*path, *keys]), 120))
        if keys[0] not in _ANNOTATIONS:
            self.weakened.setdefault(id(node), (node, where))

    def _drop(self, path: KeyPath, node: Node, key: str) -> None:
        if key not in node:
            return
        self._record_drop(path, node, key)
        value = node.pop(key)
        if self._has_secrets and (has_marks({key: value}) or key in _REFERENCES):
            node["writeOnly"] = True
        for other in _DROPPED_WITH.get(key, ()):
            self._drop(path, node, other)

    def drop_keywords(self) -> bool:
        """Drops the keywords that do not compile even alone. False if there are too many to try."""
        for path, node in nodes(self.root):
            for key in ("properties", *DEFINITIONS):
                for name, each in named(node, key).items():
                    if not isinstance(each, dict | bool):
                        node[key][name] = blank = dict[str, Any]()
                        self._record_drop(path, blank, key, name)
            # Titles and descriptions are always valid, and leaving them out makes the cache hit far more.
            own = {
                key: _without_subschemas(key, value)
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

    def drop_dependents(self) -> bool:
        """Drops dangling references, and keywords that a lost check made stricter. True if it dropped any."""
        before = len(self.dropped)
        for path, node in nodes(self.root):
            for key in _REFERENCES:
                if key != "$ref" or not isinstance(local_target(node, self.root), dict | bool):
                    self._drop(path, node, key)
        looser = self._looser()
        for path, node in nodes(self.root):
            if id(node) not in looser:
                continue
            for key in {str(keys[0]): None for keys, child in children(node) if id(child) in looser}:
                if key == "oneOf" and "anyOf" not in node:
                    self._record_drop(path, node, "oneOf")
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
                local_target(node, self.root),
                *(each for keys, each in children(node) if keys[0] not in DEFINITIONS),
            ):
                users[id(used)].append(id(node))
        found = {key: where for key, (_, where) in self.weakened.items()}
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
            if id(node) in self.weakened:
                found.setdefault(ALL_ARGUMENTS, self.weakened[id(node)][1])
            todo.append(local_target(node, self.root))
            for keys, child in children(node):
                if keys[0] in _SAME_VALUE:
                    todo.append(child)
                elif keys[0] not in DEFINITIONS and id(child) in looser:
                    found.setdefault(
                        str(keys[1]) if keys[0] == "properties" else ALL_ARGUMENTS, looser[id(child)]
                    )
        return found
