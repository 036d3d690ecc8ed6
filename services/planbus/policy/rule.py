"""One rule of a policy: what it may say, and which calls and runs it matches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from planbus.common.config import ArgsSchema
from planbus.common.jsonschema.tighten import restriction_matches, tightened, with_numbers
from planbus.common.jsonschema.validate import Undecidable, evaluate, with_defaults
from planbus.policy.principals import check_principal, has_entries
from planbus.policy.settings import RUN_SETTINGS, Pattern, PrincipalKey, Settings
from planbus.policy.typos import (
    Typo,
    matches_tool,
    nearly_matches_tool,
    tool_typo_message,
    typos_in,
)
from planbus.policy.unchecked import unchecked_reason
from planbus_schemas.codes import Effect
from planbus_schemas.tools import ToolSpec

_QUOTA_SETTINGS = "concurrency", "rate"


@dataclass(slots=True)
class RuleInput:
    """What a rule is matched against: a run's principal and, for a call, its tool and arguments."""

    principal: Mapping[str, Any]
    tool: ToolSpec | None = None
    args: dict[str, Any] | None = None
    # Cached by the rule's id, since arguments may be large. Holding the rule keeps its id from reuse.
    _verdicts: dict[int, tuple["Rule", bool]] = field(default_factory=dict, init=False, compare=False)


@dataclass(slots=True)
class Suspicion:
    """A rule seems to have a typo, unless some tool `clears` it by matching the rule as written."""

    message: str
    clears: Callable[[ToolSpec], bool]
    cleared_by: ToolSpec | None = None

    def is_uncleared(self, pools: Mapping[str, ToolSpec]) -> bool:
        # The tools are searched again only once the one that was found has gone or changed.
        if self.cleared_by is None or pools.get(self.cleared_by.pool) is not self.cleared_by:
            self.cleared_by = next(filter(self.clears, pools.values()), None)
        return self.cleared_by is None


class Rule(Settings):
    tool: Pattern | None = None
    effect: Effect | None = None
    args: Annotated[ArgsSchema, Field(min_length=1)] | None = None
    principal: Annotated[dict[str, Any], Field(min_length=1)] | None = None

    review: Literal["allow", "ask", "deny"] | None = None
    per: PrincipalKey | None = None

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        settings = self._given()
        if not settings:
            raise ValueError(
                "this rule sets nothing. Add `review: allow`, `ask` or `deny`, or another setting"
            )
        if self._is_about_calls() and (misplaced := [name for name in settings if name in RUN_SETTINGS]):
            raise ValueError(
                f"`{misplaced[0]}` is for a whole run, so its rule can match on `principal` only"
            )
        if self.per and (other := [name for name in settings if name not in _QUOTA_SETTINGS]):
            raise ValueError(f"`per` is for `rate` and `concurrency`. Give `{other[0]}` a rule of its own")
        if self.per and self.args is not None:
            raise ValueError("a rule with `per` counts all of a tool's calls, so leave `args` out")
        if self.concurrency and not self.per and (self.args is not None or self.principal is not None):
            raise ValueError(
                "`concurrency` is for a tool's whole pool, so match on `tool` or `effect` only, "
                "or add `per: tenant`"
            )
        if self.unavailable_after and self.args is not None:
            raise ValueError("`unavailable_after` holds whatever the arguments, so leave `args` out")
        check_principal(self.principal)
        return self

    def _given(self) -> list[str]:
        return [name for name in (*Settings.model_fields, "review") if getattr(self, name) is not None]

    def _is_about_calls(self) -> bool:
        return self.tool is not None or self.effect is not None or self.args is not None

    @cached_property
    def sets(self) -> frozenset[str]:
        return frozenset(f"{name} per {self.per}" if self.per else name for name in self._given())

    @property
    def bars_approvers(self) -> bool:
        return bool(self.approvers) or self.self_approval is False

    def fits_loosely(self, case: RuleInput) -> bool:
        """Whether the call, which it matches, has a value that it does not bound: null, for a `maximum`."""
        if self.args is None or case.tool is None or case.args is None:
            return False
        args = with_numbers(self.args, with_defaults(case.tool.args, case.args))
        return not evaluate(self._permitted, args, formats=True)

    @cached_property
    def _permitted(self) -> Any:
        return tightened(self.args, present=True)

    def covers(self, spec: ToolSpec) -> bool:
        return self.effect in (None, spec.effect) and (self.tool is None or matches_tool(self.tool, spec))

    @cached_property
    def quota(self) -> dict[str, Any]:
        return self.model_dump(include=set(_QUOTA_SETTINGS), exclude_none=True)

    def is_for(self, principal: Mapping[str, Any]) -> bool | Undecidable:
        if self.principal is None:
            return True
        # A rule that allows needs the exact value. Any other must not be evaded by an extra space.
        return has_entries(principal, self.principal, exactly=self.review == "allow")

    def matches(self, case: RuleInput) -> bool:
        """Raises Undecidable, unless another of its conditions is known to fail."""
        if (known := case._verdicts.get(id(self))) is None:
            known = case._verdicts[id(self)] = self, self._matches(case)
        return known[1]

    def _matches(self, case: RuleInput) -> bool:
        if (spec := case.tool) is None:
            if self._is_about_calls():
                return False
        elif not self.covers(spec):
            return False
        if not (verdict := self.is_for(case.principal)):
            return False
        if spec and self.args is not None and (case.args is None or not self._fits(spec, case.args)):
            return False
        if isinstance(verdict, Undecidable):
            raise verdict
        return True

    def _fits(self, spec: ToolSpec, args: dict[str, Any]) -> bool:
        """A value of a type that the schema does not bound matches any rule but one that allows."""
        # With the defaults filled in, or leaving an argument out would slip under a bound on it.
        args = with_defaults(spec.args, args)
        if self.review == "allow":
            fits = evaluate(self._permitted, with_numbers(self.args, args), formats=True)
        else:
            fits = restriction_matches(self.args, args)
        # Only a verdict that lets the call through depends on the tool's own validation.
        lets_through = (self.review and fits == (self.review == "allow")) or (
            self.bars_approvers and not fits
        )
        if lets_through and (why := unchecked_reason(self.args, spec.args, args)):
            raise Undecidable(why)
        return fits

    def suspicions(self, spec: ToolSpec) -> Iterator[Suspicion]:
        """The typos that this rule would have, were this the only tool."""
        if self.covers(spec):
            for typo in typos_in(self.args, spec) if self.args else ():
                yield Suspicion(typo.message, partial(self._clears, typo))
        elif self.tool and self.effect in (None, spec.effect) and nearly_matches_tool(self.tool, spec):
            yield Suspicion(tool_typo_message(self.tool, spec), partial(matches_tool, self.tool))

    def _clears(self, typo: Typo, spec: ToolSpec) -> bool:
        return self.covers(spec) and typo.is_valid_for(spec)
