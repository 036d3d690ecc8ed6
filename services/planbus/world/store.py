"""What the world needs from storage. Every call is one request and one reply, so it can be relayed."""

from typing import Protocol

from planbus_schemas.facts import Declaration, Fact, Moment, Page, Prepared


class FactStore(Protocol):
    """`scope` is a run's id, or None for the shared keys. Only `get` hides deleted and expired facts."""

    async def get(self, scope: str | None, key: str) -> Fact | None: ...

    async def prepare(self, scope: str | None, keys: list[str], write: str, run_id: str | None) -> Prepared:
        """With a `run_id`, an earlier attempt may have applied the write. Deleting the run drops its mark."""

    async def commit(self, facts: list[Fact], write: str, run_id: str | None) -> list[Fact] | None:
        """Store all or none, once. Each fact comes with the `revision` that it replaces, or 0.

        Gives the facts as stored, or None if one of the keys has changed. With a `run_id` there may
        be no facts, and the write still counts as applied.
        """

    async def back_off(self, conflicts: int) -> None: ...

    async def moment(self, revision: int | None) -> Moment:
        """Now, or a revision. One in the middle of a write stands for that write's end."""

    async def snapshot(self, scope: str | None, keys: list[str], revision: int) -> list[Fact]: ...

    async def scan(self, scope: str | None, prefix: str, revision: int, cursor: list[str] | None) -> Page:
        """Each key with the prefix as of a revision, in no order. Start with a cursor of None."""

    async def versions(self, scope: str | None, key: str, after: int) -> Page:
        """A key's versions after a revision, oldest first. An empty page is the end."""

    async def changes(self, scope: str | None, prefix: str, after: int, wait: bool) -> Page:
        """Likewise for a prefix. With `wait`, an empty page comes only after a pause."""

    async def purge(self, scope: str | None, prefix: str) -> int:
        """Remove every version of the keys with the prefix, and count those keys.

        `prepare` then gives such a key as a deletion, so that its versions count on. Nothing else shows it.
        """

    async def declare(self, declaration: Declaration) -> None: ...

    async def declarations(self) -> list[Declaration]: ...
