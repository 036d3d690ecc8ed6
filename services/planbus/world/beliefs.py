"""How differing beliefs become one value. Pure."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

from planbus.common.errors import crash_text
from planbus.common.json_values import same
from planbus.common.key_patterns import matches
from planbus.common.text import preview
from planbus.world.keys import DisputeRule, enforce, storable
from planbus_schemas.errors import BadInput
from planbus_schemas.facts import Belief, Declaration, Fact

# Each version holds all the beliefs, so their number bounds how fast a key's history grows.
MAX_BELIEFS = 100


def joined(key: str, beliefs: list[Belief], new: Belief) -> list[Belief]:
    """An author's belief replaces its earlier one, but each step of one run keeps its own."""
    kept = [
        old
        for old in beliefs
        if old.author != new.author or (old.run_id == new.run_id and old.step != new.step)
    ]
    if len(kept) >= MAX_BELIEFS:
        raise BadInput(
            f"{preview(key)} already has {MAX_BELIEFS} beliefs. Use `put` to settle it and start afresh."
        )
    return [*kept, new]


def belief_in(fact: Fact) -> Belief:
    """A version's own value, as its author's belief."""
    return Belief(**{name: getattr(fact, name) for name in Belief.__struct_fields__})


def reconcile(
    fact: Fact, current: Fact | None, declared: list[Declaration], functions: Mapping[str, DisputeRule]
) -> None:
    """Sets a new version's value from its beliefs, by the most specific declaration that has a rule."""
    beliefs = fact.beliefs
    if all(same(each.value, beliefs[0].value) for each in beliefs):
        adopt(fact, beliefs[-1].value)
        return
    fact.disputed = True
    adopt(fact, current.value if current else beliefs[0].value)
    declaration = next((each for each in declared if each.rule), None)
    if current and _stays_settled(current, beliefs, declaration):
        settle(fact, current.value, current.reason)
    elif declaration is None:
        fact.reason = "no rule is declared for this key"
    elif declaration.rule == "function" and declaration.pattern in functions:
        _apply_function(fact, functions[declaration.pattern], declared)
    elif declaration.rule in ("function", "planner", "person"):
        fact.awaiting, fact.reason = declaration.pattern, f"it is for the {declaration.rule} to settle"
    else:
        winners, why = _winners(beliefs, declaration)
        if winners and all(same(each.value, winners[0].value) for each in winners):
            settle(fact, winners[-1].value, f"{declaration.rule}: {why}")
        else:
            fact.reason = f"{declaration.rule}: {'there is a tie' if winners else why}"


def _stays_settled(current: Fact, beliefs: list[Belief], declaration: Declaration | None) -> bool:
    """A dispute that was settled is not reopened by an author who only repeats a belief."""
    new = beliefs[-1]
    return (
        current.settled
        and (declaration is None or declaration.rule in ("planner", "person"))
        and any(old.author == new.author and same(old.value, new.value) for old in current.beliefs)
    )


def _winners(beliefs: list[Belief], declaration: Declaration) -> tuple[list[Belief], str]:
    if declaration.rule == "latest":
        return beliefs[-1:], f"{beliefs[-1].author} spoke last"
    if declaration.rule == "confidence":
        best = max(each.confidence or 0.0 for each in beliefs)
        winners = [each for each in beliefs if (each.confidence or 0.0) == best]
        return winners, f"{winners[-1].author} is the most confident, at {best:g}"
    if declaration.rule == "majority":
        groups = [
            next(i for i, other in enumerate(beliefs) if same(other.value, each.value)) for each in beliefs
        ]
        votes = Counter(groups)
        most = max(votes.values())
        winners = [each for each, group in zip(beliefs, groups, strict=True) if votes[group] == most]
        return winners, f"{most} of {len(beliefs)} hold it"
    for pattern in declaration.trusted:
        if winners := [each for each in beliefs if matches(pattern, each.author)]:
            return winners, f"{winners[-1].author} is the most trusted"
    return [], "none of the authors is on the list"


def _apply_function(fact: Fact, function: DisputeRule, declared: list[Declaration]) -> None:
    """A rule that fails loses no belief: the dispute stays open, and says why."""
    name = getattr(function, "__name__", "the function")
    try:
        value = chosen_value(function(copy.deepcopy(fact.beliefs)), fact.key)
        enforce(declared, fact.key, value)
    except Exception as error:
        fact.reason = f"function: {name} failed: {crash_text(error)}"
    else:
        settle(fact, value, f"function: {name} chose it")


def chosen_value(returned: Any, key: str) -> Any:
    """A rule may return the winning belief, or a value of its own."""
    return storable(key, "value", returned.value if isinstance(returned, Belief) else returned)


def settle(fact: Fact, value: Any, reason: str) -> None:
    adopt(fact, value)
    fact.settled, fact.reason, fact.awaiting = True, reason, None


def adopt(fact: Fact, value: Any) -> None:
    """The fact's evidence and confidence are those of the latest belief that holds its value."""
    supporter = next((each for each in reversed(fact.beliefs) if same(each.value, value)), None)
    fact.value = value
    fact.evidence, fact.confidence = (supporter.evidence, supporter.confidence) if supporter else (None, None)
