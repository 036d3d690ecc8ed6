"""Runs a LangChain tool in an executor, apart from its agent's graph."""

from dataclasses import replace
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, Tool, ToolException
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command
from pydantic import BaseModel, ValidationError

from planbus.adapters.base import AgentTool, CallOutcome, Execution
from planbus.adapters.langchain_saver import Saver, dump, load
from planbus.adapters.tools import NoMessages
from planbus.adapters.usage import Meter, Tokens
from planbus.app.context import SyncContext
from planbus.app.function import plain
from planbus.common.json_values import as_text
from planbus.common.serialize.encoder import describe_errors

Graph = CompiledStateGraph[Any, Any, Any, Any]


class Metering(BaseCallbackHandler):
    """Meters the model calls."""

    raise_error = run_inline = True

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **more: Any) -> None:
        about = more.get("metadata") or {}
        self._meter.begin(run_id, about.get("ls_provider", ""), about.get("ls_model_name") or "unknown")

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if (message := getattr(response.generations[0][0], "message", None)) is None:
            return
        usage = message.usage_metadata or {}
        cached = usage.get("input_token_details", {})
        counts = usage.get("input_tokens"), usage.get("output_tokens")
        tokens = Tokens(
            *(each or 0 for each in (*counts, cached.get("cache_read"), cached.get("cache_creation")))
        )
        self._meter.end(run_id, tokens, message.response_metadata.get("model_name"))


def agent_tool(graph: Graph, tool: BaseTool, *, needs_approval: bool) -> AgentTool:
    def validated(args: dict[str, Any]) -> dict[str, Any]:
        return dict(plain(model.model_validate(args))) if (model := _args_model(tool)) else args

    async def run(call: Execution) -> CallOutcome:
        try:
            validated(call.args)
        except ValidationError as error:
            return CallOutcome("invalid", describe_errors(error))
        try:
            result = await _run_alone(graph, tool, call)
        except ToolException as error:
            return CallOutcome("failed", str(error))
        if isinstance(result, ToolMessage) and result.status == "error":
            return CallOutcome("failed", as_text(result.content))
        if isinstance(result, ToolMessage):
            return CallOutcome("result", result.content, None if result.artifact is None else dump(result))
        updates = (
            getattr(each, "update", None) for each in (result if isinstance(result, list) else [result])
        )
        messages = [it for each in updates if isinstance(each, dict) for it in each.get("messages", ())]
        own = (each.content for each in messages if isinstance(each, ToolMessage))
        return CallOutcome("result", next(own, None), dump(result))

    return AgentTool(tool.name, tool.description, _schema(tool), run, validated, tool, needs_approval)


async def _run_alone(graph: Graph, tool: BaseTool, call: Execution) -> Any:
    """In a graph of one node, which gives the tool its runtime. An `interrupt` in it becomes a question."""
    state = {name: load(value) for name, value in (call.state or {}).items()} | {"messages": NoMessages()}
    results: list[Any] = []

    async def keep(request: Any, execute: Any) -> Any:
        request = request.override(state=state)
        results.append(await execute(replace(request, runtime=replace(request.runtime, state=state))))
        return ToolMessage("", tool_call_id=call.id)

    builder = StateGraph(MessagesState, graph.context_schema)
    builder.add_node("tools", ToolNode([tool], awrap_tool_call=keep, handle_tool_errors=False))
    alone = builder.add_edge(START, "tools").compile(Saver(), store=graph.store).with_config(graph.config)
    config: RunnableConfig = {"configurable": {"thread_id": call.thread}, "callbacks": [Metering(call.meter)]}
    given: Any = {
        "messages": [AIMessage("", tool_calls=[{"name": tool.name, "args": call.args, "id": call.id}])]
    }
    while stops := (await alone.ainvoke(given, config, context=call.deps)).get("__interrupt__"):
        given = Command(resume={stops[0].id: SyncContext(call.scope).ask(as_text(plain(stops[0].value)))})
    return results[0]


def _args_model(tool: BaseTool) -> type[BaseModel] | None:
    """A `Tool` with no schema takes one string, and its `tool_call_schema` is not what it is called with."""
    schema = None if isinstance(tool, Tool) and not tool.args_schema else tool.tool_call_schema
    return schema if isinstance(schema, type) and issubclass(schema, BaseModel) else None


def _schema(tool: BaseTool) -> dict[str, Any]:
    if tool.args_schema and (model := _args_model(tool)):
        return model.model_json_schema()
    return dict(convert_to_openai_tool(tool)["function"].get("parameters", {}))
