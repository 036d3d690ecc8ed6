"""Policy: what the router allows, asks about, retries and bounds. docs/policy.md is its reference."""

import contextlib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from pydantic import ConfigDict, Field

from planbus.common.config import parse_strict
from planbus.common.jsonschema.validate import Undecidable
from planbus.common.text import preview, suggest
from planbus.policy.budgets import Budget, Cap
from planbus.policy.invisible import refuse_invisible
from planbus.policy.principals import group_of, has_entries
from planbus.policy.rule import Rule, RuleInput, Suspicion
from planbus.policy.settings import DEFAULTS, Settings
from planbus.policy.typos import is_near_miss, matches_tool
from planbus_schemas.budgets import Quota
from planbus_schemas.errors import BadInput
from planbus_schemas.names import TENANT, USER
from planbus_schemas.plans import Limits
from planbus_schemas.tools import PROMPT, ToolSpec

# What a rule that cannot be evaluated gives. Its call is refused, so the other settings play no part.
_IF_UNDECIDABLE = {"review": "deny", "on_unknown": "ask"}
_MAX_CACHED_TOOLS = 20_000
#: A setting's value, and the name of the rule that gave it.
_Found = tuple[Any, str]


class Refusal(NamedTuple):
    message: str
    rule: str


class _ForTool(NamedTuple):
    """What is worked out once for each definition of a tool. Each entry has the index of its rule."""

    spec: ToolSpec
    #: Those of the policy's `_conditional_rules` that cover the tool.
    conditional: list[tuple[int, Rule]]
    #: The suspected typos of the rules that restrict a call.
    suspicions: list[tuple[int, Suspicion]]


