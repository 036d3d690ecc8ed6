"""The live agents, and what they serve."""

from msgspec import Struct

from planbus.console.backend import Backend
from planbus.console.routing import PAGE, STABLE, Routes
from planbus_bus.admin.stats import ClusterStats, stats_of
from planbus_schemas.tools import GUEST, STANDING, ToolSpec, planning_apps

routes = Routes()


class ToolList(Struct):
    tools: list[ToolSpec]


class Deployment(Struct):
    """`planners` are the apps that can take a goal."""

    namespace: str
    connected: bool
    routers: int
    questions: int
    apps: list[str]
    planners: list[str]


@routes.get(f"{STABLE}/agents")
async def list_agents(backend: Backend) -> ClusterStats:
    """List the agents that are alive, and each pool's backlog."""
    await backend.bus.registry.refresh()
    return await stats_of(backend.bus, backend.roster.alive())


@routes.get(f"{STABLE}/tools")
async def list_tools(backend: Backend) -> ToolList:
    """List the registered tools with their schemas, whether or not they are served now."""
    return ToolList(await backend.client.tools())


@routes.get(f"{PAGE}/deployment")
async def get_deployment(backend: Backend) -> Deployment:
    """Get what the console is connected to. It also answers during an outage of NATS."""
    bus, questions = backend.bus, 0
    if connected := bus.connected:
        await bus.registry.refresh()
        questions = await bus.indexes.count_questions()
    routers = sum(agent.role in (STANDING, GUEST) for agent in backend.roster.alive())
    apps = sorted({spec.app for spec in bus.registry.pools.values()})
    return Deployment(bus.namespace, connected, routers, questions, apps, planning_apps(bus.registry.pools))
