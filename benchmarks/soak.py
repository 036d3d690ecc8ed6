"""Whether memory and consumers stay level under a steady mix of runs, and the store empties afterwards.

Retention is short, so that all reaches its level early. The last fifth is compared with the middle one.
"""

import argparse
import asyncio
import os
import statistics
import sys
import time

from deployment import scratch_home
from processes import APP, chain, cpu_seconds, fleet, megabytes, verdict

import planbus
from planbus.client.client import Client

SAMPLES, KINDS, LARGE, MAX_AT_ONCE = 50, 8, 300_000, 8
POLICY = {"retention": 30, "queue_seconds": 30}
# The growth that counts as none. The server's heap swings with its collector.
MAX_MEGABYTES, SERVER_SHARE = 2.0, 0.2
DRAIN_SECONDS = 240


async def one_run(client: Client, n: int) -> None:
    kind, expected = n % KINDS, n + 1
    if kind == 0:
        run = await client.submit(str(n))
    elif kind == 1:
        child = {"id": "child", "app": "default", "goal": str(n)}
        run = await client.submit(plan={"steps": [child], "answer": "${child}"})
    elif kind == 2:
        run = await client.submit(plan=chain("note", n=n), run_id=f"named{n}")
    elif kind == 3:
        large = {"id": "large", "tool": "text", "args": {"size": LARGE}, "assumes": {"open": {"const": None}}}
        run, expected = await client.submit(plan={"steps": [large], "answer": "${large}"}), "x" * LARGE
    elif kind in (4, 5):
        run = await client.submit(plan=chain("sign", n=n))
        async with client.subscribe(run=run.id, kinds="question_asked") as events:
            if not (await run.status()).questions:
                await anext(events)
        await (run.approve() if kind == 4 else run.cancel())
        expected = expected if kind == 4 else None
    else:
        await client.runs(limit=5)
        run, expected = await client.submit(plan=chain("add", "add", "add", n=n)), n + 3
    outcome = await run.result()
    if (outcome.status, outcome.answer) != ("cancelled" if kind == 5 else "succeeded", expected):
        raise RuntimeError(f"run {n} ended wrongly: {outcome!r:.500}")


async def load(client: Client, rate: float, seconds: float) -> int:
    """A machine that cannot keep up gets fewer runs, since a backlog would look like a leak."""
    began, count, places = time.monotonic(), 0, asyncio.Semaphore(MAX_AT_ONCE)
    async with asyncio.TaskGroup() as runs:
        while (now := time.monotonic()) < began + seconds:
            await places.acquire()
            run = runs.create_task(asyncio.wait_for(one_run(client, count), 120))
            run.add_done_callback(lambda _: places.release())
            count += 1
            await asyncio.sleep(now + 1 / rate - time.monotonic())
    return count


async def sample(client: Client, pids: dict[str, int]) -> dict[str, float]:
    account = await client._bus.js.api("INFO")
    sizes = {f"{name}, MB": megabytes(pid) for name, pid in pids.items()}
    files = sum(len(os.listdir(f"/proc/{pid}/fd")) for name, pid in pids.items() if name != "nats-server")
    return sizes | {"store, MB": account["storage"] / 1e6, "consumers": account["consumers"], "files": files}


async def leftovers(client: Client) -> int:
    """The messages that are still stored once retention has had its time, but for the registry's."""
    bus, give_up = client._bus, time.monotonic() + DRAIN_SECONDS
    while True:
        streams = (await bus.js.api("STREAM.LIST"))["streams"]
        counts = {each["config"]["name"]: each["state"]["messages"] for each in streams}
        del counts[bus.subjects.stream("registry")]
        # Routers keep a note of the storage limit, where there is one in sight.
        counts[bus.subjects.stream("claim")] -= bool((await bus.claims.get("room"))[0])
        if not any(counts.values()) or time.monotonic() > give_up:
            print("left in the store:", {name: n for name, n in counts.items() if n} or "nothing")
            return int(sum(counts.values()))
        await asyncio.sleep(2)


async def main(seconds: float, rate: float) -> int:
    with scratch_home() as home, fleet(home) as services:
        async with planbus.connect() as client:
            routers = services.router(2, **POLICY)
            pids = {f"router {number}": each.pid for number, each in enumerate(routers, 1)}
            pids |= {role: services.start(role, "--app", APP)[0].pid for role in ("planner", "executor")}
            pids |= {"client": os.getpid(), "nats-server": services.server()}
            consumers, samples = (await sample(client, pids))["consumers"], []
            began, cpu = time.monotonic(), sum(map(cpu_seconds, pids.values()))
            async with asyncio.TaskGroup() as tasks:
                runs = tasks.create_task(load(client, rate, seconds))
                for number in range(1, SAMPLES + 1):
                    await asyncio.sleep(began + seconds * number / SAMPLES - time.monotonic())
                    samples.append(await sample(client, pids))
            cores = (sum(map(cpu_seconds, pids.values())) - cpu) / (time.monotonic() - began)
            stored = await leftovers(client)
            left, complaints = (await sample(client, pids))["consumers"], services.complaints()
    size = SAMPLES // 5
    fifths = {
        name: [
            statistics.median(each[name] for each in samples[i : i + size]) for i in range(0, SAMPLES, size)
        ]
        for name in samples[0]
    }
    print(f"{runs.result():,} runs in {seconds:.0f} s, all right, on {cores:.2f} cores. Medians by fifth:")
    for name, values in fifths.items():
        print(f"{name:16}", *(f"{value:7.1f}" for value in values))
    print(f"consumers: {consumers} before, {left} after", *complaints[:10], sep="\n")
    ours = [fifths[f"{name}, MB"] for name in pids if name != "nats-server"]
    server = fifths["nats-server, MB"]
    return verdict(
        {
            "planbus's memory is flat": all(each[4] - each[2] < MAX_MEGABYTES for each in ours),
            "the server's memory is flat": server[4] < server[2] * (1 + SERVER_SHARE),
            "the store empties": not stored,
            "no consumer is leaked": left <= consumers,
            "no file or socket is leaked": fifths["files"][4] <= fifths["files"][2],
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="under 300, nothing has levelled yet")
    parser.add_argument("--rate", type=float, default=5, help="runs a second")
    options = parser.parse_args()
    if min(options.seconds, options.rate) <= 0:
        parser.error("--seconds and --rate are above 0")
    sys.exit(asyncio.run(main(options.seconds, options.rate)))
