"""The commands about the bus itself, and their flags. Each returns its exit code."""

from typing import Annotated

import typer
from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli.connection import ConnectionOptions

cli = typer.Typer(rich_markup_mode=None)


@cli.command()
def agents(json: o.Json = False, nats: o.Nats = None, namespace: o.Namespace = None) -> int:
    """List who is alive, what they serve, and each pool's backlog."""
    from planbus.cli.admin import listings

    return listings.agents(ConnectionOptions(nats, namespace), json=json)


@cli.command()
def subscriptions(
    remove: Annotated[str | None, Option("--remove", metavar="NAME", help="Remove this one.")] = None,
    json: o.Json = False,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """List the durable subscriptions and their backlogs, or remove one."""
    from planbus.cli.admin import listings

    if remove is not None:
        return listings.unsubscribe(ConnectionOptions(nats, namespace), remove, json=json)
    return listings.subscriptions(ConnectionOptions(nats, namespace), json=json)


@cli.command()
def aside(
    limit: Annotated[int, Option("--limit", metavar="N", min=1, max=10_000, help="At most this many.")] = 50,
    json: o.Json = False,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """List the messages that were set aside as unusable, and why."""
    from planbus.cli.admin import listings

    return listings.aside(ConnectionOptions(nats, namespace), limit, json=json)


@cli.command()
def schema(
    name: Annotated[str | None, Argument(metavar="NAME", help="Leave it out to list the names.")] = None,
    out: Annotated[
        str | None, Option("--out", metavar="FOLDER", help="Write NAME.json there, or all with no NAME.")
    ] = None,
) -> int:
    """Print the JSON Schema of a plan, a policy, a grant, or a message on the wire."""
    from planbus.cli.admin import schemas

    return schemas.show(name, out)
