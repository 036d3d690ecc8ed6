"""Policy: what the router allows, asks about, retries and bounds. docs/policy.md is its reference."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from planbus.models.naming import choices_of
from planbus.plans.schemas import fits, with_defaults
from planbus.plans.tightening import tightened, with_numbers
from planbus.plans.values import check_json, same, suggest
from planbus.strict import ArgsSchema, Strict, parse_strict
from planbus_schemas.codes import Effect
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import Limits
from planbus_schemas.tools import ToolSpec

_YEAR = 365 * 86_400
Count = Annotated[int, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0, le=10 * _YEAR)]


def _could_match(pattern: str) -> str:
    """A rule that can never match would deny nothing, and say nothing."""
    if odd := re.search(r"[^A-Za-z0-9_./:*?\[\]!-]", pattern):
        raise ValueError(f'no tool has {odd[0]!a} in its name. Give one name, or a pattern such as "db.*"')
    return pattern


Pattern = Annotated[str, Field(min_length=1), AfterValidator(_could_match)]


def _names_a_model(name: str) -> str:
    if not re.fullmatch(r"[\w./-]+:\S+", name):
        raise ValueError('a model is named by its provider and its own name, as in "ollama:llama3"')
    try:
        choices_of(name)
    except BadInput as error:
        raise ValueError(str(error).rstrip(".")) from None
    return name


ModelName = Annotated[str, AfterValidator(_names_a_model)]


def _is_a_retention(value: Any) -> Any:
    if value != "forever" and not (type(value) in (int, float) and 1 <= value <= 100 * _YEAR):
        raise ValueError('give the seconds for which an ended run is kept, from 1 up, or "forever"')
    return value


Retention = Annotated[float | Literal["forever"], BeforeValidator(_is_a_retention)]


class Bounds(Strict):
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


class Retries(Strict):
    attempts: Annotated[int, Field(ge=1)] = 3
    backoff: Annotated[float, Field(ge=0, le=_YEAR)] = 0.2
    max_backoff: Annotated[float, Field(ge=0, le=_YEAR)] = 30.0
    jitter: Annotated[float, Field(ge=0, le=1)] = 0.25


class _Settings(Strict):
    """What may stand at the top of a policy, for all, or in a rule, for what it matches."""

    retries: Retries | None = None
    rate: Annotated[float, Field(ge=1e-6)] | None = None
    concurrency: Annotated[int, Field(ge=1)] | None = None
    on_unknown: Literal["ask", "retry", "assume_failed", "fail"] | None = None
    observe: Literal["always", "as_planned"] | None = None
    approval_expires: Seconds | None = None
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


_OF_THE_RUN = ("limits", "allowed_tools", "review_plan", "repairs", "repeats", "planning_model", "retention")
_DEFAULTS: dict[str, Any] = {
    "retries": Retries(),
    "on_unknown": "ask",
    "observe": "as_planned",
    "unavailable_after": 30.0,
    "queue_seconds": 3600.0,
    "review_plan": False,
    "repairs": 3,
    "repeats": 4,
    "review": "allow",
}
#: A setting's value, and the name of the rule that gave it.
_Found = tuple[Any, str]


@dataclass(slots=True)
class Case:
    """What a rule is matched against: a run's principal and, for a call, its tool and arguments."""

    principal: Mapping[str, Any]
    tool: ToolSpec | None = None
    args: dict[str, Any] | None = None


def _one_name(a: Any, b: Any) -> bool:
    """42 and "42" are one id: which of them a command line or a YAML file gives is an accident."""
    return str(a) == str(b) if {type(a), type(b)} == {int, str} else same(a, b)


