"""Figures with no peer to compare: idle services and starting up."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from broker import Broker
from planbus_runs import APP, PlanbusPeer, chain_plan, services
from processes import cpu_seconds, memory_mb

import common
import planbus
from common import Result, check
from planbus_bus.embedded.home import Home
from planbus_bus.embedded.locks import FileLock


async def idle(nats: Broker, args: argparse.Namespace) -> Result:
    roles = ["router", "executor", "planner"]
    with services(nats.url, *roles) as processes:
        async with planbus.connect(nats.url) as client:
            check(await PlanbusPeer(client, revised=True).chain(common.RUN_STEPS), common.RUN_STEPS)
        await asyncio.sleep(1)
        pids = {role: each.pid for role, each in zip(roles, processes, strict=True)}
        pids["nats-server"] = nats.pids[0]
        before, start = {role: cpu_seconds(pid) for role, pid in pids.items()}, time.perf_counter()
        await asyncio.sleep(args.seconds)
        seconds = time.perf_counter() - start
        check([process.poll() for process in processes], [None] * len(roles))
        return {
            "cpu_percent": {
                r: round((cpu_seconds(p) - before[r]) / seconds * 100, 3) for r, p in pids.items()
            },
            "memory_mb": {role: memory_mb(pid) for role, pid in pids.items()},
        }


def startup(args: argparse.Namespace) -> Result:
    """From a command's start to its exit. Each run has a new home, and so starts a server."""
    helps, runs = [], []
    with tempfile.TemporaryDirectory(prefix="bench-cold-") as folder:
        (plan := Path(folder, "plan.json")).write_text(json.dumps(chain_plan("add")))
        for sample in range(min(args.samples, 5)):
            home = Path(folder, f"home{sample}")
            seconds, out = _command(home, "--help")
            check("Usage" in out, True)
            helps.append(seconds)
            seconds, out = _command(home, "run", "--app", str(APP), "--plan", str(plan), "--json")
            check(json.loads(out)["answer"], 1)
            runs.append(seconds)
            # The server stops after the command, and must not slow the next.
            with FileLock(Home(home).supervisor) as supervisor:
                check(supervisor.take(within=30), True)
    return {"help": common.median_of(helps, "s"), "cold_run": common.median_of(runs, "s")}


def _command(home: Path, *words: str) -> tuple[float, str]:
    command, start = [sys.executable, "-m", "planbus", *words], time.perf_counter()
    done = subprocess.run(
        command, env=os.environ | {"PLANBUS_HOME": str(home)}, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"planbus {words[0]} failed:\n{done.stderr}")
    return time.perf_counter() - start, done.stdout
