"""What a step costs in a run ten times as long, and with a full store."""

import argparse
import asyncio
import time

from broker import Broker
from meter import Meter
from planbus_runs import PlanbusPeer, services
from processes import memory_mb

import common
import planbus
from common import Result

SHAPES = ["fanout", "chain", "revised"]
_FACTOR, _FILLERS, _PATIENCE_S, _SHORT_S = 10, 128, 100, 0.7


async def growth(nats: Broker, args: argparse.Namespace) -> Result:
    result: Result = {"shapes": {}}
    if args.stored:
        result["fill"] = await _fill(nats, args.stored)
    with services(nats.url, "router", "executor"):
        async with planbus.connect(nats.url) as client:
            result["throughput"] = await common.measure(PlanbusPeer(client), "throughput", args)
    for shape in SHAPES:
        try:
            sizes = args.grow, args.grow * _FACTOR
            result["shapes"][shape] = [await _one_run(nats, shape, steps, args) for steps in sizes]
        except TimeoutError:
            # The run is still in the store, and would go on beside the next shape's.
            result["stopped"] = f"{shape} took over {_PATIENCE_S} s"
            break
    return result


async def _one_run(nats: Broker, shape: str, steps: int, args: argparse.Namespace) -> Result:
    """In new processes, so that their peak of memory is this run's."""
    roles = ["router", "executor", *(["planner"] if shape == "revised" else [])]
    workload = "fanout" if shape == "fanout" else "chain"

    def sized(samples: int) -> argparse.Namespace:
        return argparse.Namespace(**vars(args) | {"steps": steps, "width": steps, "samples": samples})

    with services(nats.url, *roles) as processes:
        pids = {role: each.pid for role, each in zip(roles, processes, strict=True)}
        async with planbus.connect(nats.url) as client, asyncio.timeout(_PATIENCE_S):
            peer, meter = PlanbusPeer(client, revised=shape == "revised"), Meter(nats, pids)
            common.check(await peer.chain(common.RUN_STEPS), common.RUN_STEPS)
            before = {role: memory_mb(pid, peak=True) for role, pid in pids.items()}
            seconds = (await common.measure(peer, workload, sized(1), meter, warm_up=False))["seconds"]
            added = {role: round(memory_mb(pid, peak=True) - before[role], 1) for role, pid in pids.items()}
            if seconds < _SHORT_S:
                seconds = (await common.measure(peer, workload, sized(args.samples)))["seconds"]
    return {"size": steps, "ms_per_step": seconds * 1e3 / steps, "added_mb": added, **meter.per_step(steps)}


async def _fill(nats: Broker, runs: int) -> list[Result]:
    """Stores real runs of one step. Gives what a tenth of them added, and then what all did."""
    marks, done = [], 0
    with services(nats.url, "router", "executor") as (router, executor):
        pids = {"router": router.pid, "executor": executor.pid, "nats-server": nats.pids[0]}
        async with planbus.connect(nats.url) as client:
            before, start = {role: memory_mb(pid) for role, pid in pids.items()}, time.perf_counter()
            for goal in (runs // _FACTOR, runs):
                await common.many_runs(PlanbusPeer(client), goal - done, _FILLERS, steps=1)
                done = goal
                added = {role: round(memory_mb(pid) - before[role], 1) for role, pid in pids.items()}
                mark = {"size": done, "kept_bytes": round(nats.stored_bytes() / done), "added_mb": added}
                marks.append(mark | {"seconds": round(time.perf_counter() - start, 1)})
    return marks
