"""The processes that faults are aimed at. All are children of this one, and all end with it."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from chaos.ledger import Ledger
from support.cluster import Cluster
from support.proxy import Proxy

APP = Path(__file__).with_name("app.py")
ROLES = {"router": 2, "planner": 2, "executor": 3}
# An idempotent call may be hit by one fault after another.
POLICY = {"retries": {"attempts": 20}}
_CLUSTER_AWAY = re.compile("Cannot reach a nats-server|does not answer on|nodes that are up")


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
            self.process = subprocess.Popen(command, stderr=log, env=stage.env)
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

    def kill(self):
        if self.process.poll() is not None:
            self.stage.deaths.append(f"{self.log.name} ended with {self.process.returncode}")
        self.process.kill()
        self.process.wait()


class Stage:
    def __init__(self, folder):
        self.folder = folder
        self.proxy = Proxy()
        self.cluster = Cluster(folder, jetstream="sync_interval: always", via=self.proxy.via)
        self.ledger = Ledger(folder / "ledger.jsonl")
        self.policy = folder / "policy.json"
        self.policy.write_text(json.dumps(POLICY))
        self.env = os.environ | {"NATS_URL": self.cluster.url, "CHAOS_LEDGER": str(folder / "ledger.jsonl")}
        self.services = [Service(self, role) for role, count in ROLES.items() for _ in range(count)]
        self.processes = {}
        self.false_starts = 0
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


@asynccontextmanager
async def staged(folder):
    stage = Stage(folder)
    try:
        await stage.proxy.start()
        await stage.start()
        yield stage
    finally:
        stage.kill()
        stage.proxy.close()
