"""The validator on the gold plans of NESTFUL (IBM, Apache-2.0), some of which are faulty.

`expected` reads the raw data with none of planbus's code, and must agree with it on every plan.
"""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from planbus.plans.context import ValidationContext
from planbus.plans.parse import parse_plan
from planbus.plans.references import literal
from planbus.plans.validate import validate
from planbus_schemas.plans import Limits
from planbus_schemas.tools import ToolSpec

DATA = Path(__file__).parents[3] / "shared" / "data" / "nestful-v1"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the NESTFUL data is not here")

ANSWER = "var_result"
REFERENCE = re.compile(r"\$(var\d+)((?:\.[^$]+)?)\$")
TYPES = {
    **{name: name for name in ("string", "number", "integer", "boolean", "array", "object")},
    "float": "number",
    "date (yyyy-mm-dd)": "string",
}


@pytest.fixture(scope="module")
def cases():
    """Each gold plan's calls, with the specs of its own set by name."""
    found, spec_count = [], 0
    for name in ("executable", "non-executable-glaive", "non-executable-sgd"):
        specs = json.loads((DATA / f"{name}-spec.json").read_bytes())
        spec_count += len(specs)
        by_name = {spec["name"]: spec for spec in specs}
        tools = {tool.pool: tool for tool in map(to_tool, specs)}
        for case in json.loads((DATA / f"{name}-data.json").read_bytes()):
            plan, problems = parse_plan(to_plan(case), Limits())
            assert problems == []
            found.append(
                (case["output"], by_name, validate(plan, ValidationContext("default", tools, input={})))
            )
    assert (len(found), spec_count) == (300, 139)
    return found


def parameters(spec):
    groups = ("query_parameters", "path_parameters", "parameters", "arguments")
    return {name: described for group in groups for name, described in spec.get(group, {}).items()}


def declared_type(described):
    return TYPES.get(str(described if isinstance(described, str) else described.get("type")).lower())


def choices(described):
    listed = described.get("enum") or described.get("allowed_values")
    return listed if isinstance(listed, list) else None


def keys_of(path):
    return [int(index) if index else name for name, index in re.findall(r"\.([^.\[]+)|\[(\d+)\]", path)]


def to_schema(described):
    schema = {"type": declared_type(described)} if declared_type(described) else {}
    if isinstance(described, dict):
        if choices(described):
            schema["enum"] = choices(described)
        if "items" in described:
            schema["items"] = to_schema(described["items"])
        if "properties" in described:
            schema["properties"] = {name: to_schema(one) for name, one in described["properties"].items()}
    return schema


def to_tool(spec):
    args = to_schema({"type": "object", "properties": parameters(spec)})
    args["required"] = [name for name, described in parameters(spec).items() if described.get("required")]
    result = to_schema({"type": "object", "properties": spec["output_parameters"]})
    return ToolSpec(name=spec["name"], args={**args, "additionalProperties": False}, result=result)


def to_template(value):
    if isinstance(value, dict):
        return {name: to_template(member) for name, member in value.items()}
    if isinstance(value, list):
        return [to_template(member) for member in value]
    if not isinstance(value, str):
        return value
    return REFERENCE.sub(
        lambda found: "${" + found[1] + "".join(f"[{json.dumps(key)}]" for key in keys_of(found[2])) + "}",
        literal(value),
    )


def to_plan(case):
    *calls, answer = case["output"]
    assert answer["name"] == ANSWER
    steps = [
        {"id": one["label"], "tool": one["name"], "args": to_template(one["arguments"])} for one in calls
    ]
    return {"goal": case["input"], "steps": steps, "answer": to_template(answer["arguments"])}


def references(call):
    return REFERENCE.findall(json.dumps(call["arguments"]))


def described_at(spec, path):
    """What a spec says of a path into its output: {} if nothing, None if the path cannot exist."""
    described = {"type": "object", "properties": spec["output_parameters"]}
    for key in keys_of(path):
        if declared_type(described) not in (None, "array" if isinstance(key, int) else "object"):
            return None
        if isinstance(key, int):
            described = described.get("items", {})
        elif described.get("properties"):
            described = described["properties"].get(key)
            if described is None:
                return None
        else:
            described = {}
    return described


