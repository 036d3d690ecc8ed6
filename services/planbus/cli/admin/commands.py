"""The commands that administer a namespace."""

from typing import Annotated

import typer
from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli.connection import ConnectionOptions
from planbus.cli.groups import Commands

cli = Commands()
policy_cli = Commands()


@cli.command()
def agents(json: o.Json = False, *, server: ConnectionOptions) -> None:
    """List who is alive, what they serve, and each pool's backlog."""
    from planbus.cli.admin import listings

    listings.agents(server, json=json)


@cli.command()
def subscriptions(
    remove: Annotated[str | None, Option("--remove", metavar="NAME", help="Remove this one.")] = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """List the durable subscriptions and their backlogs, or remove one."""
    from planbus.cli.admin import listings

    if remove is not None:
        listings.unsubscribe(server, remove, json=json)
    else:
        listings.subscriptions(server, json=json)


@cli.command()
def erase(
    principal: Annotated[
        list[str] | None, Option("--principal", metavar="KEY=VALUE", help="Whose data. All must match.")
    ] = None,
    keys: Annotated[
        list[str] | None, Option("--keys", metavar="PREFIX", help="Purge these shared keys too. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what would go, and remove nothing.")] = False,
    timeout: Annotated[
        float, Option("--timeout", metavar="SECONDS", min=0, help="How long to wait for live runs to stop.")
    ] = 60,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> int:
    """Remove a principal's runs and threads, for good."""
    from planbus.cli.admin.erasure import erase_principal

    return erase_principal(server, principal or [], keys or [], timeout, dry_run=dry_run, json=json)


@cli.command()
def aside(
    limit: Annotated[int, Option("--limit", metavar="N", min=1, max=10_000, help="At most this many.")] = 50,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """List the messages that were set aside as unusable, and why."""
    from planbus.cli.admin import listings

    listings.aside(server, limit, json=json)


@cli.command()
def schema(
    name: Annotated[str | None, Argument(metavar="NAME", help="Leave it out to list the names.")] = None,
    out: Annotated[
        str | None, Option("--out", metavar="FOLDER", help="Write NAME.json there, or all with no NAME.")
    ] = None,
) -> None:
    """Print the JSON Schema of a plan, a policy, a grant, or a message on the wire."""
    from planbus.cli.admin import schemas

    schemas.show(name, out)


@cli.command()
def backup(
    file: Annotated[str, Argument(metavar="FILE", help="A new file.")],
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Write the namespace's runs, world and registry to a file, while it works."""
    from planbus.cli.admin import backups

    backups.backup(server, file, json=json)


@cli.command()
def restore(
    file: Annotated[str, Argument(metavar="FILE", help="A file of `planbus backup`.")],
    final: Annotated[
        bool, Option("--final", help="Every service was stopped before the backup, and none has run since.")
    ] = False,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Fill an unused namespace from a backup."""
    from planbus.cli.admin import backups

    backups.restore(server, file, final=final, json=json)


@cli.command()
def accounts(
    file: Annotated[str, Argument(metavar="FILE", help="The users, with the role and the pools of each.")],
    out: Annotated[str, Option("--out", metavar="FOLDER", help="Where the keys are kept.")],
    storage: Annotated[
        str | None, Option("--storage", metavar="SIZE", help="The most to store, in all replicas: 20Gi, say.")
    ] = None,
    json: o.Json = False,
    namespace: o.Namespace = None,
) -> None:
    """Write the NATS accounts and permissions of a deployment, and a key for each user."""
    from planbus.cli.admin.accounts import write

    write(file, out, storage, namespace, json=json)


OfApp = Annotated[
    str | None, Option("--to", metavar="APP", help="That app's policy, and not the namespace's.")
]


@policy_cli.callback()
def policy(context: typer.Context, nats: o.Nats = None, namespace: o.Namespace = None) -> None:
    """Set and show the namespace's policy, which every router applies."""
    context.default_map = {context.invoked_subcommand or "": {"nats": nats, "namespace": namespace}}


@policy_cli.command()
def apply(
    file: Annotated[str, Argument(metavar="FILE", help="A policy, as YAML or JSON.")],
    by: o.By = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Make a file the namespace's policy. It governs every run from now on."""
    from planbus.cli.admin import policies

    policies.apply(server, file, by, json=json)


@policy_cli.command()
def show(
    to: OfApp = None,
    version: Annotated[
        int | None, Option("--at-version", metavar="N", min=0, help="An earlier version.")
    ] = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Print the stored policy, as a file that `apply` reads."""
    from planbus.cli.admin import policies

    policies.show(server, to, version, json=json)


@policy_cli.command()
def history(
    to: OfApp = None,
    limit: Annotated[int, Option("--limit", metavar="N", min=1, help="How many versions.")] = 50,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """List the newest versions of the policy, with who set each and when."""
    from planbus.cli.admin import policies

    policies.history(server, to, limit, json=json)


@policy_cli.command()
def clear(to: OfApp = None, by: o.By = None, json: o.Json = False, *, server: ConnectionOptions) -> None:
    """Remove the stored policy. Its history stays."""
    from planbus.cli.admin import policies

    policies.clear(server, to, by, json=json)
