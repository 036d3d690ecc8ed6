"""The commands that serve until they are stopped. Each returns its exit code."""

from typing import Annotated

import typer

from planbus.cli import options as o
from planbus.cli.app_options import AppOptions, ToolOptions
from planbus.cli.connection import ConnectionOptions
from planbus.cli.groups import Commands, Without
from planbus.cli.serve.options import ServiceOptions

cli = Commands()


@cli.command()
def up(
    app: AppOptions,
    triggers: o.TriggerFiles = None,
    policy: o.PolicyFile = None,
    grant: o.GrantFile = None,
    concurrency: o.Concurrency = None,
    listen: o.Listen = None,
    allowed_hosts: o.AllowedHosts = None,
    no_console: Annotated[bool, typer.Option("--no-console", help="Serve no console.")] = False,
    reload: Annotated[
        bool, typer.Option("--reload", help="Serve the app anew when its files change. For development.")
    ] = False,
    *,
    options: ServiceOptions,
) -> int:
    """Serve every role and the console in one process. With no app, the only role is a router."""
    from planbus.cli.serve import services

    roles = {"router", "planner", "executor", *([] if no_console else ["console"])}
    return services.serve(
        options,
        roles,
        app,
        triggers=triggers or (),
        policy=policy,
        grant=grant,
        concurrency=concurrency,
        listen=listen,
        allowed_hosts=allowed_hosts or (),
        reload=reload,
    )


@cli.command()
def router(policy: o.PolicyFile = None, *, options: ServiceOptions) -> int:
    """Serve as a router."""
    from planbus.cli.serve import services

    return services.serve(options, {"router"}, AppOptions(), policy=policy)


@cli.command()
def planner(
    app: Annotated[AppOptions, Without(["mcp_files"])],
    triggers: o.TriggerFiles = None,
    concurrency: o.Concurrency = None,
    *,
    options: ServiceOptions,
) -> int:
    """Serve an app's planner and checks, or a model as its planner."""
    from planbus.cli.serve import services

    return services.serve(options, {"planner"}, app, triggers=triggers or (), concurrency=concurrency)


@cli.command()
def executor(
    app: ToolOptions,
    triggers: o.TriggerFiles = None,
    grant: o.GrantFile = None,
    concurrency: o.Concurrency = None,
    register: Annotated[
        bool, typer.Option("--register", help="Leave once the tools are registered, for a pool at zero.")
    ] = False,
    *,
    options: ServiceOptions,
) -> int:
    """Serve an app's tools, or those of MCP servers."""
    from planbus.cli.serve import services

    return services.serve(
        options,
        {"executor"},
        app,
        triggers=triggers or (),
        grant=grant,
        register=register,
        concurrency=concurrency,
    )


@cli.command()
def console(listen: o.Listen = None, allowed_hosts: o.AllowedHosts = None, *, options: ServiceOptions) -> int:
    """Serve the web console and its HTTP API.

    Every request needs a token: PLANBUS_CONSOLE_TOKEN, or else a new one, which is in the printed link.
    """
    from planbus.cli.serve import services

    return services.serve(
        options, {"console"}, AppOptions(), listen=listen, allowed_hosts=allowed_hosts or ()
    )


@cli.command()
def mcp(
    to: Annotated[str, typer.Option("--to", metavar="APP", help="The app to serve.")] = "default",
    principal: o.Principal = None,
    *,
    server: ConnectionOptions,
) -> None:
    """Serve an app as an MCP server, on stdin and stdout."""
    from planbus.cli.serve.mcp import serve

    serve(server, to, principal or [])
