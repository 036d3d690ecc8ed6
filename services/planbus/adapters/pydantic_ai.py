"""pydantic-ai. Its calls are deferred, and it goes on from its messages.

A sub-agent cannot be handed its messages, as a tool's code runs it. So that code runs again, and the
sub-agent is given the replies and the results that it has had.
"""

import asyncio
import inspect
from collections.abc import AsyncIterable, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from pydantic import ValidationError
from pydantic_ai import (
    Agent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolDenied,
    ToolFailed,
)
from pydantic_ai import messages as m
from pydantic_ai.capabilities import AbstractCapability, Hooks, ReinjectSystemPrompt
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
from pydantic_ai.output import NativeOutput, PromptedOutput, ToolOutput
from pydantic_ai.toolsets import (
    AbstractToolset,
    ToolsetTool,
    WrapperToolset,
)

from planbus.adapters.base import Adapter, CallOutcome, Effects, Stop, ToolCall, Turn
from planbus.adapters.discovery import referred_to
from planbus.adapters.pydantic_ai_tools import (
    TOOL_RETURN,
    agent_tool,
    args_as_json,
    model_name,
    tokens_of,
    validate_args,
)
from planbus.app.tool import unwrap_partial
from planbus.common.json_values import check_json, compact, digest
from planbus.models.chat import ModelError
from planbus_schemas.errors import BadInput

_EPOCH = datetime.fromtimestamp(0, UTC)
_CLAIM_SECONDS = 0.05
_GOVERNED = "planbus.governed"
#: The fields of its context that a tool is sent, if they hold JSON.
_SENT = ("retry", "max_retries", "metadata", "validation_context")
#: The key of the call whose code is running a sub-agent.
_CALLER: ContextVar[str] = ContextVar("planbus.caller", default="")


class _Suspended(BaseException):
    """Ends an agent's run at calls that must be made first. A tool's `except Exception` lets it pass."""

    def __init__(self, messages: list[m.ModelMessage]) -> None:
        self.messages = messages


