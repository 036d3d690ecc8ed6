"""Whether the world's calls cost the same on a large store as on an empty one.

Fills a store on planbus's own server through put_many. Memory is read from /proc, so this needs Linux.
"""

import argparse
import asyncio
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from deployment import scratch_home, services

import planbus
from planbus.world.world import World
from planbus_bus.bus import open_bus

FOLDER, BATCH, WRITERS = 100, 500, 2


def key(number: int) -> str:
    return f"items/{number // FOLDER}/{number % FOLDER}"


def peak_megabytes(pid: int | str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


async def fill(world: World, keys: int, versions: int) -> None:
    """Round after round over all keys, so that each key's history is spread over the whole stream."""
    for done in range(0, versions, keys):
        count = min(keys, versions - done)
        batches = (range(start, min(start + BATCH, count)) for start in range(0, count, BATCH))

        async def write(batches=batches, done=done) -> None:
            for batch in batches:
                await world.put_many({key(n): {"count": done + n, "state": "open"} for n in batch})

        await asyncio.gather(*(write() for _ in range(WRITERS)))


async def latency(label: str, call: Callable[[str], Awaitable[object]], keys: list[str]) -> None:
    times = []
    for each in keys:
        began = time.perf_counter()
        if await call(each) is None:
            raise SystemExit(f"{label}: {each} is missing")
        times.append((time.perf_counter() - began) * 1000)
    p99 = statistics.quantiles(times, n=100, method="inclusive")[98]
    print(f"{label}: median {statistics.median(times):.2f} ms, p99 {p99:.2f} ms", flush=True)


async def timed(label: str, counting: Awaitable[int], expected: int) -> None:
    began = time.perf_counter()
    if (count := await counting) != expected:
        raise SystemExit(f"{label}: {count} facts, not {expected}")
    print(f"{label}: {count:,} facts in {(time.perf_counter() - began) * 1000:,.0f} ms", flush=True)


async def length(facts: Awaitable[list[planbus.Fact]]) -> int:
    return len(await facts)


async def scanned(world: World) -> int:
    count = 0
    async for _ in world.scan():
        count += 1
    return count


async def consumers() -> list[dict[str, Any]]:
    """Those on the world's stream."""
    async with open_bus(None, None, name="world_size", retry_timeout=20) as bus:
        return (await bus.js.api(f"CONSUMER.LIST.{bus.subjects.stream('world')}"))["consumers"] or []


async def router_memory() -> None:
    """A router reads every write, to wake the runs that assumed it. This one starts with all to read."""
    with services(routers=1, executors=0) as (router,):
        began = time.perf_counter()
        while any(each["num_pending"] + each["num_ack_pending"] for each in await consumers()):
            if router.poll() is not None:
                raise SystemExit("the router has died")
            await asyncio.sleep(0.5)
        read = sum(each["delivered"]["consumer_seq"] for each in await consumers())
        print(
            f"peak RSS of a router: {peak_megabytes(router.pid):.0f} MB, "
            f"after reading {read:,} versions in {time.perf_counter() - began:.0f} s"
        )


async def measure(keys: int, versions: int, samples: int) -> int:
    chance = random.Random(0)

    def some() -> list[str]:
        return [key(chance.randrange(keys)) for _ in range(samples)]

    async with planbus.connect(namespace="empty") as client:
        chosen = some()
        await latency("put, empty store", lambda k: client.world.put(k, 0), chosen)
        await latency("get, empty store", client.world.get, chosen)
    async with planbus.connect() as client:
        world, began = client.world, time.perf_counter()
        await fill(world, keys, versions)
        print(f"filled {keys:,} keys, {versions:,} versions in {time.perf_counter() - began:.0f} s")
        await timed("history", length(world.history(key(0))), -(-versions // keys))
        await latency("get, full store", world.get, some())
        await latency("put, full store", lambda k: world.put(k, 0), some())
        await timed("narrow list", length(world.list("items/0/")), min(keys, FOLDER))
        await timed("full scan", scanned(world), keys)
        left = len(await consumers())
        print(f"consumers on the world's stream: {left}")
        print(f"peak RSS of the client: {peak_megabytes('self'):.0f} MB", flush=True)
        await router_memory()
    return int(left > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=100_000)
    parser.add_argument("--versions", type=int, default=1_000_000)
    parser.add_argument("--samples", type=int, default=2000, help="calls behind each median")
    options = parser.parse_args()
    if not 1 <= options.keys <= options.versions or options.samples < 2:
        parser.error("give 1 key or more, at least as many versions as keys, and 2 samples or more")
    with scratch_home():
        return asyncio.run(measure(options.keys, options.versions, options.samples))


if __name__ == "__main__":
    sys.exit(main())
