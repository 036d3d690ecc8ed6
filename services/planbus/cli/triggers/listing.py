"""`triggers`: each run trigger, with how far it has got. All the text that it shows is untrusted."""

import time
from contextlib import suppress

from msgspec import Struct

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.render.pages import emit_listing
from planbus.insight import display
from planbus.triggers.schedule import next_time
from planbus.triggers.states import is_set_up
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.triggers import Fired, RunTrigger, Skipped, Source, TriggerState


class Listed(Struct, kw_only=True):
    app: str
    name: str
    source: Source | None
    status: str
    paused_by: str | None
    problem: str | None
    last: Fired | None
    next_at: float | None
    skips: list[Skipped]


async def read_all(bus: Bus) -> dict[str, Listed]:
    await bus.triggers.refresh()
    await bus.registry.refresh()
    declared, states = bus.registry.all_triggers(), bus.triggers.all()
    return {key: _listed(key, declared.get(key), states.get(key)) for key in sorted({*declared, *states})}


def _listed(key: str, trigger: RunTrigger | None, stored: TriggerState | None) -> Listed:
    state, (app, _, name), next_at = stored or TriggerState(nonce=""), key.partition(":"), None
    if trigger is None:
        status = "undeclared"
    elif not is_set_up(trigger, state):
        status = "broken" if state.problem else "new"
    else:
        status = "active" if state.paused_by is None else "paused"
    if trigger and trigger.source.cron and status == "active":
        with suppress(BadInput):
            next_at = next_time(trigger.source, state.position)
    return Listed(
        app=app,
        name=name,
        source=trigger.source if trigger else state.source,
        status=status,
        paused_by=state.paused_by,
        problem=state.problem,
        last=state.last,
        next_at=next_at,
        skips=state.skips,
    )


def show(server: ConnectionOptions, *, json: bool) -> None:
    found = server.execute(read_all)
    heads = ["TRIGGER", "ON", "STATUS", "LAST", "RUN", "NEXT"]
    empty = "There are no triggers. Serve an app that has app.trigger(…), or add --triggers FILE."
    emit_listing([*found.values()], heads, (_row(*each) for each in found.items()), empty, json=json)
    notes = [note for key, each in found.items() for note in _notes(key, each)]
    if notes and not json:
        output.emit("\n".join(["", *(display.one_line(note, 500) for note in notes)]))


def _row(key: str, each: Listed) -> list[str]:
    last = [output.local_time(each.last.at), each.last.run_id] if each.last else ["", ""]
    upcoming = "" if each.next_at is None else output.local_time(each.next_at)
    is_overdue = each.next_at is not None and each.next_at < time.time() - 10
    status = f"paused by {each.paused_by}" if each.status == "paused" else each.status
    return [key, str(each.source or ""), status, *last, upcoming + " (overdue)" * is_overdue]


def _notes(key: str, each: Listed) -> list[str]:
    notes = [f"{key} cannot fire: {each.problem}"] if each.problem else []
    return notes + [f"{key} last skipped at {output.local_time(s.at)}. {s.reason}" for s in each.skips[-1:]]
