"""What runs that wait for an approval cost: a router's memory, a takeover, and `planbus runs`."""

import argparse
import asyncio
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from deployment import scratch_home
from processes import APP, PLANBUS, chain, cpu_seconds, fleet, megabytes, verdict
from takeover import kill_one

import planbus
from planbus.client.client import Client
from planbus_bus.admin.stats import backlogs

AT_ONCE, APPROVED, MAX_MEGABYTES = 200, 50, 200
# What two takeovers differ by anyway: a lease of 3 s may be fresh at the kill, or nearly a second old.
NOISE_SECONDS = 1.0
# Just over the default `unavailable_after`.
LAST_TIMER_SECONDS = 32


async def takeover(client: Client, trials: int) -> float:
    seconds = []
    for _ in range(trials):
        with tempfile.TemporaryDirectory() as marks:
            seconds.append(await kill_one(client, "router", Path(marks)))
    return statistics.median(seconds)


async def park(client: Client, count: int, size: int) -> None:
    given = {"context": "c" * size}
    questions, asked = client.questions(), set()
    for first in range(0, count, AT_ONCE):
        numbers = range(first, min(first + AT_ONCE, count))
        await asyncio.gather(
            *(client.submit(plan=chain("add", "sign", n=n), input=given, run_id=f"p{n}") for n in numbers)
        )
        async with asyncio.timeout(300):
            while len(asked) < numbers.stop:
                asked.add((await anext(questions)).run_id)


async def settle(client: Client) -> None:
    """The timer of a run's last call fires once more after it has parked."""
    await asyncio.sleep(LAST_TIMER_SECONDS)
    async with asyncio.timeout(600):
        while (await backlogs(client._bus, []))["@router"]:
            await asyncio.sleep(1)


def listing(*flags: str, expected: int) -> float:
    """The median of three, from the command's start to its exit."""
    times = []
    for _ in range(3):
        began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        printed = subprocess.run(
            [*PLANBUS, "runs", *flags], capture_output=True, text=True, check=True
        ).stdout
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        times.append((time.perf_counter() - began, sum(after[:2]) - sum(before[:2])))
        found = len(json.loads(printed)) if "--json" in flags else printed.count("waiting")
        if found != expected:
            raise SystemExit(f"`planbus runs` gave {found} runs, not {expected}")
    seconds, cpu = sorted(times)[1]
    print(f"{' '.join(['planbus runs', *flags])}: {seconds:.2f} s ({cpu:.2f} s of its own CPU)", flush=True)
    return seconds


async def main(count: int, size: int, trials: int) -> int:
    with scratch_home() as home, fleet(home) as services:
        async with planbus.connect() as client:
            before = await takeover(client, trials)
            [router] = services.router()
            services.start("executor", "--app", APP)
            idle = megabytes(router.pid)
            await park(client, count, size)
            await settle(client)
            peak = megabytes(router.pid, peak=True)
            print(f"router: {idle:.0f} MB idle, {peak:.0f} MB at most with {count:,} runs parked", flush=True)
            listed = listing(expected=min(count, 50))
            listing("--status", "failed", "--json", expected=0)
            listing("--status", "waiting", "--limit", str(count), "--json", expected=count)
            services.kill()
            after = await takeover(client, trials)
            print(f"takeover, median of {trials}: {before:.1f} s with none parked, {after:.1f} s with them")
            [router] = services.router()
            services.start("executor", "--app", APP)
            for n in range(0, count, max(count // APPROVED, 1)):
                await (run := client.run(f"p{n}")).approve()
                if (outcome := await run.result(60)).answer != n + 2:
                    raise SystemExit(f"wrong outcome: {outcome}")
            heir = megabytes(router.pid, peak=True)
            print(f"a new router that resumed some: {heir:.0f} MB, {cpu_seconds(router.pid):.1f} s of CPU")
    return verdict(
        {
            f"a router stays under {MAX_MEGABYTES} MB": max(peak, heir) < MAX_MEGABYTES,
            "takeover is no slower": after < before + NOISE_SECONDS,
            "`planbus runs` answers within a second": listed < 1,
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--bytes", type=int, default=1000, help="of input to each run")
    parser.add_argument("--trials", type=int, default=3, help="takeovers before, and as many after")
    options = parser.parse_args()
    if min(options.runs, options.trials) < 1:
        parser.error("--runs and --trials start at 1")
    sys.exit(asyncio.run(main(options.runs, options.bytes, options.trials)))
