"""The command that shows spending."""

from typing import Annotated

from typer import Option

from planbus.cli import options as o
from planbus.cli.connection import ConnectionOptions
from planbus.cli.groups import Commands

cli = Commands()


@cli.command()
def usage(
    tenant: Annotated[str | None, Option("--tenant", metavar="TENANT", help="Only this tenant's.")] = None,
    app: Annotated[str | None, Option("--to", metavar="APP", help="Only this app's.")] = None,
    since: Annotated[
        str | None,
        Option("--since", metavar="TIME", help="As 12h or 2027-01-05. Default: this month, in UTC."),
    ] = None,
    until: Annotated[str | None, Option("--until", metavar="TIME", help="Only before this time.")] = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Show spending by tenant, app and model, and how much of each budget is used."""
    from planbus.cli.usage import report
    from planbus.client.usage import read_usage

    found = server.execute(lambda bus: read_usage(bus, tenant=tenant, app=app, since=since, until=until))
    report.show(found, json=json)
