"""Real planbus processes, and the ledger in which their tools note what they did."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from support.servers import until

APP = Path(__file__).with_name("ledger_app.py")


async def eventually(condition, seconds=30):
    """Poll until `condition()`, plain or async, is truthy, and return its value."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := (await value if asyncio.iscoroutine(value) else value):
                return value
            await asyncio.sleep(0.02)


async def asked(run, count=1):
    """The run's open questions, once there are that many."""

    async def enough():
        questions = (await run.status()).questions
        return len(questions) >= count and questions

    return await eventually(enough)


async def events(run, kind):
    """The events of one kind in a run's log."""
    records = [record async for _, record in run._bus.log.read(run.id) if record]
    return [event for record in records for event in record.events if event.__struct_config__.tag == kind]


def step(id, tool, *, for_each=None, after=(), **args):
    return {"id": id, "tool": tool, "args": args, "after": list(after), "for_each": for_each}


def plan(*steps, answer="done"):
    return {"steps": list(steps), "answer": answer}


class Services:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def spawn(self, role, *flags, env=None):
        log = self.folder / f"{role}-{len(self.processes)}.log"
        with log.open("w") as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", "planbus", role, *map(str, flags)],
                stderr=errors,
                env={**os.environ, "LEDGER": str(self.folder), **(env or {})},
            )
        process.log, process.role = log, role
        self.processes.append(process)
        return process

    def ready(self, *processes):
        for process in processes:
            until(lambda p=process: "ready" in p.log.read_text() or p.poll() is not None, what=process.role)
            assert process.poll() is None, process.log.read_text()
        return processes

    def start(self, *, routers=1, executors=1, planners=0, policy=None, flags=(), env=None, app=APP):
        """Returns the new processes: routers, then executors, then planners."""
        given = []
        if policy is not None:
            (path := self.folder / "policy.json").write_text(json.dumps(policy))
            given = ["--policy", path]
        return self.ready(
            *[self.spawn("router", *given) for _ in range(routers)],
            *[self.spawn("executor", "--app", app, *flags, env=env) for _ in range(executors)],
            *[self.spawn("planner", "--app", app, env=env) for _ in range(planners)],
        )

    def by_pid(self, pid):
        return next(process for process in self.processes if process.pid == pid)

    def entries(self, event=None, **wanted):
        path = self.folder / "ledger.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        wanted |= {"event": event} if event else {}
        return [entry for entry in map(json.loads, lines) if wanted.items() <= entry.items()]

    def open_gate(self, name):
        (self.folder / f"gate-{name}").touch()

    def kill_all(self):
        for process in self.processes:
            if process.poll() is None:
                process.send_signal(signal.SIGKILL)
                process.wait()
