"""What ten times the tools, or the apps, cost at start and while idle, and whether they leave consumers."""

import argparse
import asyncio
import os
import subprocess
import sys

from deployment import scratch_home
from processes import PLANBUS, cpu_seconds, fleet, megabytes, verdict

import planbus
from planbus_bus.bus import Bus
from planbus_schemas.tools import ToolSpec

APP = """
import os, planbus
app = planbus.App()
for number in range(int(os.environ["TOOLS"])):
    async def add(n: int) -> int:
        return n + 1
    app.tool(name=f"t{number}", effect="read")(add)
"""
# Two of the longest pulls.
IDLE_SECONDS = 16
STEPS = 50
MOST_GROWTH, MOST_IDLE = 11, 0.25


async def usage(what: str, pids: dict[str, int]) -> tuple[float, float, float]:
    """Of them all: CPU seconds so far, the share of a core while idle, and megabytes."""
    start = {name: cpu_seconds(pid) for name, pid in pids.items()}
    await asyncio.sleep(IDLE_SECONDS)
    rows = {
        name: (start[name], (cpu_seconds(pid) - start[name]) / IDLE_SECONDS, megabytes(pid, peak=True))
        for name, pid in pids.items()
    }
    for name, (seconds, idle, size) in rows.items():
        print(f"{what}, {name}: {seconds:.1f} s of CPU to start, idle {idle:.1%} of a core, {size:.0f} MB")
    seconds, idle, size = map(sum, zip(*rows.values(), strict=True))
    return seconds, idle, size


async def consumers_left(bus: Bus) -> int:
    for _ in range(240):
        state = (await bus.js.api(f"STREAM.INFO.{bus.subjects.stream('call')}"))["state"]
        if not state["consumer_count"]:
            break
        await asyncio.sleep(0.5)
    return int(state["consumer_count"])


async def tools(count: int) -> tuple[tuple[float, ...], int]:
    with scratch_home() as home, fleet(home) as services:
        (home / "app.py").write_text(APP)
        os.environ["TOOLS"] = str(count)
        async with planbus.connect() as client:
            [router], [executor] = services.router(), services.start("executor", "--app", f"{home}/app.py")
            pids = {"router": router.pid, "executor": executor.pid, "nats-server": services.server()}
            used = await usage(f"{count} tools", pids)
            for first in range(0, count, STEPS):
                numbers = range(first, min(first + STEPS, count))
                steps = [{"id": f"s{n}", "tool": f"t{n}", "args": {"n": n}} for n in numbers]
                run = await client.submit(plan={"steps": steps, "answer": [f"${{s{n}}}" for n in numbers]})
                if (outcome := await run.result(600)).answer != [n + 1 for n in numbers]:
                    raise SystemExit(f"wrong outcome: {outcome!r:.500}")
            services.kill([executor])
            subprocess.run([*PLANBUS, "tools", "--forget", "default:*"], check=True)
            return used, await consumers_left(client._bus)


async def apps(count: int) -> tuple[float, ...]:
    """Each has a tool and a policy, and is scaled to zero."""
    with scratch_home() as home, fleet(home) as services:
        async with planbus.connect() as client:
            names, bus = [f"app{number}" for number in range(count)], client._bus
            await bus.registry.register(ToolSpec(app=name, name="t") for name in names)
            for number, name in enumerate(names):
                await bus.policies.set(name, {"retention": 86_400 + number}, by="", source="")
            return await usage(f"{count} apps", {"router": services.router()[0].pid})


async def main(count: int) -> int:
    (few, _), (many, left) = await tools(count // 10), await tools(count)
    few_apps, many_apps = await apps(count // 50), await apps(count // 5)
    growth = max(b / a for a, b in zip(few + few_apps, many + many_apps, strict=True) if a)
    return verdict(
        {
            f"time and memory grow about tenfold at most ({growth:.1f})": growth <= MOST_GROWTH,
            f"{count} idle tools take under {MOST_IDLE:.0%} of a core ({many[1]:.0%})": many[1] < MOST_IDLE,
            f"forgotten tools leave no consumer ({left})": not left,
        }
    )


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--tools", type=int, default=5000)
    sys.exit(asyncio.run(main(cli.parse_args().tools)))
