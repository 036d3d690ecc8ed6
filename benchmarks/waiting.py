"""What runs that wait for a fact cost a router, and whether a write reaches only the run that it concerns."""

import argparse
import asyncio
import statistics
import sys
import time

from deployment import scratch_home
from processes import fleet, megabytes, verdict

import planbus
from planbus.client.client import Client

AT_ONCE, WOKEN, MAX_MEGABYTES = 200, 50, 200


async def idle(client: Client) -> None:
    async with asyncio.timeout(600):
        while await anext(client._bus.inbox.pending(None, None), None):
            await asyncio.sleep(0.1)


async def park(client: Client, count: int) -> None:
    wait = {"id": "w", "wait": {"fact": "order/${input.n}", "until": {"type": "integer"}, "timeout": 259_200}}
    plan = {"steps": [wait], "answer": "${w}"}
    for first in range(0, count, AT_ONCE):
        inputs = [{"n": n, "context": "c" * 1000} for n in range(first, min(first + AT_ONCE, count))]
        await asyncio.gather(*(client.submit(plan=plan, input=it, run_id=f"w{it['n']}") for it in inputs))
        await idle(client)
    if (waiting := len(await client.runs(status="waiting", limit=count))) != count:
        raise SystemExit(f"{waiting} runs wait, not {count}")


async def wake(client: Client, numbers: range) -> tuple[float, int]:
    """The median time from a write to its run's outcome, and the messages that all the writes led to."""
    bus, seconds = client._bus, []
    before = await bus.js.last_seq(bus.subjects.stream("inbox"))
    for n in numbers:
        began = time.perf_counter()
        await client.world.put(f"order/{n}", n)
        if (outcome := await client.run(f"w{n}").result(60)).answer != n:
            raise SystemExit(f"wrong outcome: {outcome}")
        seconds.append(time.perf_counter() - began)
        await client.world.put(f"unrelated/{n}", n)
    while not await bus.watches.forwarded_through((await bus.facts.moment(None)).revision):
        await asyncio.sleep(0.1)
    return statistics.median(seconds), await bus.js.last_seq(bus.subjects.stream("inbox")) - before


async def main(count: int) -> int:
    with scratch_home() as home, fleet(home) as services:
        async with planbus.connect() as client:
            [router] = services.router()
            empty = megabytes(router.pid)
            await park(client, count)
            peak = megabytes(router.pid, peak=True)
            print(
                f"router: {empty:.0f} MB idle, {peak:.0f} MB at most with {count:,} runs waiting", flush=True
            )
            services.kill()
            [router] = services.router()
            numbers = range(0, count, max(count // WOKEN, 1))
            seconds, messages = await wake(client, numbers)
            heir = megabytes(router.pid, peak=True)
            left = len(await client.runs(status="waiting", limit=count))
            print(f"a new router, {heir:.0f} MB: {len(numbers)} writes, and as many to other keys,")
            print(f"led to {messages} messages. {left:,} runs still wait.")
            print(f"from a write to its run's end: {seconds * 1000:.0f} ms")
    return verdict(
        {
            f"a router stays under {MAX_MEGABYTES} MB": max(peak, heir) < MAX_MEGABYTES,
            "a write reaches only its own run": (messages, left) == (len(numbers), count - len(numbers)),
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    if (runs := parser.parse_args().runs) < 1:
        parser.error("--runs starts at 1")
    sys.exit(asyncio.run(main(runs)))
