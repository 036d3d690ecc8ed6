"""Read-only routes for the world. With `run`, a route covers only the keys of that run."""

from collections import deque
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from planbus.common.text import preview
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, Limit, NotFound, Position, Routes, Versioned, masked
from planbus.world import provenance
from planbus.world.provenance import FactTrail, StepTrail
from planbus.world.world import World, reader_of
from planbus_schemas.facts import Fact

routes = Routes()


class FactList(Struct):
    """`total` counts all that match. To read on, add to `offset`, and pass `revision` as `at`."""

    facts: list[Fact]
    total: int
    revision: int


class FactHistory(Struct):
    """`next` is the `cursor` of the older versions, or null if there are none."""

    versions: list[Fact]
    next: int | None


async def _world(backend: Backend, run_id: str | None) -> World:
    client = backend.client
    return client.world if run_id is None else client.run((await backend.find_run(run_id)).id).world


def _runs_of(fact: Fact) -> list[str]:
    """The runs whose secrets it may hold. A webhook may echo one into a key of the run that called it."""
    return list(filter(None, [fact.run_id, fact.scope, *(belief.run_id for belief in fact.beliefs)]))


async def masked_facts(backend: Backend, facts: list[Fact]) -> list[Fact]:
    """A tool may have written a secret that it was given into a fact."""
    if not await backend.masks.any():
        return facts
    masks = {
        runs: await backend.masks.of(*runs) for runs in {tuple(_runs_of(fact)) for fact in facts} if runs
    }
    return [masked(mask, fact) if (mask := masks.get(tuple(_runs_of(fact)))) else fact for fact in facts]


@routes.get(f"{STABLE}/world/facts")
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
    world = await _world(backend, run)
    revision = await world.revision() if at is None else at
    first: list[str] = []
    total, wanted = 0, offset + limit
    # The store has no order by key. Only keys are held, so that a large world takes little memory.
    async for fact in world.scan(prefix, at=at):
        if not disputed or (fact.disputed and not fact.settled):
            total += 1
            first.append(fact.key)
            if len(first) > 2 * wanted:
                first = sorted(first)[:wanted]
    facts = await world.get_many(sorted(first)[offset:wanted], at=at)
    return FactList(await masked_facts(backend, [fact for fact in facts.values() if fact]), total, revision)


@routes.get(f"{STABLE}/world/fact")
async def get_fact(backend: Backend, key: str, run: str | None = None) -> Versioned[Fact]:
    """Get a fact.

    Its `ETag` is what a write takes as `If-Match`. A key that is deleted or has expired is not found.
    """
    if (fact := await (await _world(backend, run)).get(key)) is None:
        raise _absent(key)
    [shown] = await masked_facts(backend, [fact])
    return Versioned(shown, fact.version)


def _absent(key: str, version: int | None = None) -> NotFound:
    what = f"key {preview(key)}" if version is None else f"version {version} of {preview(key)}"
    return NotFound(f"There is no {what}. {STABLE}/world/facts lists the keys.")


@routes.get(f"{STABLE}/world/history")
async def get_history(
    backend: Backend, key: str, run: str | None = None, limit: Limit = 50, cursor: Position | None = None
) -> FactHistory:
    """List the versions of a key, newest first."""
    last: deque[Fact] = deque(maxlen=limit + 1)
    async for fact in reader_of(await _world(backend, run)).versions(key):
        if cursor is not None and fact.version > cursor:
            break
        last.append(fact)
    if not last:
        raise _absent(key)
    older = last.popleft().version if len(last) > limit else None
    return FactHistory(await masked_facts(backend, list(reversed(last))), older)


@routes.get(f"{STABLE}/world/why")
async def get_provenance(
    backend: Backend, key: str, run: str | None = None, version: Position | None = None
) -> FactTrail:
    """Get a fact's provenance: the steps that wrote it, and what they relied on."""
    reader = reader_of(await _world(backend, run))
    if (trail := await provenance.why(reader.store, backend.bus.log, reader.scope, key, version)) is None:
        raise _absent(key, version)
    runs = list(_runs_in(trail))
    return masked(await backend.masks.of(*runs), trail) if runs else trail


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