def argument_fault(value, described, outputs):
    wanted = declared_type(described)
    if isinstance(value, str) and (whole := REFERENCE.fullmatch(value)):
        given = declared_type(outputs.get(whole.groups()) or {})
        fits = None in (given, wanted) or given == wanted or {given, wanted} == {"integer", "number"}
        return None if fits else "reference of another type"
    given = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    if wanted not in (None, given[type(value)]) and (type(value), wanted) != (int, "number"):
        return (
            "formatted text for another type" if REFERENCE.search(str(value)) else "literal of another type"
        )
    if isinstance(described, dict) and choices(described) and value not in choices(described):
        same_type = any(type(choice) is type(value) for choice in choices(described))
        return "literal outside the allowed values" if same_type else "literal of another type"
    members = []
    if isinstance(value, list) and "items" in described:
        members = [(member, described["items"]) for member in value]
    if isinstance(value, dict):
        members = [
            (value[name], one) for name, one in described.get("properties", {}).items() if name in value
        ]
    return next(filter(None, (argument_fault(member, one, outputs) for member, one in members)), None)


def expected(calls, specs):
    """The faults of a gold plan, as (label, cause)."""
    labels = Counter(call["label"] for call in calls[:-1])
    producers = {call["label"]: specs.get(call["name"]) for call in calls[:-1] if labels[call["label"]] == 1}
    found = {(label, "repeated label") for label, count in labels.items() if count > 1}
    for call in calls:
        label, outputs = call.get("label"), {}
        for root, path in references(call):
            if root not in labels:
                found.add((label, "undefined label"))
            elif root == label:
                found.add((label, "own label"))
            elif producers.get(root):
                outputs[root, path] = described_at(producers[root], path)
                if outputs[root, path] is None:
                    found.add((label, "undeclared output"))
        if call["name"] in specs:
            taken = parameters(specs[call["name"]])
            for name, value in call["arguments"].items():
                cause = (
                    argument_fault(value, taken[name], outputs) if name in taken else "undeclared argument"
                )
                found |= {(label, cause)} if cause else set()
            if any(one.get("required") and name not in call["arguments"] for name, one in taken.items()):
                found.add((label, "missing argument"))
        elif call["name"] != ANSWER:
            found.add((label, "unknown tool"))
    return found


KINDS = {
    "unknown tool": "unknown_tool",
    "repeated label": "repeated_id",
    "undefined label": "unknown_step",
    "own label": "self_reference",
    "undeclared output": "bad_path",
    "undeclared argument": "unknown_argument",
    "missing argument": "missing_argument",
    "reference of another type": "wrong_type",
    "formatted text for another type": "wrong_type",
    "literal of another type": "wrong_type",
    "literal outside the allowed values": "bad_argument",
}


def test_the_known_faulty_plans_are_found(cases):
    plans = Counter(kind for _, _, problems in cases for kind in {problem.kind for problem in problems})
    assert (plans["unknown_tool"], plans["repeated_id"], plans["unknown_step"]) == (10, 4, 6)


def test_the_raw_data_explains_every_problem_and_shows_no_other(cases):
    for calls, specs, problems in cases:
        wanted = {(label, KINDS[cause]) for label, cause in expected(calls, specs)}
        found = {(problem.step, problem.kind) for problem in problems}
        assert found == wanted, calls


def test_rejected_plans_by_cause(cases):
    causes = Counter(
        cause for calls, specs, _ in cases for cause in {one for _, one in expected(calls, specs)}
    )
    assert sum(bool(problems) for _, _, problems in cases) == 138
    assert causes == {
        "unknown tool": 10,
        "repeated label": 4,
        "undefined label": 6,
        "own label": 3,
        "undeclared output": 28,
        "undeclared argument": 33,
        "missing argument": 20,
        "reference of another type": 41,
        "literal of another type": 30,
        "literal outside the allowed values": 4,
        "formatted text for another type": 2,
    }
