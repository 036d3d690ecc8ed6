"""Rewrites the JSON Schema of older drafts, OpenAPI and JavaScript in standard form, losing no check."""

import re
from collections.abc import Iterator
from typing import Any

from planbus.common.json_values import KeyPath
from planbus.common.jsonschema.keywords import HOLD_SCHEMAS, SCHEMAS_BY_NAME, named
from planbus.common.jsonschema.validate import schema_error

# The last draft in which `items` may be a list.
_WITH_TUPLES = "https://json-schema.org/draft/2019-09/schema"
_REJECT_NULL = ("$ref", "allOf", "anyOf", "oneOf", "const", "not")
_CLASS = re.compile(r"\\.|\[((?:\\.|[^\]\\])*+)\]?", re.DOTALL)
_IN_CLASS = re.compile(r"(\\[dDsSwW])-|\\.|-(?=\\[dDsSwW])", re.DOTALL)


def children(node: dict[str, Any]) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """The direct subschemas of this schema, each with its relative path."""
    for key, value in node.items():
        members: Any = ()
        if key in SCHEMAS_BY_NAME and isinstance(value, dict):
            members = value.items()
        elif key in HOLD_SCHEMAS and isinstance(value, list):
            members = enumerate(value)
        elif key in HOLD_SCHEMAS and isinstance(value, dict):
            yield (key,), value
        yield from (((key, name), member) for name, member in members if isinstance(member, dict))


def nodes(node: dict[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """Every subschema, outermost first. The caller may change a node before its children are visited."""
    yield path, node
    for subpath, child in list(children(node)):
        yield from nodes(child, (*path, *subpath))


def standardise(root: dict[str, Any]) -> None:
    """Changes the schema in place."""
    if "$schema" in root and schema_error({"$schema": root["$schema"]}):
        del root["$schema"]
    draft = root.get("$schema", "")
    tuples = prefixes = False
    for _, node in nodes(root):
        # Servers written in Go have null for whatever is empty.
        for key in [key for key, value in node.items() if value is None and key not in ("const", "default")]:
            del node[key]
        # Servers written in PHP have an empty list for an empty object.
        node.update({key: {} for key in SCHEMAS_BY_NAME if node.get(key) == []})
        _gather_required(node)
        if "draft-04" not in draft:
            _exclusive_bounds(node)
        if node.pop("nullable", None) is True:
            _admit_null(node)
        if isinstance(pattern := node.get("pattern"), str) and "-" in pattern:
            node["pattern"] = _CLASS.sub(_plain_hyphens, pattern)
        tuples |= isinstance(node.get("items"), list)
        prefixes |= "prefixItems" in node
    if tuples and not prefixes and "draft-0" not in draft:
        root["$schema"] = _WITH_TUPLES


def _gather_required(node: dict[str, Any]) -> None:
    """In draft 3, each property says whether it is required."""
    if isinstance(node.get("required"), bool) or node.get("required") == []:
        del node["required"]
    names = node.get("required", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return
    fields = named(node, "properties").items()
    flagged = [name for name, each in fields if isinstance(each, dict) and each.get("required") is True]
    if names or flagged:
        node["required"] = list(dict.fromkeys(names + flagged))


def _exclusive_bounds(node: dict[str, Any]) -> None:
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)


def _admit_null(node: dict[str, Any]) -> None:
    types = [node["type"]] if isinstance(node.get("type"), str) else node.get("type")
    if isinstance(types, list) and "null" not in types:
        node["type"] = [*types, "null"]
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"].append(None)
    rejecting = {key: node.pop(key) for key in _REJECT_NULL if key in node}
    if list(rejecting) == ["anyOf"] and isinstance(rejecting["anyOf"], list):
        node["anyOf"] = [*rejecting["anyOf"], {"type": "null"}]
    elif rejecting:
        node["anyOf"] = [rejecting, {"type": "null"}]


def _plain_hyphens(found: re.Match[str]) -> str:
    r"""In JavaScript, a hyphen beside a class, as in `[\w-.]`, is a hyphen and makes no range."""

    def escape(part: re.Match[str]) -> str:
        return f"{part[1] or ''}\\-" if part[1] or part[0] == "-" else part[0]

    # A hyphen that comes first or last is literal in every dialect.
    edges = re.fullmatch(r"(\[\^?-?)(.*?)((?<!\\)-\]|\]|)", found[0], re.DOTALL)
    return f"{edges[1]}{_IN_CLASS.sub(escape, edges[2])}{edges[3]}" if edges else found[0]
