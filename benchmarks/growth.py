"""What ten times the size costs, in CPU time and in memory, over all processes of a fresh deployment."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from deployment import scratch_home
from processes import Fleet, cpu_seconds, fleet, megabytes, verdict

import planbus
from planbus.client.client import Client

APP = str(Path(__file__).with_name("load_app.py"))
# "About tenfold": two passes at one size differ by as much as this allows.
MAX_RATIO = 13
# Less growth than this is lost in what the allocators keep anyway.
NOISE_MEGABYTES = 10


async def expect(client: Client, steps: list[dict[str, Any]], answer: Any, wanted: Any) -> None:
    run = await client.submit(plan={"steps": steps, "answer": answer}, run_id="run")
    if (outcome := await run.result(900)).answer != wanted:
        raise SystemExit(f"wrong outcome: {outcome!r:.500}")


async def steps(client: Client, services: Fleet, n: int) -> None:
    chain = [{"id": f"s{i}", "tool": "echo", "args": {"x": f"${{s{i - 1}}}" if i else 7}} for i in range(n)]
    await expect(client, chain, f"${{s{n - 1}}}", 7)


async def items(client: Client, services: Fleet, n: int) -> None:
    each = {"id": "a", "tool": "echo", "for_each": [*range(n)], "args": {"x": "${item}"}}
    await expect(client, [each], "${a}", [*range(n)])


async def questions(client: Client, services: Fleet, n: int) -> None:
    async def approve() -> None:
        async for question in client.questions():
            await client.run(question.run_id).approve(question)

    approving = asyncio.create_task(approve())
    each = {"id": "a", "tool": "mail", "for_each": [*range(n)], "args": {"to": "${item}"}}
    await expect(client, [each], "${a}", [0] * n)
    approving.cancel()


async def tools(client: Client, services: Fleet, n: int) -> None:
    services.start("executor", "--app", APP, env={"APP": "many", "TOOLS": str(n)})
    calls = [{"id": f"s{i}", "tool": f"many:t{i}", "args": {"x": i}} for i in range(n)]
    await expect(client, calls, [f"${{s{i}}}" for i in range(n)], [*range(n)])


async def apps(client: Client, services: Fleet, n: int) -> None:
    """Each is served, called and stopped in turn, and stays registered, as when it has scaled to zero."""

    async def same(x: int) -> int:
        return x

    for i in range(n):
        (app := planbus.App(f"app{i}")).tool(effect="read")(same)
        async with app.serve():
            plan = {"steps": [{"id": "a", "tool": "same", "args": {"x": i}}], "answer": "${a}"}
            if (outcome := await (await client.submit(plan=plan, app=app.name)).result(60)).answer != i:
                raise SystemExit(f"wrong outcome: {outcome}")


async def keys(client: Client, services: Fleet, n: int) -> None:
    for first in range(0, n, 500):
        await client.world.put_many({f"k/{i}": i for i in range(first, min(first + 500, n))})
    if sum([fact.value async for fact in client.world.scan("k/")]) != sum(range(n)):
        raise SystemExit("wrong values")


async def children(client: Client, services: Fleet, n: int) -> None:
    goals = [f"goal {i}" for i in range(n)]
    await expect(client, [{"id": "a", "app": "default", "goal": "${item}", "for_each": goals}], "${a}", goals)


USUAL = {steps: 500, items: 1000, questions: 100, tools: 200, apps: 30, keys: 5000, children: 200}
KINDS = {work.__name__: work for work in USUAL}


async def cost(kind: str, n: int) -> tuple[float, float]:
    """CPU seconds, and how far the peaks of memory rose, in MB."""
    with scratch_home() as home, fleet(home) as services:
        async with planbus.connect() as client:
            for role in "router", "executor", "planner":
                services.start(role, *([] if role == "router" else ["--app", APP]))

            def used() -> tuple[float, float]:
                pids = [os.getpid(), services.server(), *services.pids()]
                return sum(map(cpu_seconds, pids)), sum(megabytes(pid, peak=True) for pid in pids)

            before = used()
            await KINDS[kind](client, services, n)
            after = used()
    return after[0] - before[0], after[1] - before[1]


def measured(kind: str, n: int) -> list[float]:
    """In a process of its own, since the client's memory counts too."""
    command = [sys.executable, __file__, "--only", kind, "--size", str(n)]
    return list(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def main(kinds: list[str]) -> int:
    bars = {}
    for kind in kinds:
        n = USUAL[KINDS[kind]]
        (cpu, memory), (more_cpu, more_memory) = measured(kind, n), measured(kind, 10 * n)
        print(
            f"{kind}: {n:,} take {cpu:.1f} s and {memory:.0f} MB, "
            f"{10 * n:,} take {more_cpu:.1f} s ({more_cpu / cpu:.1f} times) and {more_memory:.0f} MB",
            flush=True,
        )
        in_time = more_cpu <= MAX_RATIO * cpu
        bars[f"{kind} grow about tenfold"] = in_time and more_memory <= MAX_RATIO * max(
            memory, NOISE_MEGABYTES
        )
    return verdict(bars)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=KINDS)
    parser.add_argument("--size", type=int, help="with --only, measure this one size")
    options = parser.parse_args()
    if options.only and options.size:
        print(json.dumps(asyncio.run(cost(options.only, options.size))))
    else:
        sys.exit(main([options.only] if options.only else list(KINDS)))
