"""Finds what belongs to an erasure. It changes nothing, so a dry run uses it too."""

import asyncio
import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from planbus.history.related_forks import MAX_LISTED, listed_forks
from planbus.history.threads import owner_key
from planbus_bus.admin.erasures import Erasures, Order, Queued
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion, peek_fields
from planbus_bus.stores.fact_purge import Version
from planbus_bus.stores.run_entries import Selection
from planbus_bus.stores.runlog import UnreadableLog
from planbus_bus.transport.api import Stored
from planbus_schemas.errors import BadInput
from planbus_schemas.events import RunStarted
from planbus_schemas.messages import Envelope, Submit
from planbus_schemas.names import checked, thread_of

AT_ONCE = 16
SKEW_SECONDS = 60.0
# The ids of the runs that routers start for a fact, with its revision unless a person fired the trigger.
_FOR_FACT = re.compile(r"(?:dispute-|[^@]+:[^@]+@r)(\d+)|[^@]+:[^@]+@hand-\w+")
_NEEDED = "principal", "parent", "fork", "dispute", "caused_by", "retry_of", "app"


@dataclass(frozen=True, slots=True)
class Origin:
    """What a run's submission says of whose it is."""

    run_id: str
    app: str
    principal: dict[str, Any]
    #: It holds data of these runs: its parent, its source, or the run whose own key it settles.
    holds: frozenset[str]
    #: The shared fact that it was started for.
    key: str | None = None
    revision: int | None = None
    writer: str | None = None
    #: It started before the erasure was first ordered.
    is_old: bool = False


def origin_of(run_id: str, submission: Submit) -> Origin:
    parent, fork, dispute = submission.parent, submission.fork, submission.dispute
    holds = [each.run_id for each in (parent, fork) if each]
    holds += filter(None, [submission.retry_of, dispute.scope if dispute else None])
    known = run_id, submission.app, submission.principal, frozenset(holds)
    cause = submission.input.get("trigger")
    key = dispute.key if dispute else cause.get("key") if isinstance(cause, dict) else None
    if not (isinstance(key, str) and (named := _FOR_FACT.fullmatch(run_id))) or (dispute and dispute.scope):
        return Origin(*known)
    return Origin(*known, key, int(named[1]) if named[1] else None, submission.caused_by)


@dataclass
class Found:
    runs: set[str] = field(default_factory=set)
    #: Ids under which only a thread's message or a refused submission has stored anything.
    unstarted: set[str] = field(default_factory=set)
    threads: set[str] = field(default_factory=set)
    messages: list[Queued] = field(default_factory=list)
    #: The runs that were started for a shared fact, and that stay.
    for_facts: list[Origin] = field(default_factory=list)


