"""How anything is written: read, work out the next versions, and commit them if no key has changed."""

import heapq
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from planbus.common.json_values import digest, same
from planbus.common.text import preview
from planbus.telemetry.spans import world_write_span
from planbus.world.keys import DisputeRule, checked_key, declarations_for, enforce
from planbus.world.store import FactStore
from planbus_schemas.errors import BadInput, StaleWrite
from planbus_schemas.facts import Declaration, Fact, Prepared

#: An atomic batch holds 1,000 messages, and one may be the write's mark.
MAX_KEYS = 999
_MAX_CONFLICTS = 1000
# Stands for a run in the marks of writes that belong to none. No run id has a space, so no purge takes them.
_NO_RUN = " shared"


@dataclass
class Author:
    """Who writes. A step has a `seed`, the same on each attempt, from which its writes get their ids."""

    name: str
    trace: Callable[[], str]
    run_id: str | None = None
    step: str | None = None
    seed: str | None = None
    #: The functions that settle disputes and that this process has, by pattern.
    functions: Mapping[str, DisputeRule] = field(default_factory=dict)
    _free: dict[str, list[int]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def take_id(self, target: str) -> tuple[str, Callable[[], None]]:
        """The id of the step's nth write to a target, and a function that frees it if nothing is written.

        Only writes that were applied count, or a retried loop of conditional writes would apply twice.
        """
        if self.seed is None:
            return secrets.token_hex(12), lambda: None
        with self._lock:
            free = self._free.setdefault(target, [0])
            number = heapq.heappop(free)
            if not free:
                free.append(number + 1)

        def release_id() -> None:
            with self._lock:
                heapq.heappush(free, number)

        return digest([self.seed, target, number]), release_id


@dataclass
class Draft:
    """A key's next version, to be edited. `current` is None if the key is absent, deleted or expired."""

    fact: Fact
    current: Fact | None
    declared: list[Declaration]

    def expect(self, version: int | None) -> None:
        actual = self.current.version if self.current else 0
        if version is None or version == actual:
            return
        now = f"it is now at {actual}" if actual else "it is now absent"
        then = f"you read version {version}" if version else "you expected it to be absent"
        raise StaleWrite(
            f"Cannot write {preview(self.fact.key)}: {then}, and {now}. "
            "Read it again and reapply your change."
        )


async def write(
    store: FactStore,
    author: Author,
    scope: str | None,
    kind: str,
    keys: list[str],
    edit: Callable[[Draft], bool],
    expected: Mapping[str, int | None] | None = None,
    *,
    idempotency_key: str | None = None,
) -> list[Fact]:
    """`edit` may run again, and returns whether to write its key. Returns the versions that were written.

    Each `kind` of write is numbered separately, so a retry that skips one does not take another for it.
    Of the writes to these keys with one `idempotency_key`, whatever their kind, only the first is applied.
    The others return its versions for as long as the keys are stored.
    """
    with world_write_span(len(keys)):
        if len(keys) > MAX_KEYS:
            raise BadInput(f"One write holds at most {MAX_KEYS} keys, and this has {len(keys)}. Split it.")
        versions = {key: _checked_version(each) for key, each in (expected or {}).items() if each is not None}
        run_id = None if author.seed is None else author.run_id
        trace_id = author.trace()
        write_id, release_id = author.take_id(digest([kind, scope, sorted(map(checked_key, keys))]))
        if idempotency_key is not None:
            write_id, run_id = digest([scope, sorted(keys), idempotency_key]), scope or _NO_RUN
        maybe_applied = False
        try:
            for conflicts in range(_MAX_CONFLICTS):
                prepared = await store.prepare(scope, keys, write_id, run_id)
                drafts = [
                    _draft(author, trace_id, scope, key, last, prepared)
                    for key, last in zip(keys, prepared.current, strict=True)
                ]
                first = prepared.repeated
                if first is not None and await _was_applied(store, first, drafts, versions):
                    maybe_applied = True
                    return first
                for draft in drafts:
                    draft.expect(versions.get(draft.fact.key))
                facts = [_finish(draft) for draft in drafts if edit(draft)]
                # A step commits even nothing, or a deletion that found no key would find one on a retry.
                if not facts and run_id is None:
                    return []
                maybe_applied = True
                if (stored := await store.commit(facts, write_id, run_id)) is not None:
                    return stored
                maybe_applied = False
                await store.back_off(conflicts)
        finally:
            if not maybe_applied:
                release_id()
        raise StaleWrite(
            f"Cannot write {preview(keys[0])}: others got in first {_MAX_CONFLICTS} times. "
            "Spread the writes over more keys."
        )


def _checked_version(version: object) -> int:
    if not isinstance(version, int) or isinstance(version, bool) or version < 0:
        raise BadInput(f"`expect_version` is a fact's version, or 0 to create it, not {version!r:.100}.")
    return version


async def _was_applied(
    store: FactStore, first: list[Fact], drafts: list[Draft], versions: Mapping[str, int]
) -> bool:
    """Whether this call is the one that an earlier attempt applied as `first`.

    It is not if it expects a version that neither `first` replaced nor a fresh read could have given.
    Then it was stale in that attempt too, and `first` belongs to a later call.
    """
    current = {draft.fact.key for draft in drafts if draft.current}
    created = []
    for fact in first:
        version = versions.get(fact.key)
        if version and version < fact.version - 1:
            return False
        if version == 0 and fact.version > 1 and fact.key in current:
            created.append(fact.key)
    replaced = await store.snapshot(first[0].scope, created, first[0].revision - 1) if created else []
    return not any(fact.holds(first[0].at) for fact in replaced)


def _draft(
    author: Author, trace_id: str, scope: str | None, key: str, last: Fact | None, prepared: Prepared
) -> Draft:
    fact = Fact(
        key=key,
        scope=scope,
        version=last.version + 1 if last else 1,
        revision=last.revision if last else 0,
        author=author.name,
        at=prepared.now,
        trace_id=trace_id,
        run_id=author.run_id,
        step=author.step,
    )
    current = last if last and last.holds(prepared.now) else None
    return Draft(fact, current, declarations_for(prepared.declarations, key))


def _finish(draft: Draft) -> Fact:
    fact = draft.fact
    if not fact.deleted:
        # If a belief leaves the value unchanged, that value is not checked: it may predate the schema.
        if not (fact.disputed and draft.current and same(draft.current.value, fact.value)):
            enforce(draft.declared, fact.key, fact.value)
        ttl = next((each.ttl for each in draft.declared if each.ttl is not None), None)
        if fact.expires_at is None and ttl is not None:
            fact.expires_at = fact.at + ttl
    return fact
