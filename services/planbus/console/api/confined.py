"""A run that a caller reaches may quote what it does not: a whole policy, other runs, and shared facts."""

from typing import Any

import msgspec

from planbus.console.api.world import with_own_runs
from planbus.console.backend import Backend
from planbus_schemas.facts import Fact
from planbus_schemas.stored import Pause


def confined_pause(backend: Backend, queue: str) -> Pause | None:
    """The pause that stops a queue now. An operator's reason may well name another tenant."""
    pause = backend.bus.registry.pause_of(queue)
    if pause and backend.caller.identity.confined:
        return msgspec.structs.replace(pause, by="an operator", reason="")
    return pause


async def confine_event(backend: Backend, kind: str, data: dict[str, Any]) -> None:
    """Edits `data`, which is the masked copy of an event."""
    match kind:
        case "run_started":
            await _confine_submission(backend, data["submission"])
        case "run_hosted":
            await _confine_submission(backend, data)
        case "facts_seen" if facts := data.get("facts"):
            data["facts"] = {
                key: await _shown(backend, fact) for key, fact in facts.items() if _may_read(backend, fact)
            }
        case "reconsidering":
            await confine_trigger(backend, data["trigger"])


async def confine_trigger(backend: Backend, trigger: dict[str, Any]) -> None:
    if not (change := trigger.get("change")):
        return
    if _may_read(backend, change["before"]) and _may_read(backend, change["after"]):
        change.update({side: await _shown(backend, change[side]) for side in ("before", "after")})
    else:
        del trigger["change"]


async def _confine_submission(backend: Backend, submission: dict[str, Any]) -> None:
    if not (identity := backend.caller.identity).confined:
        return
    # A policy has the rules, budgets and approvers of every tenant.
    submission.pop("policy", None)
    submission.pop("grant", None)
    if (cause := submission.get("caused_by")) and not await backend.owners.within(identity, cause):
        del submission["caused_by"]


def _may_read(backend: Backend, fact: dict[str, Any] | None) -> bool:
    return fact is None or backend.caller.may_use(fact["key"], fact.get("scope"))


async def _shown(backend: Backend, fact: dict[str, Any] | None) -> Any:
    if fact is None or not backend.caller.identity.confined:
        return fact
    return msgspec.to_builtins(await with_own_runs(backend, msgspec.convert(fact, Fact)))
