"""Run triggers: what `planbus triggers` lists and does."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct
from msgspec.structs import replace

from planbus.client import triggers
from planbus.client.triggers import ListedTrigger
from planbus.console.access import DEPLOYMENT_ADMIN, DEPLOYMENT_READER
from planbus.console.api.steering import Name
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, NotFound, Routes
from planbus.triggers import control
from planbus.triggers.checks import key_named
from planbus_schemas.errors import BadInput

routes = Routes()

_ONE = f"{STABLE}/triggers/{{trigger}}"


class TriggerList(Struct):
    triggers: list[ListedTrigger]


class TriggerPause(Struct, kw_only=True, forbid_unknown_fields=True):
    by: Name | None = None


class TriggerResumption(Struct, kw_only=True, forbid_unknown_fields=True):
    """With `discard`, the facts and messages that came during the pause fire nothing."""

    discard: bool = False


class NewFiring(Struct, kw_only=True, forbid_unknown_fields=True):
    """A fact trigger needs `key`, and a subject trigger `data`. The same `id` again starts no second run."""

    key: str | None = None
    data: Any = UNSET
    id: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,16}$(?!\n)")] | None = None


class FiredRun(Struct):
    run_id: str


async def _find(backend: Backend, name: str) -> str:
    await backend.bus.triggers.require_rights()
    known = await triggers.read_all(backend.bus)
    try:
        return key_named(name, known)
    except BadInput as error:
        raise NotFound(str(error)) from None


@routes.get(f"{STABLE}/triggers", DEPLOYMENT_READER)
async def list_triggers(backend: Backend) -> TriggerList:
    """List the triggers, with their last and next firing: what `planbus triggers --json` prints."""

    def shown(each: ListedTrigger) -> ListedTrigger:
        skips = [it for it in each.skips if it.key is None or backend.caller.may_use(it.key, None)]
        return replace(each, skips=skips)

    return TriggerList([shown(each) for each in (await triggers.read_all(backend.bus)).values()])


@routes.post(f"{_ONE}/pause", DEPLOYMENT_ADMIN, 204)
async def pause_trigger(backend: Backend, trigger: str, body: TriggerPause) -> None:
    """Pause a trigger. Its times are skipped, and its facts and messages wait."""
    await control.pause(backend.bus, await _find(backend, trigger), backend.caller.signer(body.by))


@routes.post(f"{_ONE}/resume", DEPLOYMENT_ADMIN, 204)
async def resume_trigger(backend: Backend, trigger: str, body: TriggerResumption) -> None:
    """Resume a trigger."""
    await control.resume(backend.bus, await _find(backend, trigger), discard=body.discard)


@routes.post(f"{_ONE}/fire", DEPLOYMENT_ADMIN, 202)
async def fire_trigger(backend: Backend, trigger: str, body: NewFiring) -> FiredRun:
    """Start a trigger's run now, whatever its `when`, `overlap` and pause."""
    found = await _find(backend, trigger)
    if body.key is not None:
        # The fact's value becomes the run's input, which the caller can read.
        backend.caller.require_key(body.key, None)
    return FiredRun(await triggers.fire(backend.bus, found, body.key, body.data, firing_id=body.id))


@routes.delete(_ONE, DEPLOYMENT_ADMIN)
async def remove_trigger(backend: Backend, trigger: str) -> None:
    """Forget a trigger that no running service declares."""
    await triggers.remove(backend.bus, await _find(backend, trigger))