class Search:
    def __init__(self, bus: Bus, order: Order) -> None:
        self._bus, self._order, self._store = bus, order, Erasures(bus)

    async def runs(self, known: Collection[str], since: float | None, *, by_principal: bool) -> Found:
        """The runs that started after `since`, and belong to the principal or hold data of the `known`."""
        bus, order, found = self._bus, self._order, Found()
        owners: set[str] = set()
        # In the order in which a run passes them, so that none slips between two reads.
        if by_principal:
            await self._posts(found, owners)
        queued = [(each, await self._queued_origin(each)) async for each in self._store.queued_submissions()]
        origins = await self._indexed(since, by_principal=by_principal)
        for message, origin in queued:
            if origin and (await bus.log.head(origin.run_id))[0]:
                # The log decides whose the id is. This may be a second submission, which will be refused.
                if by_principal and order.covers(origin.principal):
                    found.messages.append(message)
                origin = await self._logged_origin(origin.run_id)
            origins += [origin] if origin else []
        erased = {*known, *found.unstarted}
        for origin in origins:
            # An old run that names a known id, and comes before it here, means an earlier run with that id.
            holds = not origin.holds.isdisjoint(found.runs if origin.is_old else erased)
            if holds or (by_principal and order.covers(origin.principal)) or self._is_for_key(origin, erased):
                found.runs.add(origin.run_id)
                erased.add(origin.run_id)
                owners.add(owner_key(origin.app, origin.principal))
                if origin.key is not None:
                    # Its forks have its input, and their ids do not show that they are for a fact.
                    found.runs |= await self._forks_of(origin)
                    erased |= found.runs
            elif origin.key is not None:
                found.for_facts.append(origin)
        if by_principal:
            await self._remnants(found, owners)
        found.threads |= {thread for run_id in found.runs if (thread := thread_of(run_id))}
        return found

    async def parent_of(self, run_id: str) -> str | None:
        with contextlib.suppress(LookupError, TypeError):
            fields = await self._bus.log.first_fields(run_id)
            return str(fields["events"][0]["submission"]["parent"]["run_id"])
        return None

    def _is_for_key(self, origin: Origin, erased: Collection[str]) -> bool:
        if origin.key is None or (through := self._order.purges_through(origin.key)) is None:
            return False
        if origin.revision is None:
            return origin.writer in erased or self._order.searched_at is None
        return origin.writer in erased or origin.revision <= through

    async def _forks_of(self, source: Origin) -> set[str]:
        _, names = await listed_forks(self._bus, source.run_id)
        family, forks = {source.run_id, *names}, set[str]()
        if len(names) >= MAX_LISTED:
            # The list has only the newest. Every fork has its source's app and principal.
            pages = self._bus.indexes.newest_runs(selection=Selection(app=source.app))
            names += [
                run.run_id async for page in pages for _, run in page if run.principal == source.principal
            ]
        for name in reversed(names):
            if (origin := await self._logged_origin(name)) and not origin.holds.isdisjoint(family):
                family.add(name)
                forks.add(name)
        return forks

    async def _indexed(self, since: float | None, *, by_principal: bool) -> list[Origin]:
        """Oldest first, so that each follows the runs whose data it holds."""
        origins, ordered_at = list[Origin](), self._order.first_at - SKEW_SECONDS
        async for page in self._bus.indexes.newest_runs(since=since):
            runs = [run for _, run in page if since is None or (run.started_at or since) >= since]
            # Only a log names a fork's source, but a fork has its source's principal.
            unclear = [run.run_id for run in runs if not by_principal or _FOR_FACT.fullmatch(run.run_id)]
            logged: dict[str, Origin] = {}
            for start in range(0, len(unclear), AT_ONCE):
                read = await asyncio.gather(*map(self._logged_origin, unclear[start : start + AT_ONCE]))
                logged |= {each.run_id: each for each in read if each}
            for run in runs:
                holds = frozenset(filter(None, (run.parent, run.retry_of)))
                is_old = (run.started_at or ordered_at) < ordered_at
                if run.run_id in logged:
                    origins.append(replace(logged[run.run_id], is_old=is_old))
                elif holds or self._order.covers(run.principal):
                    origins.append(Origin(run.run_id, run.app, run.principal, holds, is_old=is_old))
        return origins[::-1]

    async def _logged_origin(self, run_id: str) -> Origin | None:
        with contextlib.suppress(LookupError, TypeError):
            fields = await self._bus.log.first_fields(run_id)
            if not fields:
                return None
            if submission := _peeked(run_id, fields["events"][0]["submission"]):
                return origin_of(run_id, submission)
        with contextlib.suppress(UnreadableLog):
            async with contextlib.aclosing(self._bus.log.read(run_id)) as records:
                async for _, record in records:
                    if record and record.events:
                        first = record.events[0]
                        return origin_of(run_id, first.submission) if isinstance(first, RunStarted) else None
        return None

    async def _queued_origin(self, message: Queued) -> Origin | None:
        run_id, submission = await self._open(message.stored)
        return origin_of(run_id, submission) if run_id and submission else None

    async def _open(self, stored: Stored) -> tuple[str | None, Submit | None]:
        """The run of a submission or of a thread's message, and the fields that tell whose it is."""
        fields = peek_fields(stored.data)
        run_id = _run_id(fields.get("run_id"))
        if submission := _peeked(run_id or "", fields.get("payload")):
            return run_id, submission
        with contextlib.suppress(MalformedMessage, UnsupportedVersion):
            payload = (await self._bus.codec.decode(stored.data, Envelope)).payload
            return run_id, _peeked(run_id or "", msgspec.to_builtins(payload))
        return run_id, None

    async def _posts(self, found: Found, owners: set[str]) -> None:
        async for thread, stored in self._bus.threads.all_messages():
            run_id, post = await self._open(stored)
            if post and self._order.covers(post.principal):
                found.messages.append(Queued("claim", stored))
                found.threads.add(thread)
                owners.add(owner_key(post.app, post.principal))
                # The message's large values are under this id. A client could have named any other.
                if run_id and thread_of(run_id) == thread and not (await self._bus.log.head(run_id))[0]:
                    found.unstarted.add(run_id)

    async def _remnants(self, found: Found, owners: set[str]) -> None:
        """Transcripts and refused messages whose runs have no log, or only a tombstone."""
        bus, suspects = self._bus, set[str]()
        async for entry in bus.threads.all_entries():
            if entry.owner in owners and (thread := thread_of(entry.run_id)):
                found.threads.add(thread)
                suspects.add(entry.run_id)
        async for message, letter in self._store.dead_letters():
            if set(self._order.principal) <= set(letter.principal):
                found.messages.append(message)
                suspects.update(filter(None, [_run_id(letter.run_id)]))
        for run_id in suspects - found.runs:
            # The inbox first: a submission leaves it only once it is in the log.
            if not await bus.inbox.has_submission(run_id):
                head = (await bus.log.heads([run_id])).get(run_id)
                if head is None or head.deleted:
                    found.unstarted.add(run_id)

    async def shared_keys(
        self, erased: Collection[str], after: int
    ) -> tuple[list[Version], dict[str, Version]]:
        """A version of each key to purge, and by key the last that the runs wrote of each other key."""
        purged: dict[str, Version] = {}
        remaining: dict[str, Version] = {}
        async for version in self._bus.facts.purger.versions(None, "", after):
            if version.opened is None:
                # An earlier attempt may have stopped after this tombstone.
                if self._order.prefixes and version.revision > self._order.first_revision:
                    purged.setdefault(version.subject, version)
                continue
            fact = version.opened.fact
            theirs = fact.run_id in erased or any(belief.run_id in erased for belief in fact.beliefs)
            fact.value, fact.evidence, fact.beliefs, version.opened.entry.fact = None, None, [], None
            if (through := self._order.purges_through(fact.key)) is None:
                remaining |= {fact.key: version} if theirs else {}
            elif theirs or version.revision <= through:
                purged[version.subject] = version
        return [*purged.values()], remaining


def _run_id(name: object) -> str | None:
    try:
        return checked("run id", name)
    except BadInput:
        return None


def _peeked(run_id: str, payload: object) -> Submit | None:
    """None if a field that is needed is in a blob, which leaves a null in its place."""
    needed = (*_NEEDED, "input") if _FOR_FACT.fullmatch(run_id) else _NEEDED
    if not isinstance(payload, dict):
        return None
    try:
        return msgspec.convert({name: payload[name] for name in needed if name in payload}, Submit)
    except msgspec.ValidationError:
        return None
