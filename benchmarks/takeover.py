"""How long runs take to finish after kill -9 of one of two routers, or of one of two executors.

Each run is add, a step of one second, add. The kill comes while that second step is running. For a
router, 100 chains of 30 steps are also under way, so that it dies holding messages.
"""

import asyncio
import sys
import time
from pathlib import Path
from typing import Any

from deployment import scratch_home, services

import planbus
from planbus.client.client import Client

TRIALS, BAR_SECONDS = 5, 8.0


def chain(tools: list[str], marks: Path) -> dict[str, Any]:
    steps = [
        {
            "id": f"s{i}",
            "tool": tool,
            "args": {"n": f"${{s{i - 1}}}" if i else 0} | ({"marks": str(marks)} if tool != "add" else {}),
        }
        for i, tool in enumerate(tools)
    ]
    return {"steps": steps, "answer": f"${{s{len(tools) - 1}}}"}


async def kill_one(client: Client, victim: str, marks: Path) -> float:
    with services(routers=2, executors=2) as processes:
        shapes = [["add", "slow_add", "add"]] * 16 + [["add"] * 30] * (100 if victim == "router" else 0)
        runs = await asyncio.gather(*(client.submit(plan=chain(shape, marks)) for shape in shapes))
        while not (busy := next(marks.glob("busy-*"), None)):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)
        pid = processes[0].pid if victim == "router" else int(busy.name.removeprefix("busy-"))
        next(process for process in processes if process.pid == pid).kill()
        killed = time.perf_counter()
        answers = [(await run.result(60)).answer for run in runs]
        seconds = time.perf_counter() - killed
    if answers != [len(shape) for shape in shapes]:
        raise SystemExit(f"wrong answers: {answers}")
    return seconds


async def trial(victim: str) -> float:
    with scratch_home() as marks:
        async with planbus.connect() as client:
            return await kill_one(client, victim, marks)


def main() -> int:
    worst = 0.0
    for victim in ("router", "executor"):
        seconds = sorted(asyncio.run(trial(victim)) for _ in range(TRIALS))
        print(f"kill -9 of one {victim}: median {seconds[TRIALS // 2]:.1f} s, worst {seconds[-1]:.1f} s")
        worst = max(worst, seconds[-1])
    return int(worst > BAR_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
