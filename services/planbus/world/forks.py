"""Copies a run's own keys to its fork, as the steps that the fork reuses had left them."""

from collections.abc import Collection

import msgspec

from planbus.common.json_values import digest
from planbus.world.reader import FactReader
from planbus.world.store import FactStore
from planbus_schemas.facts import Fact


async def copy_own_keys(store: FactStore, source: str, fork: str, reused: Collection[str]) -> None:
    """Idempotent, as it only creates keys. What the other steps wrote is left for them to write again."""

    def is_kept(fact: Fact) -> bool:
        return fact.run_id != source or fact.step is None or fact.step in reused

    reader, moment = FactReader(store, source), await store.moment(None)
    async for page in reader.pages("", moment):
        for last in page:
            kept = last if is_kept(last) else None
            if kept is None:
                async for version in reader.versions(last.key):
                    kept = version if is_kept(version) else kept
            if kept and kept.holds(moment.at):
                # Attributed to the fork, so that `is_kept` treats it in the same way in a fork of the fork.
                run_id = fork if kept.run_id == source else kept.run_id
                copy = msgspec.structs.replace(kept, scope=fork, run_id=run_id, version=1, revision=0)
                await store.commit([copy], digest([fork, copy.key]), None)
