"""Reads the world for a turn of the router's core, which does no I/O of its own."""

from collections.abc import Iterable

from planbus.policy.key_acl import visible_facts
from planbus.router.core.decide import Arrival
from planbus.runs.state import Run
from planbus.world.reader import history_since, last_versions
from planbus.world.store import FactStore
from planbus_schemas.facts import KeyHistory


async def with_facts(arrival: Arrival, store: FactStore, run: Run, keys: Iterable[str]) -> Arrival:
    """The arrival with these keys as they are at one moment, and the past of those that steps wait for."""
    if not (keys := list(keys)):
        return arrival._replace(facts={}, histories={})
    store = visible_facts(store, run.submission.world)
    moment, histories = await store.moment(None), {}
    facts = await last_versions(store, run.fact_scope, keys, moment)
    for key in [key for key in facts if key in run.fact_waits.by_key]:
        history, last = KeyHistory(revision=moment.revision), facts[key]
        if (since := run.fact_waits.since(key)) is not None:
            history = await history_since(store, run.fact_scope, key, since, moment.revision)
        history.current = last if last and last.holds(moment.at) else None
        histories[key] = history
    return arrival._replace(facts=facts, histories=histories)
