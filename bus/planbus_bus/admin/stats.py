"""Which processes are alive, and how much is queued for each pool and named agent."""

import asyncio
from collections import Counter
from typing import Literal

import msgspec

from planbus_bus.bus import Bus
from planbus_bus.messaging.presence import AGENT, HEARTBEAT_SECONDS
from planbus_bus.stores.calls import queue_of_subject
from planbus_bus.subjects import text_of
from planbus_bus.transport.consumer_api import list_consumers
from planbus_schemas.tools import Presence


class LiveAgent(msgspec.Struct):
    id: str
    role: str
    serves: list[str]


class QueueLoad(msgspec.Struct):
    """`waiting` counts the messages that no process has taken, including those held for their turn."""

    name: str
    kind: Literal["pool", "agent"]
    alive: int
    waiting: int
    running: int
    paused: bool = False


class ClusterStats(msgspec.Struct):
    agents: list[LiveAgent]
    pools: list[QueueLoad]


async def collect_stats(bus: Bus) -> ClusterStats:
    roster = bus.roster()
    await roster.start()
    # An agent need not answer a roll call, so listen for a whole heartbeat interval.
    await asyncio.gather(asyncio.sleep(HEARTBEAT_SECONDS * 1.2), bus.registry.refresh())
    await roster.stop()
    return await stats_of(bus, roster.alive())


async def stats_of(bus: Bus, presences: list[Presence]) -> ClusterStats:
    """Pools that no process serves are taken from the registry as it was last read."""
    alive = sorted(presences, key=lambda agent: (agent.role, agent.id))
    agents = [LiveAgent(each.id, each.role, each.serves) for each in alive]
    pools = await _loads(bus, "pool", [each for each in alive if each.role != AGENT], {*bus.registry.pools})
    named = await _loads(bus, "agent", [each for each in alive if each.role == AGENT], set())
    return ClusterStats(agents, pools + named)


async def backlogs(bus: Bus, alive: list[Presence]) -> dict[str, int]:
    """What waits for each pool, for each named agent as `@agent:NAME`, and for the routers as `@router`."""
    inbox = [info["num_pending"] async for info in list_consumers(bus.js, bus.subjects.stream("inbox"))]
    loads = (await stats_of(bus, alive)).pools
    return {"@router": sum(inbox)} | {"@agent:" * (it.kind == "agent") + it.name: it.waiting for it in loads}


async def _loads(
    bus: Bus, kind: Literal["pool", "agent"], alive: list[Presence], known: set[str]
) -> list[QueueLoad]:
    stream = bus.subjects.stream("call" if kind == "pool" else "request")
    servers = Counter(name for agent in alive for name in set(agent.serves))
    taken = {info["name"]: info["num_ack_pending"] async for info in list_consumers(bus.js, stream)}
    # By subject, not by consumer: a pool that never started has messages but no consumer.
    stored: Counter[str] = Counter()
    for subject, count in (await bus.js.count_by_subject(stream, ">")).items():
        name = subject.split(".")[3]
        stored[(queue_of_subject(subject) if kind == "pool" else text_of(name)) or name] += count
    loads = []
    for name in sorted({*known, *servers, *stored}):
        running = min(taken.get(bus.subjects.consumer(name), 0), stored[name]) if servers[name] else 0
        paused = kind == "pool" and bus.registry.pause_of(name) is not None
        loads.append(QueueLoad(name, kind, servers[name], stored[name] - running, running, paused))
    return loads
