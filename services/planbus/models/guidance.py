"""A user's instructions and examples for a model planner, from Python or from a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from planbus.common.documents import read_document
from planbus.common.files import file_name, read_text, unreadable
from planbus.common.text import listing, preview, printable, suggest
from planbus.plans.parse import parse_plan, plan_data
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Answer, Ask, GiveUp
from planbus_schemas.plans import Limits, Plan

MEMORY_TOKENS = 6_000
TOOL_TOKENS = 6_000

_MAX_LENGTH = 200_000
_MAX_EXAMPLES = 100
_SETTINGS = ("instructions", "examples", "memory_tokens", "tool_tokens", "planning")
_REPLIES = ("plan", "answer", "ask", "give_up")


Planning = Literal["auto", "ahead", "stepwise"]


@dataclass(frozen=True)
class Example:
    goal: str
    input: dict[str, Any]
    results: dict[str, Any]
    reply: Plan | Answer | Ask | GiveUp

    @property
    def tools(self) -> set[str]:
        return (
            {step.tool for step in self.reply.steps if step.tool} if isinstance(self.reply, Plan) else set()
        )


@dataclass(frozen=True)
class Guidance:
    instructions: str = ""
    examples: tuple[Example, ...] = ()
    memory_tokens: int = MEMORY_TOKENS
    tool_tokens: int = TOOL_TOKENS
    planning: Planning = "auto"


def guidance_of(
    instructions: Any = "",
    examples: Any = (),
    memory_tokens: Any = MEMORY_TOKENS,
    tool_tokens: Any = TOOL_TOKENS,
    planning: Any = "auto",
) -> Guidance:
    if planning not in get_args(Planning):
        raise BadInput(f'planning must be "auto", "ahead" or "stepwise", not {preview(planning, 60)}.')
    if not isinstance(instructions, str) or len(instructions) > _MAX_LENGTH:
        raise BadInput(
            f"instructions must be text of at most {_MAX_LENGTH:,} characters, not {preview(instructions)}."
        )
    if not isinstance(examples, list | tuple) or len(examples) > _MAX_EXAMPLES:
        raise BadInput(f"examples must be a list of at most {_MAX_EXAMPLES}, not {preview(examples, 60)}.")
    for name, tokens in (("memory_tokens", memory_tokens), ("tool_tokens", tool_tokens)):
        if type(tokens) is not int or not 500 <= tokens <= 2_000_000:
            raise BadInput(f"{name} must be a whole number from 500 to 2,000,000, not {preview(tokens, 60)}.")
    read = []
    for number, example in enumerate(examples, 1):
        try:
            read.append(_example(example))
        except BadInput as error:
            raise BadInput(f"example {number}: {error}") from None
    return Guidance(instructions.strip(), tuple(read), memory_tokens, tool_tokens, planning)


def _example(given: Any) -> Example:
    if not isinstance(given, Mapping):
        raise BadInput(f'it must be an object such as {{"goal": …, "plan": …}}, not {preview(given, 60)}.')
    given = plan_data(given)
    _refuse_unknown(given, ("goal", "input", "results", *_REPLIES))
    kinds = [kind for kind in _REPLIES if kind in given]
    if not isinstance(given.get("goal"), str) or len(kinds) != 1:
        raise BadInput(f'it needs a "goal" as text, and exactly one of {listing(_REPLIES)}.')
    for key in ("input", "results"):
        if not isinstance(given.get(key, {}), dict):
            raise BadInput(f'"{key}" must be an object, not {preview(given[key], 60)}.')
    example = partial(Example, given["goal"], given.get("input", {}), given.get("results", {}))
    kind, reply = kinds[0], given[kinds[0]]
    if kind == "plan":
        plan, problems = parse_plan(reply, Limits(plan_bytes=_MAX_LENGTH))
        if problems or plan is None:
            raise BadInput(" ".join(map(str, problems[:5])))
        return example(plan)
    if kind == "answer":
        if not given.get("results"):
            raise BadInput('an answer needs the "results" that it rests on, by step id.')
        return example(Answer(reply))
    if not isinstance(reply, str):
        raise BadInput(f'"{kind}" must be text, not {preview(reply, 60)}.')
    return example(Ask(reply) if kind == "ask" else GiveUp(reply))


def _refuse_unknown(given: Mapping[str, Any], known: Sequence[str]) -> None:
    for key in given:
        if key not in known:
            hint = suggest(key, known) or f" Use {listing(known)}."
            raise BadInput(f"there is no key {preview(key)}.{hint}")


def read_guidance(path: Path | str) -> dict[str, Any]:
    """Keyword arguments for `ModelPlanner`. A file that is not named as YAML or JSON is all instructions."""
    path = Path(path)
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        given = read_document(path, "instructions")
    # A character takes up to four bytes.
    elif text := read_text(path, "instructions", max_bytes=4 * _MAX_LENGTH + 4).strip():
        given = {"instructions": text}
    else:
        raise unreadable(file_name(path, "instructions"), "the file is empty. Write the instructions in it.")
    try:
        if not isinstance(given, dict):
            raise BadInput(
                'it must be an object with "instructions" or "examples". Name plain text .md or .txt.'
            )
        _refuse_unknown(given, _SETTINGS)
        given = {key: value for key, value in given.items() if value is not None}
        guidance_of(**given)
    except BadInput as error:
        raise BadInput(f"Cannot use the instructions {printable(str(path), 500)}: {error}") from None
    return given
