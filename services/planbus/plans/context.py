"""What a plan is validated against."""

from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from planbus_schemas.outcomes import Cost
from planbus_schemas.plans import Limits, Step
from planbus_schemas.tools import ToolSpec, pool_of


@dataclass(frozen=True)
class PastStep:
    """A started step of an earlier version of the plan. "tolerated" means that it was optional and failed."""

    step: Step
    state: Literal["running", "succeeded", "tolerated", "skipped", "failed", "unknown"]
    value: Any = None


@dataclass(frozen=True, slots=True)
class ValidationContext:
    """The run so far, and the tools by pool.

    With `input` None, references to the input are not checked, and with `apps` None, nor are the apps of
    child runs. `past` is only ever looked up by id, so it may be a lazy view.
    """

    app: str
    tools: Mapping[str, ToolSpec]
    input: Mapping[str, Any] | None = None
    limits: Limits = field(default_factory=Limits)
    allowed: Callable[[str], bool] | None = None
    past: Mapping[str, PastStep] = field(default_factory=dict)
    succeeded_pools: Container[str] = ()
    steps_used: int = 0
    spent: Cost = field(default_factory=Cost)
    elapsed: float = 0.0
    apps: Collection[str] | None = None
    #: The planners of the apps that declare an `input`, whose `args` are its schema.
    inputs: Mapping[str, ToolSpec] = field(default_factory=dict)
    #: The number of this run's ancestors.
    depth: int = 0
    can_fill: bool = True

    def tool(self, name: str) -> ToolSpec | None:
        return self.tools.get(pool_of(self.app, name))
