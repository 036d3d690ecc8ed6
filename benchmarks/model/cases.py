"""Cases from BFCL (the Gorilla project, Apache-2.0), and what counts as right.

Counting a file's lines from 0, every fourth is for tuning prompts. The rest are held out.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Call = tuple[str, dict[str, Any]]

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
    #: BFCL's calls, with the values that each argument may have.
    truth: Any

    @property
    def group(self) -> str:
        return "BFCL" if self.kind in BFCL_KINDS else "NESTFUL"

    def is_right(self, ending: str, calls: list[Call]) -> bool:
        if self.kind == "irrelevance":
            return not calls and ending in ("succeeded", "gave_up", "asked")
        return self.are_wanted([call for at, call in enumerate(calls) if call not in calls[:at]])

    def are_wanted(self, calls: list[Call]) -> bool:
        return pair_off(calls, self.truth)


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


def read(path: Path) -> bytes:
    if not path.is_file():
        sys.exit(f"There is no {path}. The data folder must hold nestful-v1/ and bfcl/.")
    return path.read_bytes()


def share(every: Iterable[Any], tuning: bool) -> Iterator[tuple[int, Any]]:
    return ((line, row) for line, row in enumerate(every) if (line % 4 == 0) == tuning)


def rows(path: Path, tuning: bool) -> Iterator[tuple[int, Any]]:
    return share(map(json.loads, read(path).splitlines()), tuning)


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
