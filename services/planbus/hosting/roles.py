"""Hosts roles in this process. The bus gets a thread of its own, so no user code can stall a lease."""

import asyncio
import contextlib
import gc
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from planbus.app.definition import AppDefinition
from planbus.app.registration import HostedRun, PrivateRegistrar, Registrar, ServiceRegistrar, file_digest
from planbus.app.tool import Toolbox
from planbus.app.trigger_registration import TriggerRegistrar
from planbus.client.dependents import warn_of_dependents
from planbus.client.listing import agents_per_pool
from planbus.client.names import user_name
from planbus.common.json_values import digest, same
from planbus.common.threads import Runner
from planbus.executor.pool import ExecutorContext
from planbus.executor.pools import check_count
from planbus.executor.service import DEFAULT_CONCURRENCY, Executor
from planbus.hosting.lifespan import lifespan_context
from planbus.hosting.live_app import LiveApp
from planbus.hosting.loop_thread import run_on_thread
from planbus.hosting.triggers import check_plans
from planbus.models.planner import engine_of
from planbus.planner.consultation import planner_pool_specs
from planbus.planner.fills import filler_of
from planbus.planner.service import MODEL_CONCURRENCY, Planner
from planbus.policy.grant import Grant
from planbus.policy.policy import Policy
from planbus.policy.store import is_superseded, serving_app
from planbus.router.service import Router
from planbus.telemetry import providers
from planbus_bus.bus import Bus, open_bus
from planbus_bus.transport.problems import Problems
from planbus_bus.transport.tasks import Tasks, cancel_on_failure
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.stored import Owner
from planbus_schemas.tools import CHECK, FILL, PLANNER, STANDING, ToolSpec

log = logging.getLogger("planbus")

# Python's default GC thresholds, before and since 3.13. Any other is the application's own choice.
_DEFAULT_THRESHOLDS = 700, 2000
_QUIET_TRIES = 10


