"""`router`, `planner`, `executor`, `console` and `up`."""

import asyncio
import math
import os
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from planbus.cli.app_options import AppOptions, check_models
from planbus.cli.connection import ConnectionOptions
from planbus.cli.logs import announce, start_logging
from planbus.cli.serve import reloading, reported_files
from planbus.cli.serve.options import ServiceOptions
from planbus.cli.serve.process import DRAINING, cancelled_by_signals, hosted
from planbus.cli.values import text_of
from planbus.common.threads import run_loop
from planbus.console import settings
from planbus.hosting.health import Health, serve_health
from planbus.hosting.roles import Roles
from planbus.hosting.triggers import add_trigger_file
from planbus.insight import display
from planbus.policy.files import load_grant, load_policy
from planbus_schemas.errors import BadInput

# Long enough for a server that starts at the same time, and short enough to report a wrong address soon.
_CONNECT_SECONDS = 3.0


def serve(
    options: ServiceOptions,
    wanted: set[str],
    app_options: AppOptions,
    *,
    triggers: Sequence[str] = (),
    policy: str | None = None,
    grant: str | None = None,
    concurrency: int | None = None,
    listen: str | None = None,
    allowed_hosts: Sequence[str] = (),
    register: bool = False,
    reload: bool = False,
) -> int:
    role = min(wanted) if len(wanted) == 1 else "up"
    start_logging(verbose=options.verbose, role=role, log_format=options.log_format)
    if wanted == {"planner"} and not app_options.hosts:
        raise BadInput("`planbus planner` has nothing to serve. Add --app FILE, or --model NAME.")
    if wanted == {"executor"} and not app_options.hosts:
        raise BadInput("`planbus executor` has nothing to serve. Add --app FILE, or --mcp FILE.")
    if grant is not None and not app_options.has_tools:
        raise BadInput("--grant is for an executor, and this hosts none. Add --app FILE or --mcp FILE.")
    if not app_options.hosts and (triggers or concurrency is not None or app_options.to is not None):
        flag = "--triggers" if triggers else "--to" if concurrency is None else "--concurrency"
        raise BadInput(f"{flag} is for an app, and this is only a router. Add --app, --mcp or --model.")
    supervised = reload and reported_files.report_to_supervisor()
    if reload and not (app_options.hosts or policy):
        raise BadInput("--reload has no file to watch. Add --app FILE.")
    if reload:
        reloading.require_support()
    console = None if supervised else _console_settings(wanted, listen, allowed_hosts)
    if reload and not supervised:
        roles = Roles(connect_timeout=_CONNECT_SECONDS)
        serving = _console(console, roles, options.server, Health())
        return run_loop(reloading.supervise(options.server, serving, console.link if console else None))
    address = os.environ.get("PLANBUS_HEALTH") or None if options.health is None else options.health
    health = Health()
    # Before the app is loaded, which may take long.
    with nullcontext() if address is None else serve_health(health, address):
        roles = _roles(wanted, app_options, triggers, policy, grant, concurrency)
        roles.registers_only = register
        if address:
            # The readiness endpoint reports the outage, and exiting would only cause a restart.
            roles.connect_timeout = math.inf
        return run_loop(_serve(roles, console, options.server, health, supervised=supervised))


def _console_settings(wanted: set[str], listen: str | None, hosts: Sequence[str]) -> settings.Settings | None:
    asked = listen is not None or bool(hosts)
    if "console" not in wanted:
        if asked:
            raise BadInput("--listen and --allow-host are for the console. Leave them or --no-console out.")
        return None
    if not (asked or wanted == {"console"} or settings.installed()):
        announce(f"There is no console, as its packages are missing. {settings.INSTALL}")
        return None
    return settings.settings_for(listen, hosts, any_port=wanted != {"console"})


def _roles(
    wanted: set[str],
    app_options: AppOptions,
    triggers: Sequence[str],
    policy: str | None,
    grant: str | None,
    concurrency: int | None,
) -> Roles:
    command = "planbus router" if wanted == {"router"} else "planbus up"
    roles = Roles(
        service=True,
        source=command if policy is None else f"{command} --policy {text_of(policy)}",
        policy=None if policy is None else load_policy(policy),
        grant=None if grant is None else load_grant(grant),
        app=app_options.definition(check_name=True),
        file=app_options.file,
        executor="executor" in wanted and app_options.has_tools,
        planner="planner" in wanted,
        router="service" if "router" in wanted else None,
        forget_stale_planner=wanted >= {"planner", "executor"},
        concurrency=concurrency,
        connect_timeout=_CONNECT_SECONDS,
    )
    for file in dict.fromkeys(triggers):
        assert roles.app
        add_trigger_file(roles.app, file)
    has_work = roles.app and (roles.app.planner_pools() or roles.app.triggers or roles.app.fill_model)
    if roles.app and wanted == {"planner"} and not has_work:
        lack = f"{app_options.app_file} has no planner and no check"
        fix = "Add a function under @app.planner, or add --model NAME."
        if not (roles.app.tools or roles.app.servers):
            raise BadInput(f"{lack}. {fix}")
        announce(f"{lack}, so this only fills arguments, with the policy's fill_model. {fix}")
    if roles.app and wanted == {"executor"} and not (roles.app.tools or roles.app.servers):
        raise BadInput(app_options.lack_of_tools())
    if roles.planner:
        check_models(roles.app)
    return roles


def _console(
    console: settings.Settings | None, roles: Roles, server: ConnectionOptions, health: Health
) -> AbstractAsyncContextManager[None]:
    if console is None:
        return nullcontext()
    from planbus.console.service import serving

    # If other roles run in this process, readiness follows their connection and not the console's.
    around = nullcontext if roles.router else health.watch_bus
    return serving(
        console, server.nats, server.namespace, connect_timeout=roles.connect_timeout, around_bus=around
    )


async def _serve(
    roles: Roles,
    console: settings.Settings | None,
    server: ConnectionOptions,
    health: Health,
    *,
    supervised: bool,
) -> int:
    roles.bus_context, roles.problems = health.watch_bus, health.problems
    with cancelled_by_signals() as signals, health.watch_loop("the app"):
        hosting = hosted(roles, server) if roles.router or roles.app else nullcontext(())
        # The console stops last, so that it can show the roles finishing.
        async with _console(console, roles, server, health), hosting as served:
            if roles.registers_only:
                announce(f"Registered {display.counted(len(served), 'tool')}.")
                return 0
            health.stage = None
            parts = [_describe(roles, len(served)), "console" if console else ""]
            announce(f"planbus is ready: {', '.join(filter(None, parts))}.")
            if console:
                announce(f"The console is at {console.link}")
            try:
                await asyncio.Event().wait()
            finally:
                health.stage = "draining"
                if not supervised:
                    announce(DRAINING)
    # With --register, a signal before the tools are registered must not give exit code 0.
    return 128 + signals[-1] if len(signals) > (0 if roles.registers_only else 1) else 0


def _describe(roles: Roles, tools: int) -> str:
    parts = ["router"] if roles.router else []
    if app := roles.app:
        if roles.planner and app.planner:
            parts.append(f'planner of "{app.name}"')
        elif roles.planner and not roles.executor:
            parts.append(f'fill of "{app.name}"')
        if app.checks:
            parts.append(display.counted(len(app.checks), "check"))
        if roles.executor:
            parts.append(f'executor of {display.counted(tools, "tool")} of "{app.name}"')
        if app.triggers:
            parts.append(display.counted(len(app.triggers), "trigger"))
    return ", ".join(parts)
