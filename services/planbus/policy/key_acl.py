"""Limits a call's access to the world: to the keys of its grant, and to no other run's keys."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from planbus.common.text import preview
from planbus.world.keys import DisputeRule, matches
from planbus.world.store import FactStore
from planbus.world.writer import Author
from planbus_schemas.errors import NotGranted
from planbus_schemas.facts import Page
from planbus_schemas.messages import Call


@dataclass(frozen=True)
class KeyAcl:
    """Patterns of keys. What may be written may also be read, since a write reads what it replaces."""

    read: tuple[str, ...] = ("*",)
    write: tuple[str, ...] = ("*",)

    also: "KeyAcl | None" = None

    @classmethod
    def of(cls, bounds: list["KeyAcl"]) -> "KeyAcl":
        """What all of them allow."""
        return replace(bounds[0], also=cls.of(bounds[1:])) if bounds else _EVERY_KEY

    def allows(self, key: str, *, writing: bool) -> bool:
        if self.also and not self.also.allows(key, writing=writing):
            return False
        return any(matches(pattern, key) for pattern in (self.write if writing else self.read + self.write))

    def require(self, keys: list[str], *, writing: bool) -> None:
        for key in keys:
            if not self.allows(key, writing=writing):
                verb = "write" if writing else "read"
                raise NotGranted(
                    f"this executor's grant does not let it {verb} {preview(key)}. See its world.{verb}"
                )


_EVERY_KEY = KeyAcl()


def author_of(pool: str, run_id: str, trace_id: str, call: Call, rules: Mapping[str, DisputeRule]) -> Author:
    # A `settle` is not the tool's code, so its writes must not be deduplicated against the tool's.
    seed = f"{call.idempotency_key}:settle" if call.settle else call.idempotency_key
    return Author(pool, lambda: trace_id, run_id, call.step, seed, rules)


async def call_fact_store(store: FactStore, keys: KeyAcl, run_id: str, method: str, args: list[Any]) -> Any:
    """Calls a method of the fact store for a tool. Listings leave out the keys that it may not read."""
    if method == "commit":
        scopes = [fact.scope for fact in args[0]]
        keys.require([fact.key for fact in args[0]], writing=True)
    elif method in ("get", "versions", "snapshot", "prepare"):
        scopes = [args[0]]
        keys.require([args[1]] if isinstance(args[1], str) else args[1], writing=method == "prepare")
    elif method in ("scan", "changes"):
        scopes = [args[0]]
    elif method in ("moment", "back_off"):
        scopes = []
    else:
        raise NotGranted("a tool cannot declare what holds for keys. Use app.declare")
    if any(scope not in (None, run_id) for scope in scopes):
        raise NotGranted("a tool cannot reach the keys of another run")
    reply = await getattr(store, method)(*args)
    if isinstance(reply, Page):
        reply.facts = [fact for fact in reply.facts if keys.allows(fact.key, writing=False)]
    return reply