@dataclass(kw_only=True)
class Roles:
    app: AppDefinition | None = None
    #: The file that is served, or that calls `serve`. It tells apps of one name apart.
    file: str = ""
    executor: bool = False
    planner: bool = False
    #: A guest router is hosted only while no router service is alive.
    router: Literal["service", "guest"] | None = None
    #: It belongs to the command if there is one, else to the app, else to the namespace.
    policy: Policy | None = None
    #: What the policy history records as the source of `policy`.
    source: str = "app.serve"
    grant: Grant | None = None
    concurrency: int | None = None
    #: A service finishes every call before it exits. A command requeues slow reads instead.
    finish_reads: bool = True
    #: The app is hosted for this command's run only.
    command: HostedRun | None = None
    #: The process exits once it has registered, so live services must not remove its entries as stale.
    registers_only: bool = False
    #: On the embedded server, unregister a planner that this app lacks and no process serves.
    forget_stale_planner: bool = False
    connect_timeout: float = 0
    #: The process runs nothing but these roles.
    service: bool = False
    #: Entered on the bus's own loop, for as long as it is connected or reconnecting.
    bus_context: Callable[[Bus], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    #: Where the bus reports what keeps it from its work.
    problems: Problems | None = None

    @property
    def name(self) -> str:
        """What telemetry calls this process."""
        hosted = [role for role in ("router", "planner", "executor") if getattr(self, role)]
        return hosted[0] if len(hosted) == 1 else "app"


def warn_of_unmatched_rules(
    policy: Policy | None, app: AppDefinition | None, toolbox: Toolbox | None = None
) -> None:
    # The tools of MCP servers are known only to the executor that has started them.
    if not policy or not app or (app.servers and not toolbox):
        return
    for warning in policy.inspect(tool.spec for tool in (toolbox.tools if toolbox else app.tools).values()):
        log.warning("%s", warning)


async def inspect_policy(
    bus: Bus, policy: Policy, app: AppDefinition | None, toolbox: Toolbox | None = None
) -> None:
    """Before it is stored: raises BadInput for a misspelt rule, and warns of one that matches no tool."""
    await bus.registry.refresh()
    own = {tool.spec.pool: tool.spec for tool in toolbox.tools.values()} if toolbox else {}
    try:
        warnings = policy.inspect((bus.registry.pools | own).values(), "that is registered so far")
    except BadInput as error:
        stored = bus.registry.policies.get(app.name if app else None)
        if not (stored and same(stored.policy, policy.as_data())):
            raise
        # It is in force already, and a tool that has come since must not keep a service from restarting.
        warnings = [str(error)]
    for warning in warnings:
        log.warning("%s", warning)


def _tune_gc() -> None:
    """By default the collector would scan the running calls every few steps, and at times every module."""
    gc.freeze()
    if gc.get_threshold()[0] in _DEFAULT_THRESHOLDS:
        gc.set_threshold(10_000)


@asynccontextmanager
async def host(roles: Roles, url: str | None, namespace: str | None) -> AsyncIterator[list[ToolSpec]]:
    """Enters once every role is ready, with the tools that are served.

    Exiting drains the roles, unless the exit itself is cancelled.
    """
    if roles.concurrency is not None and roles.concurrency < 1:
        raise BadInput(
            f"Concurrency is the number of calls at once per tool: 1 or more, not {roles.concurrency}."
        )
    if roles.app:
        check_count(roles.app.tools)
    toolbox = Toolbox(dict(roles.app.tools)) if roles.app and roles.executor else None
    # These cross threads. `ready` comes from the bus's thread, and `leave` and `abort` go to it.
    ready: Future[list[ToolSpec]] = Future()
    leave, abort = Future[None](), Future[None]()

    async def serve_roles() -> None:
        async with run_roles(roles, url, namespace, runner, toolbox, deps) as served:
            ready.set_result(served)
            await asyncio.shield(asyncio.wrap_future(leave))

    async with AsyncExitStack() as stack:
        deps = None
        if roles.app and toolbox:
            deps = await stack.enter_async_context(lifespan_context(roles.app, toolbox))
        if roles.command:
            warn_of_unmatched_rules(roles.policy, roles.app, toolbox)
        # After the lifespan, which may set context variables, and set up providers of its own.
        runner = Runner(asyncio.get_running_loop())
        providers.start(roles.name)
        gone = run_on_thread("planbus-bus", serve_roles, abort)
        try:
            either: list[asyncio.Future[Any]] = [asyncio.wrap_future(ready), gone]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not gone.done():
                if roles.service:
                    _tune_gc()
                with cancel_on_failure(gone):
                    yield ready.result()
        finally:
            (leave if ready.done() else abort).set_result(None)
            try:
                await asyncio.shield(gone)
            except asyncio.CancelledError:
                if not abort.done():
                    abort.set_result(None)
                await asyncio.wait([gone], timeout=5)
                raise


@asynccontextmanager
async def run_roles(
    roles: Roles, url: str | None, namespace: str | None, runner: Runner, toolbox: Toolbox | None, deps: Any
) -> AsyncIterator[list[ToolSpec]]:
    served: list[ToolSpec] = []
    timeout, problems = roles.connect_timeout, roles.problems
    connecting = open_bus(
        url, namespace, name="planbus", retry_timeout=None, connect_timeout=timeout, problems=problems
    )
    async with connecting as bus, AsyncExitStack() as stack:
        enter = stack.enter_async_context
        stack.enter_context(roles.bus_context(bus))
        stack.push_async_callback(bus.flush)
        # The router starts last, once its pools are served, and stops last, to record their final results.
        router_stack = await enter(AsyncExitStack())
        # A user that may not route cannot ask for routers, and waits for one to set its triggers up.
        if roles.command or (roles.app and (roles.policy or (roles.app.triggers and bus.may_route))):
            await _refuse_older_routers(bus)
        given = None if roles.command else roles.policy
        if given and not roles.app and await is_superseded(bus, given.as_data()):
            given = None
        if given:
            await inspect_policy(bus, given, roles.app, toolbox)
        if app := roles.app:
            if app.triggers and not roles.command:
                await bus.registry.refresh()
                check_plans(app, bus.registry.tools(), servers_started=False)
            if roles.router and not roles.command and (roles.policy is not None or bus.may_route):
                # First, so that no tool can be called before its rules hold.
                await enter(_app_policy(bus, roles, app.name, toolbox.tools if toolbox else app.tools))
            registrar = await _make_registrar(stack, bus, app, roles)
            context = ExecutorContext(bus, app, runner, registrar, roles.grant, deps) if toolbox else None
            executor = Executor(context, toolbox, roles.concurrency) if context and toolbox else None
            planner = None
            if executor and not bus.registry.may_register(f"{app.name}:{CHECK}"):
                await _wait_for_checks(bus, app)
            else:
                default = MODEL_CONCURRENCY if engine_of(app.planner) else DEFAULT_CONCURRENCY
                slots = (None if roles.executor else roles.concurrency) or default
                planner = Planner(bus, app, runner, registrar, roles.planner, slots)
                await enter(planner.running())
            if executor:
                served = await enter(executor.running(finish_reads=roles.finish_reads))
            await enter(registrar.running())
            if not roles.command:
                if app.servers and executor:
                    check_plans(app, bus.registry.tools(), servers_started=True)
                declare = partial(_declare_triggers, bus, app, roles)
                await enter(LiveApp(bus, app, executor, planner, declare).running())
        await _start_router(router_stack, bus, roles, None if roles.app else given)
        with cancel_on_failure(bus.auth_failed):
            yield served


def _app_policy(
    bus: Bus, roles: Roles, app: str, tools: Iterable[str]
) -> contextlib.AbstractAsyncContextManager[None]:
    policy = None if roles.policy is None else roles.policy.as_data()
    file, by = Path(roles.file), user_name(None)
    owner = Owner(file=file.name, folder=digest(str(file.parent)), tools=sorted(tools))
    return serving_app(bus, app, policy, owner=owner, by=by, source=roles.source, lasts=roles.service)


async def _declare_triggers(bus: Bus, app: AppDefinition, roles: Roles, stack: AsyncExitStack) -> None:
    """Under accounts, declaring is left to the planner's user, since an executor may not start runs."""
    code = file_digest(roles.file)
    is_unplanned = roles.planner and f"{app.name}:{PLANNER}" not in bus.registry.pools and not app.planner
    if goals := [name for name, each in app.triggers.items() if is_unplanned and each.plan is None]:
        log.warning(
            'Trigger "%s" has a goal, and "%s" has no planner yet. Add one, or a plan.', goals[0], app.name
        )
    triggers = [replace(each, app=app.name, owner=each.owner or code) for each in app.triggers.values()]
    if bus.registry.may_declare_triggers(app.name) or (triggers and roles.planner and not roles.executor):
        # With no file of code, this process cannot tell that the code has dropped a trigger.
        owners = {*app.trigger_files, *([code] if roles.file else [])}
        await stack.enter_async_context(TriggerRegistrar(bus, app.name, triggers, owners).running())
    elif missing := sorted(app.triggers.keys() - bus.registry.triggers.get(app.name, {}).keys()):
        log.warning('This user may not declare the trigger "%s". `planbus planner` has to.', missing[0])


async def _start_router(stack: AsyncExitStack, bus: Bus, roles: Roles, shared: Policy | None) -> None:
    """`shared` is the policy that a router service stores for the namespace."""
    guest = roles.router == "guest" and bus.may_route
    if roles.router == "service":
        await bus.require_routing()
        await stack.enter_async_context(Router(bus).running(shared, by=user_name(None), source=roles.source))
    elif guest and await bus.has_live(STANDING):
        standby = Tasks()
        stack.push_async_callback(standby.cancel)
        standby.spawn(_standby_router(bus, roles))
    elif guest:
        await stack.enter_async_context(_guest_router(bus, roles).running())


async def _refuse_older_routers(bus: Bus) -> None:
    # In this order, since a router upgrades the store before it answers.
    if await bus.has_router() and await bus.has_older_format():
        raise PlanbusError(
            "The routers here are of an earlier release. They would ignore an app's policy and triggers, "
            "and send a command's calls to the services. Upgrade them first, or use another --namespace."
        )


async def _make_registrar(stack: AsyncExitStack, bus: Bus, app: AppDefinition, roles: Roles) -> Registrar:
    if roles.command:
        private = PrivateRegistrar(bus, app, roles.command)
        stack.push_async_callback(private.remove_queues)
        return private
    if roles.forget_stale_planner and bus.embedded:
        await _forget_earlier_planner(bus, app)
    for declaration in app.declarations.values():
        await bus.registry.declare(declaration)
    # A model may come from a flag, which the app's other services lack.
    names = [name for name in app.planner_pools() if name != PLANNER or not engine_of(app.planner)]
    code = [*(tool.spec for tool in app.tools.values()), *planner_pool_specs(app, names)]
    return ServiceRegistrar(
        bus, [] if roles.registers_only else code, roles.file, partial(warn_of_dependents, bus)
    )


def _guest_router(bus: Bus, roles: Roles) -> Router:
    # A command serves only its own run, so nobody might serve one that it triggered.
    return Router(bus, guest=True, expected=roles.policy, fires_triggers=not roles.command)


async def _standby_router(bus: Bus, roles: Roles) -> None:
    """Host a router once the router services have gone."""
    while await bus.has_live(STANDING):
        await asyncio.sleep(1)
    async with _guest_router(bus, roles).running():
        await asyncio.Event().wait()


async def _forget_earlier_planner(bus: Bus, app: AppDefinition) -> None:
    """Unregisters the planner and filler of an earlier app of this name, unless a process serves them."""
    await bus.registry.refresh()
    own = {*app.planner_pools(), *([FILL] if filler_of(app) else [])}
    lacking = {f"{app.name}:{name}" for name in {PLANNER, FILL} - own}
    if stale := lacking & bus.registry.pools.keys():
        await bus.registry.unregister(stale.difference(await agents_per_pool(bus)))


async def _wait_for_checks(bus: Bus, app: AppDefinition) -> None:
    """Checks read whole runs, which an executor may not. Its tools wait until the checks are registered."""
    for tries in itertools.count() if app.checks else ():
        await bus.registry.refresh()
        if f"{app.name}:{CHECK}" in bus.registry.pools:
            return bus.problems.clear(CHECK)
        if tries >= _QUIET_TRIES:
            text = f'This user may not serve the checks of "{app.name}". Waiting for `planbus planner`.'
            bus.problems.report(CHECK, text)
        await asyncio.sleep(0.1 if tries < _QUIET_TRIES else 0.5)
