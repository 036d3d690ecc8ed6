"""LangChain's `create_agent`. Each call is an `interrupt`, and the graph goes on from its checkpoint.

A compiled graph takes no more middleware. So its tools are replaced where they are, by stand-ins that act as
the originals in any run but ours. Its middleware stays around them, in the planner.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal
from uuid import UUID

from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.channels import UntrackedValue
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command, Interrupt, interrupt

from planbus.adapters.base import Adapter, CallOutcome, Effects, Stop, ToolCall, Turn
from planbus.adapters.discovery import closure_of, referred_to
from planbus.adapters.langchain_saver import Saver, dump, load
from planbus.adapters.langchain_tools import Graph, Metering, agent_tool
from planbus.common.json_values import check_json
from planbus.models.chat import ModelError
from planbus_schemas.errors import BadInput

_AFTER = ("after_model", "aafter_model", "after_agent", "aafter_agent")
_CALL = "planbus.call"
_TURN: ContextVar[Turn | None] = ContextVar("planbus.turn", default=None)
#: For the tool node that is running: its namespace, and the interrupts that stand-ins have raised within it.
_RAISED: ContextVar[tuple[str, dict[str, Interrupt]] | None] = ContextVar("planbus.raised", default=None)
#: What the tool node needs to know of a tool.
_SHARED = {"name", "description", "return_direct", "response_format", "metadata", "tags", "extras"}


class _StandIn(BaseTool):
    original: BaseTool

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.original.get_input_schema(config)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return self._outcome(input) if _TURN.get() else self.original.invoke(input, config, **options)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return self._outcome(input) if _TURN.get() else await self.original.ainvoke(input, config, **options)

    def _run(self, *args: Any, **options: Any) -> Any:
        raise ModelError(f'"{self.name}" was run from outside the agent\'s tool node.', final=True)

    def _outcome(self, call: dict[str, Any]) -> Any:
        injected = self.get_input_schema().model_fields.keys() - self.original.args.keys()
        injected = injected if isinstance(self.original.args_schema, type | None) else set()
        args = {k: v for k, v in call["args"].items() if k not in injected and not isinstance(v, ToolRuntime)}
        # Only a tool that takes something of the graph's is sent the state of its namespace.
        namespace = get_config()["configurable"]["checkpoint_ns"].rpartition("|")[0]
        wanted = [call["id"], self.name, args, namespace if len(args) < len(call["args"]) else None]
        with _noting_interrupts():
            key, *parts = interrupt({_CALL: wanted})[_CALL]
        # Middleware that tries a call again is given each earlier outcome again first.
        outcome = (
            turn.take(key)
            if (turn := _TURN.get()) and key in turn.outcomes and turn.outcomes[key] == CallOutcome(*parts)
            else CallOutcome(*parts)
        )
        if outcome.extra is not None:
            return load(outcome.extra)
        status = "success" if outcome.kind == "result" else "error"
        return ToolMessage(outcome.value, tool_call_id=call["id"], name=self.name, status=status)


class _ToolNode(Runnable[Any, Any]):
    """Raises a call's interrupt again, where an `except Exception` has taken it for the tool's failure."""

    def __init__(self, original: Runnable[Any, Any]) -> None:
        self.original = original

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        with _interruptible():
            return self.original.invoke(input, config, **options)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        with _interruptible():
            return await self.original.ainvoke(input, config, **options)


@contextmanager
def _interruptible() -> Iterator[None]:
    if not _TURN.get():
        yield
        return
    namespace, raised = get_config()["configurable"]["checkpoint_ns"], dict[str, Interrupt]()
    if (caller := _RAISED.get()) and not namespace.startswith(f"{caller[0]}|"):
        raise ModelError(
            "A sub-agent keeps its own checkpoints, so it cannot wait for a call. Give it no thread_id and "
            'no checkpointer, or name the tool that runs it "irreversible".',
            final=True,
        )
    with _noting_interrupts():
        token = _RAISED.set((namespace, raised))
        try:
            with _noting_interrupts():
                yield
        except Exception:
            if not raised:
                raise
        finally:
            _RAISED.reset(token)
        if raised:
            raise GraphInterrupt(tuple(raised.values()))


@contextmanager
def _noting_interrupts() -> Iterator[None]:
    try:
        yield
    except GraphInterrupt as error:
        if node := _RAISED.get():
            for each in error.args[0]:
                node[1].setdefault(each.id, each)
        raise


class _RunValue(UntrackedValue[Any]):
    """Lasts for one `invoke`, as the count of a `run_limit` does. Each turn is one, so it is saved."""

    def checkpoint(self) -> Any:
        return self.value if _TURN.get() and not check_json(self.value, nesting=64) else super().checkpoint()

    def from_checkpoint(self, checkpoint: Any) -> "_RunValue":
        channel = super().from_checkpoint(checkpoint)
        channel.update([] if check_json(checkpoint, nesting=64) else [checkpoint])
        return channel


class LangChainAdapter(Adapter):
    framework = "langchain"

    def __init__(self, agent: Any, effects: Effects) -> None:
        if not _is_agent(agent):
            raise BadInput("Of LangGraph's graphs, app.agent takes only what create_agent returns.")
        self._graph: Graph = agent
        self._effects = effects
        self.deps_type = agent.context_schema
        self.tools = []
        self._graphs: list[Graph] = []
        self._middleware: list[Any] = []
        self._delegating: list[str] = []
        self._add(agent)
        others = [it for it in self._middleware if not isinstance(it, HumanInTheLoopMiddleware)]
        self.screens_results = any(_has(it, "wrap_tool_call") or _has(it, "awrap_tool_call") for it in others)
        #: Middleware may yet change or stop what the model has written.
        self._screens_text = any(_has(it, hook) for it in others for hook in _AFTER)

    def _add(self, graph: Graph) -> None:
        if any(graph is each for each in self._graphs):
            return
        self._graphs.append(graph)
        if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
            raise BadInput("The agent has interrupt_before or interrupt_after. Leave those to a policy.")
        nodes: dict[str, Any] = {name: spec.runnable for name, spec in graph.builder.nodes.items()}
        for name in _hosted_tools(nodes["model"]):
            self._effects.require(name, "a provider's own tool")
        self._middleware += (middleware := _middleware_in(nodes))
        approved = {
            n for it in middleware if isinstance(it, HumanInTheLoopMiddleware) for n in it.interrupt_on
        }
        tools = nodes["tools"].tools_by_name if "tools" in nodes else {}
        if (node := graph.nodes.get("tools")) and not isinstance(node.bound, _ToolNode):
            graph.nodes["tools"] = node.copy({"bound": _ToolNode(node.bound)})
        for name, channel in graph.channels.items():
            if type(channel) is UntrackedValue:
                graph.channels[name] = kept = _RunValue(channel.typ, channel.guard)
                kept.key = name
        for name, tool in tools.items():
            tool = tool.original if isinstance(tool, _StandIn) else tool
            made = agent_tool(graph, tool, needs_approval=name in approved)
            functions = [getattr(tool, each, None) for each in ("func", "coroutine", "_run", "_arun")]
            graphs = referred_to(functions, CompiledStateGraph)
            others = [it for it in graphs if "tools" in it.nodes and it is not graph]
            if others and self._effects.delegates(made, functions):
                for other in others:
                    if not _is_agent(other):
                        raise BadInput(
                            f'"{name}" runs a graph that create_agent did not make. Name it "write".'
                        )
                    if isinstance(other.checkpointer, bool):
                        raise BadInput(
                            f'"{name}" runs an agent with checkpointer={other.checkpointer}, which cannot be '
                            'resumed. Leave that out, or name the tool "irreversible".'
                        )
                    self._add(other)
                self._delegating.append(name)
            else:
                self.tools.append(made)
                shared = {field: getattr(tool, field) for field in _SHARED}
                tools[name] = _StandIn(original=tool, args_schema=tool.args_schema, **shared)

    async def advance(self, turn: Turn) -> Stop:
        state = turn.state if turn.resumes else turn.state and self._lasting(turn.state[""])
        saver = Saver(state, turn.messages)
        graph = self._graph.copy({"checkpointer": saver})
        given: Any = Command(resume={key: {_CALL: [key, *each]} for key, each in turn.outcomes.items()})
        if not turn.resumes:
            new = [HumanMessage(turn.prompt)] if turn.prompt else []
            given = {"messages": new if state else [*load(turn.messages), *new]}
        token = _TURN.set(turn)
        try:
            while True:
                values, stops = await self._run(graph, given, turn)
                approvals = {each.id: _approval(each.value) for each in stops if not _is_call(each.value)}
                if not approvals:
                    break
                given = Command(resume=approvals)
        finally:
            _TURN.reset(token)
        state, messages = saver.saved()
        if calls := [ToolCall(each.id, *each.value[_CALL]) for each in stops]:
            calls = [each._replace(state=_own_fields(state.get(each.state))) for each in calls]
            return Stop(messages, state, calls)
        output = values.get("structured_response")
        return Stop(
            messages, {"": state[""]}, output=str(values["messages"][-1].text) if output is None else output
        )

    def _lasting(self, saved: dict[str, Any]) -> dict[str, Any]:
        """What a new message finds of the agent's state."""
        channels = self._graph.channels
        values = {k: v for k, v in saved["values"].items() if not isinstance(channels.get(k), _RunValue)}
        return {"": saved | {"values": values, "writes": {}}}

    async def _run(self, graph: Graph, given: Any, turn: Turn) -> tuple[dict[str, Any], list[Any]]:
        guard = _Guard(turn, self._delegating)
        config: RunnableConfig = {"configurable": {"thread_id": turn.thread}, "callbacks": [guard]}
        sink = None if self._screens_text else turn.sink
        modes: Any = ["values", "updates", *["messages"] * bool(sink)]
        # With "exit", a sub-agent that has finished is not saved, and runs again when its caller is resumed.
        options: dict[str, Any] = {"context": turn.deps, "stream_mode": modes, "durability": "sync"}
        values: dict[str, Any] = {}
        stops: dict[str, Any] = {}
        replies: list[str | None] = []

        def take(mode: str, data: Any) -> None:
            if mode == "values":
                values.update(data)
            elif mode == "updates":
                stops.update({each.id: each for each in data.get("__interrupt__", ())})
            elif sink and isinstance(data[0], AIMessageChunk) and data[1].get("langgraph_node") == "model":
                if data[0].id not in replies:
                    replies.append(data[0].id)
                    sink.reset()
                sink.write(str(data[0].text))

        def run_here() -> None:
            for each in graph.stream(given, config, **options):
                take(*each)

        # LangChain runs a hook that wraps a call only in the way that it was written.
        if any(_is_sync_only(each) for each in self._middleware):
            await asyncio.to_thread(run_here)
        else:
            async for each in graph.astream(given, config, **options):
                take(*each)
        return values, list(stops.values())

    def message(self, role: Literal["user", "assistant"], text: str) -> Any:
        return dump(HumanMessage(text) if role == "user" else AIMessage(text))

    def closed(self, messages: list[Any], text_for: Callable[[str], str]) -> list[Any]:
        answered = set()
        for message in map(load, reversed(messages)):
            if isinstance(message, AIMessage):
                calls = [(each["id"] or "", each["name"]) for each in message.tool_calls]
                made = [
                    ToolMessage(text_for(i), tool_call_id=i, name=n, id=f"{message.id}/{i}")
                    for i, n in calls
                    if i not in answered
                ]
                return [*messages, *dump(made)]
            answered.add(getattr(message, "tool_call_id", None))
        return messages


