"""One schema, compiled by jsonschema-rs ("the library"). Every check of a value passes here, on a budget."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cached_property, reduce
from itertools import islice
from operator import getitem
from typing import Any
from urllib.parse import quote

import jsonschema_rs
import msgspec

from planbus.common.json_values import KeyPath
from planbus.common.jsonschema.costs import CHECK_METER, Budget, Costs, backtracking_message
from planbus.common.jsonschema.patterns import DFA_CACHE, TooCostly
from planbus.common.jsonschema.subschemas import Graph, Subschema, copy_weight
from planbus.common.text import listing, path_text, preview, printable

# Replaces the value in the library's messages, which would otherwise quote all of it.
_VALUE = "\x00"
_MAX_MESSAGES = 5
# The library builds every error before it yields the first, so they are counted beforehand.
_MAX_ERRORS = 2_000
_ERROR_STEPS = 250
# Even one error copies its value, at up to 30 times its size as JSON. This is about a million items.
_MAX_COPY_WEIGHT = 5_000
# The overhead of one call of the library from Python.
_CALL_STEPS = 50
# Up to this many steps a byte, a check costs no more than it did to read the value.
_FREE_RATE = 2
# Charged for describing a failure, which can take far longer than the verdict.
_EXPLAINING_STEPS = 20_000
_NOT_ALONE = "a part of the schema cannot be checked alone"
_URI = "urn:planbus:schema"
_OF_CONTENT = ("contentEncoding", "contentMediaType")
_OF_CONTAINERS = ("type", "required", "minItems", "maxItems", "minProperties", "maxProperties", "uniqueItems")


class Checker:
    """Its methods raise TooCostly, and ValueError or TypeError for a value that is not JSON."""

    def __init__(self, graph: Graph, formats: bool) -> None:
        self.graph = graph
        self._options: dict[str, Any] = {"offline": True, "mask": _VALUE, "validate_formats": formats}
        if any(pattern.is_large for pattern in graph.patterns.values()):
            self._options["pattern_options"] = jsonschema_rs.FancyRegexOptions(dfa_size_limit=DFA_CACHE)
        self._draft = {key: each for key, each in graph.root.keywords.items() if key == "$schema"}
        self._schema = graph.root.schema if formats else _without_content_checks(graph)
        self._root_validator = jsonschema_rs.validator_for(self._schema, **self._options)

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.graph)

    @cached_property
    def _keys(self) -> dict[Subschema, str]:
        return {node: str(index) for index, node in enumerate(self.graph.nodes.values())}

    @cached_property
    def _parts_validator(self) -> jsonschema_rs.Validator | None:
        """Has each subschema under a property of its own, so that what they share is compiled once."""
        root = self._schema if isinstance(self._schema, dict) else {}
        parts = {
            key: {"$ref": f"{_URI}#{_pointer(node.path)}"}
            for node, key in self._keys.items()
            if isinstance(node.schema, dict | bool)
        }
        name = "id" if "draft-04" in root.get("$schema", "") else "$id"
        schema = {"properties": parts, "definitions": {"whole": {**root, name: _URI}}, **self._draft}
        try:
            return jsonschema_rs.validator_for(schema, **self._options)
        except (ValueError, jsonschema_rs.ReferencingError):
            return None

    def part(self, path: KeyPath) -> Subschema:
        if path not in self.graph.nodes:
            raise TooCostly(_NOT_ALONE)
        return self.graph.nodes[path]

    def _for_library(self, node: Subschema, value: Any) -> tuple[jsonschema_rs.Validator, Any]:
        if node is self.graph.root:
            return self._root_validator, value
        if self._parts_validator is None or node not in self._keys:
            raise TooCostly(_NOT_ALONE)
        return self._parts_validator, {self._keys[node]: value}

    def _is_valid(self, node: Subschema, value: Any) -> bool:
        validator, instance = self._for_library(node, value)
        return validator.is_valid(instance)

    def fits(self, node: Subschema, value: Any, budget: Budget) -> bool:
        unfinished, max_steps = None, 0.0
        if not budget.covers(self.costs.rate, value):
            steps = max_steps = budget.steps_for(value)
            try:
                steps, unfinished = self.costs.estimate(node, value, max_steps)
            finally:
                budget.spend(steps)
                _count(steps)
        elif self.costs.rate > _FREE_RATE and CHECK_METER.get():
            _count(self.costs.rate * len(msgspec.json.encode(value)))
        if self._is_valid(node, value):
            return True
        if unfinished is not None:
            # The library reports this, from any depth, only if the verdict depends on that pattern.
            is_cheap = self._has_few_errors(node, value, max_steps)
            first = _first_error(*self._for_library(node, value)) if is_cheap else None
            if not first or isinstance(first.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded):
                raise TooCostly(backtracking_message(unfinished))
        return False

    def _has_few_errors(self, node: Subschema, value: Any, max_steps: float) -> bool:
        try:
            self.costs.estimate(node, value, max_steps, max_errors=min(_MAX_ERRORS, max_steps / _ERROR_STEPS))
        except TooCostly:
            return False
        return True

    def violations(self, node: Subschema, value: Any, at: KeyPath, budget: Budget) -> list[str]:
        """The first few ways in which a value does not fit, once `fits` has returned False.

        Where the library's errors would be too many, this goes down to a part of the value that is at fault.
        """
        max_steps = budget.steps_to_explain(value)
        left = 2 * max_steps
        _count(min(max_steps, _EXPLAINING_STEPS))
        while left > 0:
            is_huge = copy_weight(value) > _MAX_COPY_WEIGHT
            messages = [] if is_huge else self._library_messages(node, value, at, max_steps)
            if messages := messages or self._container_messages(node, value, at, is_huge=is_huge):
                return messages
            # Its members together cost no more than it does.
            try:
                left -= self.costs.estimate(node, value, left).steps
            except TooCostly:
                break
            members = islice(_descend(node, value), int(left / _CALL_STEPS) if self._parts_validator else 0)
            tried, found = next(
                ((count, each) for count, each in enumerate(members) if not self._is_valid(each[0], each[1])),
                (0, None),
            )
            if found is None:
                break
            node, value, at, left = found[0], found[1], (*at, *found[2]), left - tried * _CALL_STEPS
        where = f" at {path_text(node.path)}" if node.path else ""
        return [_located(at, f"{preview(value, 60)} does not fit the schema{where}")]

    def _library_messages(self, node: Subschema, value: Any, at: KeyPath, max_steps: float) -> list[str]:
        """All the library's errors if they are few, or else its first, unless that may hold many others."""
        errors: list[Any] = []
        if self._has_few_errors(node, value, max_steps):
            validator, instance = self._for_library(node, value)
            errors = list(islice(validator.iter_errors(instance), _MAX_MESSAGES))
        elif self.costs.is_plain and node not in self._branching:
            errors = [_first_error(*self._for_library(node, value))]
        skip = int(node is not self.graph.root)
        return list(islice((text for each in errors for text in explain(each, at, skip)), _MAX_MESSAGES))

    def _container_messages(self, node: Subschema, value: Any, at: KeyPath, *, is_huge: bool) -> list[str]:
        for key in (key for key in _OF_CONTAINERS if key in node.keywords):
            alone = {key: node.keywords[key]}
            validator = jsonschema_rs.validator_for(alone | self._draft, **self._options)
            if is_huge and not validator.is_valid(value):
                return [_located(at, f"{preview(value, 60)} does not fit {preview(alone)}")]
            if not is_huge and (error := _first_error(validator, value)):
                return list(explain(error, at))
        return []

    @cached_property
    def _branching(self) -> set[Subschema]:
        """The subschemas whose first error may hold many others, under anyOf or oneOf."""
        above: dict[Subschema, list[Subschema]] = {}
        for node in self.graph.nodes.values():
            for each in (*node.same, *node.targets, *node.of_members):
                above.setdefault(each, []).append(node)
        todo = [node for node in self.graph.nodes.values() if node.listed("anyOf") or node.listed("oneOf")]
        found = set(todo)
        for node in todo:
            todo += (new := [each for each in above.get(node, ()) if each not in found])
            found.update(new)
        return found


