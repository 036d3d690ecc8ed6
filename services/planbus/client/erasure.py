"""Orders the erasure of a principal's data, carries it out, and reports on it."""

import contextlib
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from planbus.client.submission import json_mapping
from planbus.common.text import preview
from planbus.history.reader import History
from planbus.world.keys import checked_number, checked_purge_prefix
from planbus_bus.admin.erasures import Erasures, Order, Prefix
from planbus_bus.bus import Bus
from planbus_bus.stores.dead_letters import principal_digests
from planbus_bus.stores.runlog import UnreadableLog
from planbus_schemas.errors import BadInput, StorageFull
from planbus_schemas.names import principal_value

if TYPE_CHECKING:
    from planbus.router.erasure.search import Origin

ERASE_SECONDS = 60.0
MAX_PREFIXES = 100
_EXPLAINED = 20


class Erasure(Struct, kw_only=True):
    """What an erasure removed, or in a dry run would remove, and what stays."""

    dry_run: bool = False
    runs: list[str] = []
    threads: list[str] = []
    purged_keys: int = 0
    # Shared keys that the erased runs wrote. They stay until they are purged.
    shared_keys: list[str] = []
    # Runs of triggers and disputes that hold what was written to those keys. They go with their keys.
    derived_runs: list[str] = []
    # By run, why it is still there. Routers go on with these.
    left: dict[str, str] = {}


class ErasureIncomplete(TimeoutError):
    def __init__(self, erasure: Erasure) -> None:
        run_id, why = next(iter(erasure.left.items()))
        more = f" {len(erasure.left) - 1} more runs are left too." if len(erasure.left) > 1 else ""
        super().__init__(
            f'Run "{run_id}" is not erased yet: {why}.{more} '
            "Routers go on with the erasure. Erase again to see that it has finished."
        )
        self.erasure = erasure


async def erase(
    bus: Bus,
    principal: Mapping[str, Any],
    keys: Sequence[str] = (),
    *,
    dry_run: bool = False,
    timeout: float = ERASE_SECONDS,
) -> Erasure:
    """The data is gone unless the result has anything `left`. `timeout` bounds the wait for live runs."""
    from planbus.router.erasure.eraser import RESUME_SECONDS, Eraser, free_storage

    digests, texts, store = (
        principal_digests(_checked_principal(principal)),
        _checked_keys(keys),
        Erasures(bus),
    )
    if checked_number("timeout", timeout) is None:
        raise BadInput("`timeout` is a number of seconds.")
    if not dry_run:
        await store.require_rights()
    has_freed = False
    while True:
        order = Order(principal=digests, at=time.time(), due=time.time() + RESUME_SECONDS)
        version, earlier = await store.get(order.id)
        revision = await bus.facts.revision()
        prefixes = [*(earlier.prefixes if earlier else ()), *(Prefix.of(text, revision) for text in texts)]
        order.prefixes = [*{each.digest: each for each in prefixes}.values()]
        order.first_revision = earlier.first_revision if earlier else revision
        order.first_at = earlier.first_at if earlier else order.at
        if dry_run:
            return await _preview(bus, order)
        try:
            if written := await store.swap(order, version):
                progress = await Eraser(bus, order, written).run(timeout)
                break
        except StorageFull:
            if has_freed:
                raise
            await free_storage(bus, order)
            has_freed = True
    return Erasure(
        runs=sorted(progress.runs - progress.left),
        threads=sorted(progress.threads),
        purged_keys=progress.purged_keys,
        shared_keys=progress.shared_keys,
        derived_runs=_derived(progress.for_facts.values(), progress.shared_keys, progress.runs),
        left=await _reasons(bus, sorted(progress.left)),
    )


def _checked_principal(principal: Mapping[str, Any]) -> dict[str, Any]:
    given = json_mapping("principal", principal)
    if not given:
        raise BadInput('An empty principal would erase every run. Say whose, as in {"tenant": "acme"}.')
    for key in given:
        if not principal_value(given, key):
            raise BadInput(f"The principal's {preview(key)} is empty. Give the value whose data is to go.")
    return given


def _checked_keys(keys: Sequence[str]) -> list[str]:
    if not isinstance(keys, list | tuple) or len(keys) > MAX_PREFIXES:
        raise BadInput(f'`keys` is a list of up to {MAX_PREFIXES} prefixes, as in ["customers/17/"].')
    return [checked_purge_prefix(prefix) for prefix in keys]


async def _preview(bus: Bus, order: Order) -> Erasure:
    from planbus.router.erasure.eraser import marked_runs, remaining_keys
    from planbus.router.erasure.search import Search

    search, marks = Search(bus, order), await marked_runs(bus, order, forget=False)
    found = await search.runs(marks, None, by_principal=True)
    purged, written = await search.shared_keys({*marks, *found.runs}, 0)
    earlier = await remaining_keys(bus, order, forget=False)
    shared = sorted({*written, *(key for key in earlier if order.purges_through(key) is None)})
    return Erasure(
        dry_run=True,
        runs=sorted(found.runs),
        threads=sorted(found.threads),
        purged_keys=sum(version.opened is not None for version in purged),
        shared_keys=shared,
        derived_runs=_derived(found.for_facts, shared, found.runs),
    )


def _derived(origins: "Iterable[Origin]", keys: list[str], erased: Collection[str]) -> list[str]:
    written = set(keys)
    return sorted({each.run_id for each in origins if each.key in written and each.run_id not in erased})


async def _reasons(bus: Bus, run_ids: list[str]) -> dict[str, str]:
    if run_ids and not await bus.has_router():
        return dict.fromkeys(run_ids, "it must be cancelled first, and no router is running. Start one")
    reasons = dict.fromkeys(run_ids, "it has not stopped yet. `planbus explain` says what it waits for")
    for run_id in run_ids[:_EXPLAINED]:
        with contextlib.suppress(UnreadableLog):
            run = (await History.load(bus.log, run_id)).run
            if run.stop and (question := next(iter(run.questions.values()), None)):
                reasons[run_id] = f"its undo waits for a person to answer {question.id}"
    return reasons
