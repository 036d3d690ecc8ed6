"""`backup` and `restore`."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

from planbus.admin.backups import archive, transfer
from planbus.admin.backups.transfer import Contents
from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus.common.threads import run_loop
from planbus.insight import display
from planbus_bus.bus import Bus, open_bus

_RETRY_SECONDS = 30


def _open(server: ConnectionOptions, name: str, *, restoring: bool) -> AbstractAsyncContextManager[Bus]:
    return open_bus(
        server.nats, server.namespace, name=name, retry_timeout=_RETRY_SECONDS, restoring=restoring
    )


def backup(server: ConnectionOptions, file: str, *, json: bool) -> None:
    async def main() -> Contents:
        async with _open(server, "planbus backup", restoring=False) as bus:
            return await transfer.back_up(bus, Path(file))

    _report("Backed up", run_loop(main()), json=json)


def restore(server: ConnectionOptions, file: str, *, final: bool, json: bool) -> None:
    async def main(found: archive.Archive) -> Contents:
        async with _open(server, "planbus restore", restoring=True) as bus:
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
