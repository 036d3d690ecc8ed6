"""Runs a tool of the OpenAI Agents SDK in an executor, apart from its agent."""

import inspect
from contextlib import suppress
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    RunConfig,
    ToolErrorFormatterArgs,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
    Usage,
)
from agents.function_schema import FuncSchema, function_schema
from agents.models import get_default_model
from agents.tool_context import ToolContext
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from planbus.adapters.base import (
    AgentTool,
    CallOutcome,
    Execution,
)
from planbus.adapters.tools import NoMessages
from planbus.adapters.usage import Tokens
from planbus.app.function import plain
from planbus.common.json_values import check_json, compact
from planbus.common.serialize.encoder import describe_errors

_RICH = (ToolOutputText, ToolOutputImage, ToolOutputFileContent)


def agent_tool(agent: Agent[Any], tool: FunctionTool) -> AgentTool:
    async def run(call: Execution) -> CallOutcome:
        errors: list[BaseException] = []

        def keep(failure: ToolErrorFormatterArgs[Any]) -> None:
            """By default the SDK makes text of an exception, and a crash would pass for a result."""
            errors.extend([failure.error] if failure.error and failure.call_id == call.id else [])

        arguments, config = compact(call.args), RunConfig(tool_error_formatter=keep)
        ctx = ToolContext(call.deps, Usage(), tool.name, call.id, arguments, agent=agent, run_config=config)
        ctx.turn_input = NoMessages()  # type: ignore[assignment]
        try:
            validated(call.args)
        except ValidationError as error:
            return CallOutcome("invalid", describe_errors(error))
        try:
            value = await tool.on_invoke_tool(ctx, arguments)
        finally:
            if ctx.usage.requests:
                call.meter.add(model_name(agent), tokens_of(ctx.usage))
        if errors:
            raise errors[0]
        parts = [it for it in (value if isinstance(value, list | tuple) else [value]) if type(it) is not dict]
        is_rich = bool(parts) and all(isinstance(each, _RICH) for each in parts)
        if is_rich or tool.output_json_schema:
            return CallOutcome("result", to_jsonable_python(value, exclude_none=is_rich))
        if not check_json(value, nesting=64):
            return CallOutcome("result", value)
        # The model is given the `str` of any other value.
        return CallOutcome("result", str(value), _as_declared(value, signature) if call.state else None)

    signature = signature_of(tool)
    model = signature.params_pydantic_model if signature else None

    def validated(args: dict[str, Any]) -> dict[str, Any]:
        return dict(plain(model.model_validate_json(compact(args)))) if model else args

    return AgentTool(
        name=tool.name,
        description=tool.description,
        # A strict schema requires even the arguments that have defaults, and not every model keeps to it.
        schema=model.model_json_schema() if model else tool.params_json_schema,
        run=run,
        validated=validated,
        source=tool,
        needs_approval=tool.needs_approval is not False,
        timeout=tool.timeout_seconds,
    )


def signature_of(tool: FunctionTool) -> FuncSchema | None:
    if (function := getattr(tool, "__wrapped__", None)) is None:
        return None
    function = function if inspect.isroutine(function) else function.__call__
    return function_schema(function, strict_json_schema=False)


def _as_declared(value: Any, signature: FuncSchema | None) -> str | None:
    """A result as JSON, if the function's return annotation reads that back as it was."""
    if signature:
        # The call has been made, so no fault in a serialiser may fail it.
        with suppress(Exception):
            kind = TypeAdapter(signature.return_annotation)
            text = kind.dump_json(value, by_alias=True, warnings=False).decode()
            return text if kind.validate_json(text) == value else None
    return None


def model_name(agent: Agent[Any]) -> str:
    model = agent.model or get_default_model()
    name = model if isinstance(model, str) else getattr(model, "model", type(model).__name__)
    return str(name).rpartition("/")[2]


def tokens_of(usage: Usage) -> Tokens:
    return Tokens(usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens or 0)