class PydanticAdapter(Adapter):
    framework = "pydantic-ai"

    def __init__(self, agent: Any, effects: Effects) -> None:
        if not isinstance(agent, Agent):
            raise BadInput(f"app.agent takes pydantic-ai's Agent itself, not a {type(agent).__name__}.")
        if agent.model is None and agent.root_capability.get_model() is None:
            raise BadInput("The agent has no model. Give it one, as in Agent('openai:MODEL').")
        self._agent, self._effects = agent, effects
        self.description = agent.description or ""
        self.deps_type = None if agent.deps_type in (object, type(None)) else agent.deps_type
        self.tools = []
        self.agents: list[Agent[Any, Any]] = []
        #: The ids of the tools that run sub-agents.
        self.delegating: set[int] = set()
        #: A hook may yet change or stop what the model has written.
        self._screens_text = False
        self._add(agent)

    def _add(self, agent: Agent[Any, Any]) -> None:
        if any(agent is each for each in self.agents):
            return
        self.agents.append(agent)
        agent.root_capability.apply(self._note_hooks)
        for native in agent.root_capability.get_native_tools():
            # Every agent has this one, which only finds its own tools.
            if (kind := getattr(native, "kind", None) or _name_of(native)) != "tool_search":
                self._effects.require(kind, "a provider's own tool")
        for function in _output_functions(agent.output_type):
            self._effects.require(_name_of(function), "an output function")
        for toolset in _toolsets(agent):
            if not isinstance(toolset, FunctionToolset):
                self._effects.require(_label(toolset), "a toolset whose tools are known only when it runs")
                continue
            for tool in toolset.tools.values():
                others = [
                    each
                    for each in referred_to(tool.function, Agent)
                    if each is not agent and _has_tools(each)
                ]
                made = agent_tool(agent, toolset, tool)
                if others and self._effects.delegates(made, tool.function):
                    self.delegating.add(id(tool))
                    for other in others:
                        self._add(other)
                else:
                    self.tools.append(made)

    def _note_hooks(self, capability: AbstractCapability[Any]) -> None:
        kind = type(capability)
        is_users = isinstance(capability, Hooks) or not kind.__module__.startswith("pydantic_ai.")

        def follows(*stages: str) -> bool:
            hooks = (f"{when}_{stage}" for when in ("after", "wrap") for stage in stages)
            return is_users and any(getattr(kind, it) is not getattr(AbstractCapability, it) for it in hooks)

        self.screens_results |= follows("tool_execute")
        self._screens_text |= follows("model_request", "output_validate", "output_process", "run")

    def governed(self, toolset: AbstractToolset[Any], capability: "_Capability") -> AbstractToolset[Any]:
        if isinstance(toolset, FunctionToolset):
            return _StandIn(toolset, capability.run, capability.key)
        if _label(toolset) not in self._effects.named:
            raise ModelError(f'The agent has gained the toolset "{_label(toolset)}".', final=True)
        return toolset

    async def advance(self, turn: Turn) -> Stop:
        run = _Run(self, turn)
        messages = m.ModelMessagesTypeAdapter.validate_json(compact(turn.messages))
        with ExitStack() as stack:
            for index, agent in enumerate(self.agents):
                capabilities = [agent.root_capability, _Capability(run, index), ReinjectSystemPrompt()]
                stack.enter_context(agent.override(capabilities=capabilities))
            try:
                result = await self._agent.run(
                    turn.prompt,
                    message_history=messages,
                    deferred_tool_results=run.results(messages) if turn.resumes else None,
                    deps=turn.deps,
                    conversation_id=turn.thread,
                    event_stream_handler=run.stream if turn.sink and not self._screens_text else None,
                )
            except _Suspended as suspended:
                # It has added the results that it had by then, such as the faults in a call's arguments.
                *kept, last = suspended.messages
                kept += [replace(last, state="complete")] if last.parts else []
                return Stop(_saved(kept), run.saved, list(run.calls.values()))
        return Stop(_saved(result.all_messages()), output=result.output)

    def message(self, role: Literal["user", "assistant"], text: str) -> Any:
        if role == "user":
            return _dump([m.ModelRequest([m.UserPromptPart(text, timestamp=_EPOCH)])])[0]
        return _dump([m.ModelResponse([m.TextPart(text)], timestamp=_EPOCH)])[0]

    def closed(self, messages: list[Any], text_for: Callable[[str], str]) -> list[Any]:
        parts = [
            m.ToolReturnPart(call.tool_name, text_for(call.tool_call_id), call.tool_call_id, timestamp=_EPOCH)
            for call in _unanswered(m.ModelMessagesTypeAdapter.validate_json(compact(messages)))
        ]
        return [*messages, *_dump([m.ModelRequest(parts)])]


class _Run:
    """One turn of the agent and its sub-agents."""

    def __init__(self, adapter: PydanticAdapter, turn: Turn) -> None:
        self.adapter, self.turn = adapter, turn
        self.calls: dict[str, ToolCall] = {}
        #: Sub-agents' model replies and outcomes, by key, for as long as their callers have not returned.
        self.saved: dict[str, Any] = dict(turn.state or {}) if turn.resumes else {}
        self.claimed: set[str] = set()
        #: By the key of the call whose code started them, the ends of sub-agents' runs.
        self.ends: dict[str, list[Future[None]]] = {}
        #: The keys of those calls whose sub-agents wait for calls of their own.
        self.suspended: set[str] = set()

    async def claim(self, caller: str, agent: int, prompt: object) -> str:
        """A sub-agent's run's key: the one that it had when the caller's code last ran, or a new one."""
        prompts, mark = self.saved.setdefault(start := f"{caller}?{agent}", []), digest(repr(prompt))[:8]

        def unclaimed(*marks: str) -> str | None:
            keys = (f"{start}#{number}" for number, each in enumerate(prompts) if each in marks)
            return next((key for key in keys if key not in self.claimed), None)

        if (key := unclaimed(mark)) is None and unclaimed(*prompts):
            # Its prompt may have changed, as with a date. Runs that start beside it take theirs first.
            await asyncio.sleep(_CLAIM_SECONDS)
            key = unclaimed(*prompts)
        if key is None:
            key = f"{start}#{len(prompts)}"
            prompts.append(mark)
        self.claimed.add(key)
        return key

    def results(self, messages: list[m.ModelMessage]) -> DeferredToolResults:
        """Each call is let through to its stand-in, so that the agent's hooks see its result."""
        results = DeferredToolResults()
        for call in _unanswered(messages):
            outcome = self.turn.outcomes.get(f"/{call.tool_call_id}")
            is_denied = outcome and outcome.kind == "denied"
            results.approvals[call.tool_call_id] = (
                ToolDenied(outcome.value) if outcome and is_denied else True
            )
        return results

    async def stream(self, ctx: RunContext[Any], events: AsyncIterable[m.AgentStreamEvent]) -> None:
        assert self.turn.sink
        async for event in events:
            if isinstance(event, m.PartStartEvent) and isinstance(event.part, m.TextPart):
                self.turn.sink.write(event.part.content)
            elif isinstance(event, m.PartDeltaEvent) and isinstance(event.delta, m.TextPartDelta):
                self.turn.sink.write(event.delta.content_delta)