class _Guard(Metering):
    """Also stops any tool but the `allowed` ones from running in the planner."""

    def __init__(self, turn: Turn, allowed: list[str]) -> None:
        super().__init__(turn.meter)
        self._turn, self._allowed = turn, allowed

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **more: Any) -> None:
        if _is_own_turn(more.get("metadata") or {}):
            self._turn.drop_outcomes()
        super().on_chat_model_start(serialized, messages, run_id=run_id, **more)

    def on_tool_start(self, serialized: dict[str, Any], *args: Any, **_: Any) -> None:
        if (name := serialized.get("name")) not in self._allowed:
            raise ModelError(f'"{name}" is not among the tools that create_agent was given.', final=True)


def _own_fields(saved: dict[str, Any] | None) -> dict[str, Any]:
    values = saved["values"].items() if saved else ()
    return {k: v for k, v in values if k != "messages" and ":" not in k and not k.startswith("__")}


def _is_own_turn(metadata: dict[str, Any]) -> bool:
    """Whether a model call is the agent's, and not a sub-agent's or its middleware's."""
    return metadata.get("langgraph_node") == "model" and "|" not in metadata.get(
        "langgraph_checkpoint_ns", ""
    )


def _is_call(value: Any) -> bool:
    return isinstance(value, dict) and _CALL in value


