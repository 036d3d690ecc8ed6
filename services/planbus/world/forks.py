"""Copies a run's own keys to its fork, as the steps that the fork reuses had left them."""

from collections.abc import Collection

import msgspec

from planbus.common.json_values import digest
from planbus.world.store import FactStore
from planbus_schemas.facts import Fact


async def copy_own_keys(shelf: FactStore, source: str, fork: str, reused: Collection[str]) -> None:
    """Idempotent, as it only creates keys. What the other steps wrote is left for them to write again."""

    def is_kept(fact: Fact) -> bool:
        return fact.run_id != source or fact.step is None or fact.step in reused

    moment, cursor = await shelf.moment(None), None
    while True:
        page = await shelf.scan(source, "", moment.revision, cursor)
        for last in page.facts:
            kept, after = last if is_kept(last) else None, 0
            while kept is not last and (older := await shelf.versions(source, last.key, after)).facts:
                kept, after = next(filter(is_kept, reversed(older.facts)), kept), older.cursor
            if kept and kept.holds(moment.at):
                # As the fork's own, so that a fork of the fork judges it by the same rule.
                run_id = fork if kept.run_id == source else kept.run_id
                copy = msgspec.structs.replace(kept, scope=fork, run_id=run_id, version=1, revision=0)
                await shelf.commit([copy], digest([fork, copy.key]), None)
        if (cursor := page.cursor) is None:
            return
