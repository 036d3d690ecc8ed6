"""How a pool of slow tools scales with its executors, from none up, and whether it delays another tool."""

import argparse
import asyncio
import statistics
import sys
import time

from deployment import scratch_home
from processes import APP, chain, fleet, verdict

import planbus
from planbus.client.client import Client
from planbus.client.handle import RunHandle
from planbus_bus.admin.stats import collect_stats

SLOTS, QUICK_RUNS, BACKLOG = 4, 50, 500
MIN_EFFICIENCY, MAX_DELAY = 0.85, 1.5


async def naps(client: Client, count: int, seconds: float) -> RunHandle:
    step = {"id": "naps", "tool": "nap", "for_each": "${input.each}", "args": {"seconds": "${item}"}}
    return await client.submit(plan={"steps": [step], "answer": "${naps}"}, input={"each": [seconds] * count})


async def served_by(run: RunHandle, count: int) -> int:
    if (outcome := await run.result(600)).status != "succeeded" or len(outcome.answer) != count:
        raise SystemExit(f"wrong outcome: {outcome!r:.500}")
    return len(set(outcome.answer))


async def until_queued(client: Client, waiting: int, running: int) -> None:
    async with asyncio.timeout(120):
        while True:
            [pool] = [each for each in (await collect_stats(client._bus)).pools if each.name == "default:nap"]
            if (pool.waiting, pool.running) == (waiting, running):
                return
            await asyncio.sleep(0.1)


async def quick_run(client: Client) -> float:
    """The median milliseconds of a run of one quick step."""
    times = []
    for n in range(QUICK_RUNS):
        began = time.perf_counter()
        if (outcome := await (await client.submit(plan=chain("add", n=n))).result(60)).answer != n + 1:
            raise SystemExit(f"wrong outcome: {outcome}")
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


async def main(most: int, seconds: float, rounds: int) -> int:
    executor = "executor", "--app", APP, "--concurrency", str(SLOTS)
    with scratch_home() as home, fleet(home) as services:
        async with planbus.connect() as client:
            services.router(unavailable_after=600)
            pool, rates = [], {}
            for size in sorted({min(2**power, most) for power in range(most.bit_length() + 1)}):
                pool += services.start(*executor, count=size - len(pool))
                calls, began = size * SLOTS * rounds, time.perf_counter()
                used = await served_by(await naps(client, calls, seconds), calls)
                rates[size] = calls / (time.perf_counter() - began)
                print(
                    f"{size} executors ({used} used): {rates[size]:.1f} calls/s, "
                    f"{rates[size] / rates[1]:.2f} times one's (ideal: {size * SLOTS / seconds:.1f}/s)",
                    flush=True,
                )

            services.kill(pool)
            run = await naps(client, calls := min(calls, BACKLOG), seconds)
            await until_queued(client, calls, 0)
            began = time.perf_counter()
            pool = services.start(*executor, count=most)
            ready = time.perf_counter() - began
            used = await served_by(run, calls)
            print(
                f"from zero: {calls} calls waited; {most} executors ({used} used) were ready "
                f"after {ready:.1f} s, and had made them after {time.perf_counter() - began:.1f} s"
            )

            services.kill(pool[1:])
            await quick_run(client)
            alone = await quick_run(client)
            await naps(client, BACKLOG, 3600)
            await until_queued(client, BACKLOG - SLOTS, SLOTS)
            beside = await quick_run(client)
            # Were a nap to time out meanwhile, the pool would not have been saturated all along.
            await until_queued(client, BACKLOG - SLOTS, SLOTS)
            print(f"a quick run: {alone:.1f} ms alone, {beside:.1f} ms beside {BACKLOG} slow calls")
    return verdict(
        {
            "scaling is near linear": all(r >= MIN_EFFICIENCY * n * rates[1] for n, r in rates.items()),
            "a saturated tool delays no other": beside < MAX_DELAY * alone,
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--executors", type=int, default=8, help="the most processes")
    parser.add_argument("--seconds", type=float, default=0.5, help="that one call takes")
    parser.add_argument("--rounds", type=int, default=15, help="calls for each slot")
    options = parser.parse_args()
    if min(options.executors, options.seconds, options.rounds) <= 0:
        parser.error("--executors, --seconds and --rounds are above 0")
    sys.exit(asyncio.run(main(options.executors, options.seconds, options.rounds)))
