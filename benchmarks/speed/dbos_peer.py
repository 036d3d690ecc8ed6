"""DBOS Transact on Postgres, without Conductor. Steps run in-process; fan-out uses a queue."""

from __future__ import annotations

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import killing
from dbos import DBOS

import common

QUEUE, POLL_S = "work", 0.05  # DBOS polls queues and results every 1 s by default


@DBOS.step()
async def add_one(n: int) -> int:
    return n + 1


@DBOS.step()
def add_one_sync(n: int) -> int:
    return n + 1


@DBOS.step()
async def sleep_add_one(n: int, seconds: float) -> int:
    await asyncio.sleep(seconds)
    return n + 1


@DBOS.step()
async def slow_add_one(n: int) -> int:
    return await killing.slow_add_one(n)


@DBOS.workflow()
async def chain(steps: int) -> int:
    n = 0
    for _ in range(steps):
        n = await add_one(n)
    return n


@DBOS.workflow()
def chain_sync(steps: int) -> int:
    n = 0
    for _ in range(steps):
        n = add_one_sync(n)
    return n


@DBOS.workflow()
def leaf(n: int) -> int:
    return n + 1  # the workflow's own output is checkpointed, so no inner step is needed


@DBOS.workflow()
def fanout_queued(width: int) -> int:
    handles = [DBOS.enqueue_workflow(QUEUE, leaf, i) for i in range(width)]
    return sum(handle.get_result(polling_interval_sec=POLL_S) for handle in handles)


@DBOS.workflow()
async def fanout_in_process(width: int) -> int:
    return sum(await asyncio.gather(*(add_one(i) for i in range(width))))


@DBOS.workflow()
async def branch(sleeps: list[float]) -> int:
    n = 0
    for seconds in sleeps:
        n = await sleep_add_one(n, seconds)
    return n


@DBOS.workflow()
async def uneven() -> int:
    # Concurrent sequences of steps must be child workflows, to keep step order deterministic.
    handles = [await DBOS.start_workflow_async(branch, sleeps) for sleeps in common.BRANCHES]
    return sum([await handle.get_result(polling_interval_sec=POLL_S) for handle in handles])


@DBOS.workflow()
async def fragile() -> int:
    return await add_one(await slow_add_one(await add_one(0)))


class DbosPeer:
    def __init__(self, async_steps: bool, at_once: int) -> None:
        self.async_steps = async_steps
        self.threads = ThreadPoolExecutor(at_once)
        self.loop = asyncio.get_running_loop()

    async def chain(self, steps: int) -> int:
        if self.async_steps:
            return await chain(steps)
        return await self.loop.run_in_executor(self.threads, chain_sync, steps)

    async def fanout(self, width: int) -> int:
        if self.async_steps:
            return await fanout_in_process(width)
        return await self.loop.run_in_executor(self.threads, fanout_queued, width)

    async def uneven(self) -> int:
        return await uneven()


async def recovery(dsn: str) -> common.Result:
    with killing.workers() as pool:
        await pool.spawn("--dsn", dsn)
        await pool.spawn("--dsn", dsn)
        handle = await DBOS.enqueue_workflow_async(QUEUE, fragile)
        return await pool.kill_and_wait(
            lambda: handle.get_result(polling_interval_sec=0.1),
            lambda pid: DBOS.recover_workflows_async([str(pid)]),
        )


async def main() -> None:
    cli = common.parser(__doc__, [*common.TIMED, "recovery", "worker"])
    cli.add_argument("--dsn", required=True, help="Postgres URL")
    cli.add_argument(
        "--async-steps", action="store_true", help="async workflows; fan-out by gather, no queue"
    )
    args = cli.parse_args()
    DBOS(
        config={
            "name": "peers",
            "system_database_url": args.dsn,
            "executor_id": str(os.getpid()),
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    if args.workload == "recovery":
        DBOS.listen_queues([])  # this process only submits and watches
    DBOS.launch()
    try:
        poll_s = POLL_S if args.workload == "fanout" else 1.0
        await DBOS.register_queue_async(QUEUE, polling_interval_sec=poll_s)
        if args.workload == "worker":
            await killing.idle()
        elif args.workload == "recovery":
            common.emit(await recovery(args.dsn))
        else:
            peer = DbosPeer(args.async_steps, args.at_once)
            common.emit(await common.measure(peer, args.workload, args))
    finally:
        DBOS.destroy()


if __name__ == "__main__":
    asyncio.run(main())
