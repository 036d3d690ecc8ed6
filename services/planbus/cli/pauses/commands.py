"""The commands that pause and resume a tool or an app."""

from typing import Annotated

from typer import Argument

from planbus.cli import options as o
from planbus.cli.connection import ConnectionOptions
from planbus.cli.groups import Commands

cli = Commands()

_NAME_HELP = "A tool or an app. In full, APP:TOOL or APP:*."


@cli.command()
def pause(
    name: Annotated[
        str | None, Argument(metavar="NAME", help=f"{_NAME_HELP} Leave it out to list the pauses.")
    ] = None,
    reason: o.Reason = "",
    by: o.By = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Start no more calls of a tool or an app. Its runs wait."""
    from planbus.cli.pauses import actions

    if name is None:
        actions.show(server, json=json)
    else:
        actions.pause(server, name, reason, by, json=json)


@cli.command()
def resume(
    name: Annotated[str, Argument(metavar="NAME", help=_NAME_HELP)],
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Let the calls of a paused tool or app start again."""
    from planbus.cli.pauses import actions

    actions.resume(server, name, json=json)
