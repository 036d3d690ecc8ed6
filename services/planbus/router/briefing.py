"""Puts the state into a request to a planner that does not read the run's log."""

import logging

import msgspec

from planbus.runs.state import Run
from planbus.runs.views import state_of
from planbus.world.reader import read_facts
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Consult

log = logging.getLogger("planbus.router")


async def attach_state(bus: Bus, run: Run, pool: str, request: Consult) -> Consult:
    if (patterns := bus.registry.needs_state.get(pool)) is None:
        return request
    state = state_of(run, bus.registry.pools)
    try:
        facts = await read_facts(bus.facts, run.fact_scope, run.assumed(), patterns)
    except BadInput as error:
        log.warning("%s gets only the facts that its plan assumes: %s", pool, error)
        facts = await read_facts(bus.facts, run.fact_scope, run.assumed())
    state.facts = {key: fact for key, fact in facts.items() if fact}
    return msgspec.structs.replace(
        request,
        state=state,
        plan=run.proposal[0] if run.proposal else None,
        model=run.consult.model if run.consult else None,
    )