@dataclass
class _Capability(AbstractCapability[Any]):
    run: _Run
    agent: int
    #: Of a sub-agent's run.
    key: str = ""

    async def for_run(self, ctx: RunContext[Any]) -> "_Capability":
        caller = _CALLER.get()
        return replace(self, key=await self.run.claim(caller, self.agent, ctx.prompt)) if caller else self

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        if _CALLER.get() in self.run.suspended:
            raise _Suspended([])
        self.run.ends.setdefault(_CALLER.get(), []).append(end := Future[None]())
        end.set_running_or_notify_cancel()
        try:
            return await handler()
        finally:
            end.set_result(None)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Approving(toolset.visit_and_replace(partial(self.run.adapter.governed, capability=self)))

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> m.ModelResponse:
        run, model = self.run, request_context.model
        if not self.key:
            run.turn.drop_outcomes()
            run.saved.clear()
            run.claimed.clear()
            if run.turn.sink:
                run.turn.sink.reset()
        if (key := f"{self.key}@{ctx.run_step}") in run.saved:
            (reply,) = m.ModelMessagesTypeAdapter.validate_json(compact(run.saved[key]))
            assert isinstance(reply, m.ModelResponse)
            return reply
        run.turn.meter.begin(key, model.system, model_name(model))
        response: m.ModelResponse = await handler(request_context)
        run.turn.meter.end(key, tokens_of(response.usage), response.model_name)
        if ctx.agent and ctx.agent.end_strategy != "early":
            response = _without_early_output(response, request_context.model_request_parameters)
        if self.key:
            run.saved[key] = _dump([response])
        return response

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        if requests.approvals or not self.run.calls:
            name = [*requests.approvals, *requests.calls][0].tool_name
            raise ModelError(f'The agent\'s own code defers "{name}", which nobody can resume.', final=True)
        self.run.suspended.add(_CALLER.get())
        raise _Suspended(ctx.messages)