class Policy(Settings):
    model_config = ConfigDict(frozen=True)

    rules: list[Rule] = Field(default_factory=list)
    budgets: list[Budget] = Field(default_factory=list)

    @classmethod
    def parse(cls, data: Any, source: str = "policy") -> "Policy":
        return parse_strict(cls, data, source, stored=True)

    @classmethod
    def parse_new(cls, data: Any, source: str = "policy") -> "Policy":
        """Stricter than `parse`, for a policy that its author can still fix. A stored one must stay valid."""
        policy = parse_strict(cls, data, source)
        refuse_invisible(data, source)
        policy._refuse_misspelt_keys(source)
        return policy

    def _refuse_misspelt_keys(self, source: str) -> None:
        """No run has such a key, so all of them would share one budget or quota."""
        places = {f"budgets[{index}]": each.per for index, each in enumerate(self.budgets)}
        places |= {f"rules[{index}]": each.per for index, each in enumerate(self.rules)}
        for place, per in places.items():
            for key in TENANT, USER:
                if per and is_near_miss(per, key):
                    raise BadInput(
                        f"{source}, {place}: `per` is {preview(per)}, and all runs that lack that key "
                        f'would count as one. Did you mean "{key}"?'
                    )

    def as_data(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    def setting(self, name: str, case: RuleInput) -> tuple[Any, str]:
        """A setting's value, and the name of the rule that gave it: the first that matches and sets it."""
        rules, otherwise = self._sources[name]
        for rule, found in rules:
            try:
                if rule.matches(case):
                    return found
            except Undecidable:
                if name in _IF_UNDECIDABLE:
                    return _IF_UNDECIDABLE[name], found[1]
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
                if (value := getattr(rule, name)) is not None and not rule.per
            ]
            own = getattr(self, name, None)
            sources[name] = rules, (DEFAULTS.get(name), f"default {name}") if own is None else (own, name)
        return sources

    @cached_property
    def uniform(self) -> dict[str, _Found]:
        """The settings that no rule sets, which are the same for every run and call."""
        return {
            name: found for name, (rules, found) in self._sources.items() if not rules and name != "review"
        }

    @cached_property
    def tests_args(self) -> bool:
        return any(rule.args is not None for rule in self.rules)

    @cached_property
    def names_approvers(self) -> bool:
        """Whether some call may have other approvers than the rest of its run."""
        return any(rule.approvers or rule.self_approval is not None for rule in self.rules)

    def approvers_refusal(self, case: RuleInput) -> Refusal | None:
        """Why nobody can approve a call: a loose match must not take it from a later rule's approvers."""
        for name in "approvers", "self_approval":
            rules, otherwise = self._sources[name]
            loose: list[_Found] = []
            value, rule_name = otherwise
            for rule, found in rules:
                with contextlib.suppress(Undecidable):
                    if not rule.matches(case):
                        continue
                    loose.append(found)
                    if not rule.fits_loosely(case):
                        value, rule_name = loose.pop()
                        break
            for later, later_name in [*loose[1:], (value, rule_name)] if loose else ():
                first, first_name = loose[0]
                if _admits_more(first, later):
                    why = (
                        f"the call is refused, since the policy does not say whether {first_name} or "
                        f"{later_name} is for it: an argument is missing, or of a type that the first does "
                        "not bound. Give that rule's `args` a `type` and `required`"
                    )
                    return Refusal(why, first_name)
        return None

    def caps(self, principal: Mapping[str, Any]) -> list[Cap]:
        """For each `per`, window and unit, the first budget that is for this principal, or nearly so."""
        found: dict[object, Cap] = {}
        for wanted, caps in self._caps:
            if verdict := wanted is None or has_entries(principal, wanted, exactly=False):
                for cap in caps:
                    # One that it only nearly matches binds it, and hides no later one.
                    found.setdefault((cap.per, cap.window, cap.unit) if verdict is True else cap.rule, cap)
        return list(found.values())

    @cached_property
    def _caps(self) -> list[tuple[dict[str, Any] | None, list[Cap]]]:
        """For each budget, its `principal` and its caps."""
        return [(each.principal, each.caps(f"budgets[{index}]")) for index, each in enumerate(self.budgets)]

    def quotas(self, case: RuleInput) -> tuple[Quota, ...]:
        """The call's limits from rules with `per`. For each key and setting, the first match holds."""
        if not self._quota_rules:
            return ()
        found: dict[str, dict[str, Any]] = {}
        for per, rule in self._quota_rules:
            with contextlib.suppress(Undecidable):
                if rule.matches(case):
                    found[per] = rule.quota | found.get(per, {})
        return tuple(Quota(per, group_of(case.principal, per), **each) for per, each in found.items())

    @cached_property
    def _quota_rules(self) -> list[tuple[str, Rule]]:
        return [(rule.per, rule) for rule in self.rules if rule.per]

    def refusal(self, case: RuleInput, pools: Mapping[str, ToolSpec]) -> Refusal | None:
        """Why the rules cannot be trusted to decide on a call or a run. `pools` are all known tools."""
        if not self.rules:
            return None
        for index, suspicion in self._for_tool(case.tool).suspicions if case.tool else ():
            if suspicion.is_uncleared(pools):
                why = f"rules[{index}] of the policy seems to be meant for it: {suspicion.message}"
                return Refusal(f"the call is refused, since {why}", f"rules[{index}]")
        decided: set[str] = set()
        for index, rule in self._conditional_rules_for(case.tool):
            try:
                if not rule.sets <= decided and rule.matches(case):
                    # Limits combine, so a later rule's count too.
                    decided |= rule.sets - {"limits"}
            except Undecidable as why:
                what, name = "call" if case.tool else "run", f"rules[{index}]"
                return Refusal(
                    f"the {what} is refused, since {name} of the policy cannot be evaluated: {why}", name
                )
        return None

    @cached_property
    def _conditional_rules(self) -> list[tuple[int, Rule]]:
        """The rules up to the last with `args` or `principal`, as only those can be undecidable."""
        rules = list(enumerate(self.rules))
        return rules[: max((index + 1 for index, rule in rules if rule.args or rule.principal), default=0)]

    def _conditional_rules_for(self, spec: ToolSpec | None) -> list[tuple[int, Rule]]:
        return self._for_tool(spec).conditional if spec else self._conditional_rules

    def _for_tool(self, spec: ToolSpec) -> _ForTool:
        known = self._by_pool.get(spec.pool)
        if known is None or (known.spec is not spec and known.spec != spec):
            if len(self._by_pool) >= _MAX_CACHED_TOOLS:
                self._by_pool.clear()
            found = [
                (index, suspicion)
                for index, rule in enumerate(self.rules)
                if rule.review in ("ask", "deny") or rule.bars_approvers
                for suspicion in self._suspicions_of(index, spec)
            ]
            covering = [each for each in self._conditional_rules if each[1].covers(spec)]
            known = self._by_pool[spec.pool] = _ForTool(spec, covering, found)
        return known

    @cached_property
    def _by_pool(self) -> dict[str, _ForTool]:
        return {}

    def _suspicions_of(self, index: int, spec: ToolSpec) -> list[Suspicion]:
        """A typo does no harm where earlier rules decide all that the corrected rule would."""
        if spec.name.startswith("@") or not (found := list(self.rules[index].suspicions(spec))):
            return []
        earlier = (rule for rule in self.rules[:index] if not (rule.args or rule.principal))
        decided = {name for rule in earlier if rule.covers(spec) for name in rule.sets}
        return [] if self.rules[index].sets <= decided else found

    def inspect(self, specs: Iterable[ToolSpec], whose: str = "of this app") -> list[str]:
        """Raises BadInput for a rule that nearly names one of these tools, or an argument or a value of one.

        Returns warnings of other rules that match none of them, whose tool may come later.
        """
        pools = {spec.pool: spec for spec in specs if not spec.name.startswith("@")}
        typos, warnings = [], []
        for index, rule in enumerate(self.rules):
            named = [spec for spec in pools.values() if rule.tool is None or matches_tool(rule.tool, spec)]
            suspicions = (s for spec in named or pools.values() for s in self._suspicions_of(index, spec))
            if typo := next((each for each in suspicions if each.is_uncleared(pools)), None):
                typos.append(f"policy, rules[{index}]: {typo.message}.")
            elif warning := _unmatched_warning(rule, named, list(pools.values()), whose):
                warnings.append(f'policy, rules[{index}]: "{rule.tool}" {warning}')
        if typos:
            raise BadInput("\n".join(typos[:20]))
        return warnings

    def unmatched(self, case: RuleInput, *, approved: bool) -> dict[str, Any]:
        """The `args` of each rule that would have stopped the call, had its arguments been different.

        The executor checks them against the arguments as the tool reads them, which no router can see. The
        call must have no `refusal`.
        """
        found = {}
        for index, rule in self._conditional_rules_for(case.tool) if self.rules else ():
            if rule.review and rule.matches(case):
                break
            stops = rule.review == "deny" or (rule.review == "ask" and not approved)
            if stops and case.tool and rule.is_for(case.principal):
                found[f"rules[{index}]"] = rule.args
        for name in ("approvers", "self_approval") if approved and case.tool else ():
            for rule, (_, place) in self._sources[name][0]:
                if rule.matches(case):
                    break
                if (
                    rule.bars_approvers
                    and case.tool
                    and rule.covers(case.tool)
                    and rule.is_for(case.principal)
                ):
                    found[place.partition(".")[0]] = rule.args
        return found

    @cached_property
    def _common_limits(self) -> Limits:
        return Limits(**self.limits._given) if self.limits else Limits()

    def limits_for(self, principal: Mapping[str, Any], asked: Mapping[str, Any]) -> Limits:
        """A submission can narrow a limit and never widen it."""
        limits = self._common_limits
        for rule, (bounds, _) in reversed(self._sources["limits"][0]) if self.rules else ():
            if rule.is_for(principal) is True:
                limits = msgspec.structs.replace(limits, **bounds._given)
        if not asked:
            return limits
        narrower = {
            name: value
            for name, value in asked.items()
            if (own := getattr(limits, name)) is None or value < own
        }
        return msgspec.structs.replace(limits, **narrower) if narrower else limits


def _admits_more(first: list[str] | bool, later: list[str] | bool | None) -> bool:
    """Compares two values of `approvers`, or of `self_approval`."""
    if isinstance(first, list):
        return isinstance(later, list) and "*" not in later and not set(first) <= set(later)
    return first and not later


def _unmatched_warning(rule: Rule, named: list[ToolSpec], specs: list[ToolSpec], whose: str) -> str | None:
    if rule.tool is None or "[" in rule.tool or rule.tool.rpartition(":")[2] == PROMPT:
        return None
    app, _, tool = rule.tool.rpartition(":")
    if not named:
        # A rule for an app that is not here says nothing of these tools.
        others = [spec.name for spec in specs if fnmatchcase(spec.app, app or "*")]
        return f"matches no tool {whose}.{suggest(tool, others)}" if others else None
    known = {name for spec in named for name in spec.args.get("properties", ())}
    unknown = next((name for name in (rule.args or {}).get("properties", ()) if name not in known), None)
    return None if unknown is None else f"has no argument {preview(unknown)}.{suggest(unknown, known)}"
