"""The input to a fill: a call with some arguments left for a model to write."""

from dataclasses import dataclass
from typing import Any

from planbus_schemas.intents import State
from planbus_schemas.tools import ToolSpec


@dataclass(frozen=True)
class Blanks:
    #: The step's id, or `id[i]` for an item.
    step: str
    tool: ToolSpec
    names: list[str]
    #: The call's other arguments, resolved.
    args: dict[str, Any]
    why: str
    state: State
    #: The ids of the steps that this one depends on, whose results matter most.
    needs: list[str]
    item: Any = None
    #: The run has a limit in dollars.
    needs_price: bool = False
