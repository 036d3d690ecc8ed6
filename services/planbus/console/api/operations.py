"""What an operator does to the whole deployment: pausing, erasing and purging."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from planbus.client import erasure, pauses
from planbus.client.erasure import Erasure
from planbus.console.access import DEPLOYMENT_ADMIN, DEPLOYMENT_READER
from planbus.console.api.steering import Attribution
from planbus.console.api.world import world_of
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, Routes
from planbus_schemas.stored import Pause

routes = Routes()

# Less than a proxy waits for a response.
_ERASE_SECONDS = 30.0


class PauseList(Struct):
    pauses: list[Pause]


class NewPause(Attribution, kw_only=True):
    """`name` is `APP:TOOL`, `APP:*`, or a tool or an app where that can mean only one."""

    name: Annotated[str, Meta(max_length=200)]


class NewErasure(Struct, kw_only=True, forbid_unknown_fields=True):
    """`keys` are prefixes of shared keys, which are purged too."""

    principal: dict[str, Any]
    keys: list[str] = []
    dry_run: bool = False


class Purged(Struct):
    keys: int


@routes.get(f"{STABLE}/pauses", DEPLOYMENT_READER)
async def list_pauses(backend: Backend) -> PauseList:
    """List the tools and apps that are paused."""
    return PauseList(await pauses.paused(backend.bus))


@routes.post(f"{STABLE}/pauses", DEPLOYMENT_ADMIN, 200)
async def pause(backend: Backend, body: NewPause) -> Pause:
    """Pause a tool or an app, for every tenant. Its calls wait, and no run fails."""
    return await pauses.pause(backend.bus, body.name, by=backend.caller.signer(body.by), reason=body.reason)


@routes.delete(f"{STABLE}/pauses", DEPLOYMENT_ADMIN)
async def resume(backend: Backend, name: str) -> None:
    """Resume a tool or an app. One that is not paused is no error."""
    await pauses.resume(backend.bus, name)


@routes.post(f"{STABLE}/erasures", DEPLOYMENT_ADMIN, 202)
async def erase(backend: Backend, body: NewErasure) -> Erasure:
    """Erase the runs and threads of a principal.

    The data is gone only if `left` is empty. Routers go on with the rest, so repeat the request until it is.
    """
    for prefix in body.keys:
        backend.caller.require_key(f"{prefix}*", None, writing=True)
    return await erasure.erase(
        backend.bus, body.principal, body.keys, dry_run=body.dry_run, timeout=_ERASE_SECONDS
    )


@routes.post(f"{STABLE}/world/purge", DEPLOYMENT_ADMIN, 200)
async def purge_facts(backend: Backend, prefix: str, run: str | None = None) -> Purged:
    """Remove every version of the keys that start with `prefix`, for good."""
    backend.caller.require_key(f"{prefix}*", run, writing=True)
    return Purged(await (await world_of(backend, run)).purge(prefix))
