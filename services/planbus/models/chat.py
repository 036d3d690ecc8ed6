"""The prompt, the reply and the errors of a model, independent of any provider."""

from dataclasses import dataclass
from typing import Any, Protocol

from planbus_schemas.errors import PlanbusError
from planbus_schemas.intents import Message
from planbus_schemas.messages import Stumbled
from planbus_schemas.outcomes import Cost


@dataclass(frozen=True)
class Prompt:
    system: str
    #: The first and the last are the user's.
    turns: list[Message]
    #: The JSON Schema of the reply. A provider may ignore it.
    schema: dict[str, Any] | None = None
    #: The run has a limit in dollars, so a model whose price is not known may not be asked.
    needs_price: bool = False


@dataclass(frozen=True)
class Reply:
    text: str
    #: The reply was truncated, even if the text looks complete.
    cut: bool
    cost: Cost
    model: str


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
