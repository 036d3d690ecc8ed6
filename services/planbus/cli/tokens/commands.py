"""The commands for named tokens."""

from dataclasses import dataclass
from typing import Annotated

import typer
from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli.connection import ConnectionOptions
from planbus.cli.groups import Commands

cli = Commands()

Tenant = Annotated[str | None, Option("--tenant", metavar="TENANT", help="Only this tenant's.")]


@dataclass(frozen=True, kw_only=True)
class TokenOptions:
    roles: Annotated[
        list[str],
        Option("--role", metavar="ROLE", help="observer, client, approver, admin or webhook. Repeatable."),
    ]
    tenant: Annotated[
        str | None, Option("--tenant", metavar="TENANT", help="Reach only this tenant's runs and threads.")
    ] = None
    apps: Annotated[
        list[str] | None, Option("--to", metavar="APP", help="Reach only this app. Repeatable.")
    ] = None
    goals_only: Annotated[bool, Option("--goals-only", help="Give goals and messages, but no plans.")] = False
    read: Annotated[
        list[str] | None, Option("--read", metavar="PATTERN", help="World keys that it may read. Repeatable.")
    ] = None
    write: Annotated[
        list[str] | None,
        Option("--write", metavar="PATTERN", help="Keys that it may also write. Repeatable."),
    ] = None
    principal: Annotated[
        list[str] | None,
        Option("--principal", metavar="KEY=VALUE", help="Another entry of its runs' principal. Repeatable."),
    ] = None
    days: Annotated[float, Option("--days", metavar="N", help="How long until it expires.")] = 90


@cli.callback()
def tokens(context: typer.Context, nats: o.Nats = None, namespace: o.Namespace = None) -> None:
    """Create, list and revoke the tokens of the HTTP API, the console, MCP and A2A."""
    context.default_map = {context.invoked_subcommand or "": {"nats": nats, "namespace": namespace}}


@cli.command()
def create(
    name: Annotated[str, Argument(metavar="NAME", help="Who has it. It is recorded with what they do.")],
    options: TokenOptions,
    by: o.By = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    from planbus.cli.tokens import actions

    actions.create(server, actions.identity_of(name, **vars(options)), by, json=json)


@cli.command("list")
def list_tokens(tenant: Tenant = None, json: o.Json = False, *, server: ConnectionOptions) -> None:
    """List the tokens, with what each may do and when it expires."""
    from planbus.cli.tokens import actions

    actions.show(server, tenant, json=json)


@cli.command()
def revoke(
    which: Annotated[str, Argument(metavar="NAME", help="A name, for all its tokens, or one token's id.")],
    tenant: Tenant = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Revoke tokens. Every console refuses them within seconds, and closes their streams."""
    from planbus.cli.tokens import actions

    actions.revoke(server, which, tenant, json=json)
