"""The processes that faults are aimed at. All are children of this one, and all end with it."""

import asyncio
import contextlib
import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

from chaos.ledger import Ledger
from support.cluster import Cluster
from support.proxy import Proxy

APP = Path(__file__).with_name("app.py")
ROLES = {"router": 2, "planner": 2, "executor": 3}
# An idempotent call may be hit by one fault after another.
POLICY = {"retries": {"attempts": 20}}
_CLUSTER_AWAY = re.compile("Cannot reach a nats-server|does not answer on|nodes that are up")
_ROUTER_CAP_BYTES = 1 << 30
_DRAIN_SECONDS = 150
# The shortest that the server allows. It ends sooner once its clients have gone.
_LAME_DUCK = 'lame_duck_duration: "30s"\nlame_duck_grace_period: "1s"'


async def within(seconds, condition):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(0.03)
    return condition()


class Service:
    def __init__(self, stage, role):
        self.stage, self.role = stage, role
        self.process = self.log = None

    def start(self):
        stage = self.stage
        flags = ["--policy", stage.policy] if self.role == "router" else ["--app", APP]
        self.log = stage.folder / f"{self.role}-{len(stage.processes)}.log"
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "planbus", self.role, *flags]
            env = stage.env | {"CHAOS_RELEASE": str(stage.release)}
            self.process = subprocess.Popen(command, stderr=log, env=env)
        if self.role == "router":
            resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (_ROUTER_CAP_BYTES,) * 2)
        stage.processes[self.process.pid] = self.process

    async def ready(self):
        """A service gives up at its start if the cluster is away, and a supervisor would restart it."""
        for _ in range(5):
            while self.process.poll() is None:
                if "is ready" in self.log.read_text():
                    return
                await asyncio.sleep(0.1)
            last_words = self.log.read_text().strip().rpartition("\n")[2]
            if _CLUSTER_AWAY.search(last_words):
                self.stage.false_starts += 1
            else:
                self.stage.deaths.append(f"{self.log.name} ended at its start: {last_words}")
            self.start()
        raise RuntimeError(f"A {self.role} cannot start. See its logs in {self.stage.folder}.")

    async def replace(self):
        """As a rollout does: the new process is ready before the old one is asked to finish."""
        old, log = self.process, self.log
        self.start()
        await self.ready()
        was_alive = old.poll() is None
        old.terminate()
        await within(_DRAIN_SECONDS, lambda: old.poll() is not None)
        if not was_alive or old.returncode != 0:
            self.stage.deaths.append(f"{log.name} was to drain, and its exit code is {old.returncode}")
        old.kill()
        old.wait()

    def kill(self):
        if self.process.poll() is not None:
            self.stage.deaths.append(f"{self.log.name} ended with {self.process.returncode}")
        elif self.role == "router":
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
            self.stage.router_peaks[self.log.name] = int(peak[1]) >> 10
        self.process.kill()
        self.process.wait()


class Stage:
    def __init__(self, folder):
        self.folder = folder
        self.proxy = Proxy()
        self.cluster = Cluster(
            folder, config=_LAME_DUCK, jetstream="sync_interval: always", via=self.proxy.via
        )
        self.ledger = Ledger(folder / "ledger.jsonl")
        self.policy = folder / "policy.json"
        self.policy.write_text(json.dumps(POLICY))
        self.env = os.environ | {"NATS_URL": self.cluster.url, "CHAOS_LEDGER": str(folder / "ledger.jsonl")}
        self.services = [Service(self, role) for role, count in ROLES.items() for _ in range(count)]
        self.processes = {}
        self.false_starts = self.failed_disks = self.release = 0
        #: By its log's name, the most memory that each router had, in MB.
        self.router_peaks = {}
        #: The services that ended with no fault aimed at them.
        self.deaths = []

    async def start(self):
        """All at once, so that the services race each other and the forming of the cluster."""
        self.cluster.start()
        for service in self.services:
            service.start()
        await asyncio.gather(*(service.ready() for service in self.services))
        await self.formed()

    async def formed(self):
        await asyncio.to_thread(self.cluster.formed, 120)

    def kill(self):
        self.cluster.kill()
        for service in self.services:
            if service.process:
                service.kill()

    def is_dead(self, executor):
        return all(
            self.processes[e["pid"]].poll() is not None for e in self.ledger.find("executor", executor)
        )


@contextlib.asynccontextmanager
async def staged(folder):
    stage = Stage(folder)
    try:
        await stage.proxy.start()
        await stage.start()
        yield stage
    finally:
        stage.kill()
        # One that was being replaced is no service any more.
        for process in stage.processes.values():
            process.kill()
            process.wait()
        stage.proxy.close()
