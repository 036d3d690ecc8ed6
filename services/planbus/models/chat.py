"""The prompt, the reply and the errors of a model, independent of any provider."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from planbus_schemas.errors import PlanbusError
from planbus_schemas.intents import Message
from planbus_schemas.messages import Stumbled
from planbus_schemas.outcomes import Cost


@dataclass(frozen=True)
class Function:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class FunctionCall:
    name: str
    #: JSON as the model wrote it, which may be malformed.
    arguments: str


@dataclass(frozen=True)
class Exchange:
    """One turn of the model's that called functions, and the result of each call."""

    calls: list[FunctionCall]
    results: list[str]


Turn = Message | Exchange


class TextSink(Protocol):
    """Takes a reply's text as it comes."""

    def write(self, text: str) -> None: ...

    def reset(self) -> None:
        """Takes back all that was written."""


@dataclass(frozen=True)
class Prompt:
    system: str
    #: The first is the user's, and the last is the user's or an exchange.
    turns: list[Turn]
    #: The JSON Schema of a reply in JSON. A provider may ignore it.
    schema: dict[str, Any] | None = None
    #: What the model may call. A prompt has these or a schema.
    functions: tuple[Function, ...] = ()
    #: Today's date is added when the prompt is sent, so that a recorded reply still matches tomorrow.
    dated: bool = False
    #: The run has a limit in dollars, so a model whose price is not known may not be asked.
    needs_price: bool = False
    sink: TextSink | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Reply:
    text: str
    #: The reply was truncated, even if the text looks complete.
    cut: bool
    cost: Cost
    model: str
    calls: tuple[FunctionCall, ...] = ()


class InvalidReply(Exception):
    """The reply cannot be used. Each argument is sent to the model, so that it can fix the reply."""


class Chat(Protocol):
    """A model, or something that stands in for one."""

    async def ask(self, prompt: Prompt) -> Reply: ...


class ModelError(PlanbusError):
    """No reply came, after retries and fallbacks. It is `final` if asking again later cannot help."""

    def __init__(
        self, message: str, *, final: bool, retry_after: float | None = None, cost: Cost | None = None
    ) -> None:
        super().__init__(message)
        self.final = final
        self.retry_after = retry_after
        self.cost = cost

    def as_reply(self, request: str) -> Stumbled:
        return Stumbled(
            request=request, message=str(self), final=self.final, retry_after=self.retry_after, cost=self.cost
        )


class PromptTooLong(ModelError):
    """The prompt exceeded a model's context, and no other model replied. A shorter prompt may work."""
