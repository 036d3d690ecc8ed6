"""The OpenAI Agents SDK. Each call interrupts the run, which goes on from its `RunState`.

Handoffs and `as_tool` hold on to the very agents that they were made of. So each agent's tools are replaced
where they are, by stand-ins that act as the originals in any run but ours.
"""

import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal

from agents import (
    Agent,
    FunctionTool,
    InputGuardrailTripwireTriggered,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunState,
    ToolExecutionConfig,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputGuardrailTripwireTriggered,
    default_tool_error_function,
)
from agents.tool_context import ToolContext
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from planbus.adapters.base import (
    Adapter,
    CallOutcome,
    Effects,
    Refusal,
    Stop,
    ToolCall,
    Turn,
)
from planbus.adapters.discovery import referred_to
from planbus.adapters.openai_agents_tools import agent_tool, model_name, signature_of, tokens_of
from planbus.adapters.patches import fold, unfold
from planbus.adapters.usage import Tokens
from planbus.common.json_values import check_json
from planbus.models.chat import ModelError
from planbus_schemas.errors import BadInput

_TRIPWIRES = (
    InputGuardrailTripwireTriggered,
    OutputGuardrailTripwireTriggered,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputGuardrailTripwireTriggered,
)
_TURN: ContextVar[Turn | None] = ContextVar("planbus.turn", default=None)


@dataclass
class _StandIn:
    """The `on_invoke_tool` of a tool's copy."""

    original: FunctionTool

    async def __call__(self, ctx: ToolContext[Any], arguments: str) -> Any:
        if (turn := _TURN.get()) is None:
            return await self.original.on_invoke_tool(ctx, arguments)
        outcome = turn.take(_key(ctx.agent, ctx.tool_call_id))
        if outcome.kind == "crashed":
            return default_tool_error_function(ctx, RuntimeError(outcome.value))
        if outcome.extra is not None and (signature := signature_of(self.original)):
            return TypeAdapter(signature.return_annotation).validate_json(outcome.extra)
        return outcome.value

    async def needs_approval(self, ctx: RunContextWrapper[Any], args: dict[str, Any], call_id: str) -> bool:
        if _TURN.get():
            return True
        needs = self.original.needs_approval
        return await needs(ctx, args, call_id) if callable(needs) else needs


def _key(agent: Any, call_id: str | None) -> str:
    return f"{agent.name}/{call_id}"


