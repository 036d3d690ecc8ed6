"""Temporal with regular activities. Client and worker share a process, except in recovery."""

from __future__ import annotations

import asyncio
import uuid
from datetime import timedelta
from typing import Any

from temporalio import activity, workflow

with workflow.unsafe.imports_passed_through():
    import killing
    from temporalio.client import Client
    from temporalio.worker import PollerBehaviorAutoscaling, Worker

    import common

# Temporal has no default activity timeout: the user must pick one, and it sets recovery time.
TIMEOUT = timedelta(seconds=10)


@activity.defn
async def add_one(n: int) -> int:
    return n + 1


@activity.defn
async def sleep_add_one(n: int, seconds: float) -> int:
    await asyncio.sleep(seconds)
    return n + 1


@activity.defn
async def slow_add_one(n: int) -> int:
    activity.heartbeat()
    return await killing.slow_add_one(n)


async def step(n: int) -> int:
    return await workflow.execute_activity(add_one, n, start_to_close_timeout=TIMEOUT)


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, steps: int) -> int:
        n = 0
        for _ in range(steps):
            n = await step(n)
        return n


@workflow.defn
class Fanout:
    @workflow.run
    async def run(self, width: int) -> int:
        return sum(await asyncio.gather(*(step(i) for i in range(width))))


@workflow.defn
class Uneven:
    @workflow.run
    async def run(self, branches: list[list[float]]) -> int:
        async def branch(sleeps: list[float]) -> int:
            n = 0
            for seconds in sleeps:
                n = await workflow.execute_activity(
                    sleep_add_one, args=[n, seconds], start_to_close_timeout=TIMEOUT
                )
            return n

        return sum(await asyncio.gather(*map(branch, branches)))


@workflow.defn
class Fragile:
    @workflow.run
    async def run(self, heartbeat_s: float) -> int:
        n = await workflow.execute_activity(
            slow_add_one,
            await step(0),
            start_to_close_timeout=TIMEOUT,
            heartbeat_timeout=timedelta(seconds=heartbeat_s) if heartbeat_s else None,
        )
        return await step(n)


class TemporalPeer:
    def __init__(self, client: Client, queue: str) -> None:
        self.client, self.queue = client, queue

    async def _run(self, name: str, arg: Any) -> int:
        result = await self.client.execute_workflow(
            name, arg, id=uuid.uuid4().hex, task_queue=self.queue, request_eager_start=True
        )
        return int(result)

    async def chain(self, steps: int) -> int:
        return await self._run("Chain", steps)

    async def fanout(self, width: int) -> int:
        return await self._run("Fanout", width)

    async def uneven(self) -> int:
        return await self._run("Uneven", common.BRANCHES)


def worker(client: Client, queue: str, *, tuned: bool) -> Worker:
    pollers = PollerBehaviorAutoscaling() if tuned else None
    return Worker(
        client,
        task_queue=queue,
        workflows=[Chain, Fanout, Uneven, Fragile],
        activities=[add_one, sleep_add_one, slow_add_one],
        workflow_task_poller_behavior=pollers,
        activity_task_poller_behavior=pollers,
        # By default a workflow waits 10 s for the worker that last ran it, even if that was killed.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=10 if tuned else 1),
    )


async def main() -> None:
    cli = common.parser(__doc__, [*common.TIMED, "recovery", "worker"])
    cli.add_argument("--address", required=True, help="host:port of the Temporal frontend")
    cli.add_argument("--queue", default=uuid.uuid4().hex)
    cli.add_argument("--heartbeat", type=float, default=0.0, help="recovery: heartbeat timeout, s")
    args = cli.parse_args()
    client = await Client.connect(args.address)
    if args.workload == "worker":
        async with worker(client, args.queue, tuned=False):
            await killing.idle()
        return
    if args.workload == "recovery":
        with killing.workers() as pool:
            for _ in range(2):
                await pool.spawn("--address", args.address, "--queue", args.queue)
            handle = await client.start_workflow(
                Fragile.run, args.heartbeat, id=uuid.uuid4().hex, task_queue=args.queue
            )
            result = await pool.kill_and_wait(handle.result)
    else:
        async with worker(client, args.queue, tuned=True):
            result = await common.measure(TemporalPeer(client, args.queue), args.workload, args)
    common.emit(result)


if __name__ == "__main__":
    asyncio.run(main())
