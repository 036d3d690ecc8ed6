"""Goals with dependent steps from NESTFUL (IBM, Apache-2.0), with stub tools whose results fit their specs.

A run is right if it calls each tool of the published solution once, and each argument that the solution
takes from an earlier result holds that result's value. The other arguments need only be valid, since the
solutions word them freely.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema_rs
from cases import Call, Case, Tool, read, share

NESTFUL_KINDS = ("glaive", "sgd")
REFERENCE = re.compile(r"\$(\w+)\.(\w+)\$")
JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object")


class Link(NamedTuple):
    """An argument of one tool that is to hold a field of another's result."""

    tool: str
    argument: str
    source: str
    field: str


class DependentCase(Case):
    truth: list[Link]

    def are_wanted(self, calls: list[Call]) -> bool:
        if sorted(name for name, _ in calls) != sorted(tool.name for tool in self.tools):
            return False
        args = dict(calls)
        results = {tool.name: tool.work(**args[tool.name]) for tool in self.tools}
        return all(holds(args[it.tool].get(it.argument), results[it.source][it.field]) for it in self.truth)


def holds(given: Any, value: Any) -> bool:
    return given == value or (isinstance(given, str) and str(value) in given)


def schema_of(field: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": field["type"] if field.get("type") in JSON_TYPES else "string"}
    if "description" in field:
        schema["description"] = field["description"]
    if values := field.get("allowed_values") or field.get("possible_values") or field.get("enum"):
        schema["enum"] = values
    if "properties" in field:
        schema["properties"] = {name: schema_of(each) for name, each in field["properties"].items()}
    return schema | ({"items": schema_of(field.get("items", {}))} if schema["type"] == "array" else {})


def sample(schema: dict[str, Any], seed: str) -> Any:
    """A value that fits, and that a model cannot guess."""
    number = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:4])
    name = seed.rpartition(".")[2]
    if "enum" in schema:
        return schema["enum"][number % len(schema["enum"])]
    if schema["type"] == "array":
        return [sample(schema["items"], seed)]
    if schema["type"] == "object":
        return {key: sample(each, f"{seed}.{key}") for key, each in schema.get("properties", {}).items()}
    text = f"{name.replace('_', ' ').title()} {number % 9_000 + 1_000}"
    if name.endswith("time"):
        text = f"{number % 12 + 8}:{number % 49 + 11}"
    elif name.endswith("date"):
        text = f"2025-{number % 12 + 1:02}-{number % 28 + 1:02}"
    return {"string": text, "boolean": True}.get(schema["type"], number % 900 + 100)


def tool_of(spec: dict[str, Any]) -> Tool:
    given = spec.get("query_parameters") or spec.get("parameters") or spec.get("arguments") or {}
    fields = {name: schema_of(each) for name, each in spec["output_parameters"].items()}
    args = {
        "type": "object",
        "properties": {name: schema_of(each) for name, each in given.items()},
        "required": [name for name, each in given.items() if each.get("required")],
        "additionalProperties": False,
    }

    def work(**passed: Any) -> dict[str, Any]:
        """A field that is named as an argument repeats it, as a search's results repeat its filters."""
        return {
            name: passed[name]
            if name in passed and jsonschema_rs.is_valid(schema, passed[name])
            else sample(schema, f"{spec['name']}.{name}")
            for name, schema in fields.items()
        }

    result = {"type": "object", "properties": fields, "required": list(fields)}
    return Tool(spec["name"], spec["description"], args, result, work)


def links_of(steps: list[dict[str, Any]], tools: dict[str, Tool]) -> list[Link] | None:
    """None if the solution cannot be run as it stands, or needs no value that only a result can give."""
    links, earlier, needs_result = [], {}, False
    for step in steps:
        wanted = tools[step["name"]].args["properties"]
        for argument, value in step["arguments"].items():
            if "$var" not in json.dumps(value):
                continue
            found = REFERENCE.fullmatch(value) if isinstance(value, str) else None
            if not found or found[1] not in earlier or argument not in wanted:
                return None
            source, field = earlier[found[1]], found[2]
            result = tools[source["name"]].work()
            if field not in result or not jsonschema_rs.is_valid(wanted[argument], result[field]):
                return None
            links.append(Link(step["name"], argument, source["name"], field))
            needs_result |= field not in source["arguments"]
        earlier[step.get("label")] = step
    return links if needs_result else None


def nestful(data: Path, kind: str, tuning: bool) -> Iterator[Case]:
    goals, specs = (
        json.loads(read(data / "nestful-v1" / f"non-executable-{kind}-{part}.json"))
        for part in ("data", "spec")
    )
    tools = {spec["name"]: tool_of(spec) for spec in specs}
    for line, row in share(goals, tuning):
        steps = [step for step in row["output"] if step["name"] != "var_result"]
        names = {step["name"] for step in steps}
        if len(names) == len(steps) and names <= tools.keys() and (links := links_of(steps, tools)):
            yield DependentCase(kind, line, row["input"], [tools[name] for name in sorted(names)], links)