def _count(steps: float) -> None:
    if meter := CHECK_METER.get():
        meter.steps += steps


def _without_content_checks(graph: Graph) -> Any:
    """The library takes these annotations for checks in draft 7, and has no option against that."""
    found = [
        (path, key)
        for path, node in graph.nodes.items()
        for key in _OF_CONTENT
        if isinstance(node.keywords.get(key), str)
    ]
    schema = deepcopy(graph.root.schema) if found else graph.root.schema
    for path, key in found:
        reduce(getitem, path, schema).pop(key, None)
    return schema


def _first_error(validator: jsonschema_rs.Validator, value: Any) -> jsonschema_rs.ValidationError | None:
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        return error
    return None


def _descend(node: Subschema, value: Any) -> Iterator[tuple[Subschema, Any, KeyPath]]:
    """Subschemas that a value or its members must fit. An alternative counts if no other may match."""
    by_keyword: dict[str | int, list[Subschema]] = {}
    for each in (*node.same, *node.fields, *node.items):
        by_keyword.setdefault(each.path[len(node.path)], []).append(each)
    matching = [
        [each for each in by_keyword.get(key, ()) if _may_match(each, value)] for key in ("anyOf", "oneOf")
    ]
    for only in (node.targets, *matching):
        if len(only) == 1:
            yield only[0], value, ()
    yield from ((each, value, ()) for each in by_keyword.get("allOf", ()))
    if isinstance(value, dict | list):
        is_object, listed = isinstance(value, dict), dict(node.members)
        rest = by_keyword.get("additionalProperties" if is_object else "items", [])
        rest = [] if is_object and "patternProperties" in by_keyword else rest
        members = value.items() if isinstance(value, dict) else enumerate(value)
        for key, member in members if rest or (is_object and listed) else islice(members, len(listed)):
            yield from ((each, member, (key,)) for each in ([listed[key]] if key in listed else rest))


