"""A policy's budgets over time, and what the router's core is told of them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from msgspec import Struct
from pydantic import Field, model_validator

from planbus.common.config import StrictModel
from planbus.common.cost import dollars
from planbus.common.text import preview
from planbus.policy.principals import check_principal
from planbus.policy.settings import Count, PrincipalKey
from planbus_schemas.budgets import Use
from planbus_schemas.names import principal_value

Window = Literal["minute", "hour", "day", "week", "month"]
UNITS = Use.__struct_fields__


class Budget(StrictModel):
    window: Window
    per: PrincipalKey | None = None
    principal: Annotated[dict[str, Any], Field(min_length=1)] | None = None
    usd: Annotated[float, Field(ge=0)] | None = None
    tokens: Count | None = None
    runs: Count | None = None

    @model_validator(mode="after")
    def _validate_budget(self) -> Self:
        if all(getattr(self, unit) is None for unit in UNITS):
            raise ValueError("this budget sets nothing. Add `usd`, `tokens` or `runs`")
        if self.principal and not self.per:
            raise ValueError("a budget with no `per` counts all runs. Add `per`, as in `per: tenant`")
        check_principal(self.principal)
        return self

    def caps(self, name: str) -> "list[Cap]":
        limits = ((unit, getattr(self, unit)) for unit in UNITS)
        return [
            Cap(f"{name}.{unit}", self.per, self.window, unit, most)
            for unit, most in limits
            if most is not None
        ]


def amount_text(unit: str, value: float) -> str:
    return dollars(value) if unit == "usd" else f"{value:,.0f} {unit[:-1] if value == 1 else unit}"


class Cap(NamedTuple):
    """One unit of one budget, as it applies to a principal."""

    rule: str
    per: str | None
    window: Window
    unit: str
    limit: float

    def amount(self, value: float) -> str:
        return amount_text(self.unit, value)

    def describe(self, principal: Mapping[str, Any]) -> str:
        whose = ""
        if self.per:
            value = principal_value(principal, self.per)
            whose = f" for {self.per} {preview(value, 80)}" if value else f" for runs with no {self.per}"
        return f"{self.amount(self.limit)} per {self.window}{whose} ({self.rule})"


class Balance(Struct, frozen=True):
    """A cap in its present window. The amounts are of all runs but the one that it was made for."""

    cap: Cap
    starts: float
    resets: str
    used: float
    reserved: float
    #: By pool, the highest and lowest of the runs' prices in this window, and when the last probe began.
    highest: Mapping[str, Use]
    lowest: Mapping[str, Use]
    probes: Mapping[str, float]


class Balances(NamedTuple):
    each: tuple[Balance, ...] = ()
    #: By pool, the most that a recent call has cost anyone.
    prices: Mapping[str, Use] = {}


NO_BALANCES = Balances()