class OpenAIAdapter(Adapter):
    framework = "openai-agents"

    def __init__(self, agent: Any, effects: Effects) -> None:
        if not isinstance(agent, Agent):
            raise BadInput(f"app.agent takes the SDK's Agent, not a {type(agent).__name__}.")
        self._agent, self._effects = agent, effects
        self.description = agent.handoff_description or ""
        self.tools = []
        self._agents: dict[str, Agent[Any]] = {}
        #: The agents that are run by `as_tool`.
        self._nested: list[Agent[Any]] = []
        self._add(agent)

    def _add(self, agent: Agent[Any]) -> None:
        if (known := self._agents.get(agent.name)) is agent:
            return
        if known:
            raise BadInput(f'Two agents are named "{agent.name}". A run is resumed by name, so rename one.')
        self._agents[agent.name] = agent
        for server in agent.mcp_servers:
            self._effects.require(server.name, "an MCP server that it calls by itself")
        agent.tools = [self._governed(agent, tool) for tool in agent.tools]
        for each in agent.handoffs:
            targets = [each] if isinstance(each, Agent) else referred_to(each.on_invoke_handoff, Agent)
            if not (targets := [it for it in targets if it is each or it.name == _target_name(each)]):
                raise BadInput(
                    f'The agent of the handoff "{_target_name(each)}" is not found. Use handoff().'
                )
            self._add(targets[0])

    def _governed(self, agent: Agent[Any], tool: Any) -> Any:
        if not isinstance(tool, FunctionTool):
            self._effects.require(tool.name, "a hosted or built-in tool")
            return tool
        if isinstance(tool.on_invoke_tool, _StandIn):
            tool = tool.on_invoke_tool.original
        made = agent_tool(agent, tool)
        inner = next((each for each in vars(tool).values() if isinstance(each, Agent)), None)
        if inner and not made.needs_approval and self._effects.of(tool.name) in (None, "read"):
            self._nested.append(inner)
            self._add(inner)
            return tool
        others = [inner] if inner else referred_to(getattr(tool, "__wrapped__", tool.on_invoke_tool), Agent)
        has_calls = any(
            each is not agent and (each.tools or each.handoffs or each.mcp_servers) for each in others
        )
        if has_calls and self._effects.of(tool.name) in (None, "read"):
            raise BadInput(
                f'The tool "{tool.name}" runs another agent, whose calls would pass no policy. Make it with '
                f'that agent\'s as_tool(), with no needs_approval, or accept it: effects={{"{tool.name}": '
                '"irreversible"}.'
            )
        self.tools.append(made)
        self.screens_results |= bool(tool.tool_output_guardrails)
        stand_in, function = copy(tool), _StandIn(tool)
        stand_in.on_invoke_tool, stand_in.needs_approval = function, function.needs_approval
        return stand_in

    async def advance(self, turn: Turn) -> Stop:
        token, outcomes = _TURN.set(turn), turn.outcomes
        try:
            context = RunContextWrapper(turn.deps)
            result = await self._run(turn, await self._input(turn, context), context)
            # The SDK finds a fault in the arguments only within the tool, so it is asked to go on.
            while result.interruptions and not (calls := list(_calls(result.interruptions, outcomes))):
                result = await self._run(turn, _resolved(result.to_state(), outcomes), context)
        except _TRIPWIRES as error:
            raise Refusal(str(error)) from None
        finally:
            _TURN.reset(token)
        messages = to_jsonable_python(result.to_input_list(mode="normalized"))
        state: dict[str, Any] = {"agent": result.last_agent.name}
        if not result.interruptions:
            return Stop(messages, state, output=result.final_output)
        saved = result.to_state()
        # planbus keeps the context itself. The SDK would store all of it, with any keys in it.
        run = to_jsonable_python(saved.to_json(context_serializer=lambda _: {}))
        _drop_contexts(run)
        run["original_input"] = fold(run["original_input"], turn.history)
        state |= {"run": run, "first": self._first(turn).name}
        return Stop(messages, state, calls)

    def _first(self, turn: Turn) -> Agent[Any]:
        """A conversation stays with the agent that it was last handed to."""
        name = (turn.state or {}).get("first" if turn.resumes else "agent")
        return self._agents.get(name or "", self._agent)

    async def _input(self, turn: Turn, context: RunContextWrapper[Any]) -> Any:
        if not turn.resumes:
            return [*turn.messages, *([self.message("user", turn.prompt)] if turn.prompt else [])]
        run = turn.state["run"] | {
            "original_input": unfold(turn.state["run"]["original_input"], turn.history)
        }
        state = await RunState.from_json(self._first(turn), run, context_override=context)
        list(_calls(state.get_interruptions(), turn.outcomes))
        return _resolved(state, turn.outcomes)

    async def _run(self, turn: Turn, given: Any, context: RunContextWrapper[Any]) -> Any:
        first, hooks = self._first(turn), _Hooks(turn, context)
        options: dict[str, Any] = {"context": context, "hooks": hooks, "max_turns": None}
        options["run_config"] = RunConfig(
            tool_not_found_behavior="return_error_to_model",
            tool_execution=ToolExecutionConfig(pre_approval_tool_input_guardrails=True),
        )
        for each in self._nested:
            turn.meter.require_price(model_name(each))
        # Text that a guardrail may yet stop must not reach the user.
        is_guarded = any(each.input_guardrails or each.output_guardrails for each in self._agents.values())
        try:
            if not (sink := turn.sink) or is_guarded:
                return await Runner.run(first, given, **options)
            result = Runner.run_streamed(first, given, **options)
            async for event in result.stream_events():
                if event.type != "raw_response_event":
                    continue
                if event.data.type == "response.created":
                    sink.reset()
                elif event.data.type == "response.output_text.delta":
                    sink.write(event.data.delta if result.current_agent.output_type in (None, str) else "")
            return result
        finally:
            turn.outcomes.clear()
            hooks.count_nested([model_name(each) for each in self._nested])

    def message(self, role: Literal["user", "assistant"], text: str) -> Any:
        return {"role": role, "content": text}

    def closed(self, messages: list[Any], text_for: Callable[[str], str]) -> list[Any]:
        answered = {each["call_id"] for each in messages if each.get("type") == "function_call_output"}
        ids = [each["call_id"] for each in messages if each.get("type") == "function_call"]
        made = [{"type": "function_call_output", "call_id": id} for id in ids if id not in answered]
        return [*messages, *(each | {"output": text_for(each["call_id"])} for each in made)]