def _may_match(node: Subschema, value: Any) -> bool:
    """Tells alternatives apart by their types, their required fields and their constant ones."""
    if isinstance(value, dict | list):
        kind = "object" if isinstance(value, dict) else "array"
        if kind not in str(node.keywords.get("type", kind)):
            return False
    if isinstance(value, dict):
        tags = ((name, each.keywords["const"]) for name, each in node.members if "const" in each.keywords)
        if any(value.get(name, tag) != tag for name, tag in tags):
            return False
        if not all(str(name) in value for name in node.listed("required")):
            return False
    return all(_may_match(each, value) for each in node.targets)


def _pointer(path: KeyPath) -> str:
    return "".join("/" + quote(str(key).replace("~", "~0").replace("/", "~1"), safe="$") for key in path)


def _located(at: Sequence[str | int], message: str) -> str:
    return printable(f"{path_text(at)}: {message}" if at else message, 300)


def explain(error: jsonschema_rs.ValidationError, at: Sequence[str | int], skip: int = 0) -> Iterator[str]:
    """The first `skip` keys of the error's path are no part of the value."""
    kinds = jsonschema_rs.ValidationErrorKind
    message = error.message
    if isinstance(error.kind, kinds.AnyOf | kinds.OneOfNotValid) and error.kind.context:
        # Alternatives of another type say nothing of what is wrong; the nearest of the rest does.
        types: dict[str, None] = {}
        near = []
        for branch in error.kind.context:
            for cause in branch:
                if isinstance(cause.kind, kinds.Type) and cause.instance_path == error.instance_path:
                    types.update(dict.fromkeys(cause.kind.types))
                    break
            else:
                near.append(branch)
        if near and all(near):
            for cause in min(near, key=len):
                yield from explain(cause, at, skip)
            return
        message = f"{_VALUE} is not of type {' or '.join(map(preview, types))}" if types else message
    elif isinstance(error.kind, kinds.Enum) and isinstance(error.kind.options, list):
        message = f"{_VALUE} is not one of {listing(error.kind.options)}"
    elif isinstance(error.kind, kinds.Constant):
        message = f"{_VALUE} is not {preview(error.kind.expected_value, 60)}"
    elif isinstance(error.kind, kinds.BacktrackLimitExceeded):
        message = f"it cannot be checked, as {backtracking_message(tuple(error.schema_path))}"
    if _VALUE in message:
        message = message.replace(_VALUE, preview(error.instance, 60), 1)
    yield _located([*at, *error.instance_path[skip:]], message)