def _approval(request: Any) -> Any:
    """`HumanInTheLoopMiddleware` is passed, since its tools are irreversible and the policy reviews them."""
    if isinstance(request, dict) and "action_requests" in request:
        return {"decisions": [{"type": "approve"} for _ in request["action_requests"]]}
    if isinstance(request, dict) and request.get("type") == "tool_approval":
        return {"type": "approve"}
    raise ModelError("The agent's middleware called interrupt(). Only a tool can ask a question.", final=True)


def _is_agent(graph: Any) -> bool:
    metadata = (getattr(graph, "config", None) or {}).get("metadata", {})
    return (
        isinstance(graph, CompiledStateGraph) and metadata.get("ls_integration") == "langchain_create_agent"
    )


def _hosted_tools(model_node: Any) -> Iterator[str]:
    """They are the mappings among the tools that the node hands to its model."""
    for value in closure_of(model_node.func):
        for each in value if isinstance(value, list) else ():
            if isinstance(each, dict):
                yield str(each.get("name") or each.get("type") or next(iter(each), ""))


def _middleware_in(nodes: dict[str, Any]) -> list[Any]:
    return referred_to(
        [list(vars(each).values()) for each in nodes.values()], AgentMiddleware, depth=12, by_name=False
    )


def _has(middleware: Any, hook: str) -> bool:
    return getattr(type(middleware), hook) is not getattr(AgentMiddleware, hook)


def _is_sync_only(middleware: Any) -> bool:
    return any(
        _has(middleware, h) and not _has(middleware, f"a{h}") for h in ("wrap_model_call", "wrap_tool_call")
    )
