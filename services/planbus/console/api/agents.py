"""Who is signed in, the live agents, and what they serve."""

from msgspec import Struct

from planbus.console.access import DEPLOYMENT_READER, READER
from planbus.console.api.confined import confined_pause
from planbus.console.backend import Backend
from planbus.console.routing import PAGE, STABLE, Routes
from planbus_bus.access.identity import Identity
from planbus_bus.admin.stats import ClusterStats, stats_of
from planbus_bus.bus import Bus
from planbus_schemas.stored import Pause
from planbus_schemas.tools import GUEST, STANDING, ToolSpec, planning_apps

routes = Routes()


class ToolList(Struct):
    tools: list[ToolSpec]


class Deployment(Struct):
    """`planners` are the apps that can take a goal. A confined caller is told of at most one router.

    `nats_roles` are those of the console's own NATS user, which no token can exceed.
    """

    namespace: str
    connected: bool
    routers: int
    questions: int
    apps: list[str]
    planners: list[str]
    nats_roles: list[str]
    pauses: list[Pause]


@routes.get(f"{STABLE}/me", READER)
async def get_identity(backend: Backend) -> Identity:
    """Get who is signed in: the token's name, its roles and what it reaches.

    The operator's token has no name.
    """
    return backend.caller.identity


@routes.get(f"{STABLE}/agents", DEPLOYMENT_READER)
async def list_agents(backend: Backend) -> ClusterStats:
    """List the agents that are alive, and each pool's backlog."""
    await backend.bus.registry.refresh()
    return await stats_of(backend.bus, backend.roster.alive())


@routes.get(f"{STABLE}/tools", READER)
async def list_tools(backend: Backend) -> ToolList:
    """List the registered tools with their schemas, whether or not they are served now."""
    return ToolList(
        [it for it in await backend.client.tools() if backend.caller.identity.reaches_app(it.app)]
    )


@routes.get(f"{PAGE}/deployment", READER)
async def get_deployment(backend: Backend) -> Deployment:
    """Get what the console is connected to. It also answers during an outage of NATS."""
    bus, me, questions, pauses = backend.bus, backend.caller.identity, 0, []
    if connected := bus.connected:
        await bus.registry.refresh()
        pauses = _pauses(backend)
        questions = await _count_questions(backend)
    routers = sum(agent.role in (STANDING, GUEST) for agent in backend.roster.alive())
    pools = {pool: spec for pool, spec in bus.registry.pools.items() if me.reaches_app(spec.app)}
    apps, routers = sorted({spec.app for spec in pools.values()}), min(routers, 1) if me.confined else routers
    planners = planning_apps(pools)
    return Deployment(bus.namespace, connected, routers, questions, apps, planners, _nats_roles(bus), pauses)


def _pauses(backend: Backend) -> list[Pause]:
    """Those in force, of the caller's apps. The pause of an app stands for those of its tools."""
    names = backend.bus.registry.pauses or {}
    reached = (name for name in names if backend.caller.identity.reaches_app(name.partition(":")[0]))
    return list(dict.fromkeys(filter(None, (confined_pause(backend, name) for name in reached))))


def _nats_roles(bus: Bus) -> list[str]:
    may_send = bus.inbox.may_send
    held = {"client": may_send("submit"), "approver": may_send("approval"), "admin": bus.may_route}
    return [role for role, is_held in held.items() if is_held]


async def _count_questions(backend: Backend) -> int:
    indexes, identity = backend.bus.indexes, backend.caller.identity
    if not identity.confined:
        return await indexes.count_questions()
    return sum([await backend.owners.within(identity, run_id) async for _, run_id, _ in indexes.questions(0)])
