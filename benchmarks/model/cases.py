"""Cases from NESTFUL (IBM) and BFCL (the Gorilla project), both Apache-2.0, and what counts as right.

Counting a file's lines from 0, every fourth is for tuning prompts. The rest are held out.
"""

import json
import math
import operator
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

Call = tuple[str, dict[str, Any]]

ARITHMETIC = {
    "add": ("Add two numbers: a + b.", operator.add),
    "subtract": ("Subtract two numbers: a - b.", operator.sub),
    "multiply": ("Multiply two numbers: a * b.", operator.mul),
    "divide": ("Divide two numbers: a / b.", operator.truediv),
}
TWO_NUMBERS = {
    "type": "object",
    "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
BFCL_KINDS = ("multiple", "parallel_multiple", "irrelevance")
TYPES = {"dict": "object", "float": "number", "tuple": "array"}


@dataclass
class Tool:
    name: str
    description: str
    args: dict[str, Any]
    result: dict[str, Any] = field(default_factory=lambda: {"type": "string"})
    # BFCL's tools have no code.
    work: Callable[..., Any] = lambda **_: "done"


@dataclass
class Case:
    kind: str
    line: int
    goal: str
    tools: list[Tool]
    #: A number, or BFCL's calls with the values that each argument may have.
    truth: Any

    def is_right(self, ending: str, answer: Any, calls: list[Call]) -> bool:
        if self.kind == "arithmetic":
            given = last_number(answer)
            return given is not None and math.isclose(given, self.truth, rel_tol=1e-4, abs_tol=1e-9)
        if self.kind == "irrelevance":
            return not calls and ending in ("succeeded", "gave_up", "asked")
        distinct = [call for at, call in enumerate(calls) if call not in calls[:at]]
        return pair_off(distinct, self.truth)


def last_number(answer: Any) -> float | None:
    text = answer if isinstance(answer, str) else json.dumps(answer)
    numbers = re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def pair_off(calls: list[Call], wanted: list[dict[str, Any]]) -> bool:
    """Whether each call is one of those wanted, in any order, with none left over."""
    if len(calls) != len(wanted) or not calls:
        return len(calls) == len(wanted)
    (tool, args), *rest = calls
    return any(
        tool in one and fits(args, one[tool]) and pair_off(rest, wanted[:at] + wanted[at + 1 :])
        for at, one in enumerate(wanted)
    )


def fits(value: Any, wanted: Any) -> bool:
    """In an object, each key lists the values that it may have, with "" if it may be left out."""
    if isinstance(wanted, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= wanted.keys()
            and all(any(fits(value.get(key, ""), one) for one in listed(wanted[key])) for key in wanted)
        )
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(fits, value, wanted))
    if isinstance(wanted, str):
        return isinstance(value, str) and plain(value) == plain(wanted)
    return value == wanted and isinstance(value, bool) == isinstance(wanted, bool)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def plain(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower()


def json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    made = {key: value for key, value in schema.items() if key not in ("type", "optional")}
    if schema.get("type", "any") != "any":
        made["type"] = TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        made["properties"] = {name: json_schema(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        made["items"] = json_schema(schema["items"])
    return made


def rows(path: Path, tuning: bool) -> Iterator[tuple[int, Any]]:
    if not path.is_file():
        sys.exit(f"There is no {path}. The data folder must hold nestful-v2/ and bfcl/.")
    for line, text in enumerate(path.read_bytes().splitlines()):
        if (line % 4 == 0) == tuning:
            yield line, json.loads(text)


def arithmetic(data: Path, tuning: bool) -> Iterator[Case]:
    """The goals whose own solution uses only the four operations."""
    tools = [
        Tool(name, description, TWO_NUMBERS, {"type": "number"}, lambda a, b, work=work: work(a, b))
        for name, (description, work) in ARITHMETIC.items()
    ]
    for line, row in rows(data / "nestful-v2" / "plans.jsonl", tuning):
        if all(step["name"] in ARITHMETIC for step in row["output"]):
            yield Case("arithmetic", line, row["input"], tools, float(row["gold_answer"]))


def bfcl(data: Path, kind: str, tuning: bool) -> Iterator[Case]:
    name = f"BFCL_v4_{kind}.json"
    answers = [] if kind == "irrelevance" else rows(data / "bfcl" / "possible_answer" / name, tuning)
    truths = {row["id"]: row["ground_truth"] for _, row in answers}
    for line, row in rows(data / "bfcl" / name, tuning):
        tools = [
            Tool(
                tool["name"],
                tool["description"],
                json_schema(tool["parameters"]) | {"additionalProperties": False},
            )
            for tool in row["function"]
        ]
        goal = "\n".join(message["content"] for message in row["question"][0])
        yield Case(kind, line, goal, tools, [] if kind == "irrelevance" else truths[row["id"]])


def load(data: Path, count: int, tuning: bool) -> list[Case]:
    """The first `count` arithmetic goals, and as many of BFCL's, a third of each kind."""
    cases = list(islice(arithmetic(data, tuning), count))
    for kind in BFCL_KINDS:
        cases += islice(bfcl(data, kind, tuning), math.ceil(count / len(BFCL_KINDS)))
    return cases
