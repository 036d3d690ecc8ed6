"""Facts in words. All that these functions return is one line, safe on a terminal."""

from planbus.cli import output
from planbus.common.json_values import preview, same
from planbus.insight import display
from planbus_schemas.facts import Belief, Fact


def name(text: str) -> str:
    """Whole, and quoted where it could be mistaken for another."""
    bare = text.isprintable() and text == text.strip() and text[:1] not in '"' and "  " not in text
    return display.visible(text) if bare else output.as_json(text, indent=None)


def value(fact: Fact, limit: int = 100) -> str:
    if fact.deleted:
        return "(deleted)"
    return preview(fact.value, limit) + (f"  ({state(fact)})" if fact.disputed else "")


def state(fact: Fact) -> str:
    return "settled" if fact.settled else "disputed"


def verdict(fact: Fact) -> str:
    return f"{state(fact)}: {display.one_line(fact.reason, 600)}"


def side(fact: Fact, belief: Belief) -> str:
    standing = ("won: " if same(belief.value, fact.value) else "lost: ") if fact.settled else ""
    return f"{standing}{name(belief.author)} says {preview(belief.value, 200)}"


def grounds(claim: Fact | Belief) -> list[str]:
    found = [] if claim.confidence is None else [f"confidence {claim.confidence:g}"]
    return found + ([] if claim.evidence is None else [f"evidence {preview(claim.evidence, 300)}"])


def source(claim: Fact | Belief) -> list[str]:
    return [f"step {name(claim.step)} of run {name(claim.run_id)}"] if claim.step and claim.run_id else []
