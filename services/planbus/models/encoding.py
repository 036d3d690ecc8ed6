"""Converts a prompt to pydantic-ai's messages, and its response to text and calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import count
from typing import Any

from pydantic_ai import messages as m
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from planbus.common.json_values import compact
from planbus.common.jsonschema.keywords import as_field
from planbus.common.model_spec import OutputMode
from planbus.common.text import sendable
from planbus.models.chat import Exchange, FunctionCall, Prompt, Turn
from planbus.models.quoting import paragraphs
from planbus.models.text_calls import as_messages, instructions_for

_REPLY = "reply"


@dataclass(frozen=True)
class Request:
    messages: list[m.ModelMessage]
    parameters: ModelRequestParameters
    #: The reply's schema was put inside an object.
    boxed: bool = False

    def decode(self, response: m.ModelResponse) -> tuple[str, tuple[FunctionCall, ...]]:
        text = "".join(part.content for part in response.parts if isinstance(part, m.TextPart))
        calls = tuple(
            FunctionCall(sendable(part.tool_name), sendable(_arguments(part)))
            for part in response.parts
            if isinstance(part, m.ToolCallPart)
        )
        if self.parameters.output_tools:
            text, calls = next((call.arguments for call in calls if call.name == _REPLY), text), ()
        return sendable(_unboxed(text) if self.boxed else text), calls


def encode(prompt: Prompt, output: OutputMode, *, hosted: bool) -> Request:
    """No schema is strict, since that would make every optional key required."""
    if prompt.functions and output == "text":
        turns: list[Turn] = [*as_messages(prompt.turns)]
        messages = _messages(replace(prompt, turns=turns), instructions_for(prompt.functions))
        return Request(messages, ModelRequestParameters())
    if (schema := prompt.schema) is None:
        tools = [
            ToolDefinition(
                name=it.name, description=it.description, parameters_json_schema=it.parameters, strict=False
            )
            for it in prompt.functions
        ]
        return Request(_messages(prompt), ModelRequestParameters(function_tools=tools))
    boxed = (output == "tool" or (output == "schema" and hosted)) and not _is_plain_object(schema)
    rule = f"Reply with JSON alone, which fits this JSON Schema:\n{compact(schema)}"
    messages = _messages(prompt, rule if output in ("json", "text") else "")
    # Hosted providers want one object at the top of a schema.
    return Request(messages, _json_output(as_field(_REPLY, schema) if boxed else schema, output), boxed)


def _messages(prompt: Prompt, rule: str = "") -> list[m.ModelMessage]:
    today = f"Today is {date.today():%A %Y-%m-%d}." * prompt.dated
    system = paragraphs([prompt.system, rule, today]) or None
    # Nine letters and digits, which is all that Mistral takes.
    ids = (f"call{number:05}" for number in count(1))
    messages: list[m.ModelMessage] = []
    for turn in prompt.turns:
        if isinstance(turn, Exchange):
            messages += _exchange(turn, [next(ids) for _ in turn.calls], system)
        elif turn.role == "user":
            messages.append(m.ModelRequest([m.UserPromptPart(turn.content)], instructions=system))
        else:
            messages.append(m.ModelResponse([m.TextPart(turn.content)]))
    return messages


def _exchange(turn: Exchange, ids: Sequence[str], system: str | None) -> list[m.ModelMessage]:
    each = list(zip(turn.calls, turn.results, ids, strict=True))
    calls = [m.ToolCallPart(call.name, call.arguments, key) for call, _, key in each]
    results = [m.ToolReturnPart(call.name, result, key) for call, result, key in each]
    return [m.ModelResponse(calls), m.ModelRequest(results, instructions=system)]


def _json_output(schema: dict[str, Any], output: OutputMode) -> ModelRequestParameters:
    if output == "text":
        return ModelRequestParameters()
    if output == "tool":
        tool = ToolDefinition(
            name=_REPLY,
            description="Always give your whole reply by calling this, once.",
            parameters_json_schema=schema,
            kind="output",
            strict=False,
        )
        return ModelRequestParameters(output_mode="tool", output_tools=[tool], allow_text_output=False)
    return ModelRequestParameters(
        output_mode="native" if output == "schema" else "prompted",
        output_object=OutputObjectDefinition(schema, name=_REPLY, strict=False),
        prompted_output_template=False,
    )


def _arguments(part: m.ToolCallPart) -> str:
    return part.args if isinstance(part.args, str) else json.dumps(part.args or {}, ensure_ascii=False)


def _is_plain_object(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "object" and not schema.keys() & {"anyOf", "oneOf", "allOf"}


def _unboxed(text: str) -> str:
    try:
        box = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if not isinstance(box, dict) or box.keys() != {_REPLY}:
        return text
    return json.dumps(box[_REPLY], ensure_ascii=False)
