"""The commands that serve until they are stopped. Each returns its exit code."""

from typing import Annotated

import typer

from planbus.cli import options as o
from planbus.cli.app_options import AppOptions
from planbus.cli.connection import ConnectionOptions

cli = typer.Typer(rich_markup_mode=None)


@cli.command()
def up(
    app: o.AppFile = None,
    mcp: o.McpFile = None,
    model: o.Models = None,
    fill_model: o.FillModel = None,
    instructions: o.Instructions = None,
    uses: o.Uses = None,
    to: o.AppName = None,
    policy: o.PolicyFile = None,
    grant: o.GrantFile = None,
    concurrency: o.Concurrency = None,
    listen: o.Listen = None,
    allowed_hosts: o.AllowedHosts = None,
    no_console: Annotated[bool, typer.Option("--no-console", help="Serve no console.")] = False,
    verbose: o.Verbose = False,
    log_format: o.LogFormat = None,
    health: o.Health = None,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Serve every role and the console in one process. With no app, the only role is a router."""
    from planbus.cli.serve import services

    options = services.ServiceOptions(ConnectionOptions(nats, namespace), verbose, log_format, health)
    app_options = AppOptions(app, mcp, model, fill_model, instructions, to, uses)
    roles = {"router", "planner", "executor", *([] if no_console else ["console"])}
    return services.serve(
        options,
        roles,
        app_options,
        policy=policy,
        grant=grant,
        concurrency=concurrency,
        listen=listen,
        allowed_hosts=allowed_hosts or (),
    )


@cli.command()
def router(
    policy: o.PolicyFile = None,
    verbose: o.Verbose = False,
    log_format: o.LogFormat = None,
    health: o.Health = None,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Serve as a router."""
    from planbus.cli.serve import services

    options = services.ServiceOptions(ConnectionOptions(nats, namespace), verbose, log_format, health)
    return services.serve(options, {"router"}, AppOptions(), policy=policy)


@cli.command()
def planner(
    app: o.AppFile = None,
    model: o.Models = None,
    fill_model: o.FillModel = None,
    instructions: o.Instructions = None,
    uses: o.Uses = None,
    to: o.AppName = None,
    concurrency: o.Concurrency = None,
    verbose: o.Verbose = False,
    log_format: o.LogFormat = None,
    health: o.Health = None,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Serve an app's planner and checks, or a model as its planner."""
    from planbus.cli.serve import services

    options = services.ServiceOptions(ConnectionOptions(nats, namespace), verbose, log_format, health)
    app_options = AppOptions(app, None, model, fill_model, instructions, to, uses)
    return services.serve(options, {"planner"}, app_options, concurrency=concurrency)


@cli.command()
def executor(
    app: o.AppFile = None,
    mcp: o.McpFile = None,
    to: o.AppName = None,
    grant: o.GrantFile = None,
    concurrency: o.Concurrency = None,
    register: Annotated[
        bool, typer.Option("--register", help="Leave once the tools are registered, for a pool at zero.")
    ] = False,
    verbose: o.Verbose = False,
    log_format: o.LogFormat = None,
    health: o.Health = None,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Serve an app's tools, or those of MCP servers."""
    from planbus.cli.serve import services

    options = services.ServiceOptions(ConnectionOptions(nats, namespace), verbose, log_format, health)
    app_options = AppOptions(app, mcp, to=to)
    return services.serve(
        options, {"executor"}, app_options, grant=grant, register=register, concurrency=concurrency
    )


@cli.command()
def console(
    listen: o.Listen = None,
    allowed_hosts: o.AllowedHosts = None,
    verbose: o.Verbose = False,
    log_format: o.LogFormat = None,
    health: o.Health = None,
    nats: o.Nats = None,
    namespace: o.Namespace = None,
) -> int:
    """Serve the web console and its HTTP API.

    Every request needs a token: PLANBUS_CONSOLE_TOKEN, or else a new one, which is in the printed link.
    """
    from planbus.cli.serve import services

    options = services.ServiceOptions(ConnectionOptions(nats, namespace), verbose, log_format, health)
    return services.serve(
        options, {"console"}, AppOptions(), listen=listen, allowed_hosts=allowed_hosts or ()
    )
