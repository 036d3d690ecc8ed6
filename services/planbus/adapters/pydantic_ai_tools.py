"""Runs a pydantic-ai tool in an executor, apart from its agent."""

from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolFailed,
    ToolReturn,
    UserError,
)
from pydantic_ai import messages as m
from pydantic_ai.models import infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.toolsets import (
    ApprovalRequiredToolset,
    CombinedToolset,
    WrapperToolset,
)
from pydantic_ai.usage import RequestUsage, RunUsage
from pydantic_core import to_jsonable_python

from planbus.adapters.base import AgentTool, CallOutcome, Execution
from planbus.adapters.tools import NoMessages
from planbus.adapters.usage import Tokens
from planbus.app.function import plain
from planbus.common.json_values import compact
from planbus.common.serialize.encoder import describe_errors

TOOL_RETURN = TypeAdapter(ToolReturn[Any])


def validate_args(
    tool: Tool[Any], args: dict[str, Any], ctx: RunContext[Any] | None = None
) -> dict[str, Any]:
    context = ctx.validation_context if ctx else None
    validated: dict[str, Any] = tool.function_schema.validator.validate_json(compact(args), context=context)
    return validated


def args_as_json(tool: Tool[Any], validated: dict[str, Any]) -> dict[str, Any]:
    single = tool.function_schema.single_arg_name
    args: dict[str, Any] = plain(validated[single] if single else validated)
    return args


def agent_tool(agent: Agent[Any, Any], toolset: FunctionToolset[Any], tool: Tool[Any]) -> AgentTool:
    async def run(call: Execution) -> CallOutcome:
        model: Any = agent.model or "test"
        # An executor may lack the provider's key, and few tools use the model.
        with suppress(UserError):
            model = infer_model(model)
        ctx = RunContext(
            deps=call.deps,
            model=model,
            usage=RunUsage(),
            agent=agent,
            tool_name=tool.name,
            tool_call_id=call.id,
            tool_call_approved=call.reviewed,
            conversation_id=call.thread,
            **(call.state or {}),
        )
        ctx.messages = ctx.prompt = NoMessages()  # type: ignore[assignment]
        try:
            args = validate_args(tool, call.args, ctx)
        except ValidationError as error:
            return CallOutcome("invalid", describe_errors(error))
        try:
            value = await tool.function_schema.call(args, ctx)
        except ModelRetry as error:
            return CallOutcome("invalid", error.message)
        except ToolFailed as error:
            return CallOutcome("failed", error.message)
        except (ApprovalRequired, CallDeferred) as error:
            return CallOutcome("failed", f"the tool raised {type(error).__name__}, and cannot be resumed")
        finally:
            if ctx.usage.requests:
                call.meter.add(model_name(model), tokens_of(ctx.usage))
        if not (isinstance(value, ToolReturn) or _has_files(value)):
            # As pydantic-ai writes it for the model.
            data = to_jsonable_python(value, by_alias=True, bytes_mode="base64", inf_nan_mode="null")
            return CallOutcome("result", data)
        rich = value if isinstance(value, ToolReturn) else ToolReturn(value)
        data = TOOL_RETURN.dump_python(rich, mode="json", by_alias=True)
        return CallOutcome("result", data["return_value"], data)

    return AgentTool(
        name=tool.name,
        description=tool.description or "",
        schema=tool.function_schema.json_schema,
        run=run,
        validated=lambda args: args_as_json(tool, validate_args(tool, args)),
        source=tool.function,
        needs_approval=tool.requires_approval or id(toolset) in _under_approval(agent),
        sequential=tool.sequential,
        timeout=tool.timeout or toolset.timeout,
    )


def _has_files(value: Any) -> bool:
    return any(map(m.is_multi_modal_content, value if isinstance(value, list) else [value]))


def _under_approval(agent: Agent[Any, Any]) -> set[int]:
    """The ids of the toolsets that lie within an `approval_required()`."""
    found: set[int] = set()
    pending = list(agent.toolsets)
    for toolset in pending:
        if isinstance(toolset, ApprovalRequiredToolset):
            toolset.apply(lambda leaf: found.add(id(leaf)))
        pending += [toolset.wrapped] if isinstance(toolset, WrapperToolset) else []
        pending += toolset.toolsets if isinstance(toolset, CombinedToolset) else []
    return found


def model_name(model: Any) -> str:
    if isinstance(model, FallbackModel):
        return model_name(model.models[0])
    return model.partition(":")[2] if isinstance(model, str) else str(model.model_name)


def tokens_of(usage: RequestUsage | RunUsage) -> Tokens:
    return Tokens(usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens)
