"""The settings that a policy or a rule may give: their types, bounds and defaults."""

import re
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from planbus.common.config import StrictModel
from planbus.common.model_spec import parse_model_specs
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import PROMPT

_YEAR = 365 * 86_400
Count = Annotated[int, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0, le=10 * _YEAR)]
PrincipalKey = Annotated[str, Field(pattern=r"^[\w.:-]{1,64}$")]


def _valid_pattern(pattern: str) -> str:
    """Refuses a pattern that can never match, since its rule would silently deny nothing."""
    if odd := re.search(r"[^A-Za-z0-9_./:*?\[\]!-]", pattern.removesuffix(PROMPT)):
        raise ValueError(f'no tool has {odd[0]!a} in its name. Give one name, or a pattern such as "db.*"')
    return pattern


Pattern = Annotated[str, Field(min_length=1), AfterValidator(_valid_pattern)]


def _valid_model(name: str) -> str:
    if not re.fullmatch(r"[\w./-]+:\S+", name):
        raise ValueError('a model is named by its provider and its own name, as in "ollama:llama3"')
    try:
        parse_model_specs(name)
    except BadInput as error:
        raise ValueError(str(error).rstrip(".")) from None
    return name


ModelName = Annotated[str, AfterValidator(_valid_model)]


def _valid_retention(value: Any) -> Any:
    if value != "forever" and not (type(value) in (int, float) and 1 <= value <= 100 * _YEAR):
        raise ValueError('give the seconds for which an ended run is kept, from 1 up, or "forever"')
    return value


Retention = Annotated[float | Literal["forever"], BeforeValidator(_valid_retention)]


class Bounds(StrictModel):
    """Some of the fields of `Limits`."""

    steps: Count | None = None
    calls: Count | None = None
    replans: Count | None = None
    usd: Annotated[float, Field(ge=0)] | None = None
    tokens: Count | None = None
    seconds: Seconds | None = None
    plan_steps: Count | None = None
    plan_bytes: Count | None = None
    value_bytes: Count | None = None
    nesting: Annotated[int, Field(ge=1, le=200)] | None = None
    depth: Annotated[int, Field(ge=0, le=50)] | None = None

    @cached_property
    def _given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Retries(StrictModel):
    attempts: Annotated[int, Field(ge=1)] = 3
    backoff: Annotated[float, Field(ge=0, le=_YEAR)] = 0.2
    max_backoff: Annotated[float, Field(ge=0, le=_YEAR)] = 30.0
    jitter: Annotated[float, Field(ge=0, le=1)] = 0.25


class Settings(StrictModel):
    """The settings that a policy may give at its top level, for all calls, or in a rule."""

    retries: Retries | None = None
    rate: Annotated[float, Field(ge=1e-6)] | None = None
    concurrency: Annotated[int, Field(ge=1)] | None = None
    on_unknown: Literal["ask", "retry", "assume_failed", "fail"] | None = None
    observe: Literal["always", "as_planned"] | None = None
    approval_expires: Seconds | None = None
    approvers: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = None
    self_approval: bool | None = None
    unavailable_after: Seconds | None = None
    queue_seconds: Seconds | None = None
    fill_model: ModelName | None = None

    limits: Bounds | None = None
    allowed_tools: list[Pattern] | None = None
    review_plan: bool | None = None
    repairs: Count | None = None
    repeats: Annotated[int, Field(ge=1)] | None = None
    planning_model: ModelName | None = None
    retention: Retention | None = None


RUN_SETTINGS = (
    "limits",
    "allowed_tools",
    "review_plan",
    "repairs",
    "repeats",
    "planning_model",
    "retention",
)
DEFAULTS: dict[str, Any] = {
    "retries": Retries(),
    "on_unknown": "ask",
    "observe": "as_planned",
    "unavailable_after": 30.0,
    "queue_seconds": 3600.0,
    "review_plan": False,
    "repairs": 3,
    "repeats": 4,
    "review": "allow",
    "self_approval": True,
}
