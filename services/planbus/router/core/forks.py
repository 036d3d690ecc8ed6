"""Starts a fork. Its results come from the source's own log, which the shell brings with the submission."""

from collections.abc import Sequence
from typing import Any

from planbus.plans.parse import parse_plan
from planbus.router.core import plan_acceptance
from planbus.router.core.interrupts import reconsider, stop
from planbus.router.core.turn import Turn
from planbus.runs.forks.cut import as_data, cut
from planbus_schemas.codes import Code, Reason
from planbus_schemas.errors import BadInput
from planbus_schemas.events import Record
from planbus_schemas.intents import Propose, Trigger
from planbus_schemas.outcomes import SideEffect


def begin(
    turn: Turn, source: Sequence[Record], others: Sequence[SideEffect], data: Any, *, others_live: bool
) -> None:
    """All that the fork keeps goes into its own log, so it outlives its source."""
    submission, edited = turn.run.submission, None
    if data is not None:
        edited, problems = parse_plan(data, turn.limits)
        if problems:
            plan_acceptance.reject(turn, problems, Propose(data))
            return
    try:
        made = cut(source, submission, edited, others)
        if made.plan is None and not submission.goal:
            raise BadInput("The source never had a valid plan, and has no goal. Give the fork a plan.")
    except BadInput as error:
        stop(turn, Code.INVALID_SUBMISSION, str(error), "validation")
        return
    made.forked.source_live |= others_live
    turn.emit(made.forked)
    for event in made.reused:
        turn.emit(event)
    if made.plan is None:
        reconsider(turn, Trigger(Reason.START), "the fork keeps no plan")
    else:
        plan_acceptance.consider(turn, as_data(made.plan))
