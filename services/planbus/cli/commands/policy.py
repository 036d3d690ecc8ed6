"""`planbus policy`. Each command returns its exit code."""

from typing import Annotated

import typer
from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli.connection import ConnectionOptions

cli = typer.Typer(rich_markup_mode=None)

OfApp = Annotated[
    str | None, Option("--to", metavar="APP", help="That app's policy, and not the namespace's.")
]


@cli.callback()
def policy(context: typer.Context, nats: o.Nats = None, namespace: o.Namespace = None) -> None:
    """Set and show the namespace's policy, which every router applies."""
    context.default_map = {context.invoked_subcommand or "": {"nats": nats, "namespace": namespace}}


@cli.command()
def apply(
    file: Annotated[str, Argument(metavar="FILE", help="A policy, as YAML or JSON.")],
    by: o.By = None,
    json: o.Json = False,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Make a file the namespace's policy. It governs every run from now on."""
    from planbus.cli.admin import policies

    return policies.apply(ConnectionOptions(nats, namespace), file, by, json=json)


@cli.command()
def show(
    to: OfApp = None,
    version: Annotated[
        int | None, Option("--at-version", metavar="N", min=0, help="An earlier version.")
    ] = None,
    json: o.Json = False,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Print the stored policy, as a file that `apply` reads."""
    from planbus.cli.admin import policies

    return policies.show(ConnectionOptions(nats, namespace), to, version, json=json)


@cli.command()
def history(
    to: OfApp = None,
    limit: Annotated[int, Option("--limit", metavar="N", min=1, help="How many versions.")] = 50,
    json: o.Json = False,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """List the newest versions of the policy, with who set each and when."""
    from planbus.cli.admin import policies

    return policies.history(ConnectionOptions(nats, namespace), to, limit, json=json)


@cli.command()
def clear(
    to: OfApp = None,
    by: o.By = None,
    json: o.Json = False,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Remove the stored policy. Its history stays."""
    from planbus.cli.admin import policies

    return policies.clear(ConnectionOptions(nats, namespace), to, by, json=json)
