"""Each version of a run's plan in full, since the log holds only differences."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from planbus_schemas.events import PlanAccepted, Reconsidering, Record, StepReused
from planbus_schemas.intents import Trigger
from planbus_schemas.plans import Plan, Step


class Version(NamedTuple):
    plan: Plan
    at: float
    #: Why the planner was consulted, since the version before.
    triggers: list[Trigger]


def versions_in(records: Iterable[Record]) -> Iterator[Version]:
    """From the events, not the state after each record, since one record may hold several versions."""
    defined: dict[str, Step] = {}
    listed: dict[str, None] = {}
    triggers: list[Trigger] = []
    for record in records:
        for event in record.events:
            if isinstance(event, Reconsidering):
                triggers.append(event.trigger)
            elif isinstance(event, StepReused):
                # A fork's plan lists such a step as `kept`, with no definition.
                defined[event.step] = event.definition
            elif isinstance(event, PlanAccepted):
                defined |= {step.id: step for step in event.steps}
                for step_id in event.dropped:
                    del listed[step_id]
                listed |= dict.fromkeys([*event.kept, *(step.id for step in event.steps)])
                plan = Plan([defined[step_id] for step_id in listed], event.goal, event.answer)
                yield Version(plan, record.at, triggers)
                triggers = []
