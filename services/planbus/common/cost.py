"""Adding up and formatting costs."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field

from planbus_schemas.outcomes import Cost


@dataclass
class CostMeter:
    """Collects the cost of the models that a code planner asks, so that it counts against the run."""

    needs_price: bool
    costs: list[Cost] = field(default_factory=list)


COST_METER: ContextVar[CostMeter | None] = ContextVar("planbus.meter", default=None)
#: The names of the models that a planner's process has asked for its present request.
ASKED_MODELS: ContextVar[list[str] | None] = ContextVar("planbus.asked_models", default=None)


def note_model(name: str) -> None:
    if (asked := ASKED_MODELS.get()) is not None:
        asked.append(name)


def total_cost(costs: Iterable[Cost]) -> Cost:
    every = list(costs)
    return Cost(sum((cost.usd for cost in every), 0.0), sum(cost.tokens for cost in every))


def cost_parts(cost: Cost) -> list[str]:
    """The tokens and the dollars as text. A zero is left out: a model with no known price is not free."""
    tokens = f"{cost.tokens:,} token{'' if cost.tokens == 1 else 's'}"
    return [tokens] * bool(cost.tokens) + [dollars(cost.usd)] * bool(cost.usd)


def dollars(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 1 else f"${usd:.6f}".rstrip("0").ljust(5, "0")
