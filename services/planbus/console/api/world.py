"""Read-only routes for the world. With `run`, a route covers only the keys of that run."""

from collections import deque
from collections.abc import Iterator
from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from planbus.common.text import preview
from planbus.console.access import READER
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, Limit, NotFound, Position, Routes, Versioned, masked
from planbus.gateways.reach import reaches_run
from planbus.policy.key_acl import visible_facts
from planbus.world import provenance
from planbus.world.keys import checked_key
from planbus.world.provenance import FactTrail, Side, StepTrail
from planbus.world.reader import FactReader
from planbus.world.world import World, reader_of
from planbus_schemas.facts import Belief, Fact

routes = Routes()

W = TypeVar("W", Fact, Belief)


class FactList(Struct):
    """`total` counts all that match. To read on, add to `offset`, and pass `revision` as `at`."""

    facts: list[Fact]
    total: int
    revision: int


class FactHistory(Struct):
    """`next` is the `cursor` of the older versions, or null if there are none."""

    versions: list[Fact]
    next: int | None


async def world_of(backend: Backend, run_id: str | None, key: str | None = None) -> World:
    if key is not None:
        backend.caller.require_key(key, run_id)
    client = backend.client
    return client.world if run_id is None else client.run((await backend.find_run(run_id)).id).world


def _runs_of(fact: Fact) -> list[str]:
    """The runs whose secrets it may hold. A webhook may echo one into a key of the run that called it."""
    return list(filter(None, [fact.run_id, fact.scope, *(belief.run_id for belief in fact.beliefs)]))


async def masked_facts(backend: Backend, facts: list[Fact]) -> list[Fact]:
    """A tool may have written a secret that it was given into a fact."""
    shown = [await with_own_runs(backend, fact) for fact in facts]
    if not await backend.masks.any():
        return shown
    masks = {
        runs: await backend.masks.of(*runs) for runs in {tuple(_runs_of(fact)) for fact in facts} if runs
    }
    pairs = zip(facts, shown, strict=True)
    return [masked(mask, it) if (mask := masks.get(tuple(_runs_of(fact)))) else it for fact, it in pairs]


async def with_own_runs(backend: Backend, written: W) -> W:
    """A key may be open to several tenants. Which of another's runs wrote it is not."""
    if not backend.caller.identity.confined:
        return written
    if isinstance(written, Fact):
        written = replace(written, beliefs=[await with_own_runs(backend, it) for it in written.beliefs])
    if written.run_id and not await backend.owners.within(backend.caller.identity, written.run_id):
        return replace(written, run_id=None, step=None, trace_id="")
    return written


@routes.get(f"{STABLE}/world/facts", READER)
async def list_facts(
    backend: Backend,
    prefix: str = "",
    disputed: bool = False,
    run: str | None = None,
    at: Position | None = None,
    limit: Limit = 50,
    offset: Annotated[int, Meta(ge=0, le=100_000)] = 0,
) -> FactList:
    """List facts by key, as of one revision.

    With `disputed`, only those whose dispute is not settled.
    """
    world = await world_of(backend, run)
    revision = await world.revision() if at is None else at
    first: list[str] = []
    total, wanted = 0, offset + limit
    # The store has no order by key. Only keys are held, so that a large world takes little memory.
    reader = FactReader(visible_facts(backend.bus.facts, backend.caller.identity.world), run)
    async for fact in reader.scan(checked_key(prefix, prefix=True), await reader.moment(at)):
        if not disputed or (fact.disputed and not fact.settled):
            total += 1
            first.append(fact.key)
            if len(first) > 2 * wanted:
                first = sorted(first)[:wanted]
    facts = await world.get_many(sorted(first)[offset:wanted], at=at)
    return FactList(await masked_facts(backend, [fact for fact in facts.values() if fact]), total, revision)


@routes.get(f"{STABLE}/world/fact", READER)
async def get_fact(backend: Backend, key: str, run: str | None = None) -> Versioned[Fact]:
    """Get a fact.

    Its `ETag` is what a write takes as `If-Match`. A key that is deleted or has expired is not found.
    """
    if (fact := await (await world_of(backend, run, key)).get(key)) is None:
        raise _absent(key)
    [shown] = await masked_facts(backend, [fact])
    return Versioned(shown, fact.version)


def _absent(key: str, version: int | None = None) -> NotFound:
    what = f"key {preview(key)}" if version is None else f"version {version} of {preview(key)}"
    return NotFound(f"There is no {what}. {STABLE}/world/facts lists the keys.")


@routes.get(f"{STABLE}/world/history", READER)
async def get_history(
    backend: Backend, key: str, run: str | None = None, limit: Limit = 50, cursor: Position | None = None
) -> FactHistory:
    """List the versions of a key, newest first."""
    last: deque[Fact] = deque(maxlen=limit + 1)
    async for fact in reader_of(await world_of(backend, run, key)).history(key):
        if cursor is not None and fact.version > cursor:
            break
        last.append(fact)
    if not last:
        raise _absent(key)
    older = last.popleft().version if len(last) > limit else None
    return FactHistory(await masked_facts(backend, list(reversed(last))), older)


@routes.get(f"{STABLE}/world/why", READER)
async def get_provenance(
    backend: Backend, key: str, run: str | None = None, version: Position | None = None
) -> FactTrail:
    """Get a fact's provenance: the steps that wrote it, and what they relied on."""
    reader = reader_of(await world_of(backend, run, key))
    if (trail := await provenance.why(reader.store, backend.bus.log, reader.scope, key, version)) is None:
        raise _absent(key, version)
    runs, identity = list(dict.fromkeys(_runs_in(trail))), backend.caller.identity
    await _prune(backend, trail, {each for each in runs if await reaches_run(backend.bus, identity, each)})
    return masked(await backend.masks.of(*runs), trail) if runs else trail


async def _prune(backend: Backend, trail: FactTrail | StepTrail | None, reached: set[str]) -> None:
    """Leaves out the steps of other runs than those, and the facts that the caller may not read."""
    below: list[FactTrail | StepTrail | None] = []
    if isinstance(trail, FactTrail):
        trail.fact = trail.fact and await with_own_runs(backend, trail.fact)
        for side in trail.sides:
            side.belief = await with_own_runs(backend, side.belief)
        holders: list[FactTrail | Side] = [trail, *trail.sides]
        for each in holders:
            each.step = each.step if each.step and each.step.run_id in reached else None
            below.append(each.step)
    elif trail:
        trail.relied_on = [each for each in trail.relied_on if backend.caller.may_use(each.key, each.scope)]
        below = [*trail.relied_on, *trail.inputs, *trail.items]
    for part in below:
        await _prune(backend, part, reached)


def _runs_in(trail: FactTrail | StepTrail | None) -> Iterator[str]:
    below: list[FactTrail | StepTrail | None] = []
    if isinstance(trail, FactTrail):
        yield from _runs_of(trail.fact) if trail.fact else ()
        below = [trail.step, *(side.step for side in trail.sides)]
    elif trail:
        yield trail.run_id
        below = [*trail.relied_on, *trail.inputs, *trail.items]
    for each in below:
        yield from _runs_in(each)
