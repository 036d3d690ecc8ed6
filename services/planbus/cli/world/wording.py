"""Facts as text. Each string is one line, and safe to print on a terminal."""

from planbus.cli import output
from planbus.common.json_values import same
from planbus.common.text import preview
from planbus.insight import display
from planbus_schemas.facts import Belief, Fact


def name(text: str) -> str:
    """Never truncated, and quoted if it could be mistaken for another name."""
    bare = text.isprintable() and text == text.strip() and text[:1] not in '"' and "  " not in text
    return display.visible(text) if bare else output.as_json(text, indent=None)


def value(fact: Fact) -> str:
    if fact.deleted:
        return "(deleted)"
    return preview(fact.value, 100) + (f"  ({state(fact)})" if fact.disputed else "")


def state(fact: Fact) -> str:
    return "settled" if fact.settled else "disputed"


def dispute_text(fact: Fact) -> str:
    return f"{state(fact)}: {display.one_line(fact.reason, 600)}"


def side(fact: Fact, belief: Belief) -> str:
    outcome = ("won: " if same(belief.value, fact.value) else "lost: ") if fact.settled else ""
    return f"{outcome}{name(belief.author)} says {preview(belief.value, 200)}"


def grounds(assertion: Fact | Belief) -> list[str]:
    found = [] if assertion.confidence is None else [f"confidence {assertion.confidence:g}"]
    return found + ([] if assertion.evidence is None else [f"evidence {preview(assertion.evidence, 300)}"])


def source(assertion: Fact | Belief) -> list[str]:
    return (
        [f"step {name(assertion.step)} of run {name(assertion.run_id)}"]
        if assertion.step and assertion.run_id
        else []
    )
