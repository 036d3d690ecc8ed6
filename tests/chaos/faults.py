"""The faults. One node and one service may be down at the same time, and now and then everything is."""

import asyncio
import resource
import signal
from typing import NamedTuple

from chaos.stage import ROLES, within
from chaos.workloads import WORKLOADS

OF_NODES = ["kill node", "freeze node", "isolate node", "full disk", "rolling restart"]
OF_SERVICES = [f"{verb} {role}" for role in ROLES for verb in ("kill", "freeze")] + [
    "cut connections",
    *WORKLOADS,
]
EVERYTHING = "restart everything"
KINDS = [*OF_NODES, *OF_SERVICES, EVERYTHING]
# A lease is 3 s, and an election begins after 4 to 9 s. Some faults outlast those, and some do not.
SECONDS = [1, 2, 4, 7, 14]
_ACT = 40


class Fault(NamedTuple):
    kind: str
    #: Picks the victim, and whatever else is left open.
    dice: int
    seconds: float


def schedule(count, kinds, longest, chance):
    """Lists of faults, each ending in a restart. Every kind comes once before any comes twice."""
    restarts = -(-count // _ACT) if EVERYTHING in kinds else 0
    deck, drawn = [kind for kind in kinds if kind != EVERYTHING], []
    while deck and len(drawn) < count - restarts:
        drawn += chance.sample(deck, len(deck))
    drawn = drawn[: count - restarts] if deck else []
    acts = [[*drawn[n::restarts], EVERYTHING] for n in range(restarts)] if restarts else [drawn]
    return [
        [Fault(kind, chance.getrandbits(30), min(chance.choice(SECONDS), longest)) for kind in act]
        for act in acts
    ]


async def inflict(people, fault):
    """Returns once the victim is back."""
    stage = people.stage
    verb, _, target = fault.kind.partition(" ")
    if fault.kind == EVERYTHING:
        stage.kill()
        await stage.start()
    elif fault.kind in WORKLOADS:
        await WORKLOADS[fault.kind](people, fault)
    elif fault.kind == "full disk":
        await _fill_disk(stage, fault)
    elif fault.kind == "rolling restart":
        await _restart_in_turn(stage)
    elif target == "node":
        await _hurt_node(stage, verb, fault)
    elif verb == "cut":
        await _cut(stage, fault)
    else:
        await _hurt_service(stage, verb, target, fault)


async def _hurt_node(stage, verb, fault):
    node = stage.cluster.nodes[fault.dice % 3]
    hurt, repair = {
        "kill": (node.kill, node.start),
        "freeze": (node.freeze, node.thaw),
        "isolate": (lambda: stage.proxy.isolate(node), lambda: stage.proxy.heal(lose=fault.dice % 2)),
    }[verb]
    hurt()
    await asyncio.sleep(fault.seconds)
    repair()
    await stage.formed()


async def _fill_disk(stage, fault):
    """No file of one node can be written, which takes no privilege. Then its operator restarts it."""
    node = stage.cluster.nodes[fault.dice % 3]
    soft, hard = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (0, hard))
    await asyncio.sleep(fault.seconds)
    if node.process.poll() is None:
        stage.failed_disks += await asyncio.to_thread(node.monitor, "healthz") is None
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (soft, hard))
    await asyncio.sleep(fault.seconds / 2)
    node.kill()
    node.start()
    await stage.formed()


async def _restart_in_turn(stage):
    """In lame-duck mode a node hands its leaderships on, warns its clients, and then drops them and ends."""
    for node in stage.cluster.nodes:
        node.process.send_signal(signal.SIGUSR2)
        if not await within(60, lambda node=node: node.process.poll() is not None):
            stage.ledger.note("stuck", node.name, what="leave lame-duck mode")
        node.kill()
        node.start()
        await stage.formed()


async def _cut(stage, fault):
    """Half of the clients' connections first swallow requests or replies for a moment, and then break."""
    ports = {node.port for node in stage.cluster.nodes}
    links = [link for link in stage.proxy.links if link.port in ports][fault.dice % 2 :: 2]
    for link in links:
        (link.server if fault.dice % 3 else link.caller).held = True
    await asyncio.sleep(fault.seconds / 7)
    for link in links:
        link.cut()


async def _hurt_service(stage, verb, role, fault):
    services = [service for service in stage.services if service.role == role]
    # An executor that has just begun a call, where there is one.
    begun = [entry["pid"] for entry in stage.ledger.catch_up()[-5:] if entry["event"] == "start"][-1:]
    services = [service for service in services if service.process.pid in begun] or services
    service = services[fault.dice % len(services)]
    if verb == "kill":
        service.kill()
        service.start()
        await service.ready()
    else:
        service.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(fault.seconds)
        service.process.send_signal(signal.SIGCONT)