def _calls(interruptions: list[Any], outcomes: dict[str, CallOutcome]) -> Iterator[ToolCall]:
    """Those with no outcome yet. One whose arguments are no JSON object is given its outcome here."""
    for item in interruptions:
        tools = (each for each in item.agent.tools if getattr(each, "name", None) == item.name)
        if not any(isinstance(getattr(each, "on_invoke_tool", None), _StandIn) for each in tools):
            raise ModelError(f'"{item.name}" runs outside planbus, so nobody can approve it.', final=True)
        if (key := _key(item.agent, item.call_id)) in outcomes:
            continue
        try:
            args = json.loads(item.arguments or "{}")
        except ValueError:
            args = None
        if isinstance(args, dict) and not check_json(args, nesting=64):
            yield ToolCall(key, item.call_id, item.name, args, _reads_results(item.agent))
        else:
            outcomes[key] = CallOutcome("invalid", "The arguments are not a JSON object.")


def _reads_results(agent: Agent[Any]) -> bool:
    """Whether its own code, or its answer, takes a tool's result. Its model needs only the text."""
    is_guarded = any(getattr(each, "tool_output_guardrails", None) for each in agent.tools)
    return is_guarded or bool(agent.hooks) or agent.tool_use_behavior != "run_llm_again"


def _resolved(state: RunState[Any, Any], outcomes: dict[str, CallOutcome]) -> RunState[Any, Any]:
    for item in state.get_interruptions():
        if (outcome := outcomes[_key(item.agent, item.call_id)]).kind == "denied":
            state.reject(item, rejection_message=outcome.value)
        else:
            state.approve(item)
    return state


def _drop_contexts(data: Any) -> None:
    """From the run's state and those of its nested runs. A mapping is stored whatever the serializer."""
    if isinstance(data, dict) and "$schemaVersion" in data:
        data["context"]["context"] = {}
    for each in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        _drop_contexts(each)


@dataclass
class _Hooks(RunHooks[Any]):
    turn: Turn
    #: Its usage is the run's total, which nested runs add to.
    context: RunContextWrapper[Any]

    def __post_init__(self) -> None:
        self.counted = [tokens_of(self.context.usage)]

    async def on_llm_start(self, context: RunContextWrapper[Any], agent: Agent[Any], *_: Any) -> None:
        self.turn.drop_outcomes()
        self.turn.meter.begin(agent.name, "openai", model_name(agent))

    async def on_llm_end(self, context: RunContextWrapper[Any], agent: Agent[Any], response: Any) -> None:
        self.counted.append(tokens := tokens_of(response.usage))
        self.turn.meter.end(agent.name, tokens)

    async def on_tool_start(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Any) -> None:
        if not isinstance(tool, FunctionTool) or isinstance(tool.on_invoke_tool, _StandIn):
            return
        is_agent = any(isinstance(each, Agent) for each in vars(tool).values())
        if not (is_agent or (agent.mcp_servers and not any(tool is each for each in agent.tools))):
            raise ModelError(
                f'The agent has gained the tool "{tool.name}" since app.agent took it.', final=True
            )

    def count_nested(self, models: list[str]) -> None:
        """Nested runs call no hooks of ours, so their tokens count at the dearest of their models' prices."""
        if models:
            rest = Tokens(
                *(
                    total - sum(each)
                    for total, *each in zip(tokens_of(self.context.usage), *self.counted, strict=True)
                )
            )
            if rest.input > 0:
                self.turn.meter.add(max(models, key=lambda each: self.turn.meter.usd(each, rest) or 0), rest)


def _target_name(handoff: Any) -> str:
    return str(getattr(handoff, "agent_name", ""))