class _Approving(WrapperToolset[Any]):
    """Approvals are the policy's. A tool that the agent wants approved is always irreversible."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if _GOVERNED in (tool.tool_def.metadata or {}):
            ctx = replace(ctx, tool_call_approved=True)
        return await super().call_tool(name, tool_args, ctx, tool)


@dataclass
class _StandIn(WrapperToolset[Any]):
    """Gives a call's outcome, or defers it."""

    run: _Run
    key: str

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        for tool in tools.values():
            metadata = (tool.tool_def.metadata or {}) | {_GOVERNED: True}
            tool.tool_def = replace(tool.tool_def, kind="function", metadata=metadata)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(self.wrapped, FunctionToolset) and ctx.tool_call_id
        own = self.wrapped.tools[getattr(tool, "original_name", None) or name]
        key = f"{self.key}@{ctx.run_step}" * bool(self.key) + f"/{ctx.tool_call_id}"
        if id(own) in self.run.adapter.delegating:
            token = _CALLER.set(key)
            try:
                return await super().call_tool(name, tool_args, ctx, tool)
            finally:
                _CALLER.reset(token)
                # Not by the exception: a task group wraps it, and `gather` may return it.
                if key in self.run.suspended:
                    # `gather` leaves the other runs going, whose replies must be saved and counted.
                    for end in self.run.ends[key]:
                        await asyncio.wrap_future(end)
                    raise CallDeferred from None
        if key in self.run.turn.outcomes:
            self.run.saved[key] = list(self.run.turn.take(key))
        if key not in self.run.saved:
            sent = {it: value for it in _SENT if not check_json(value := getattr(ctx, it), nesting=64)}
            args = _arguments(own, tool_args, ctx)
            self.run.calls[key] = ToolCall(key, ctx.tool_call_id, own.name, args, sent)
            raise CallDeferred
        outcome = CallOutcome(*self.run.saved[key])
        if outcome.kind == "result":
            return (
                outcome.value if outcome.extra is None else TOOL_RETURN.validate_json(compact(outcome.extra))
            )
        raise (ModelRetry if outcome.kind == "invalid" and tool.max_retries else ToolFailed)(outcome.value)


def _without_early_output(response: m.ModelResponse, offered: ModelRequestParameters) -> m.ModelResponse:
    """An output beside a call would end the run with the call not made. The model gives it again later."""
    if not {call.tool_name for call in response.tool_calls} & {each.name for each in offered.function_tools}:
        return response
    outputs = {each.name for each in offered.output_tools}
    parts = [it for it in response.parts if not (isinstance(it, m.ToolCallPart) and it.tool_name in outputs)]
    return replace(response, parts=parts)


def _arguments(tool: Tool[Any], validated: dict[str, Any], ctx: RunContext[Any]) -> dict[str, Any]:
    """As the model wrote them, so that no validator changes a value twice, unless a hook has edited them."""
    for call in _unanswered(ctx.messages):
        with suppress(ValidationError, ValueError):
            written = call.args_as_dict()
            if call.tool_call_id == ctx.tool_call_id and validate_args(tool, written, ctx) == validated:
                return written
    return args_as_json(tool, validated)


def _toolsets(agent: Agent[Any, Any]) -> list[AbstractToolset[Any]]:
    leaves: list[AbstractToolset[Any]] = []
    for toolset in agent.toolsets:
        toolset.apply(leaves.append)
    return leaves


def _has_tools(agent: Agent[Any, Any]) -> bool:
    return any(not isinstance(each, FunctionToolset) or each.tools for each in _toolsets(agent))


def _output_functions(spec: Any) -> Iterator[Any]:
    if inspect.isroutine(spec) or isinstance(spec, partial):
        yield spec
    elif isinstance(spec, list | tuple):
        for each in spec:
            yield from _output_functions(each)
    elif isinstance(spec, ToolOutput | NativeOutput | PromptedOutput):
        yield from _output_functions(spec.output if isinstance(spec, ToolOutput) else spec.outputs)


def _label(toolset: AbstractToolset[Any]) -> str:
    return toolset.id or type(toolset).__name__


def _name_of(function: Any) -> str:
    return getattr(unwrap_partial(function), "__name__", type(function).__name__)


def _dump(messages: list[m.ModelMessage]) -> list[Any]:
    data: list[Any] = m.ModelMessagesTypeAdapter.dump_python(messages, mode="json")
    return data


def _saved(messages: list[m.ModelMessage]) -> list[Any]:
    """Without the system prompt, which each turn puts back, so that an earlier run's message stays equal."""
    first, *rest = _dump(messages)
    first["parts"] = [part for part in first["parts"] if part["part_kind"] != "system-prompt"]
    return [first, *rest] if first["parts"] else rest


def _unanswered(messages: list[m.ModelMessage]) -> list[m.ToolCallPart]:
    answered = set()
    for message in reversed(messages):
        if isinstance(message, m.ModelResponse):
            return [call for call in message.tool_calls if call.tool_call_id not in answered]
        answered |= {getattr(part, "tool_call_id", None) for part in message.parts}
    return []
