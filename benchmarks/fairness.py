"""Whether one tenant's flood delays another's call, and what holding calls back costs a lone tenant."""

import argparse
import asyncio
import sys
import time

from deployment import scratch_home
from processes import APP, fleet, verdict

import planbus
from planbus.client.client import Client
from planbus.client.handle import RunHandle
from planbus_bus.admin.stats import backlogs

MAX_ROUNDS, MAX_LOSS = 2, 0.1
POOL, PROBES, AT_ONCE = "default:stamp", 10, 50


async def stamp(client: Client, tenant: str, seconds: float) -> RunHandle:
    step = {"id": "a", "tool": "stamp", "args": {"seconds": seconds}}
    return await client.submit(plan={"steps": [step], "answer": "${a}"}, principal={"tenant": tenant})


async def started_at(run: RunHandle) -> float:
    if (outcome := await run.result(3600)).status != "succeeded":
        raise SystemExit(f"wrong outcome: {outcome!r:.500}")
    return float(outcome.answer)


async def flood(client: Client, count: int, seconds: float) -> list[RunHandle]:
    """Returns once all their calls are queued. The tool is paused meanwhile, so that none starts."""
    await client.pause(POOL)
    runs: list[RunHandle] = []
    while len(runs) < count:
        batch = range(min(AT_ONCE, count - len(runs)))
        runs += await asyncio.gather(*(stamp(client, "large", seconds) for _ in batch))
    async with asyncio.timeout(600):
        while (await backlogs(client._bus, []))[POOL] < count:
            await asyncio.sleep(0.2)
    await client.resume(POOL)
    return runs


async def main(runs: int, slots: int, seconds: float, routers: int) -> int:
    with scratch_home() as home, fleet(home) as services:
        async with planbus.connect() as client:
            services.router(routers)
            services.start("executor", "--app", APP, "--concurrency", str(slots))
            await started_at(await stamp(client, "small", 0))
            queued, waits = await flood(client, runs, seconds), []
            for probe in range(PROBES):
                # At a different point of a round each time.
                await asyncio.sleep(seconds * probe / PROBES)
                began = time.time()
                waits.append(await started_at(await stamp(client, "small", seconds)) - began)
            left = (await backlogs(client._bus, []))[POOL]
            print(
                f"with {runs} of one tenant's runs queued, and {left} still at the end, another's call "
                f"started after {min(waits) / seconds:.2f} to {max(waits) / seconds:.2f} rounds"
            )

            # Reading their outcomes now would take processor time from the pool.
            alone_from = time.time()
            async with asyncio.timeout(60 + 3 * runs * seconds / slots):
                await started_at(queued[-1])
            starts = sorted([at for run in queued if (at := await started_at(run)) > alone_from])
            if len(starts) < 5 * slots:
                raise SystemExit("Too few calls were left to measure the throughput. Raise --runs.")
            rounds = (len(starts) - 1) // slots
            rate, ideal = rounds * slots / (starts[rounds * slots] - starts[0]), slots / seconds
            print(f"alone, {len(starts)} calls ran at {rate:.1f}/s, {rate / ideal:.1%} of {ideal:.1f}/s")
            for line in services.complaints():
                print(line)
    return verdict(
        {
            f"another tenant's call starts within {MAX_ROUNDS} rounds": max(waits) < MAX_ROUNDS * seconds,
            f"a lone tenant loses under {MAX_LOSS:.0%} of slots / duration": rate > (1 - MAX_LOSS) * ideal,
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000, help="of the large tenant")
    parser.add_argument("--slots", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=0.5, help="that one call takes")
    parser.add_argument("--routers", type=int, default=2)
    options = parser.parse_args()
    if min(options.runs, options.slots, options.seconds, options.routers) <= 0:
        parser.error("--runs, --slots, --seconds and --routers are above 0")
    sys.exit(asyncio.run(main(options.runs, options.slots, options.seconds, options.routers)))
