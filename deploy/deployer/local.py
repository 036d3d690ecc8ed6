"""The topology as processes on loopback, which are restarted and scaled as Kubernetes and KEDA would."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from deployer.environment import CONSOLE_OFFSET, NODES, Node, node_env, service_env
from deployer.scaling import needed, page
from deployer.state import State
from deployer.topology import Service, Topology
from planbus.cli import output
from planbus_bus.embedded.binary import find_server
from planbus_schemas.errors import BadInput

_HOST = "127.0.0.1"
_RESTART_SECONDS = 5.0
_NODE_GRACE = 30


@dataclass
class Process:
    name: str
    command: list[str]
    folder: Path
    env: dict[str, str] = field(repr=False)
    log: Path
    #: The port and the path of its readiness endpoint.
    probe: tuple[int, str]
    grace: float
    kill_at: float | None = None

    def start(self) -> "Process":
        with self.log.open("ab") as log:
            # In a session of its own, or Ctrl-C would stop the cluster under the calls that are finishing.
            self.child = subprocess.Popen(
                self.command,
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.started = time.monotonic()
        return self

    def ready(self) -> bool:
        return self.child.poll() is None and page(*self.probe) is not None

    def gone(self) -> bool:
        """Whether it has exited. The first call sends SIGTERM, and any after the grace period SIGKILL."""
        if self.kill_at is None:
            self.kill_at = time.monotonic() + self.grace
            self.child.terminate()
        elif time.monotonic() > self.kill_at:
            self.child.kill()
        return self.child.poll() is not None


class Local:
    def __init__(self, topology: Topology, state: State, port: int) -> None:
        """It takes ten ports from `port` on: the nodes' clients, peers and monitoring, and the console."""
        self._topology, self._state = topology, state
        self.nodes = [Node(name, _HOST, port + n, port + 3 + n, port + 6 + n) for n, name in enumerate(NODES)]
        self.monitors = {node.name: node.monitor for node in self.nodes}
        self.console = port + CONSOLE_OFFSET
        self.servers: list[Process] = []
        self.workers: dict[str, list[Process]] = {service.name: [] for service in topology.services}
        self._leaving: list[Process] = []
        self._busy_at: dict[str, float] = {}
        self._was_ready = False
        # No login of the caller's may reach a service.
        login_prefixes = "NATS_", "PLANBUS_NAMESPACE"
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(login_prefixes)}
        self._variables = {name: state.variables(name) for name in self.workers}

    def start(self) -> None:
        for port in range(self.nodes[0].clients, self.console + 1):
            try:
                socket.create_server((_HOST, port)).close()
            except OSError as error:
                raise BadInput(
                    f"Cannot use port {port} ({os.strerror(error.errno or 0)}). "
                    "Stop what has it, or give --port the first of ten that are free."
                ) from None
        state, command = self._state, [str(find_server()), "-c", "nats.conf"]
        state.write_logins(self._topology, [node.url for node in self.nodes])
        (state.folder / "logs").mkdir(exist_ok=True)
        folder = state.mount("nats", state.node_files())
        for node in self.nodes:
            store, log = state.folder / "stores" / node.name, state.folder / f"logs/{node.name}.log"
            env = node_env(node, self.nodes, bind=_HOST, monitor_bind=_HOST, store=str(store))
            probe = node.monitor, "healthz"
            self.servers.append(Process(node.name, command, folder, env, log, probe, _NODE_GRACE).start())
        for service in self._topology.services:
            # An executor starts even at zero, to register its tools.
            self._scale(service, max(service.replicas, bool(service.pools)))

    def _scale(self, service: Service, count: int) -> None:
        state, name, workers = self._state, service.name, self.workers[service.name]
        while len(workers) > count:
            self._leaving.append(workers.pop())
        while len(workers) < count:
            with socket.create_server((_HOST, 0)) as free:
                port = free.getsockname()[1]
            login = service_env(service, self.nodes, str(state.mount(name, state.user_files(name))))
            env = self._env | self._variables[name] | login | {"PLANBUS_HEALTH": f"{_HOST}:{port}"}
            command = [sys.executable, "-P", "-m", "planbus", *service.command(f"{_HOST}:{self.console}")]
            log = f"logs/{name}.log"
            folder, grace = self._topology.folder, service.settings.grace
            workers.append(Process(name, command, folder, env, state.folder / log, (port, "readyz"), grace))
            workers[-1].start()

    @property
    def processes(self) -> list[Process]:
        return [*self.servers, *(each for workers in self.workers.values() for each in workers)]

    def ready(self) -> bool:
        """Until the first time that all are, a process that exits is an error, and is not started again."""
        for each in () if self._was_ready else self.processes:
            if each.child.poll() is not None:
                last = "\n".join(each.log.read_text(errors="replace").splitlines()[-5:])
                raise BadInput(f"{each.name} exited as it started. The end of {each.log}:\n{last}")
        ready = all(each.ready() for each in self.processes)
        self._was_ready |= ready
        return ready

    def restart(self) -> None:
        for each in self.processes:
            if each.child.poll() is not None and time.monotonic() > each.started + _RESTART_SECONDS:
                output.note(f"{each.name} exited with {each.child.returncode}, and is started again.")
                each.start()

    def rescale(self) -> None:
        """Scales up at once, and down only after fewer processes were enough for a whole cooldown."""
        for service in (each for each in self._topology.services if each.pools):
            now, have = time.monotonic(), len(self.workers[service.name])
            want = needed(service, self.monitors)
            if want is None or want >= have:
                self._busy_at[service.name] = now
            idle = now - self._busy_at.setdefault(service.name, now) > service.settings.cooldown
            if want is not None and (want > have or idle):
                output.note(f"{service.name} goes from {have} to {want}.")
                self._busy_at[service.name] = now
                self._scale(service, want)
        self._leaving = [each for each in self._leaving if not each.gone()]

    def stop(self, should_kill: Callable[[], bool] = lambda: False) -> None:
        """Routers stop after the other services, so that they record the last results. NATS stops last."""
        routers = {each.name for each in self._topology.services if each.args[0] == "router"}
        workers = [each for group in self.workers.values() for each in group]
        first = [*self._leaving, *(each for each in workers if each.name not in routers)]
        for group in first, workers, self.servers:
            while group := [each for each in group if not each.gone()]:
                for each in group if should_kill() else ():
                    each.child.kill()
                time.sleep(0.05)
