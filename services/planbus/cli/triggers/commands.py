"""The commands for run triggers."""

from typing import Annotated

import typer
from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli.connection import ConnectionOptions
from planbus.cli.groups import Commands

cli = Commands()

Name = Annotated[str, Argument(metavar="TRIGGER", help="APP:NAME, or NAME where only one app has it.")]


@cli.callback(invoke_without_command=True)
def triggers(
    context: typer.Context, json: o.Json = False, nats: o.Nats = None, namespace: o.Namespace = None
) -> None:
    """List the run triggers with their last and next firing, or steer one."""
    if context.invoked_subcommand:
        context.default_map = {
            context.invoked_subcommand: {"nats": nats, "namespace": namespace, "json": json}
        }
        return
    from planbus.cli.triggers import listing

    listing.show(ConnectionOptions(nats, namespace), json=json)


@cli.command()
def pause(name: Name, by: o.By = None, json: o.Json = False, *, server: ConnectionOptions) -> None:
    """Stop a trigger from firing. Its times are skipped, and its facts and messages wait."""
    from planbus.cli.triggers import actions

    actions.pause(server, name, by, json=json)


@cli.command()
def resume(
    name: Name,
    discard: Annotated[bool, Option("--discard", help="Drop the facts and messages that wait.")] = False,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Let a paused trigger fire again."""
    from planbus.cli.triggers import actions

    actions.resume(server, name, discard=discard, json=json)


@cli.command()
def fire(
    name: Name,
    key: Annotated[
        str | None, Option("--key", metavar="KEY", help="For a fact trigger: the fact to fire on.")
    ] = None,
    data: Annotated[
        str | None, Option("--data", metavar="VALUE", help="For a subject trigger: JSON, else text.")
    ] = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Start a trigger's run now, even if it is paused, and print the run's id."""
    from planbus.cli.triggers import actions

    actions.fire(server, name, key, data, json=json)


@cli.command()
def remove(name: Name, json: o.Json = False, *, server: ConnectionOptions) -> None:
    """Remove a trigger that no running service declares, with whatever waits for it."""
    from planbus.cli.triggers import actions

    actions.remove(server, name, json=json)
