"""`backup` and `restore`. Each returns its exit code."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli import output
from planbus.insight import display

if TYPE_CHECKING:
    from planbus.admin.backups.taking import Contents

cli = typer.Typer(rich_markup_mode=None)

_PATIENCE_SECONDS = 30


@cli.command()
def backup(
    file: Annotated[str, Argument(metavar="FILE", help="A new file.")],
    json: o.Json = False,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Write the namespace's runs, world and registry to a file, while it works."""
    from planbus.admin.backups.taking import back_up
    from planbus.hosting.roles import run_loop
    from planbus_bus.bus import open_bus

    async def main() -> "Contents":
        async with open_bus(nats, namespace, name="planbus backup", retry_timeout=_PATIENCE_SECONDS) as bus:
            return await back_up(bus, Path(file))

    _report("Backed up", run_loop(main()), json=json)
    return 0


@cli.command()
def restore(
    file: Annotated[str, Argument(metavar="FILE", help="A file of `planbus backup`.")],
    final: Annotated[
        bool, Option("--final", help="Every service was stopped before the backup, and none has run since.")
    ] = False,
    json: o.Json = False,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Fill an unused namespace from a backup."""
    from planbus.admin.backups import archive, restoring
    from planbus.hosting.roles import run_loop
    from planbus_bus.bus import open_bus

    async def main(found: archive.Archive) -> "Contents":
        name = "planbus restore"
        async with open_bus(
            nats, namespace, name=name, retry_timeout=_PATIENCE_SECONDS, restoring=True
        ) as bus:
            return await restoring.restore(bus, found, final=final)

    with archive.reading(Path(file)) as found:
        _report("Restored", run_loop(main(found)), json=json)
    if not final:
        output.note(
            "Unfinished runs may have gone on after the backup, so each of their calls that is not "
            "idempotent counts as an unknown outcome before it starts."
        )
    return 0


def _report(verb: str, contents: "Contents", *, json: bool) -> None:
    if json:
        output.emit_json(contents._asdict())
    else:
        when = display.local_time(contents.taken_at)
        runs = display.counted(contents.runs, "run")
        output.emit(f"{verb} {runs} and the world at revision {contents.revision}, as of {when}.")