class Rule(_Settings):
    tool: Pattern | None = None
    effect: Effect | None = None
    args: Annotated[ArgsSchema, Field(min_length=1)] | None = None
    principal: Annotated[dict[str, Any], Field(min_length=1)] | None = None

    review: Literal["allow", "ask", "deny"] | None = None

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        settings = [name for name in (*_Settings.model_fields, "review") if getattr(self, name) is not None]
        if not settings:
            raise ValueError(
                "this rule sets nothing. Add `review: allow`, `ask` or `deny`, or another setting"
            )
        of_a_call = self.tool is not None or self.effect is not None or self.args is not None
        if of_a_call and (misplaced := [name for name in settings if name in _OF_THE_RUN]):
            raise ValueError(
                f"`{misplaced[0]}` is for a whole run, so its rule can match on `principal` only"
            )
        if self.concurrency and (self.args is not None or self.principal is not None):
            raise ValueError("`concurrency` is for a tool's whole pool, so match on `tool` or `effect` only")
        if self.unavailable_after and self.args is not None:
            raise ValueError("`unavailable_after` holds whatever the arguments, so leave `args` out")
        for key, wanted in (self.principal or {}).items():
            if why := "it has no value" if wanted is None else check_json(wanted, nesting=64):
                raise ValueError(f"principal.{key} needs a value to match: {why}")
        return self

    @cached_property
    def _schema(self) -> Any:
        """In doubt, a rule that allows does not match, and a rule that asks or denies does."""
        return tightened(self.args, present=True) if self.review == "allow" else self.args

    def matches(self, case: Case) -> bool:
        for key, wanted in (self.principal or {}).items():
            options = [wanted, *wanted] if isinstance(wanted, list) else [wanted]
            if key not in case.principal or not any(_one_name(case.principal[key], each) for each in options):
                return False
        if (spec := case.tool) is None:
            return self.tool is None and self.effect is None and self.args is None
        if self.tool is not None and not fnmatchcase(spec.pool if ":" in self.tool else spec.name, self.tool):
            return False
        if self.effect is not None and self.effect != spec.effect:
            return False
        if self.args is None or case.args is None:
            return self.args is None
        # With the defaults filled in, or leaving an argument out would slip under a bound on it.
        return fits(self._schema, with_numbers(self.args, with_defaults(spec.args, case.args)))


class Policy(_Settings):
    model_config = ConfigDict(frozen=True)

    rules: list[Rule] = Field(default_factory=list)

    def __copy__(self) -> Self:
        """Without what is cached, which would not follow the changes made to a copy."""
        return self.model_construct(**{k: getattr(self, k) for k in self.model_fields_set})

    @classmethod
    def parse(cls, data: Any, source: str = "policy") -> "Policy":
        return parse_strict(cls, data, source)

    def as_data(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    def setting(self, name: str, case: Case) -> tuple[Any, str]:
        """A setting's value, and the name of the rule that gave it: the first that matches and sets it."""
        rules, otherwise = self._sources[name]
        for rule, found in rules:
            if rule.matches(case):
                return found
        if name == "review" and case.tool and case.tool.effect == "irreversible":
            return "ask", "default review"
        return otherwise

    @cached_property
    def _sources(self) -> dict[str, tuple[list[tuple[Rule, _Found]], _Found]]:
        """For each setting, the rules that set it, and what holds where none of them matches."""
        sources = {}
        for name in Rule.model_fields:
            rules = [
                (rule, (value, f"rules[{index}].{name}"))
                for index, rule in enumerate(self.rules)
                if (value := getattr(rule, name)) is not None
            ]
            own = getattr(self, name, None)
            sources[name] = rules, (_DEFAULTS.get(name), f"default {name}") if own is None else (own, name)
        return sources

    def idle_rules(self, specs: Iterable[ToolSpec], whose: str = "of this app") -> list[str]:
        """Warnings of rules that match none of these tools. A misspelt `deny` denies nothing."""
        specs, warnings = list(specs), []
        for index, rule in enumerate(self.rules):
            if rule.tool is None or ":" in rule.tool:
                continue
            named = [spec for spec in specs if fnmatchcase(spec.name, rule.tool)]
            known = {name for spec in named for name in spec.args.get("properties", ())}
            where = f'policy, rules[{index}]: "{rule.tool}"'
            if not named:
                hint = suggest(rule.tool, [spec.name for spec in specs])
                warnings.append(f"{where} matches no tool {whose}.{hint}")
            elif stray := [name for name in (rule.args or {}).get("properties", ()) if name not in known]:
                warnings.append(f'{where} has no argument "{stray[0]}".{suggest(stray[0], known)}')
        return warnings

    @cached_property
    def _common_limits(self) -> Limits:
        return Limits(**self.limits._given) if self.limits else Limits()

    def limits_for(self, principal: Mapping[str, Any], asked: Mapping[str, Any]) -> Limits:
        """A submission can narrow a limit and never widen it."""
        limits = self._common_limits
        for rule, (bounds, _) in reversed(self._sources["limits"][0]):
            if rule.matches(Case(principal)):
                limits = msgspec.structs.replace(limits, **bounds._given)
        if not asked:
            return limits
        narrower = {
            name: value
            for name, value in asked.items()
            if (own := getattr(limits, name)) is None or value < own
        }
        return msgspec.structs.replace(limits, **narrower) if narrower else limits
