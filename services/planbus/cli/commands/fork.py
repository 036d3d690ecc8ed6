"""`fork`, and its flags. The work is imported only when it is asked for, so that `--help` stays fast."""

from typing import Annotated

import typer
from typer import Option

from planbus.cli import options as o
from planbus.cli.app_options import AppOptions
from planbus.cli.connection import ConnectionOptions

cli = typer.Typer(rich_markup_mode=None)


@cli.command()
def fork(
    source_id: o.RunId,
    before: Annotated[
        str | None,
        Option("--before", metavar="STEP", help="Run this step again, and all that depends on it."),
    ] = None,
    version: Annotated[
        int | None,
        Option("--at-version", metavar="N", min=1, help="Start from where the run took this plan."),
    ] = None,
    plan: Annotated[
        str | None, Option("--plan", metavar="FILE", help="An edited plan to go on with.")
    ] = None,
    inputs: o.Inputs = None,
    limits: Annotated[
        list[str] | None, Option("--limit", metavar="NAME=N", help="Replace a limit of the run. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what it would reuse and repeat.")] = False,
    run_id: Annotated[str | None, Option("--id", metavar="RUN", help="Name the new run.")] = None,
    app: o.AppFile = None,
    mcp: o.McpFile = None,
    model: o.Models = None,
    fill_model: o.FillModel = None,
    instructions: o.Instructions = None,
    uses: o.Uses = None,
    policy: o.PolicyFile = None,
    grant: o.GrantFile = None,
    concurrency: o.Concurrency = None,
    yes: o.Yes = False,
    detach: Annotated[bool, Option("--detach", help="Print the new run's id once it is stored.")] = False,
    json: o.Json = False,
    verbose: o.Verbose = False,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Start a new run that reuses the results of another.

    By default it goes on from where that run failed. A side effect that it would repeat is named, and needs
    an approval whatever the policy allows. It hosts, follows and exits as `run` does.
    """
    from planbus.cli.run import forks
    from planbus.cli.run.options import RunOptions
    from planbus_schemas.messages import Fork

    source = AppOptions(app, mcp, model, fill_model, instructions, uses=uses)
    options = RunOptions(
        ConnectionOptions(nats, namespace), source, policy, grant, concurrency, yes, json, verbose
    )
    request = forks.ForkRequest(Fork(source_id, before, version), plan, inputs or [], limits or [], run_id)
    return forks.fork(options, request, dry_run=dry_run, detach=detach)
