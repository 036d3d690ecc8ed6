"""What an adapter is given, and what it gives back. All that it saves is JSON."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from planbus.adapters.discovery import loses_context
from planbus.adapters.usage import Meter
from planbus.app.context import CallScope
from planbus.models.chat import TextSink
from planbus_schemas.codes import Effect
from planbus_schemas.errors import BadInput


class ToolCall(NamedTuple):
    """A call that the agent wants made. Its outcome comes back under `key`."""

    key: str
    #: The model's id for it.
    id: str
    tool: str
    args: dict[str, Any]
    #: Anything else that the tool needs in the executor.
    state: Any = None


class CallOutcome(NamedTuple):
    #: `invalid` may succeed with other arguments, and `crashed` is an exception that nobody expected.
    kind: Literal["result", "denied", "invalid", "failed", "crashed"]
    #: The result, or a message for the model.
    value: Any
    #: What the framework's own result had besides.
    extra: Any = None


@dataclass
class Execution:
    """One call of a tool, in an executor."""

    id: str
    args: dict[str, Any]
    deps: Any
    state: Any
    #: The tool is irreversible, and so needs an approval unless the policy says otherwise.
    reviewed: bool
    meter: Meter
    scope: CallScope
    #: As in `Turn`.
    thread: str


@dataclass
class AgentTool:
    name: str
    description: str
    schema: dict[str, Any]
    run: Callable[[Execution], Awaitable[CallOutcome]]
    #: The arguments as the function would get them, after defaults and validators, for grants and rules.
    validated: Callable[[dict[str, Any]], dict[str, Any]]
    #: The framework's own object. Two agents may share it.
    source: object
    needs_approval: bool = False
    #: It must not overlap with the other calls of its turn.
    sequential: bool = False
    timeout: float | None = None


@dataclass
class Turn:
    """The agent goes on from `messages` and `state`, until it wants calls made or has its answer."""

    messages: list[Any]
    state: Any
    #: The conversation of the thread's earlier runs, which `state` should only refer to.
    history: list[Any]
    deps: Any
    meter: Meter
    sink: TextSink | None
    #: The thread's id, or the run's if it has none. Users' code may key what it keeps by it.
    thread: str
    #: A new message from the user.
    prompt: str | None = None
    #: If the agent is resumed: the outcome of each call that it stopped for, and has yet to be given.
    outcomes: dict[str, CallOutcome] = field(default_factory=dict)
    resumes: bool = False
    on_take: Callable[[str], None] = field(default=lambda key: None)

    def take(self, key: str) -> CallOutcome:
        """The call's changes to `deps` apply now, as if it had just run."""
        self.on_take(key)
        return self.outcomes.pop(key)

    def drop_outcomes(self) -> None:
        """To be called before the agent itself, not a sub-agent, asks its model, and before more calls."""
        if any(each.kind == "result" for each in self.outcomes.values()):
            raise ResultLost
        self.outcomes.clear()


class ResultLost(BaseException):
    """A call was made, and the agent has not taken its result, as when a hook has turned the call down since.

    It is no `Exception`, so that the agent's own retries let it pass.
    """


@dataclass
class Stop:
    """Where the agent stopped. With no calls, `output` is its answer."""

    messages: list[Any]
    state: Any = None
    calls: list[ToolCall] = field(default_factory=list)
    output: Any = None


class Refusal(Exception):
    """A guardrail stopped the agent."""


class Effects:
    """What the user has said of the agent's tools. Every name must turn out to be used."""

    def __init__(self, named: Mapping[str, Effect]) -> None:
        self.named = named
        self.seen: set[str] = set()

    def of(self, name: str) -> Effect | None:
        self.seen.add(name)
        return self.named.get(name)

    def require(self, name: str, what: str) -> None:
        """Refuses what runs outside planbus, unless it is named."""
        if self.of(name) is None:
            raise BadInput(
                f'The agent\'s "{name}" is {what}, so its calls would pass no policy, leave no record, and '
                f'may be repeated. To accept that, name it: effects={{"{name}": "read"}}.'
            )

    def delegates(self, tool: AgentTool, code: object) -> bool:
        """For a tool whose code runs another agent that has tools: whether it is to run in the planner."""
        if self.of(name := tool.name) is None:
            raise BadInput(
                f'The tool "{name}" runs another agent, which has tools. If its own code has no side effect, '
                f'say effects={{"{name}": "read"}}, and each call of that agent becomes a step. With '
                '"irreversible" it is one call, and what happens within it passes no policy.'
            )
        if self.of_tool(tool) != "read":
            return False
        if loses_context(code):
            raise BadInput(
                f'The tool "{name}" may run its agent in another thread, where its calls would pass '
                'no policy. Use asyncio.to_thread or contextvars.copy_context, or name it "irreversible".'
            )
        return True

    def of_tool(self, tool: AgentTool) -> Effect:
        effect = self.of(tool.name) or "irreversible"
        if tool.needs_approval and effect != "irreversible":
            raise BadInput(
                f'The agent wants "{tool.name}" approved, and by default only an irreversible call is. '
                "Leave it out of `effects`, and use a policy to say which calls need no approval."
            )
        return effect


class Adapter(ABC):
    """Its constructor takes the agent and `Effects`, and raises `BadInput` for what cannot be governed."""

    #: Stored with each checkpoint.
    framework: str
    description: str = ""
    #: The type of deps that the agent declares, if any.
    deps_type: object = None
    tools: list[AgentTool]
    #: Its hooks may redact a tool's result, so none may reach its model by another way.
    screens_results = False

    @abstractmethod
    async def advance(self, turn: Turn) -> Stop: ...

    @abstractmethod
    def message(self, role: Literal["user", "assistant"], text: str) -> Any:
        """The same for the same text."""

    @abstractmethod
    def closed(self, messages: list[Any], text_for: Callable[[str], str]) -> list[Any]:
        """The messages, with `text_for(id)` as the result of each call that has none."""
