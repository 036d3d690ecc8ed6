"""The commands that read runs and tools."""

from typing import Annotated

from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli.app_options import ToolOptions
from planbus.cli.connection import ConnectionOptions
from planbus.cli.filters import FilterOptions
from planbus.cli.groups import Commands
from planbus_schemas.errors import BadInput

cli = Commands()


@cli.command()
def trace(
    run: o.RunId,
    everything: Annotated[bool, Option("--all", help="Fold nothing.")] = False,
    step: Annotated[
        str | None, Option("--step", metavar="STEP", help="Only this step or item, with nothing folded.")
    ] = None,
    width: Annotated[
        int | None,
        Option("--width", metavar="N", min=40, max=1000, help="Default: the terminal's, else 120."),
    ] = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Draw a run as a waterfall across planner, router and executors."""
    from planbus.cli.inspect import traces

    traces.trace(server, run, everything=everything, step=step, width=width, json=json)


@cli.command()
def explain(
    run: o.RunId,
    everything: Annotated[bool, Option("--all", help="List every decision, even routine ones.")] = False,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Say which layer a failure or a delay lay with, and tell the run's story."""
    from planbus.cli.inspect import explanations

    explanations.explain(server, run, everything=everything, json=json)


@cli.command()
def show(
    run_id: o.RunId,
    events: Annotated[bool, Option("--events", help="Print the stored records, as JSON lines.")] = False,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Show a run's current state."""
    from planbus.cli.inspect import report

    report.show(server, run_id, events=events, json=json)


@cli.command()
def runs(
    limit: Annotated[int, Option("--limit", metavar="N", min=1, max=10**9, help="At most this many.")] = 50,
    json: o.Json = False,
    *,
    filters: FilterOptions,
    server: ConnectionOptions,
) -> None:
    """List the newest runs, or those that match."""
    from planbus.cli.inspect import listings

    listings.runs(server, filters.parsed(), limit, json=json)


@cli.command()
def diff(
    old: Annotated[str, Argument(metavar="A", help="A plan file, RUN, or RUN@N for one version.")],
    new: Annotated[
        str | None, Argument(metavar="B", help="Likewise. Left out: each revision of the run A.")
    ] = None,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """Compare two plans, or the versions of a run's plan."""
    from planbus.cli.inspect import diffs

    diffs.compare(server, old, new, json=json)


@cli.command()
def tools(
    app: ToolOptions,
    forget: Annotated[
        str | None,
        Option("--forget", metavar="POOL", help="Drop an entry, such as shop:old_tool, or all of 'shop:*'."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Forget it even if live runs depend on it.")] = False,
    json: o.Json = False,
    *,
    server: ConnectionOptions,
) -> None:
    """List the registered tools, or those of --app and --mcp."""
    from planbus.cli.inspect import listings

    if force and forget is None:
        raise BadInput("--force goes with --forget. Leave it out.")
    if forget is None:
        listings.tools(server, app, json=json)
    elif app.hosts:
        raise BadInput("--forget acts on the server's registry, not on a file. Leave out --app and --mcp.")
    else:
        from planbus.cli.admin import forget as forgetting

        forgetting.forget(server, forget, app.to, force=force, json=json)
