"""A run that exists to settle a disputed fact. Its answer becomes the fact's value."""

from collections.abc import Mapping
from typing import Any

import msgspec

from planbus.common.jsonschema.validate import violations
from planbus.common.text import preview
from planbus.router.core import budget, plan_acceptance
from planbus.router.core.interrupts import stop
from planbus.router.core.turn import Turn
from planbus.runs.state import Run
from planbus_schemas import events as e
from planbus_schemas.codes import Code, QuestionKind
from planbus_schemas.facts import Dispute, Fact
from planbus_schemas.tools import RULE

_SIDES_SHOWN = 10


def on_facts_read(turn: Turn, dispute: Dispute, facts: Mapping[str, Fact | None]) -> None:
    run = turn.run
    if dispute.key not in facts or run.stop or run.end:
        return
    fact = facts[dispute.key]
    if fact is None or not fact.holds(turn.now) or not is_open_to(run.id, dispute, fact):
        message = f"The fact {preview(dispute.key)} has changed since this dispute began."
        stop(turn, Code.CANCELLED, message, "overtaken", interrupt=True)
    elif dispute.key not in run.assumptions.facts:
        turn.emit(e.FactsSeen(facts={dispute.key: fact}))


def is_open_to(run_id: str, dispute: Dispute, fact: Fact) -> bool:
    """Whether the dispute is still current. A belief that the run itself adds does not outdate it."""
    its_own = fact.run_id == run_id and fact.awaiting is not None
    return fact.scope == dispute.scope and (fact.version == dispute.version or its_own)


def answer_error(run: Run, answer: Any) -> str | None:
    dispute = run.submission.dispute
    if dispute and dispute.schema is not None and (broken := violations(dispute.schema, answer)):
        return f"the answer breaks the fact's schema: {'; '.join(broken)}"
    return None


def advance(turn: Turn, dispute: Dispute) -> bool:
    """False if what comes next is an ordinary request to the planner."""
    run = turn.run
    if (fact := run.assumptions.facts.get(dispute.key)) is None:
        return True
    if dispute.rule == "function" and budget.affords(turn, RULE):
        plan_acceptance.consult(turn, RULE)
    elif dispute.rule == "person" and run.planning.answers:
        turn.emit(e.Concluded(answer=run.planning.answers[-1]))
    elif dispute.rule == "person":
        sides = "; ".join(f"{b.author} says {preview(b.value, 80)}" for b in fact.beliefs[:_SIDES_SHOWN])
        turn.ask(
            QuestionKind.CLARIFICATION,
            f"Beliefs about {preview(fact.key)} differ: {sides}. What is its value?",
            f"the rule for {preview(dispute.pattern)}",
            args={"key": fact.key, "beliefs": msgspec.to_builtins(fact.beliefs)},
            schema=dispute.schema,
        )
    return dispute.rule != "planner"
