"""`backup` and `restore`."""

from pathlib import Path

from planbus.admin.backups import archive, transfer
from planbus.admin.backups.transfer import Contents
from planbus.cli import output
from planbus.common.threads import run_loop
from planbus.insight import display
from planbus_bus.bus import open_bus

_RETRY_SECONDS = 30


def backup(nats: str | None, namespace: str | None, file: str, *, json: bool) -> None:
    async def main() -> Contents:
        async with open_bus(nats, namespace, name="planbus backup", retry_timeout=_RETRY_SECONDS) as bus:
            return await transfer.back_up(bus, Path(file))

    _report("Backed up", run_loop(main()), json=json)


def restore(nats: str | None, namespace: str | None, file: str, *, final: bool, json: bool) -> None:
    async def main(found: archive.Archive) -> Contents:
        name = "planbus restore"
        async with open_bus(nats, namespace, name=name, retry_timeout=_RETRY_SECONDS, restoring=True) as bus:
            return await transfer.restore(bus, found, final=final)

    with archive.reading(Path(file)) as found:
        _report("Restored", run_loop(main(found)), json=json)
    if not final:
        output.note(
            "Unfinished runs may have gone on after the backup, so each of their calls that is not "
            "idempotent counts as an unknown outcome before it starts."
        )


def _report(verb: str, contents: Contents, *, json: bool) -> None:
    runs, when = display.counted(contents.runs, "run"), output.local_time(contents.taken_at)
    text = f"{verb} {runs} and the world at revision {contents.revision}, as of {when}."
    output.emit_result(contents._asdict(), text, json=json)
