"""`triggers`: each run trigger, with how far it has got. All the text that it shows is untrusted."""

import time

from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.cli.render.pages import emit_listing
from planbus.client.triggers import ListedTrigger, read_all
from planbus.insight import display


def show(server: ConnectionOptions, *, json: bool) -> None:
    found = server.execute(read_all)
    heads = ["TRIGGER", "ON", "STATUS", "LAST", "RUN", "NEXT"]
    empty = "There are no triggers. Serve an app that has app.trigger(…), or add --triggers FILE."
    emit_listing([*found.values()], heads, (_row(*each) for each in found.items()), empty, json=json)
    notes = [note for key, each in found.items() for note in _notes(key, each)]
    if notes and not json:
        output.emit("\n".join(["", *(display.one_line(note, 500) for note in notes)]))


def _row(key: str, each: ListedTrigger) -> list[str]:
    last = [output.local_time(each.last.at), each.last.run_id] if each.last else ["", ""]
    upcoming = "" if each.next_at is None else output.local_time(each.next_at)
    is_overdue = each.next_at is not None and each.next_at < time.time() - 10
    status = f"paused by {each.paused_by}" if each.status == "paused" else each.status
    return [key, str(each.source or ""), status, *last, upcoming + " (overdue)" * is_overdue]


def _notes(key: str, each: ListedTrigger) -> list[str]:
    notes = [f"{key} cannot fire: {each.problem}"] if each.problem else []
    return notes + [f"{key} last skipped at {output.local_time(s.at)}. {s.reason}" for s in each.skips[-1:]]
